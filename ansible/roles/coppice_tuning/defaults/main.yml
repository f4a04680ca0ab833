---
# docs/hosts.md describes each.
coppice_tuning_wanted: "{{ coppice_vmm == 'firecracker' }}"
coppice_tuning_disable_swap: true
coppice_tuning_disable_ksm: true
coppice_tuning_disable_smt: auto
coppice_tuning_limit_timers: true
coppice_tuning_avoid_cgroup_lock: true
coppice_tuning_quiet_console: true
coppice_tuning_raise_map_count: true
coppice_tuning_install_microcode: true
