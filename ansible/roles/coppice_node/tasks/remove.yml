---
- name: Stop the node
  ansible.builtin.import_tasks: stop.yml

- name: End what outlives the worker
  ansible.builtin.script: end-sandboxes.sh {{ coppice_node_data | quote }}
  register: coppice_node_ended
  changed_when: "'ended' in coppice_node_ended.stdout"
  when: coppice_node_role == 'worker' and coppice_node_installed.stat.exists

- name: Remove the unit that tunes the kernel
  ansible.builtin.include_role:
    name: coppice
    tasks_from: remove
  vars:
    coppice_remove: {service: tuning, paths: [/usr/local/sbin/coppice-tune]} # noqa: var-naming[no-role-prefix]
  when: coppice_node_role == 'worker'

- name: Remove the service
  ansible.builtin.include_role:
    name: coppice
    tasks_from: remove
  vars:
    coppice_remove: # noqa: var-naming[no-role-prefix]
      service: "{{ coppice_node_role }}"
      paths: "{{ [coppice_node_data] + coppice_node_also[coppice_node_role] }}"
    coppice_node_also:
      scheduler: [/usr/local/sbin/coppice-scheduler]
      gateway: ["{{ coppice_admin }}"]
      worker: "{{ ['/opt/coppice/firecracker', '/run/coppice'] + ([coppice_cache_dir] if coppice_cache_dir_is_own else []) }}"
