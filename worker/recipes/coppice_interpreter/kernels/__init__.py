"""Our Jupyter kernels. Each language's module is a program that the server starts."""

# Formats that the Python kernel adds to a result.
TABLE_TYPE = "application/vnd.coppice.table+json"
CHART_TYPE = "application/vnd.coppice.chart+json"
