---
- name: Find the package of microcode, if the host's archives have it
  ansible.builtin.shell: |
    if grep -q GenuineIntel /proc/cpuinfo; then package=intel-microcode; else package=amd64-microcode; fi
    case $(LC_ALL=C apt-cache policy "$package") in *"Candidate: "[0-9]*) echo "$package" ;; esac
  register: coppice_tuning_microcode
  changed_when: false

- name: Install the package of microcode
  ansible.builtin.include_role:
    name: coppice
    tasks_from: packages
  vars:
    coppice_packages: ["{{ coppice_tuning_microcode.stdout }}"] # noqa: var-naming[no-role-prefix]
  when: coppice_tuning_microcode.stdout != ''

- name: Say that there is no microcode to install
  ansible.builtin.debug:
    msg: This host's archives have no package of microcode. On Debian, add the component non-free-firmware, and run apt-get update.
  when: coppice_tuning_microcode.stdout == ''
