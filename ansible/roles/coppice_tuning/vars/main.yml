---
coppice_tuning_steps: >-
  {{ {'disable-swap': coppice_tuning_disable_swap | bool,
      'disable-ksm': coppice_tuning_disable_ksm | bool,
      'disable-smt': (coppice_tuning_smt_default.stdout if coppice_tuning_disable_smt == 'auto' else coppice_tuning_disable_smt) | bool,
      'limit-timers': coppice_tuning_limit_timers | bool,
      'avoid-cgroup-lock': coppice_tuning_avoid_cgroup_lock | bool,
      'quiet-console': coppice_tuning_quiet_console | bool,
      'raise-map-count': coppice_tuning_raise_map_count | bool}
     | dict2items | selectattr('value') | map(attribute='key') | list }}
