---
- name: Ask the other schedulers whether they are ready
  coppice_probe:
    role: scheduler
    wait_s: 15
  loop: "{{ groups.coppice_schedulers | reject('eq', inventory_hostname) | list }}"
  delegate_to: "{{ item }}"
  ignore_unreachable: true
  register: coppice_node_peers

# A group of one or two has no majority to spare, so it pauses.
- name: Refuse to stop a scheduler that the majority needs
  ansible.builtin.fail:
    msg: >-
      Only {{ coppice_node_up }} of the other schedulers are ready, so the group would lose its majority without this one.
      Mend the others first.
  vars:
    coppice_node_up: "{{ coppice_node_peers.results | selectattr('ready', 'defined') | selectattr('ready') | list | length }}"
  when: coppice_schedulers | length > 2 and coppice_node_up | int * 2 <= coppice_schedulers | length
