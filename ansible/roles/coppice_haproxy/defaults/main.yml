---
# PEM files on the control machine. Without them, a self-signed pair is made.
coppice_haproxy_certificate: "{{ coppice_secrets_dir }}/tls.crt"
coppice_haproxy_key: "{{ coppice_secrets_dir }}/tls.key"
coppice_haproxy_bind: "*"
