#!/bin/sh
# Makes every write below a directory synchronous, or fails: sync-writes.sh DIR
# It prints a line if it changed anything.
set -eu
cd "$1"

is_synchronous() {
    lsattr -d "$1" | cut -d ' ' -f 1 | grep -q S
}

if ! is_synchronous .; then
    chattr -R +S .
    echo "set the attribute"
fi
# Some filesystems accept the attribute, and do not pass it on to new files.
file=$(mktemp ./probe.XXXXXX)
trap 'rm "$file"' EXIT
is_synchronous "$file"
