---
# This comes before the settings and the unit are written, so that not even a reboot starts a release that has failed.
- name: Read what has passed the check on this host
  ansible.builtin.slurp:
    src: "{{ coppice_node_etc }}/checked"
  register: coppice_node_checked
  failed_when: false

- name: Check a new release of Coppice or of the VMM
  when: coppice_node_to_check | difference((coppice_node_checked.content | default('') | b64decode).splitlines()) | length > 0
  block:
    - name: Write the settings to check
      ansible.builtin.template:
        src: config.toml.j2
        dest: "{{ coppice_node_etc }}/check.toml"
        mode: "0644"

    - name: Check the worker with a real sandbox
      ansible.builtin.shell:
        cmd: |
          set -ae
          eval "$(cat)"
          exec {{ coppice_release_program }} check --config {{ coppice_node_etc }}/check.toml
        stdin: "{{ coppice_environment | coppice_variables }}"
      changed_when: false

    - name: Note what has passed
      ansible.builtin.copy:
        content: "{{ coppice_node_to_check | join('\n') }}\n"
        dest: "{{ coppice_node_etc }}/checked"
        mode: "0644"
  always:
    - name: Remove the settings that were checked
      ansible.builtin.file:
        path: "{{ coppice_node_etc }}/check.toml"
        state: absent
