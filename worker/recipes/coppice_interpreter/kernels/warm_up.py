"""Does once, before the template's snapshot, what most first cells would wait for."""

import pandas
from IPython.display import display
from matplotlib import pyplot


def run() -> None:
    table = pandas.DataFrame({"x": [1, 2], "y": [0.5, 2.0]})
    display(table)
    table.plot(x="x", title="Warm")
    pyplot.show()
    raise RuntimeError("showing a traceback needs modules too")
