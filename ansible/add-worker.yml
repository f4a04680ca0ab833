---
# Installs one worker of the inventory, and touches no other node: -e node=HOST
- name: Check the command line
  hosts: localhost
  gather_facts: false
  vars: {coppice_target_group: coppice_workers}
  tasks:
    - name: Check that a host is named
      ansible.builtin.import_role:
        name: coppice
        tasks_from: require_target

- name: Add the worker
  hosts: "{{ node | default([]) }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars: {coppice_node_role: worker}
  roles: [coppice_preflight, coppice_release]
  tasks:
    - name: Try the bucket
      ansible.builtin.import_role:
        name: coppice_preflight
        tasks_from: bucket

    - name: Prepare the host
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: host_sandboxes

    - name: Tune the kernel
      ansible.builtin.import_role:
        name: coppice_tuning
      when: coppice_tuning_wanted | bool

    - name: Install Firecracker
      ansible.builtin.import_role:
        name: coppice_firecracker
      when: coppice_firecracker_wanted | bool

    - name: Start the worker
      ansible.builtin.import_role:
        name: coppice_node

    - name: Activate the release
      ansible.builtin.import_role:
        name: coppice_release
        tasks_from: activate

    - name: List the targets
      ansible.builtin.import_role:
        name: coppice
        tasks_from: targets
