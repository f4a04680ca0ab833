---
# Brings `coppice_fetch.source`, a URL or a file of the control machine, to `coppice_fetch.dest`.
# It must match `coppice_fetch.md5` if that is given, and otherwise `coppice_fetch.sha256`.
- name: Install the authorities, which downloads and every client of a bucket need
  ansible.builtin.import_tasks: packages.yml
  vars: {coppice_packages: [ca-certificates]}

- name: Download {{ coppice_fetch.source | basename }}
  ansible.builtin.get_url:
    url: "{{ coppice_fetch.source }}"
    dest: "{{ coppice_fetch.dest }}"
    checksum: "{{ coppice_fetch_algorithm }}:{{ coppice_fetch[coppice_fetch_algorithm] }}"
    mode: "0755"
    timeout: 60
  when: "'://' in coppice_fetch.source"

- name: Send a file of the control machine
  when: "'://' not in coppice_fetch.source"
  block:
    - name: Take the checksum of {{ coppice_fetch.source | basename }}
      ansible.builtin.stat:
        path: "{{ coppice_fetch.source }}"
        checksum_algorithm: "{{ coppice_fetch_algorithm }}"
        follow: true
      register: coppice_fetched
      delegate_to: localhost
      vars: {ansible_become: false}

    - name: Refuse a file with another checksum
      ansible.builtin.fail:
        msg: >-
          {{ coppice_fetch.source }}
          {{ 'has the checksum %s, not %s' % (coppice_fetched.stat.checksum, coppice_fetch[coppice_fetch_algorithm])
             if 'checksum' in coppice_fetched.stat else 'is not a file' }}
      when: coppice_fetched.stat.checksum | default('') != coppice_fetch[coppice_fetch_algorithm] | lower

    - name: Send {{ coppice_fetch.source | basename }}
      ansible.builtin.copy:
        src: "{{ coppice_fetch.source }}"
        dest: "{{ coppice_fetch.dest }}"
        mode: "0755"
