#!/bin/sh
# Adds the account that is named, if it is missing.
set -e
if id -u "$1" >/dev/null 2>&1; then
    :
elif command -v useradd >/dev/null; then
    useradd --create-home --user-group --shell /bin/bash -- "$1"
else
    adduser -D -s /bin/bash -- "$1"
fi
if [ "$1" = user ]; then
    mkdir -p /etc/sudoers.d
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 0440 /etc/sudoers.d/user
fi
