---
- name: Refuse a run that names no host of {{ coppice_target_group }}
  ansible.builtin.fail:
    msg: Name one host of the group {{ coppice_target_group }} with -e node=HOST.
  when: node | default('') not in groups[coppice_target_group] | default([])
