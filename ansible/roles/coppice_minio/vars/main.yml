---
coppice_minio_source: "{{ coppice_minio_program | coppice_source(inventory_dir) }}"
coppice_minio_data: "{{ coppice_data_root }}/coppice-minio"
coppice_minio_installed: /opt/coppice/minio/{{ coppice_minio_source | basename }}
