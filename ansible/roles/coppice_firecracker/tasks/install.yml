---
- name: Make the folder for Firecracker
  ansible.builtin.file:
    path: "{{ coppice_firecracker_root }}"
    state: directory
    mode: "0755"

- name: Find the checksum of Firecracker's archive
  ansible.builtin.set_fact:
    coppice_firecracker_checksum: >-
      {{ coppice_firecracker_release.sha256 | default('')
         or lookup('ansible.builtin.url' if '://' in coppice_firecracker_source else 'ansible.builtin.file',
                   coppice_firecracker_source ~ '.sha256.txt') | regex_search('[0-9a-fA-F]{64}') }}

- name: Refuse an archive that cannot be verified
  ansible.builtin.fail:
    msg: "{{ coppice_firecracker_source }}.sha256.txt holds no SHA-256. Mend it, or set coppice_firecracker_sha256."
  when: not coppice_firecracker_checksum

- name: Fetch Firecracker
  ansible.builtin.include_role:
    name: coppice
    tasks_from: fetch
  vars:
    coppice_fetch: # noqa: var-naming[no-role-prefix]
      source: "{{ coppice_firecracker_source }}"
      sha256: "{{ coppice_firecracker_checksum }}"
      dest: "{{ coppice_firecracker_root }}/archive"

- name: Unpack Firecracker {{ coppice_firecracker_release.version }}
  ansible.builtin.shell:
    chdir: "{{ coppice_firecracker_root }}"
    creates: "{{ coppice_firecracker_root }}/{{ coppice_firecracker_release.version }}"
    cmd: |
      set -e
      version={{ coppice_firecracker_release.version | quote }}
      rm -rf partial
      mkdir -m 755 partial
      for program in firecracker jailer; do
        tar -xOf archive "release-v$version-x86_64/$program-v$version-x86_64" >"partial/$program"
        chmod 755 "partial/$program"
      done
      partial/firecracker --snapshot-version
      sync -f partial
      mv -T partial "$version"
      rm archive

- name: List what the worker has now
  ansible.builtin.import_tasks: survey.yml
