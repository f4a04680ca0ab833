---
coppice_node_templates: [base]
coppice_node_check: true
