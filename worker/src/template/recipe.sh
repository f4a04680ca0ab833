#!/bin/sh
# Makes what guests are built from, out of Debian's packages. Run as root, in an empty folder:
#   recipe.sh kernel   leaves `vmlinuz`, and its modules under `lib/modules`
#   recipe.sh base     leaves `disk`, the root filesystem of the `base` template
set -eu
umask 022
PATH=$PATH:/usr/sbin:/sbin

SUITE=bookworm
KERNEL=linux-image-6.12-cloud-amd64
PACKAGES=ca-certificates,curl,git,iproute2,less,libnss-myhostname,ncurses-base,netbase,nftables
PACKAGES=$PACKAGES,procps,python-is-python3,python3,python3-pip,python3-venv,sudo

# The host's download settings, such as a proxy, apply to the build but stay out of its result.
apt-config dump --no-empty Acquire | grep -v '^Acquire::IndexTargets' >apt.conf || true

bootstrap() {
    mmdebstrap --mode=root --architectures=amd64 --aptopt="$PWD/apt.conf" "$@" \
        "$SUITE" root ${COPPICE_DEBIAN_MIRROR:+"$COPPICE_DEBIAN_MIRROR"}
}

kernel() {
    # Only apt's view of the archive is wanted: installing the kernel would pull in a whole system.
    # shellcheck disable=SC2016 # The hook's own shell expands these.
    KERNEL=$KERNEL bootstrap --variant=extract --setup-hook='
        export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
        apt-get -qq update
        apt-get -qq download $(apt-cache depends "$KERNEL" | sed -n "s/.*Depends: //p")'
    dpkg-deb --extract linux-image-*.deb package
    mv package/boot/vmlinuz-* vmlinuz
    mv package/lib lib
    depmod --basedir . "$(basename lib/modules/*)"
    rm -r linux-image-*.deb package
}

base() {
    bootstrap --variant=minbase --include="$PACKAGES" \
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
    rm -f root/etc/apt/apt.conf.d/99mmdebstrap root/etc/hostname root/etc/resolv.conf

    echo 'I: making the filesystem'
    # The guest grows it to the size of its disk. A block is a page, the unit of a snapshot.
    mkfs.ext4 -q -b 4096 -m 0 -J size=32 -E lazy_itable_init=1,nodiscard -d root disk 1024M
}

case $1 in
kernel) kernel ;;
base) base ;;
*) exit 2 ;;
esac
rm -rf --one-file-system root apt.conf
