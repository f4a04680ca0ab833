---
- name: Make a self-signed certificate
  when: "'coppice_haproxy_certificate' not in hostvars[inventory_hostname]"
  ansible.builtin.shell:
    cmd: >-
      umask 077 && mkdir -p {{ coppice_secrets_dir | quote }} &&
      openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 825 -subj /CN=Coppice
      -config /dev/null -addext basicConstraints=critical,CA:FALSE -addext subjectAltName={{ coppice_haproxy_names | quote }}
      -keyout {{ coppice_haproxy_key | quote }} -out {{ coppice_haproxy_certificate | quote }}
    creates: "{{ coppice_haproxy_certificate }}"
  delegate_to: localhost
  vars: {ansible_become: false}

# It gets a unit of its own, so whatever else HAProxy does on this host is left alone.
- name: Install HAProxy
  ansible.builtin.import_role:
    name: coppice
    tasks_from: packages
  vars:
    coppice_packages: [haproxy]

# The package enables a unit of its own, which would start at the next boot.
- name: Disable the unit of a package that was installed only for Coppice
  ansible.builtin.systemd:
    name: haproxy
    enabled: false
  when: coppice_packages_found.stdout | default('installed,') != 'installed,'

- name: Make the account
  ansible.builtin.import_role:
    name: coppice
    tasks_from: account
  vars: {coppice_account: haproxy}

- name: Read the certificate and its key
  ansible.builtin.set_fact:
    coppice_haproxy_wanted: "{{ coppice_haproxy_pem_file }}"

- name: Write the certificate and its key
  ansible.builtin.copy:
    content: "{{ coppice_haproxy_pem }}"
    dest: "{{ coppice_haproxy_wanted }}"
    group: coppice-haproxy
    mode: "0640"
  no_log: true

- name: Write HAProxy's settings
  ansible.builtin.template:
    src: haproxy.cfg.j2
    dest: /etc/coppice/haproxy/haproxy.cfg
    mode: "0644"
    validate: /usr/sbin/haproxy -c -f %s
  register: coppice_haproxy_config

- name: Write HAProxy's unit
  ansible.builtin.template:
    src: haproxy.service.j2
    dest: /etc/systemd/system/coppice-haproxy.service
    mode: "0644"
  register: coppice_haproxy_service

- name: See whether HAProxy has loaded these settings
  ansible.builtin.copy: &loaded
    content: "{{ coppice_haproxy_config.checksum }}\n"
    dest: /etc/coppice/haproxy/loaded
    mode: "0644"
  check_mode: true
  register: coppice_haproxy_stale

- name: Run HAProxy
  ansible.builtin.systemd:
    name: coppice-haproxy
    enabled: true
    daemon_reload: "{{ coppice_haproxy_service is changed }}"
    state: "{{ 'restarted' if coppice_haproxy_service is changed else 'reloaded' if coppice_haproxy_stale is changed else 'started' }}"

- name: Wait for a gateway to answer through HAProxy
  ansible.builtin.uri:
    url: https://{{ '127.0.0.1' if coppice_haproxy_bind == '*' else coppice_haproxy_bind }}:{{ coppice_https_port }}/readyz
    # The certificate is for its public name.
    validate_certs: false
    use_proxy: false
  register: coppice_haproxy_answer
  until: coppice_haproxy_answer is succeeded
  retries: 30
  delay: 1

- name: Settle on these settings
  when: coppice_haproxy_stale is changed # noqa: no-handler
  block:
    - name: Remove earlier certificates
      ansible.builtin.command: find /etc/coppice/haproxy -name tls-*.pem ! -path {{ coppice_haproxy_wanted }} -delete -print
      register: coppice_haproxy_removed
      changed_when: coppice_haproxy_removed.stdout != ''

    - name: Note that HAProxy has loaded them
      ansible.builtin.copy: *loaded
