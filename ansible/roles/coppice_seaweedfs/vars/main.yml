---
coppice_seaweedfs_source: "{{ coppice_seaweedfs_archive | replace('VERSION', coppice_seaweedfs_version) | coppice_source(inventory_dir) }}"
coppice_seaweedfs_data: "{{ coppice_data_root }}/coppice-seaweedfs"
coppice_seaweedfs_root: /opt/coppice/seaweedfs
coppice_seaweedfs_program: "{{ coppice_seaweedfs_root }}/weed-{{ coppice_seaweedfs_version }}"
coppice_seaweedfs_socket: /run/coppice-seaweedfs/s3.sock
