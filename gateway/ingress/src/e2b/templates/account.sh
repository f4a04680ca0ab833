#!/bin/sh
# Adds the account that is named, if it is missing.
set -e
if id -u "$1" >/dev/null 2>&1; then
    :
elif command -v useradd >/dev/null; then
    useradd --create-home --user-group --shell /bin/bash -- "$1"
else
    number=1000
    while grep -qs "^[^:]*:[^:]*:$number:" /etc/passwd /etc/group; do number=$((number + 1)); done
    echo "$1:x:$number:$number::/home/$1:/bin/bash" >>/etc/passwd
    echo "$1:x:$number:" >>/etc/group
    [ ! -f /etc/shadow ] || echo "$1:*:1::::::" >>/etc/shadow
    mkdir -p "/home/$1"
    chown "$number:$number" "/home/$1"
fi
if [ "$1" = user ]; then
    mkdir -p /etc/sudoers.d
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 0440 /etc/sudoers.d/user
fi
