---
coppice_haproxy_pem: |
  {{ lookup('ansible.builtin.file', coppice_haproxy_certificate | coppice_source(inventory_dir)) | coppice_plain }}
  {{ lookup('ansible.builtin.file', coppice_haproxy_key | coppice_source(inventory_dir)) | coppice_plain }}
# Named by its content, so that a pair which HAProxy refuses never replaces the one in use.
coppice_haproxy_pem_file: /etc/coppice/haproxy/tls-{{ (coppice_haproxy_pem | hash('sha256'))[:16] }}.pem
coppice_haproxy_names: >-
  {{ ([coppice_domain] + coppice_balancers | map(attribute='ssh') | list + (['*.' ~ coppice_port_domain] if coppice_port_domain else []))
     | unique | map('regex_replace', '^', 'DNS:') | map('regex_replace', '^DNS:([0-9.]+)$', 'IP:\1') | join(',') }}
