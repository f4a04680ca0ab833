---
- name: Make a cluster key for a new fleet
  when: coppice_cluster_key_is_file and (coppice_secrets_dir ~ '/cluster.key') is not exists
  block:
    - name: Refuse to replace a cluster key that is in use
      ansible.builtin.fail:
        msg: >-
          {{ coppice_secrets_dir }}/cluster.key is missing, and no snapshot opens with another key.
          Bring back your copy, or take /etc/coppice/scheduler/cluster.key from a scheduler.
      when: coppice_preflight_host.key_digest != '' or coppice_preflight_needs_key | default(false)

    - name: Generate the cluster key
      ansible.builtin.include_role:
        name: coppice
        tasks_from: generate
      vars: {coppice_generate: cluster.key} # noqa: var-naming[no-role-prefix]

- name: Refuse a cluster key that is malformed, or is not this scheduler's
  ansible.builtin.fail:
    msg: >-
      The cluster key is {{ 'not 64 hex digits' if coppice_preflight_key is not match('[0-9a-f]{64}$')
      else 'not the one in /etc/coppice/scheduler/cluster.key here. Changing it takes the steps in the runbook' }}.
  vars:
    coppice_preflight_key: "{{ coppice_cluster_key | coppice_plain | lower }}"
  when: >-
    coppice_preflight_key is not match('[0-9a-f]{64}$')
    or coppice_preflight_host.key_digest not in ['', coppice_preflight_key | hash('sha256')]
