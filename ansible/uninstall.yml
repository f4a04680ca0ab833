---
# Ends every sandbox and removes Coppice from the hosts: -e confirm=uninstall
# The bucket stays, unless it is ours and you add -e purge_seaweedfs=true or -e purge_minio=true.
# It first makes sure that restore.yml can undo it, unless -e keep_nothing=true.
- name: Check the command line
  hosts: all
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Refuse to go on unasked
      ansible.builtin.fail:
        msg: This ends every sandbox, and deletes the nodes' data. To go ahead, add -e confirm=uninstall.
      when: confirm | default('') != 'uninstall'

- name: Keep a way back
  hosts: "{{ '!all' if keep_nothing | default(false) | bool else 'coppice_schedulers' }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles: [coppice]
  tasks:
    - name: Read the scheduler's cluster key
      ansible.builtin.slurp:
        src: /etc/coppice/scheduler/cluster.key
      register: coppice_held
      failed_when: false
      no_log: true

    - name: Keep what a restore needs
      when: coppice_held.content is defined
      block:
        - name: Refuse to delete the only cluster key
          ansible.builtin.fail:
            msg: >-
              You have no copy of /etc/coppice/scheduler/cluster.key, and nothing in the bucket opens without it.
              Put it in {{ coppice_secrets_dir }}, or add -e keep_nothing=true.
          when: >-
            (coppice_cluster_key_is_file and (coppice_secrets_dir ~ '/cluster.key') is not exists)
            or coppice_cluster_key | coppice_plain | lower != coppice_held.content | b64decode | trim | lower

        - name: Take a last backup
          ansible.builtin.shell: |
            {{ coppice_admin }} cluster backup || { echo "To go on with no last backup, add -e keep_nothing=true." >&2; exit 1; }
          changed_when: true
          delegate_to: "{{ coppice_admin_host }}"
          run_once: true # noqa: run-once[task]

- name: Uninstall
  hosts: coppice_schedulers:coppice_gateways:coppice_workers:coppice_balancers:coppice_seaweedfs:coppice_minio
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

    - name: Remove SeaweedFS
      ansible.builtin.include_role:
        name: coppice
        tasks_from: remove
      loop:
        - {service: seaweedfs-proxy, paths: []}
        - service: seaweedfs
          paths: "{{ [coppice_data_root ~ '/coppice-seaweedfs'] if purge_seaweedfs | default(false) | bool else [] }}"
      loop_control: {loop_var: coppice_remove}
      when: "'coppice_seaweedfs' in group_names"

    - name: Remove MinIO
      ansible.builtin.import_role:
        name: coppice
        tasks_from: remove
      vars:
        coppice_remove:
          service: minio
          paths: "{{ [coppice_data_root ~ '/coppice-minio'] if purge_minio | default(false) | bool else [] }}"
      when: "'coppice_minio' in group_names"
