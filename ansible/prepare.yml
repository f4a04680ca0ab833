---
# Checks the hosts and the bucket, and unpacks the release. It touches no running node.
- name: Check the hosts
  hosts: coppice_schedulers:coppice_gateways:coppice_workers:coppice_balancers:coppice_seaweedfs:coppice_minio
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles: [coppice_preflight]

- name: Run SeaweedFS
  hosts: coppice_seaweedfs
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles: [coppice_seaweedfs]

- name: Run MinIO
  hosts: coppice_minio
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles: [coppice_minio]

- name: Unpack the release and try the bucket
  hosts: coppice_schedulers:coppice_gateways:coppice_workers
  become: true
  gather_facts: false
  any_errors_fatal: true
  roles: [coppice_release]
  tasks:
    - name: Try the bucket
      ansible.builtin.import_role:
        name: coppice_preflight
        tasks_from: bucket
      when: coppice_uses_store
