---
coppice_firecracker_wanted: "{{ coppice_vmm == 'firecracker' }}"
coppice_firecracker_version: 1.16.2
# If it is empty, the checksum is read from the makers' `.sha256.txt` file beside the archive.
coppice_firecracker_sha256: "{{ coppice_firecracker_older | selectattr('version', 'eq', coppice_firecracker_version)
  | map(attribute='sha256', default='') | first | default('') }}"
coppice_firecracker_archive: https://github.com/firecracker-microvm/firecracker/releases/download/vVERSION/firecracker-vVERSION-x86_64.tgz
# Installed only on a worker that lacks a format which the fleet's snapshots need.
coppice_firecracker_older:
  - {version: 1.16.2, format: "11.0"}
  - {version: 1.12.1, format: "6.0", sha256: 0a75e67ef6e4c540a2cf248b06822b0be9820cbba9fe19f9e0321200fe76ff6b}
