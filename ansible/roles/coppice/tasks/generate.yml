---
- name: Make the folder for secrets
  ansible.builtin.file:
    path: "{{ coppice_secrets_dir }}"
    state: directory
    mode: "0700"
  delegate_to: localhost
  vars: {ansible_become: false}

- name: Generate {{ coppice_generate }}
  ansible.builtin.copy:
    content: "{{ lookup('ansible.builtin.password', '/dev/null', chars=['0123456789abcdef'], length=64) }}\n"
    dest: "{{ coppice_secrets_dir }}/{{ coppice_generate }}"
    force: false
    mode: "0600"
  delegate_to: localhost
  vars: {ansible_become: false}
  throttle: 1
  no_log: true
