---
# Moves a worker's sandboxes to the others, retires its name and uninstalls it: -e node=HOST
- name: Check the command line
  hosts: localhost
  gather_facts: false
  vars: {coppice_target_group: coppice_workers}
  tasks:
    - name: Check that a host is named
      ansible.builtin.import_role:
        name: coppice
        tasks_from: require_target

- name: Remove the worker
  hosts: "{{ node | default([]) }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars: {coppice_node_role: worker}
  roles: [coppice]
  tasks:
    - name: Look the worker up
      ansible.builtin.command: "{{ coppice_admin }} cluster status --json"
      register: coppice_cluster
      changed_when: false
      delegate_to: "{{ coppice_admin_host }}"

    - name: Take the worker out of the fleet
      when: >-
        (coppice_cluster.stdout | from_json).workers | selectattr('name', 'eq', coppice_self.name)
        | rejectattr('state', 'eq', 'lost') | list | length > 0
      block:
        - name: Drain it, and stop if a sandbox is stuck
          ansible.builtin.command: "{{ coppice_admin }} cluster drain {{ coppice_self.name }}"
          changed_when: true
          delegate_to: "{{ coppice_admin_host }}"

        - name: Stop it
          ansible.builtin.import_role:
            name: coppice_node
            tasks_from: stop

        - name: Retire its name
          ansible.builtin.command: "{{ coppice_admin }} cluster declare-lost {{ coppice_self.name }}"
          changed_when: true
          delegate_to: "{{ coppice_admin_host }}"

    # Even a worker that never joined may hold a certificate or a token.
    - name: Revoke its certificate and join tokens
      ansible.builtin.command: "{{ coppice_admin }} cluster revoke worker {{ coppice_self.name }}"
      changed_when: true
      delegate_to: "{{ coppice_admin_host }}"

    - name: Uninstall it
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: remove
