---
- name: Compare the worker with the fleet's snapshots
  ansible.builtin.import_tasks: needed_formats.yml

- name: Drop the releases that no snapshot needs
  when: coppice_firecracker_plan.spare | length > 0
  block:
    - name: Choose the worker's folders
      ansible.builtin.set_fact:
        coppice_firecracker_dirs: "{{ coppice_firecracker_plan.kept | map('regex_replace', '^', coppice_firecracker_root ~ '/') | list }}"

    - name: Have the worker let go of them
      ansible.builtin.include_role:
        name: coppice_node
      vars: {coppice_node_role: worker}

    - name: Remove them
      ansible.builtin.file:
        path: "{{ coppice_firecracker_root }}/{{ item }}"
        state: absent
      loop: "{{ coppice_firecracker_plan.spare }}"
