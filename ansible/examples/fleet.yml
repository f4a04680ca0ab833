---
coppice_schedulers: &control
  hosts: {control-1: {ansible_host: 10.0.0.1}, control-2: {ansible_host: 10.0.0.2}, control-3: {ansible_host: 10.0.0.3}}
coppice_gateways: *control
coppice_balancers: *control
coppice_workers:
  hosts: {worker-1: {ansible_host: 10.0.1.1}, worker-2: {ansible_host: 10.0.1.2}}
all:
  vars:
    coppice_release_archive: coppice-0.1.0-x86_64-linux.tar.gz
    coppice_domain: coppice.example.com
    coppice_store: s3://sandboxes/production
