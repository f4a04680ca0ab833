---
- name: Make the account of the {{ coppice_account }}
  ansible.builtin.user:
    name: coppice-{{ coppice_account }}
    system: true
    home: /nonexistent
    create_home: false
    shell: /usr/sbin/nologin
  when: coppice_account != 'worker'

- name: Make the folder for settings
  ansible.builtin.file:
    path: /etc/coppice
    state: directory
    mode: "0755"

- name: Make the folder for the settings of the {{ coppice_account }}
  ansible.builtin.file:
    path: /etc/coppice/{{ coppice_account }}
    state: directory
    group: "{{ 'root' if coppice_account == 'worker' else 'coppice-' ~ coppice_account }}"
    mode: "0750"
