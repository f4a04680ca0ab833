---
- name: Check the inventory
  ansible.builtin.assert:
    that: item.holds
    fail_msg: "{{ item.otherwise }}"
    quiet: true
  loop_control: {label: "{{ item.about }}"}
  loop:
    - about: groups
      holds: "{{ [coppice_schedulers, coppice_workers, coppice_gateways] | map('length') | min > 0 }}"
      otherwise: The groups coppice_schedulers, coppice_workers and coppice_gateways each need a host.
    - about: names
      holds: >-
        {{ coppice_preflight_names | select('match', '[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$') | unique | length
           == coppice_preflight_names | length }}
      otherwise: Each host needs a name of its own, of up to 63 of a-z, 0-9 and inner hyphens. Set coppice_name.
    - about: release
      holds: "{{ coppice_release_archive | default('') | length > 0 }}"
      otherwise: Set coppice_release_archive to the path or URL of a release archive.
    - about: cache
      holds: "{{ coppice_cache_dir_is_own }}"
      otherwise: The last part of coppice_cache_dir must have coppice in it, since removing a worker deletes that folder.
    - about: bucket
      holds: "{{ coppice_store is match('s3://[^/]') and coppice_own_stores | length < 2 }}"
      otherwise: Set coppice_store to s3://BUCKET/PREFIX, or put one host in the group coppice_seaweedfs, or else in coppice_minio.
  vars:
    coppice_preflight_names: "{{ (coppice_schedulers + coppice_workers + coppice_gateways) | unique | map(attribute='name') | list }}"
  run_once: true # noqa: run-once[task]

- name: Check that no host was revoked
  ansible.builtin.import_tasks: revoked.yml

- name: Check the host
  coppice_host:
    address: "{{ coppice_self.address }}"
    may_be_public: "{{ coppice_address_may_be_public or coppice_preflight_only_balances }}"
    vmm: "{{ coppice_vmm if 'coppice_workers' in group_names else '' }}"
    free_gib: >-
      {{ {coppice_data_root ~ '/coppice-scheduler': coppice_preflight_free_gib.scheduler if 'coppice_schedulers' in group_names else 0,
          coppice_data_root ~ '/coppice-seaweedfs': coppice_preflight_free_gib.seaweedfs | default(5) if 'coppice_seaweedfs' in group_names else 0,
          coppice_data_root ~ '/coppice-worker': coppice_preflight_free_gib.worker if 'coppice_workers' in group_names else 0} }}
  vars:
    coppice_preflight_only_balances: >-
      {{ not coppice_uses_store and group_names | intersect(['coppice_gateways', 'coppice_seaweedfs', 'coppice_minio']) | length == 0 }}
  register: coppice_preflight_host

- name: Find or make the cluster key
  ansible.builtin.include_tasks: cluster_key.yml
  when: "'coppice_schedulers' in group_names"
