---
coppice_node_templates: [base]
