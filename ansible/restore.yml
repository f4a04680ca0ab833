---
# Puts the fleet back to a backup: -e confirm=restore [-e backup=ID | -e survivor=HOST]
# With `survivor`, the backup is first made from that scheduler's own log.
- name: Check the command line
  hosts: all
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Refuse to go on unasked
      ansible.builtin.fail:
        msg: A restore undoes all that happened after the backup. To go ahead, add -e confirm=restore.
      when: confirm | default('') != 'restore'

- name: Prepare
  ansible.builtin.import_playbook: prepare.yml
  vars: {coppice_preflight_needs_key: true}

- name: Restore the schedulers
  hosts: coppice_schedulers
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    coppice_node_role: scheduler
    coppice_errand: /usr/local/sbin/coppice-scheduler
    coppice_first: "{{ (coppice_schedulers | sort(attribute='name') | first).host }}"
  tasks:
    - name: Refuse a restore that is partial or ambiguous
      ansible.builtin.fail:
        msg: A restore takes every scheduler, and either a backup's id or a survivor that is one of them.
      when: >-
        ansible_play_hosts | length != groups.coppice_schedulers | length
        or (survivor is defined and (backup is defined or survivor not in groups.coppice_schedulers))

    - name: Configure the scheduler
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: configure

    - name: List the backups
      ansible.builtin.command: "{{ coppice_errand }} backups --json"
      register: coppice_backups
      changed_when: false
      when: inventory_hostname == coppice_first and survivor is not defined

    - name: Refuse a backup that is not there
      ansible.builtin.fail:
        msg: "The bucket has no such backup. It has: {{ coppice_ids | join(', ') or 'none' }}"
      vars:
        coppice_ids: "{{ coppice_backups.stdout | from_json | map(attribute='id') | list }}"
      when: coppice_backups is not skipped and (coppice_ids | length == 0 or (backup is defined and backup not in coppice_ids))

    - name: Stop the scheduler
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: stop

    - name: Make a backup from the survivor
      ansible.builtin.command: "{{ coppice_errand }} backup --json"
      register: coppice_salvaged
      changed_when: true
      when: inventory_hostname == survivor | default('')

    - name: Empty the scheduler
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: move_data_aside

    - name: Restore the backup
      ansible.builtin.command: "{{ coppice_errand }} restore {{ '--backup ' ~ coppice_chosen | quote if coppice_chosen else '' }}"
      vars:
        coppice_chosen: "{{ (hostvars[survivor].coppice_salvaged.stdout | from_json).id if survivor is defined else backup | default('') }}"
      register: coppice_restored
      changed_when: true
      when: inventory_hostname == coppice_first

    - name: Say what was restored
      ansible.builtin.debug:
        msg: "{{ coppice_restored.stdout_lines + coppice_restored.stderr_lines }}"
      when: inventory_hostname == coppice_first

- name: Stop the nodes that remember a later state
  hosts: coppice_gateways:coppice_workers
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Stop the node
      ansible.builtin.include_role:
        name: coppice_node
        tasks_from: stop
      loop: [gateway, worker]
      loop_control: {loop_var: coppice_node_role}

- name: Start the fleet
  ansible.builtin.import_playbook: roll.yml

- name: Say what is left
  hosts: coppice_gateways[0]
  gather_facts: false
  tasks:
    - name: Name the last steps
      ansible.builtin.debug:
        msg:
          - On {{ inventory_hostname }}, run `coppice-admin cluster verify`, and declare lost each worker that will not return.
          - Set again the secrets that changed after the backup.
          - Nothing is deleted from the bucket until you run `coppice-admin cluster collect --release`.
