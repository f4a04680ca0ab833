#!/bin/sh
# Leaves `disk`, the root filesystem of the `e2bdev-base` template. It stands for E2B's image
# `e2bdev/base`. Its tools are not in `base`, because every first run would wait for them.
# shellcheck source-path=SCRIPTDIR source=system.sh
. "$(dirname "$0")/system.sh"

install_system build-essential bzip2 file fuse3 gnupg jq nodejs npm openssh-client patch \
    pkg-config python3-dev unzip wget xz-utils zip
# FUSE's helper looks a mount up here before it lets a user unmount it.
ln -sf ../proc/self/mounts root/etc/mtab
make_disk 2048M
