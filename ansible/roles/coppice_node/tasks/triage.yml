---
# Nodes that do not serve are started together, as founders must be. The rest wait for their turn.
- name: See whether the node serves
  coppice_probe:
    role: "{{ coppice_node_role }}"
    wait_s: 15
  register: coppice_node_found

- name: Ask which scheduler leads
  ansible.builtin.command: "{{ coppice_admin }} cluster status --json"
  register: coppice_node_status
  changed_when: false
  failed_when: false
  ignore_unreachable: true
  delegate_to: "{{ coppice_admin_host }}"
  when: coppice_node_role == 'scheduler' and coppice_node_found.ready

- name: Queue a node that serves
  ansible.builtin.group_by:
    key: coppice_{{ 'leading' if coppice_node_leader == coppice_self.name else 'serving' }}_{{ coppice_node_role }}s
  vars:
    coppice_node_leader: "{{ (coppice_node_status.stdout | from_json).leader if coppice_node_status.rc | default(1) == 0 else '' }}"
  changed_when: false
  when: coppice_node_found.ready

- name: Start a node that does not
  ansible.builtin.include_tasks: main.yml
  when: not coppice_node_found.ready
