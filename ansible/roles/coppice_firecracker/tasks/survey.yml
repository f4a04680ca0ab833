---
- name: List the Firecracker releases on the worker
  ansible.builtin.shell: |
    set -e
    for folder in {{ coppice_firecracker_root }}/[0-9]*; do
      [ -d "$folder" ] || continue
      format=$("$folder/firecracker" --snapshot-version)
      echo "${folder##*/}" $format
    done
  register: coppice_firecracker_found
  changed_when: false
