---
# On Ubuntu, mmdebstrap finds Debian's keys only with gpg.
- name: Install what a worker runs
  ansible.builtin.import_role:
    name: coppice
    tasks_from: packages
  vars:
    coppice_packages: >-
      {{ ['debian-archive-keyring', 'e2fsprogs', 'gpg', 'kmod', 'mmdebstrap', 'nftables', 'xz-utils']
         + (['qemu-system-x86'] if coppice_vmm == 'qemu' else []) }}

- name: Make the cache folder
  ansible.builtin.file:
    path: "{{ coppice_cache_dir }}"
    state: directory
    mode: "0755"

- name: Build the guest kernel and the built-in templates
  ansible.builtin.shell:
    cmd: |
      set -ae
      eval "$(cat)"
      if ! grep -qF 12/bookworm /usr/share/keyrings/debian-archive-keyring.gpg; then
        echo "debian-archive-keyring here is too old for the archive of Debian 12. Install version 2023.3 or later." >&2
        exit 1
      fi
      before=$(ls -d ./*/ 2>/dev/null || true)
      {{ coppice_release_program }} prepare --cache-dir . {{ coppice_node_templates | map('quote') | join(' ') }} >&2
      [ "$before" = "$(ls -d ./*/)" ] || echo built
    chdir: "{{ coppice_cache_dir }}"
    stdin: "{{ coppice_node_proxy_variables | combine(coppice_environment) | coppice_variables }}"
  vars:
    coppice_node_given: "{{ coppice_settings | combine(coppice_worker_settings) }}"
    coppice_node_proxy_variables:
      COPPICE_UPSTREAM_PROXY: "{{ coppice_node_given.upstream_proxy | default('') }}"
      COPPICE_NO_PROXY: "{{ [coppice_node_given.no_proxy | default([])] | flatten | join(',') }}"
  register: coppice_node_prepared
  changed_when: coppice_node_prepared.stdout == 'built'
