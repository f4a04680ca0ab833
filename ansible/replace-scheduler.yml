---
# Makes a scheduler of the inventory a member, with an empty log: -e node=HOST [-e old=NAME]
# `old` is a member under another name that it takes over from.
- name: Check the command line
  hosts: localhost
  gather_facts: false
  vars: {coppice_target_group: coppice_schedulers}
  tasks:
    - name: Check that a host is named
      ansible.builtin.import_role:
        name: coppice
        tasks_from: require_target

- name: Replace the scheduler
  hosts: "{{ node | default([]) }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars: {coppice_node_role: scheduler, coppice_node_joins: true, coppice_preflight_needs_key: true}
  roles: [coppice_preflight, coppice_release]
  tasks:
    - name: See that the group has a leader
      ansible.builtin.command: "{{ coppice_admin }} cluster status --json"
      register: coppice_cluster
      changed_when: false
      delegate_to: "{{ coppice_admin_host }}"

    - name: Refuse to replace what cannot be
      ansible.builtin.fail:
        msg: The members are {{ coppice_members | join(', ') }}. `old` must be another of them, and a member is emptied only in a group of three or more.
      vars:
        coppice_members: "{{ (coppice_cluster.stdout | from_json).members | map(attribute='name') | list }}"
      when: >-
        (old is defined and (old not in coppice_members or old == coppice_self.name))
        or (coppice_self.name in coppice_members and coppice_members | length < 3)

    - name: See whether it serves
      coppice_probe:
        role: scheduler
      register: coppice_replaced

    - name: See that the group can do without it
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: quorum
      when: coppice_replaced.ready

    - name: Try the bucket
      ansible.builtin.import_role:
        name: coppice_preflight
        tasks_from: bucket

    - name: Stop it
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: stop

    - name: Configure it
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: configure

    - name: Empty it
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: move_data_aside

    - name: Start it, and add it
      ansible.builtin.import_role:
        name: coppice_node

    - name: Remove the old member
      ansible.builtin.command: "{{ coppice_admin }} cluster member rm {{ old | quote }}"
      changed_when: true
      delegate_to: "{{ coppice_admin_host }}"
      when: old is defined

- name: Tell the other nodes of it
  ansible.builtin.import_playbook: install.yml
