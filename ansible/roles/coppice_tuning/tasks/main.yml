---
- name: Install the script that sets the kernel's settings
  ansible.builtin.copy:
    src: tune.sh
    dest: /usr/local/sbin/coppice-tune
    mode: "0755"
  register: coppice_tuning_script

# A worker that was installed with SMT may hold sandboxes that need its CPUs.
- name: Choose whether SMT goes off by default
  ansible.builtin.shell:
    cmd: if [ ! -e coppice-worker.service ] || grep -qs disable-smt coppice-tuning.service; then echo true; else echo false; fi
    chdir: /etc/systemd/system
  register: coppice_tuning_smt_default
  changed_when: false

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

- name: Read what the unit could not do
  ansible.builtin.shell: |
    journalctl --sync
    journalctl --quiet --output cat "_SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID coppice-tuning)"
  register: coppice_tuning_log
  changed_when: false
  when: coppice_tuning_host.stdout != 'container'

- name: Say what the unit could not do
  ansible.builtin.debug:
    msg: "{{ coppice_tuning_log.stdout }}"
  when: coppice_tuning_log.stdout | default('') != ''

# A VM's microcode is its hypervisor's.
- name: Install the CPU's microcode, which the next boot loads
  ansible.builtin.include_tasks: microcode.yml
  when: coppice_tuning_install_microcode | bool and coppice_tuning_host.stdout == 'metal'
