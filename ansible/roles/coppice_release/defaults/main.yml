---
# By default, what the `.sha256` file beside `coppice_release_archive` says.
coppice_release_sha256: >-
  {{ lookup('ansible.builtin.url' if '://' in coppice_release_source else 'ansible.builtin.file', coppice_release_source ~ '.sha256')
     | regex_search('[0-9a-fA-F]{64}') }}
