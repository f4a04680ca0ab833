---
# Ends every sandbox and removes Coppice from the hosts: -e confirm=uninstall
# The bucket stays, as does MinIO's data without -e purge_minio=true.
- name: Check the command line
  hosts: all
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Refuse to go on unasked
      ansible.builtin.fail:
        msg: This ends every sandbox, and deletes the nodes' data. To go ahead, add -e confirm=uninstall.
      when: confirm | default('') != 'uninstall'

- name: Uninstall
  hosts: coppice_schedulers:coppice_gateways:coppice_workers:coppice_balancers:coppice_minio
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles: [coppice]
  tasks:
    - name: Remove HAProxy
      ansible.builtin.import_role:
        name: coppice
        tasks_from: remove
      vars:
        coppice_remove: {service: haproxy, paths: []}
      when: "'coppice_balancers' in group_names"

    - name: Remove the node
      ansible.builtin.include_role:
        name: coppice_node
        tasks_from: remove
      loop: [gateway, worker, scheduler]
      loop_control: {loop_var: coppice_node_role}
      when: "'coppice_' ~ coppice_node_role ~ 's' in group_names"

    - name: Remove MinIO
      ansible.builtin.import_role:
        name: coppice
        tasks_from: remove
      vars:
        coppice_remove:
          service: minio
          paths: "{{ [coppice_data_root ~ '/coppice-minio'] if purge_minio | default(false) | bool else [] }}"
      when: "'coppice_minio' in group_names"
