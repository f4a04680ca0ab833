---
# MinIO can no longer be downloaded. This names the program that a fleet's host already has, and
# otherwise a file beside the inventory.
coppice_minio_program: minio.RELEASE.2025-04-22T22-12-26Z
# By default, what the `.sha256sum` file beside it says.
coppice_minio_sha256: >-
  {{ lookup('ansible.builtin.url' if '://' in coppice_minio_source else 'ansible.builtin.file', coppice_minio_source ~ '.sha256sum')
     | regex_search('[0-9a-fA-F]{64}') }}
