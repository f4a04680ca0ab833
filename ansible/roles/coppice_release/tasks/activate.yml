---
- name: Put the release on the PATH
  ansible.builtin.file:
    src: "{{ coppice_release_program }}"
    dest: /usr/local/bin/coppice
    state: link

# A pager's holder or an egress gateway runs on from a file that is gone.
- name: Remove the releases that nothing names
  ansible.builtin.shell: |
    for release in /opt/coppice/releases/*; do
      [ "$release" = {{ coppice_release_program | dirname }} ] ||
        grep -qsF "$release/" /etc/systemd/system/coppice-*.service /usr/local/sbin/coppice-* ||
        { rm -r "$release" && echo "$release"; }
    done
  register: coppice_release_removed
  changed_when: coppice_release_removed.stdout != ''
