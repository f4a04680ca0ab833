---
# A pager keeps its credentials for as long as it serves a VM, so the VMs must leave for a moment.
- name: See whether the sandboxes can move
  ansible.builtin.command: "{{ coppice_admin }} cluster drain {{ coppice_self.name }} --dry-run"
  register: coppice_node_rehearsal
  changed_when: false
  failed_when: false
  delegate_to: "{{ coppice_admin_host }}"

- name: Refuse to go on while the old credentials are in use
  ansible.builtin.fail:
    msg: |-
      This worker's pager still uses the bucket's old credentials, so keep them valid.
      Suspend the sandboxes that cannot move, or add a worker, and run this again.
      {{ coppice_node_rehearsal.stdout }}
      {{ coppice_node_rehearsal.stderr }}
  when: coppice_node_rehearsal.rc != 0

- name: Note whether the worker is cordoned
  ansible.builtin.command: "{{ coppice_admin }} cluster status --json"
  register: coppice_node_cluster
  changed_when: false
  delegate_to: "{{ coppice_admin_host }}"

- name: Restart the worker empty
  block:
    - name: Drain the worker
      ansible.builtin.command: "{{ coppice_admin }} cluster drain {{ coppice_self.name }}"
      changed_when: true
      delegate_to: "{{ coppice_admin_host }}"

    - name: Restart the worker until its pager has gone with it
      ansible.builtin.shell: |
        pager=$(cat {{ coppice_node_data | quote }}/worker/pager.pid)
        systemctl restart coppice-worker && ! test -e "/proc/$pager/exe"
      register: coppice_node_restarted
      changed_when: true
      until: coppice_node_restarted is succeeded
      retries: 5
      delay: 3

    - name: Wait for the worker
      coppice_probe:
        role: worker
        wait_s: "{{ coppice_ready_timeout_s }}"
        require: true
      register: coppice_node_renewed
      failed_when: coppice_node_renewed is failed or not coppice_node_renewed.pager_current
  always:
    - name: Uncordon the worker
      ansible.builtin.command: "{{ coppice_admin }} cluster uncordon {{ coppice_self.name }}"
      changed_when: true
      delegate_to: "{{ coppice_admin_host }}"
      when: >-
        (coppice_node_cluster.stdout | from_json).workers | selectattr('name', 'eq', coppice_self.name)
        | selectattr('state', 'in', ['cordoned', 'draining']) | list | length == 0
