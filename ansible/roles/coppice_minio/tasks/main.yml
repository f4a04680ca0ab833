---
- name: Generate MinIO's password
  ansible.builtin.include_role:
    name: coppice
    tasks_from: generate
  vars: {coppice_generate: minio.key}
  when: "'coppice_minio_password' not in hostvars[inventory_hostname] and (coppice_secrets_dir ~ '/minio.key') is not exists"

- name: Look for MinIO
  ansible.builtin.stat:
    path: "{{ coppice_minio_installed }}"
    get_checksum: false
  register: coppice_minio_present

- name: Install MinIO
  when: not coppice_minio_present.stat.exists
  block:
    - name: Refuse to go on without a copy of MinIO
      ansible.builtin.fail:
        msg: >-
          This host has no MinIO, there is none at {{ coppice_minio_source }}, and its makers no longer offer it.
          For a new fleet, use the group coppice_seaweedfs in place of coppice_minio. Otherwise set coppice_minio_program to a copy.
      when: "'://' not in coppice_minio_source and coppice_minio_source is not exists"

    - name: Make the folder for MinIO
      ansible.builtin.file:
        path: /opt/coppice/minio
        state: directory
        mode: "0755"

    - name: Fetch MinIO
      ansible.builtin.include_role:
        name: coppice
        tasks_from: fetch
      vars:
        coppice_fetch:
          source: "{{ coppice_minio_source }}"
          sha256: "{{ coppice_minio_sha256 }}"
          dest: "{{ coppice_minio_installed }}"

- name: Make the account
  ansible.builtin.import_role:
    name: coppice
    tasks_from: account
  vars: {coppice_account: minio}

# On a single drive, a bucket is a folder.
- name: Make the bucket
  ansible.builtin.file:
    path: "{{ coppice_minio_data }}{{ item }}"
    state: directory
    owner: coppice-minio
    group: coppice-minio
    mode: "0700"
  loop: ["", "/{{ coppice_store | urlsplit('netloc') }}"]

- name: Write MinIO's credentials
  ansible.builtin.copy:
    content: "{{ {'MINIO_ROOT_USER': coppice_minio_user, 'MINIO_ROOT_PASSWORD': coppice_minio_password} | coppice_variables }}"
    dest: /etc/coppice/minio/environment
    mode: "0600"
  register: coppice_minio_credentials
  no_log: true

- name: Write MinIO's unit
  ansible.builtin.template:
    src: minio.service.j2
    dest: /etc/systemd/system/coppice-minio.service
    mode: "0644"
  register: coppice_minio_service

- name: Run MinIO
  ansible.builtin.systemd:
    name: coppice-minio
    enabled: true
    daemon_reload: "{{ coppice_minio_service is changed }}"
    state: "{{ 'restarted' if coppice_minio_service is changed or coppice_minio_credentials is changed else 'started' }}"

- name: Wait for MinIO
  ansible.builtin.uri:
    url: http://{{ coppice_self.address }}:{{ coppice_minio_port }}/minio/health/cluster
    use_proxy: false
  register: coppice_minio_answer
  until: coppice_minio_answer is succeeded
  retries: 60
  delay: 1
