---
# Each release has a folder of its own and each unit names one, so unpacking touches no running node.
- name: Name the release
  ansible.builtin.set_fact:
    coppice_release_program: /opt/coppice/releases/{{ coppice_release_sha256[:16] | lower }}/coppice

- name: Look for the release
  ansible.builtin.stat:
    path: "{{ coppice_release_program }}"
    get_checksum: false
  register: coppice_release_present

- name: Install the release
  when: not coppice_release_present.stat.exists
  block:
    - name: Make the folder for releases
      ansible.builtin.file:
        path: /opt/coppice/releases
        state: directory
        mode: "0755"

    - name: Fetch the release
      ansible.builtin.include_role:
        name: coppice
        tasks_from: fetch
      vars:
        coppice_fetch: # noqa: var-naming[no-role-prefix]
          source: "{{ coppice_release_source }}"
          sha256: "{{ coppice_release_sha256 }}"
          dest: /opt/coppice/releases/archive

    - name: Unpack the release, and see that it runs here
      ansible.builtin.shell:
        chdir: /opt/coppice/releases
        creates: "{{ coppice_release_program }}"
        cmd: |
          set -e
          rm -rf partial
          mkdir partial
          tar -xf archive -C partial --strip-components=1 --no-same-owner
          chmod -R u=rwX,go=rX partial
          partial/coppice --version
          sync -f partial
          mv -T partial {{ coppice_release_program | dirname }}
          rm archive
