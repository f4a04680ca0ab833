---
- name: List the targets for Prometheus
  ansible.builtin.template:
    src: targets.json.j2
    dest: "{{ coppice_targets_file }}"
    mode: "0644"
  delegate_to: localhost
  vars: {ansible_become: false}
  run_once: true # noqa: run-once[task]
