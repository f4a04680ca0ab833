---
# Installs a fleet, or rolls a change of the inventory out to one.
- name: Prepare
  ansible.builtin.import_playbook: prepare.yml

- name: Roll
  ansible.builtin.import_playbook: roll.yml
