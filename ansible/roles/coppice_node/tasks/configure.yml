---
- name: See that no proxy's password would be in a file that all can read
  ansible.builtin.assert:
    that: "'@' not in coppice_node_settings.upstream_proxy | default('')"
    fail_msg: Give a proxy's URL that has a login as COPPICE_UPSTREAM_PROXY in coppice_environment.
    quiet: true

- name: Make the account
  ansible.builtin.import_role:
    name: coppice
    tasks_from: account
  vars: {coppice_account: "{{ coppice_node_role }}"}

- name: Make the data directory of the {{ coppice_node_role }}
  ansible.builtin.file:
    path: "{{ coppice_node_data }}"
    state: directory
    owner: "{{ coppice_node_user }}"
    group: "{{ coppice_node_user }}"
    mode: "0711"

# The check below reads this file. A running worker reads it at each pull, so a change needs no restart.
- name: Write the worker's logins to registries
  ansible.builtin.copy:
    content: "{{ coppice_registry_auth | to_json if coppice_registry_auth is mapping else coppice_registry_auth }}\n"
    dest: "{{ coppice_node_etc }}/registry-auth.json"
    mode: "0600"
  no_log: true
  when: coppice_node_role == 'worker' and coppice_registry_auth | length > 0

- name: See that the worker can save and restore a sandbox
  ansible.builtin.include_tasks: check.yml
  when: coppice_node_role == 'worker' and coppice_node_check | bool

- name: Write the settings of the {{ coppice_node_role }}
  ansible.builtin.template:
    src: config.toml.j2
    dest: "{{ coppice_node_etc }}/config.toml"
    mode: "0644"
  register: coppice_node_config

- name: Write the unit of the {{ coppice_node_role }}
  ansible.builtin.template:
    src: node.service.j2
    dest: /etc/systemd/system/{{ coppice_node_unit }}.service
    mode: "0644"
  register: coppice_node_service

- name: Write the environment of the {{ coppice_node_role }}
  ansible.builtin.template:
    src: environment.j2
    dest: "{{ coppice_node_etc }}/environment"
    mode: "0600"
  no_log: true

- name: Remove the worker's logins to registries
  ansible.builtin.file:
    path: "{{ coppice_node_etc }}/registry-auth.json"
    state: absent
  when: coppice_node_role == 'worker' and coppice_registry_auth | length == 0

- name: Write the cluster key
  ansible.builtin.copy:
    content: "{{ coppice_cluster_key | coppice_plain | lower }}\n"
    dest: "{{ coppice_node_etc }}/cluster.key"
    group: "{{ coppice_node_user }}"
    mode: "0640"
  no_log: true
  when: coppice_node_role == 'scheduler'

- name: Write coppice-scheduler
  ansible.builtin.template:
    src: coppice-scheduler.j2
    dest: /usr/local/sbin/coppice-scheduler
    mode: "0700"
  when: coppice_node_role == 'scheduler'
