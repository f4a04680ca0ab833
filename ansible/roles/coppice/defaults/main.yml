---
# What all roles share. docs/ansible.md describes each.
coppice_secrets_dir: "{{ inventory_dir }}/secrets"
coppice_cluster_key: "{{ lookup('ansible.builtin.file', coppice_secrets_dir ~ '/cluster.key') }}"
coppice_admin_key: "{{ lookup('ansible.builtin.file', coppice_secrets_dir ~ '/admin.key') }}"

coppice_store: "{{ 's3://coppice/fleet' if coppice_own_stores else '' }}"
coppice_store_endpoint: >-
  {{ 'http://%s:%s' % (coppice_own_stores[0].address, coppice_minio_port if coppice_minios else coppice_seaweedfs_port)
     if coppice_own_stores else '' }}
coppice_store_region: us-east-1
coppice_store_access_key: "{{ coppice_minio_user if coppice_minios else coppice_seaweedfs_user if coppice_own_stores else '' }}"
coppice_store_secret_key: "{{ coppice_minio_password if coppice_minios else coppice_seaweedfs_password if coppice_own_stores else '' }}"
coppice_store_environment: {}

coppice_seaweedfs_port: 9000
coppice_seaweedfs_user: coppice
coppice_seaweedfs_password: "{{ lookup('ansible.builtin.file', coppice_secrets_dir ~ '/seaweedfs.key') }}"

coppice_minio_port: 9000
coppice_minio_user: coppice
coppice_minio_password: "{{ lookup('ansible.builtin.file', coppice_secrets_dir ~ '/minio.key') }}"

coppice_domain: "{{ coppice_balancers[0].ssh if coppice_balancers else '' }}"
coppice_port_domain: ""
coppice_https_port: 443

coppice_address_may_be_public: false
coppice_vmm: firecracker
coppice_data_root: /var/lib
coppice_cache_dir: /var/cache/coppice
coppice_ports: {scheduler: 7870, worker: 7871, gateway: 7878}
coppice_metrics_ports: {scheduler: 9870, worker: 9871, gateway: 9878}
coppice_settings: {}
coppice_scheduler_settings: {}
coppice_worker_settings: {}
coppice_gateway_settings: {}
coppice_environment: {}
coppice_registry_auth: {}
coppice_allowed_origins: []
coppice_ready_timeout_s: 120
coppice_targets_file: "{{ inventory_dir }}/prometheus-targets.json"

# Where admin commands run, and where join tokens are signed. The host being replaced comes last.
coppice_admin_host: "{{ (groups.coppice_gateways | reject('eq', node | default('')) | list + groups.coppice_gateways) | first }}"
coppice_signing_host: "{{ groups.coppice_schedulers | first }}"
