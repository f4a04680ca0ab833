---
- name: Make the folder for SeaweedFS
  ansible.builtin.file:
    path: "{{ coppice_seaweedfs_root }}"
    state: directory
    mode: "0755"

- name: Read the published checksum of SeaweedFS
  ansible.builtin.set_fact:
    coppice_seaweedfs_md5: >-
      {{ lookup('ansible.builtin.url' if '://' in coppice_seaweedfs_source else 'ansible.builtin.file',
                coppice_seaweedfs_source ~ '.md5') | regex_search('[0-9a-fA-F]{32}') }}
  when: not coppice_seaweedfs_sha256

- name: Refuse an archive that cannot be verified
  ansible.builtin.fail:
    msg: "{{ coppice_seaweedfs_source }}.md5 holds no checksum. Mend it, or set coppice_seaweedfs_sha256."
  when: not coppice_seaweedfs_sha256 and not coppice_seaweedfs_md5

- name: Fetch SeaweedFS
  ansible.builtin.include_role:
    name: coppice
    tasks_from: fetch
  vars:
    coppice_fetch: # noqa: var-naming[no-role-prefix]
      source: "{{ coppice_seaweedfs_source }}"
      sha256: "{{ coppice_seaweedfs_sha256 }}"
      md5: "{{ '' if coppice_seaweedfs_sha256 else coppice_seaweedfs_md5 }}"
      dest: "{{ coppice_seaweedfs_root }}/archive"

- name: Unpack SeaweedFS
  ansible.builtin.shell:
    chdir: "{{ coppice_seaweedfs_root }}"
    creates: "{{ coppice_seaweedfs_program }}"
    cmd: |
      set -e
      tar -xOf archive weed >partial
      chmod 755 partial
      ./partial version
      sync partial
      mv partial {{ coppice_seaweedfs_program | quote }}
      rm archive
