---
# `coppice_node_role` is scheduler, worker or gateway.
coppice_node_unit: coppice-{{ coppice_node_role }}
coppice_node_user: "{{ 'root' if coppice_node_role == 'worker' else coppice_node_unit }}"
coppice_node_etc: /etc/coppice/{{ coppice_node_role }}
coppice_node_data: "{{ coppice_data_root }}/{{ coppice_node_unit }}"
coppice_node_endpoints: "{{ coppice_schedulers | map(attribute='address') | map('regex_replace', '$', ':' ~ coppice_ports.scheduler) | list }}"

coppice_node_shared:
  name: "{{ coppice_self.name }}"
  listen: "{{ coppice_self.address }}:{{ coppice_ports[coppice_node_role] }}"
  metrics_listen: "{{ coppice_self.address }}:{{ coppice_metrics_ports[coppice_node_role] }}"
  data_dir: "{{ coppice_node_data }}"
  log_format: json
coppice_node_scheduler:
  cluster_key_file: cluster.key
  store: "{{ coppice_store }}"
  founders: "{{ dict(coppice_schedulers | map(attribute='name') | zip(coppice_node_endpoints)) }}"
  fleet_range: "{{ coppice_node_fleet_range }}"
coppice_node_gateway:
  schedulers: "{{ coppice_node_endpoints }}"
  join_token_file: join.token
coppice_node_worker:
  schedulers: "{{ coppice_node_endpoints }}"
  join_token_file: join.token
  store: "{{ coppice_store }}"
  vmm: "{{ coppice_vmm }}"
  vmm_dirs: "{{ coppice_firecracker_dirs | default([]) }}"
  cache_dir: "{{ coppice_cache_dir }}"
  fleet_range: "{{ coppice_node_fleet_range }}"
# Workers and schedulers learn of each other, and of no other host.
coppice_node_fleet_range: >-
  {{ (coppice_node_others | map(attribute='address') | list + coppice_node_others | map(attribute='ssh') | list)
     | select('match', '[0-9]+([.][0-9]+){3}$') | unique | sort | map('regex_replace', '$', '/32') | list }}
# Webhooks obey the workers' address rules. `upstream_ca` is left out, since its file may be only on their hosts.
coppice_node_address_rule_keys: [open_range, fleet_range, resolver, internal_zone, upstream_proxy, no_proxy, proxy_blocks_private]
coppice_node_address_rules: "{{ coppice_worker_settings | dict2items | selectattr('key', 'in', coppice_node_address_rule_keys) | items2dict }}"
coppice_node_others: "{{ coppice_gateways + coppice_balancers + coppice_own_stores }}"
# A line for each release of the VMM, with the release of Coppice that drives it.
coppice_node_to_check: >-
  {{ (coppice_node_settings.vmm_dirs or [coppice_node_settings.vmm]) | map('regex_replace', '^', coppice_release_program ~ ' ') | list }}

coppice_node_settings: >-
  {{ coppice_node_shared | combine(
       lookup('ansible.builtin.vars', 'coppice_node_' ~ coppice_node_role),
       {'port_domain': 'https://' ~ coppice_port_domain ~ coppice_port_suffix} if coppice_node_role == 'gateway' and coppice_port_domain else {},
       {'allowed_origin': coppice_allowed_origins} if coppice_node_role == 'gateway' and coppice_allowed_origins else {},
       coppice_node_address_rules if coppice_node_role == 'scheduler' else {},
       {'registry_auth': 'registry-auth.json'} if coppice_node_role == 'worker' and coppice_registry_auth | length > 0 else {},
       coppice_settings,
       lookup('ansible.builtin.vars', 'coppice_' ~ coppice_node_role ~ '_settings')) }}
