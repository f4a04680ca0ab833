# shellcheck shell=sh
# What the disks of the built-in templates have in common.
# shellcheck source-path=SCRIPTDIR source=debian.sh
. "$(dirname "$0")/debian.sh"

# Leaves in `root` the system of `base`, with the packages that are named as well.
install_system() {
    bootstrap --variant=minbase \
        --include="ca-certificates curl git iproute2 less libnss-myhostname ncurses-base netbase" \
        --include="iptables kmod" \
        --include="nftables procps python-is-python3 python3 python3-pip python3-venv sudo $*" \
        --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-include=/usr/share/doc/*/copyright'
    chroot root useradd --create-home --user-group --shell /bin/bash user
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >root/etc/sudoers.d/user
    chmod 0440 root/etc/sudoers.d/user
    # A sandbox is its own virtual environment.
    printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' >root/etc/pip.conf
    printf '127.0.0.1 localhost\n::1 localhost\n' >root/etc/hosts
    rm -f root/etc/hostname root/etc/resolv.conf
}

# Turns `root` into `disk`, a filesystem of the given size.
make_disk() {
    echo 'I: making the filesystem'
    # The guest grows it to the size of its disk. A block is a page, the unit of a snapshot.
    mkfs.ext4 -q -b 4096 -m 0 -J size=32 -E lazy_itable_init=1,nodiscard -d root disk "$1"
    rm -rf --one-file-system root
}
