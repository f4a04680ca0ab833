---
- name: Configure the node
  ansible.builtin.import_tasks: configure.yml

- name: See what the running process was started with
  coppice_probe:
    role: "{{ coppice_node_role }}"
  register: coppice_node_before

# A new token also lets in a node whose certificate has expired, or a revoked one that preflight let pass.
- name: Give the node a join token
  when: coppice_node_role != 'scheduler' and not coppice_node_before.ready
  no_log: true
  block:
    - name: Sign a join token
      ansible.builtin.command: /usr/local/sbin/coppice-scheduler token {{ coppice_node_role }} {{ coppice_self.name }} --ttl 1h
      register: coppice_node_token
      changed_when: true
      delegate_to: "{{ coppice_signing_host }}"
      throttle: 5

    - name: Write the join token
      ansible.builtin.copy:
        content: "{{ coppice_node_token.stdout }}\n"
        dest: "{{ coppice_node_etc }}/join.token"
        group: "{{ coppice_node_user }}"
        mode: "0640"

- name: See that the group can do without this scheduler
  ansible.builtin.include_tasks: quorum.yml
  when: coppice_node_role == 'scheduler' and coppice_node_before.ready and not coppice_node_before.current

- name: Run the {{ coppice_node_role }}
  ansible.builtin.systemd:
    name: "{{ coppice_node_unit }}"
    enabled: true
    daemon_reload: "{{ not coppice_node_before.current }}"
    state: "{{ 'started' if coppice_node_before.current and coppice_node_before.ready else 'restarted' }}"

- name: Make the scheduler a member
  ansible.builtin.command: "{{ coppice_admin }} cluster member add {{ coppice_self.name }} {{ coppice_node_settings.listen }}"
  register: coppice_node_added
  changed_when: true
  delegate_to: "{{ coppice_admin_host }}"
  until: coppice_node_added is succeeded
  retries: 5
  delay: 2
  when: coppice_node_joins | default(false)

- name: Wait for the {{ coppice_node_role }}
  coppice_probe:
    role: "{{ coppice_node_role }}"
    wait_s: "{{ coppice_ready_timeout_s }}"
    require: true
  register: coppice_node_after

- name: Stop if the restart cost a VM
  ansible.builtin.fail:
    msg: >-
      {{ coppice_node_after.lost_vms }} of this worker's VMs did not survive its restart. Their disks are kept, and
      `coppice ls --state failed` names them. Find the cause in its log before you run this again.
  when: coppice_node_before.ready and not coppice_node_before.current and coppice_node_after.lost_vms > 0

- name: Remove the join token
  ansible.builtin.file:
    path: "{{ coppice_node_etc }}/join.token"
    state: absent
  when: coppice_node_role != 'scheduler'
