---
# Takes a backup of the schedulers now, in the bucket.
- name: Back up
  hosts: coppice_gateways[0]
  gather_facts: false
  roles: [coppice]
  tasks:
    - name: Take a backup
      ansible.builtin.command: "{{ coppice_admin }} cluster backup --json"
      register: coppice_backup
      changed_when: true
      become: true
      delegate_to: "{{ coppice_admin_host }}"

    - name: Name the backup
      ansible.builtin.debug:
        msg: Took the backup {{ (coppice_backup.stdout | from_json).id }}
