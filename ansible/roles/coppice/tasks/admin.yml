---
# Gives each gateway's host `coppice-admin`. A gateway can already do all that the key can.
- name: Make the first admin key
  when: coppice_admin_key_is_file and (coppice_secrets_dir ~ '/admin.key') is not exists
  run_once: true # noqa: run-once[task]
  no_log: true
  block:
    - name: Ask the schedulers for an admin key
      ansible.builtin.command: /usr/local/sbin/coppice-scheduler admin-key
      register: coppice_new_admin_key
      changed_when: true
      delegate_to: "{{ coppice_signing_host }}"

    - name: Make the folder for secrets
      ansible.builtin.file:
        path: "{{ coppice_secrets_dir }}"
        state: directory
        mode: "0700"
      delegate_to: localhost
      vars: {ansible_become: false}

    - name: Keep the admin key
      ansible.builtin.copy:
        content: "{{ coppice_new_admin_key.stdout }}\n"
        dest: "{{ coppice_secrets_dir }}/admin.key"
        mode: "0600"
      delegate_to: localhost
      vars: {ansible_become: false}

- name: Write coppice-admin
  ansible.builtin.template:
    src: coppice-admin.j2
    dest: "{{ coppice_admin }}"
    mode: "0700"
  no_log: true

- name: Try the admin key
  ansible.builtin.command: "{{ coppice_admin }} cluster member ls"
  register: coppice_tried
  changed_when: false
  failed_when: false
  # A new key takes a moment to reach every gateway.
  until: coppice_tried.rc == 0
  retries: 5
  delay: 1

- name: Refuse an admin key that does not work
  ansible.builtin.fail:
    msg: >-
      {{ coppice_tried.stderr }}.
      To have a new admin key made, delete {{ coppice_secrets_dir }}/admin.key, leave coppice_admin_key unset, and run install.yml.
  when: coppice_tried.rc | default(0) != 0
