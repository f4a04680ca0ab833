---
coppice_firecracker_root: /opt/coppice/firecracker
coppice_firecracker_source: >-
  {{ coppice_firecracker_archive | replace('VERSION', coppice_firecracker_release.version) | coppice_source(inventory_dir) }}
# QEMU's formats, with which this role is tested, also name a device that no release is chosen by.
coppice_firecracker_plan: >-
  {{ coppice_firecracker_found.stdout_lines | coppice_firecracker_choice(
       coppice_firecracker_version,
       coppice_firecracker_classes.stdout | from_json | selectattr('vmm', 'eq', coppice_vmm) | map(attribute='format')
       | map('replace', '+balloon', '') | list) }}
