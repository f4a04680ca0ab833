---
# The second half of install.yml, which needs prepare.yml before it in the same run.
# Brings each node to what the inventory says. Nodes that serve restart one at a time, and only if they must.
- name: Start the schedulers that do not serve
  hosts: coppice_schedulers
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars: {coppice_node_role: scheduler}
  tasks:
    - name: Sort the schedulers
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: triage

- name: Roll the other schedulers, the leader last
  hosts: coppice_serving_schedulers:coppice_leading_schedulers
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: 1
  vars: {coppice_node_role: scheduler}
  roles: [coppice_node]

- name: Start the gateways that do not serve
  hosts: coppice_gateways
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars: {coppice_node_role: gateway}
  tasks:
    - name: Sort the gateways
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: triage

- name: Roll the other gateways
  hosts: coppice_serving_gateways
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: 1
  vars: {coppice_node_role: gateway}
  roles: [coppice_node]

- name: Set up administration
  hosts: coppice_gateways
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Set up coppice-admin
      ansible.builtin.import_role:
        name: coppice
        tasks_from: admin

- name: Prepare the workers, and start those that do not serve
  hosts: coppice_workers
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars: {coppice_node_role: worker}
  tasks:
    - name: Prepare the host
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: host_sandboxes

    - name: Tune the kernel
      ansible.builtin.import_role:
        name: coppice_tuning
      when: coppice_tuning_wanted | bool

    - name: Install Firecracker
      ansible.builtin.import_role:
        name: coppice_firecracker
      when: coppice_firecracker_wanted | bool

    - name: Sort the workers
      ansible.builtin.import_role:
        name: coppice_node
        tasks_from: triage

- name: Roll the other workers
  hosts: coppice_serving_workers
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: 1
  vars: {coppice_node_role: worker}
  roles: [coppice_node]

- name: Remove the Firecracker releases that nothing needs
  hosts: coppice_workers
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: 1
  tasks:
    - name: Prune Firecracker
      ansible.builtin.import_role:
        name: coppice_firecracker
        tasks_from: prune
      when: coppice_firecracker_wanted | bool

- name: Roll the load balancers
  hosts: coppice_balancers
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: 1
  roles: [coppice_haproxy]

- name: Tidy up
  hosts: coppice_schedulers:coppice_gateways:coppice_workers
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Activate the release
      ansible.builtin.import_role:
        name: coppice_release
        tasks_from: activate

    - name: List the targets
      ansible.builtin.import_role:
        name: coppice
        tasks_from: targets
