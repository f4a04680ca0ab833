---
- name: Ask which formats snapshots need
  ansible.builtin.command: "{{ coppice_admin }} cluster classes --json"
  register: coppice_firecracker_classes
  changed_when: false
  delegate_to: "{{ coppice_admin_host }}"
  run_once: true # noqa: run-once[task]

- name: List what the worker has
  ansible.builtin.import_tasks: survey.yml
