---
# A run would give a revoked host a new join token and the current credentials, so it must be asked to.
# Any gateway may be the revoked one, so all are asked. Before the first install, none answers.
- name: Ask which nodes are revoked
  ansible.builtin.command: "{{ coppice_admin }} cluster status --json"
  delegate_to: "{{ item }}"
  loop: "{{ groups.coppice_gateways }}"
  register: coppice_preflight_statuses
  changed_when: false
  failed_when: false
  check_mode: false
  ignore_unreachable: true
  run_once: true # noqa: run-once[task]

- name: Refuse a host that was revoked
  when: inventory_hostname not in (readmit | default('')).split(',') + [node | default('')]
  vars:
    coppice_preflight_clusters: >-
      {{ coppice_preflight_statuses.results | selectattr('rc', 'defined') | selectattr('rc', 'eq', 0)
         | map(attribute='stdout') | map('from_json') }}
    coppice_preflight_revoked_as: >-
      {{ coppice_preflight_clusters | map(attribute='revocations', default=[]) | flatten
         | selectattr('name', 'eq', coppice_self.name) | map(attribute='role') }}
    coppice_preflight_connected: >-
      {{ coppice_preflight_clusters | map(attribute='workers') | flatten
         | rejectattr('state', 'in', ['lost', 'unreachable']) | map(attribute='name') }}
  block:
    # A revocation stays on record, so a node that serves has been let back in since.
    - name: See whether a revoked gateway serves
      coppice_probe:
        role: gateway
      register: coppice_preflight_gateway
      when: "'coppice_gateways' in group_names and 'gateway' in coppice_preflight_revoked_as"

    - name: Stop at a revoked node
      ansible.builtin.fail:
        msg: >-
          {{ coppice_self.name }} was revoked or declared lost. Take it out of the inventory, or if you trust the host, let it
          join again with -e readmit={{ inventory_hostname }}.
      when: >-
        not coppice_preflight_gateway.ready | default(true)
        or ('coppice_workers' in group_names and 'worker' in coppice_preflight_revoked_as
            and coppice_self.name not in coppice_preflight_connected)
