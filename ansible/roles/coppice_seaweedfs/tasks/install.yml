---
- name: Make the folder for SeaweedFS
  ansible.builtin.file:
    path: "{{ coppice_seaweedfs_root }}"
    state: directory
    mode: "0755"

- name: Fetch SeaweedFS
  ansible.builtin.include_role:
    name: coppice
    tasks_from: fetch
  vars:
    coppice_fetch: # noqa: var-naming[no-role-prefix]
      source: "{{ coppice_seaweedfs_source }}"
      sha256: "{{ coppice_seaweedfs_sha256 }}"
      dest: "{{ coppice_seaweedfs_root }}/package"

- name: Unpack SeaweedFS
  ansible.builtin.shell:
    chdir: "{{ coppice_seaweedfs_root }}"
    creates: "{{ coppice_seaweedfs_program }}"
    executable: /bin/bash
    cmd: |
      set -e -o pipefail
      unzip -p package 'pkg-*.tar.zst' | tar --zstd -xO bin/weed >partial
      chmod 755 partial
      ./partial version
      sync partial
      mv partial {{ coppice_seaweedfs_program | quote }}
      rm package
