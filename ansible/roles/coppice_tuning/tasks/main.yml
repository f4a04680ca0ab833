---
- name: Install the script that sets the kernel's settings
  ansible.builtin.copy:
    src: tune.sh
    dest: /usr/local/sbin/coppice-tune
    mode: "0755"
  register: coppice_tuning_script

- name: Write the unit that runs it at each boot
  ansible.builtin.template:
    src: tuning.service.j2
    dest: /etc/systemd/system/coppice-tuning.service
    mode: "0644"
  register: coppice_tuning_unit

- name: Enable that unit
  ansible.builtin.systemd:
    name: coppice-tuning
    enabled: true
    daemon_reload: "{{ coppice_tuning_unit is changed }}"

- name: See whether the host is a container, a VM or bare metal
  ansible.builtin.shell: |
    if systemd-detect-virt --quiet --container; then echo container
    elif systemd-detect-virt --quiet --vm; then echo vm
    else echo metal; fi
  register: coppice_tuning_host
  changed_when: false

- name: Apply the kernel's settings now
  ansible.builtin.systemd:
    name: coppice-tuning
    state: "{{ 'restarted' if coppice_tuning_script is changed or coppice_tuning_unit is changed else 'started' }}"
  when: coppice_tuning_host.stdout != 'container'

# A VM's microcode is its hypervisor's.
- name: Install the CPU's microcode, which the next boot loads
  ansible.builtin.include_tasks: microcode.yml
  when: coppice_tuning_install_microcode | bool and coppice_tuning_host.stdout == 'metal'
