---
# Asked first, so that a host which has them all needs no mirror.
- name: Look for {{ coppice_packages | join(', ') }}
  ansible.builtin.command: dpkg-query --show --showformat=${db:Status-Status}, {{ coppice_packages | join(' ') }}
  register: coppice_packages_found
  changed_when: false
  failed_when: false

- name: Install {{ coppice_packages | join(', ') }}
  ansible.builtin.apt:
    name: "{{ coppice_packages }}"
    install_recommends: false
    update_cache: true
    lock_timeout: 300
    policy_rc_d: 101
  when: coppice_packages_found.stdout | default('') != 'installed,' * coppice_packages | length
