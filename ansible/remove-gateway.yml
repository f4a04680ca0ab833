---
# Revokes a gateway and uninstalls it: -e node=HOST
- name: Check the command line
  hosts: localhost
  gather_facts: false
  vars: {coppice_target_group: coppice_gateways}
  tasks:
    - name: Check that a host is named
      ansible.builtin.import_role:
        name: coppice
        tasks_from: require_target

    - name: Refuse to remove the last gateway
      ansible.builtin.fail:
        msg: The fleet would have no API. Add another gateway first, or use uninstall.yml.
      when: groups.coppice_gateways | length < 2

- name: Remove the gateway
  hosts: "{{ node | default([]) }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars: {coppice_node_role: gateway}
  roles: [coppice]
  tasks:
    # This comes first, so that it is done even if the host cannot be reached.
    - name: Revoke its certificate and join tokens
      ansible.builtin.command: "{{ coppice_admin }} cluster revoke gateway {{ coppice_self.name }}"
      changed_when: true
      delegate_to: "{{ coppice_admin_host }}"

    - name: Uninstall it
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: remove
