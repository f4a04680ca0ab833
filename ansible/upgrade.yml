---
# Rolls out the release and the Firecracker that the inventory names, if the fleet is healthy.
- name: See that every node is ready
  hosts: coppice_schedulers:coppice_gateways:coppice_workers
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles: [coppice]
  tasks:
    - name: Ask the node
      coppice_probe:
        role: "{{ item }}"
        wait_s: 15
        require: true
      loop: [scheduler, gateway, worker]
      when: "'coppice_' ~ item ~ 's' in group_names"

- name: Prepare
  ansible.builtin.import_playbook: prepare.yml

- name: Back up
  ansible.builtin.import_playbook: backup.yml

- name: Roll
  ansible.builtin.import_playbook: roll.yml
