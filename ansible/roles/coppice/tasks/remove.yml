---
# A folder that is a mount of its own is emptied, and stays.
- name: Remove the unit, account and files of the {{ coppice_remove.service }}
  ansible.builtin.shell: |
    set -e
    name=coppice-{{ coppice_remove.service }}
    unit=/etc/systemd/system/$name.service
    socket=/etc/systemd/system/$name.socket
    if [ -e "$socket" ]; then systemctl stop "$name.socket"; fi
    if [ -e "$unit" ]; then
      systemctl disable --quiet --now "$name"
      systemctl reset-failed "$name" 2>/dev/null || true
    fi
    for path in /etc/coppice/{{ coppice_remove.service }} {{ coppice_remove.paths | map('quote') | join(' ') }} "$socket" "$unit"; do
      [ -e "$path" ] || continue
      if mountpoint -q "$path"; then find "$path" -xdev -mindepth 1 -delete; else rm -rf --one-file-system "$path"; fi
      echo "$path"
    done
    systemctl daemon-reload
    if getent passwd "$name" >/dev/null; then userdel "$name"; fi
    set -- /etc/systemd/system/coppice-*.service
    [ ! -e "$1" ] || exit 0
    rm -rf /etc/coppice /usr/local/bin/coppice
    # MinIO can no longer be downloaded, so its program stays for as long as its data does.
    if [ -d /opt/coppice/minio ] && [ -e {{ coppice_data_root | quote }}/coppice-minio/.minio.sys ]; then
      find /opt/coppice -mindepth 1 -maxdepth 1 ! -name minio -exec rm -rf {} +
    else
      rm -rf /opt/coppice
    fi
  register: coppice_removed
  changed_when: coppice_removed.stdout != ''
