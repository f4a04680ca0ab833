---
- name: Look for the unit of the {{ coppice_node_role }}
  ansible.builtin.stat:
    path: /etc/systemd/system/{{ coppice_node_unit }}.service
  register: coppice_node_installed

# At SIGTERM a worker hands its sandboxes over, and waits for schedulers that a restore or an uninstall has stopped.
# At SIGHUP it exits at once and leaves them running. Only a unit's settings choose the signal of a stop.
- name: Stop the worker and leave its sandboxes running
  ansible.builtin.shell: |
    set -e
    folder=/run/systemd/system/{{ coppice_node_unit }}.service.d
    trap 'rm -f $folder/leave-sandboxes.conf; rmdir --ignore-fail-on-non-empty $folder; systemctl daemon-reload' EXIT
    mkdir -p $folder
    printf '[Service]\nKillSignal=SIGHUP\n' >$folder/leave-sandboxes.conf
    systemctl daemon-reload
    systemctl is-active {{ coppice_node_unit }} || true
    systemctl stop {{ coppice_node_unit }}
  register: coppice_node_stopped
  changed_when: coppice_node_stopped.stdout != 'inactive'
  when: coppice_node_role == 'worker' and coppice_node_installed.stat.exists

- name: Stop the {{ coppice_node_role }}
  ansible.builtin.systemd:
    name: "{{ coppice_node_unit }}"
    state: stopped
    enabled: false
  when: coppice_node_installed.stat.exists
