---
coppice_release_source: "{{ coppice_release_archive | coppice_source(inventory_dir) }}"
