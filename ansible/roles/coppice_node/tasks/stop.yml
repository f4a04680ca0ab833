---
- name: Look for the unit of the {{ coppice_node_role }}
  ansible.builtin.stat:
    path: /etc/systemd/system/{{ coppice_node_unit }}.service
  register: coppice_node_installed

- name: Stop the {{ coppice_node_role }}
  ansible.builtin.systemd:
    name: "{{ coppice_node_unit }}"
    state: stopped
    enabled: false
  when: coppice_node_installed.stat.exists
