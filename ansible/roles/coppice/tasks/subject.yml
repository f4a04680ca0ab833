---
- name: Refuse a run that names no host of {{ coppice_subject_group }}
  ansible.builtin.fail:
    msg: Name one host of the group {{ coppice_subject_group }} with -e node=HOST.
  when: node | default('') not in groups[coppice_subject_group] | default([])
