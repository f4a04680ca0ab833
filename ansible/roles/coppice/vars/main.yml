---
# These come from the inventory alone, so that they hold under --limit and while a host is down.
coppice_schedulers: "{{ groups.coppice_schedulers | default([]) | coppice_nodes(hostvars) }}"
coppice_workers: "{{ groups.coppice_workers | default([]) | coppice_nodes(hostvars) }}"
coppice_gateways: "{{ groups.coppice_gateways | default([]) | coppice_nodes(hostvars) }}"
coppice_balancers: "{{ groups.coppice_balancers | default([]) | coppice_nodes(hostvars) }}"
coppice_minios: "{{ groups.coppice_minio | default([]) | coppice_nodes(hostvars) }}"
coppice_own_stores: "{{ coppice_minios + groups.coppice_seaweedfs | default([]) | coppice_nodes(hostvars) }}"
coppice_self: "{{ [inventory_hostname] | coppice_nodes(hostvars) | first }}"

coppice_uses_store: "{{ 'coppice_schedulers' in group_names or 'coppice_workers' in group_names }}"
coppice_store_variables: >-
  {{ {'AWS_ACCESS_KEY_ID': coppice_store_access_key,
      'AWS_SECRET_ACCESS_KEY': coppice_store_secret_key,
      'AWS_REGION': coppice_store_region,
      'AWS_ENDPOINT_URL': coppice_store_endpoint,
      'AWS_ALLOW_HTTP': 'true' if coppice_store_endpoint.startswith('http://') else ''}
     | combine(coppice_store_environment) }}
coppice_fetch_algorithm: "{{ 'md5' if coppice_fetch.md5 | default('') else 'sha256' }}"
coppice_port_suffix: "{{ '' if coppice_https_port | int == 443 else ':' ~ coppice_https_port }}"
coppice_admin: /usr/local/sbin/coppice-admin
coppice_cache_dir_is_own: "{{ coppice_cache_dir is search('coppice[^/]*/?$') }}"
# Whether each key is left to its file, and not given as a variable.
coppice_cluster_key_is_file: "{{ 'coppice_cluster_key' not in hostvars[inventory_hostname] }}"
coppice_admin_key_is_file: "{{ 'coppice_admin_key' not in hostvars[inventory_hostname] }}"
coppice_unprivileged: "{{ lookup('ansible.builtin.file', role_path ~ '/../coppice/files/unprivileged.conf') }}"
