---
# The credentials go by standard input, so a wrong pair never replaces one that works.
- name: Try the bucket
  ansible.builtin.shell:
    cmd: set -a; eval "$(cat)"; exec {{ coppice_release_program }} doctor --store {{ coppice_store | quote }} 2>&1
    stdin: "{{ coppice_environment | combine(coppice_store_variables) | coppice_variables }}"
  register: coppice_preflight_bucket
  changed_when: false
  failed_when: false
  no_log: true

- name: Refuse a bucket that does not work
  ansible.builtin.fail:
    msg: |-
      This host cannot use the bucket {{ coppice_store }}:
      {{ coppice_preflight_bucket.stdout }}
  when: coppice_preflight_bucket.rc | default(0) != 0

- name: Show a warning about the bucket
  ansible.builtin.debug:
    msg: "{{ coppice_preflight_bucket.stdout_lines }}"
  when: "' warning ' in coppice_preflight_bucket.stdout | default('')"
