# shellcheck shell=sh
# What every recipe starts with. A recipe runs as root, in the folder that is to hold its result.
set -eu
umask 022
PATH=$PATH:/usr/sbin:/sbin

# Leaves a Debian system in `root`. The arguments go to mmdebstrap.
bootstrap() {
    # The host's download settings, such as a proxy, apply to the build but stay out of its result.
    apt-config dump --no-empty Acquire | grep -v '^Acquire::IndexTargets' >apt.conf || true
    mmdebstrap --mode=root --architectures=amd64 --aptopt="$PWD/apt.conf" "$@" \
        bookworm root ${COPPICE_DEBIAN_MIRROR:+"$COPPICE_DEBIAN_MIRROR"}
    rm -f apt.conf root/etc/apt/apt.conf.d/99mmdebstrap
}
