---
- name: Compare the worker with the fleet's snapshots
  ansible.builtin.import_tasks: needed_formats.yml

- name: Install the Firecracker for new sandboxes
  ansible.builtin.include_tasks: install.yml
  loop: [{version: "{{ coppice_firecracker_version }}", sha256: "{{ coppice_firecracker_sha256 }}"}]
  loop_control: {loop_var: coppice_firecracker_release}
  when: coppice_firecracker_version not in coppice_firecracker_plan.kept

- name: Install those that older snapshots need
  ansible.builtin.include_tasks: install.yml
  loop: "{{ coppice_firecracker_older }}"
  loop_control: {loop_var: coppice_firecracker_release}
  when: >-
    coppice_firecracker_release.version | coppice_firecracker_formats(coppice_firecracker_release.format | string)
    | intersect(coppice_firecracker_plan.lacking) | length > 0

- name: Refuse a worker that could not restore the fleet's snapshots
  ansible.builtin.fail:
    msg: >-
      Snapshots need the format {{ coppice_firecracker_plan.lacking | join(' and ') }}, which no Firecracker on this worker has.
      Add the release that made them to coppice_firecracker_older, with its version and format.
  when: coppice_firecracker_plan.lacking | length > 0

# None is dropped yet: until every worker has restarted, new snapshots can come in the old format.
- name: Choose the worker's folders
  ansible.builtin.set_fact:
    coppice_firecracker_dirs: "{{ coppice_firecracker_plan.usable | map('regex_replace', '^', coppice_firecracker_root ~ '/') | list }}"
