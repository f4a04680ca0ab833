---
# Within the folder, which may be a mount of its own.
- name: Move the scheduler's log aside
  ansible.builtin.shell:
    cmd: mv -T scheduler "aside-$(date -u +%Y%m%dT%H%M%SZ)"
    chdir: "{{ coppice_node_data }}"
    removes: "{{ coppice_node_data }}/scheduler"
