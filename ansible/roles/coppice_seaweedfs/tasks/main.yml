---
- name: Look for MinIO's data
  ansible.builtin.stat:
    path: "{{ coppice_data_root }}/coppice-minio/.minio.sys"
  register: coppice_seaweedfs_minio_data

- name: Refuse to put an empty bucket in place of MinIO's
  ansible.builtin.fail:
    msg: >-
      This host has MinIO's data in {{ coppice_data_root }}/coppice-minio, which SeaweedFS cannot read.
      Keep the host in the group coppice_minio, or move that directory away if no fleet needs it.
  when: coppice_seaweedfs_minio_data.stat.exists

- name: Generate the password of SeaweedFS
  ansible.builtin.include_role:
    name: coppice
    tasks_from: generate
  vars: {coppice_generate: seaweedfs.key}
  when: "'coppice_seaweedfs_password' not in hostvars[inventory_hostname] and (coppice_secrets_dir ~ '/seaweedfs.key') is not exists"

- name: Refuse credentials that would leave the bucket open
  ansible.builtin.fail:
    msg: SeaweedFS needs a coppice_seaweedfs_user, and a coppice_seaweedfs_password of at least 8 characters.
  when: coppice_seaweedfs_user | trim | length == 0 or coppice_seaweedfs_password | trim | length < 8

- name: Install chattr
  ansible.builtin.include_role:
    name: coppice
    tasks_from: packages
  vars: {coppice_packages: [e2fsprogs]}

- name: Look for SeaweedFS
  ansible.builtin.stat:
    path: "{{ coppice_seaweedfs_program }}"
    get_checksum: false
  register: coppice_seaweedfs_present

- name: Install SeaweedFS
  ansible.builtin.include_tasks: install.yml
  when: not coppice_seaweedfs_present.stat.exists

- name: Install the script that repairs indexes
  ansible.builtin.copy:
    src: repair-indexes.sh
    dest: "{{ coppice_seaweedfs_root }}/repair-indexes.sh"
    mode: "0755"

- name: Make the account
  ansible.builtin.import_role:
    name: coppice
    tasks_from: account
  vars: {coppice_account: seaweedfs}

# Data that an uninstall kept may belong to an account with another number.
- name: Make the data directory
  ansible.builtin.shell: |
    set -e
    dir={{ coppice_seaweedfs_data | quote }}
    mkdir -p "$dir"
    if [ "$(stat -Lc %U "$dir")" != coppice-seaweedfs ]; then
      chmod 700 "$dir"
      chown -RHv coppice-seaweedfs: "$dir"
    fi
  register: coppice_seaweedfs_directory
  changed_when: coppice_seaweedfs_directory.stdout != ''

# SeaweedFS acknowledges an S3 write before it syncs the data, the index or the filer's database, and
# has no setting that changes this. So the filesystem must do it.
- name: Make every write synchronous
  ansible.builtin.script: sync-writes.sh {{ coppice_seaweedfs_data | quote }}
  register: coppice_seaweedfs_synced
  changed_when: coppice_seaweedfs_synced.stdout is search('set the attribute')
  failed_when: false
  when: not coppice_seaweedfs_filesystem_syncs | bool

- name: Refuse a filesystem that could lose acknowledged writes
  ansible.builtin.fail:
    msg: >-
      Files in {{ coppice_seaweedfs_data }} do not inherit `chattr +S`, so a power cut could lose snapshots. Put it on ext4 or XFS.
      If the filesystem already syncs every write, as ZFS does with sync=always, set coppice_seaweedfs_filesystem_syncs.
  when: coppice_seaweedfs_synced.rc | default(0) != 0

# These make an administrator, whose first write creates the bucket. The preflight check makes that write.
- name: Write the credentials of SeaweedFS
  ansible.builtin.copy:
    content: "{{ {'AWS_ACCESS_KEY_ID': coppice_seaweedfs_user, 'AWS_SECRET_ACCESS_KEY': coppice_seaweedfs_password} | coppice_variables }}"
    dest: /etc/coppice/seaweedfs/environment
    mode: "0600"
  register: coppice_seaweedfs_credentials
  no_log: true

- name: Write the units of SeaweedFS
  ansible.builtin.template:
    src: "{{ item }}.j2"
    dest: /etc/systemd/system/coppice-{{ item }}
    mode: "0644"
  loop: [seaweedfs.service, seaweedfs-proxy.socket, seaweedfs-proxy.service]
  register: coppice_seaweedfs_units

- name: Run SeaweedFS
  ansible.builtin.systemd:
    name: coppice-seaweedfs.service
    enabled: true
    daemon_reload: "{{ coppice_seaweedfs_units is changed }}"
    state: "{{ 'restarted' if coppice_seaweedfs_units is changed or coppice_seaweedfs_credentials is changed else 'started' }}"
  register: coppice_seaweedfs_run

# A restart of the socket restarts its proxy too.
- name: Open the S3 port
  ansible.builtin.systemd:
    name: coppice-seaweedfs-proxy.socket
    state: "{{ 'restarted' if coppice_seaweedfs_units is changed else 'started' }}"

- name: Run the proxy of the S3 port
  ansible.builtin.systemd:
    name: coppice-seaweedfs-proxy.service
    enabled: true
    state: started

- name: Wait until SeaweedFS refuses a request that has no key
  ansible.builtin.uri:
    url: http://{{ coppice_self.address }}:{{ coppice_seaweedfs_port }}/{{ coppice_store | urlsplit('netloc') }}
    status_code: 403
    use_proxy: false
  register: coppice_seaweedfs_answer
  until: coppice_seaweedfs_answer is succeeded
  retries: 60
  delay: 1

# Its master refuses writes for a fixed time after it starts, and the S3 port does not show that.
- name: Wait until SeaweedFS takes writes # noqa: no-handler
  ansible.builtin.wait_for:
    timeout: 14
  when: coppice_seaweedfs_run is changed
