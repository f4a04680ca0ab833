#!/bin/bash
# Leaves `root.tar` in the current folder: a Debian host with systemd and sshd, as a provider
# delivers one. What the playbooks install comes from a repository inside it.
set -euo pipefail

# The larger packages are installed ahead, which spares each host the unpacking.
ahead=qemu-system-x86,mmdebstrap,gpg,e2fsprogs,kmod
apt-config dump --no-empty Acquire | grep -v '^Acquire::IndexTargets' >apt.conf || true
cat >finish <<'END'
set -eu
apt-get -qq install --download-only --no-install-recommends -o Dir::Cache::Archives=/srv ca-certificates haproxy nftables xz-utils
cd /srv
for package in *.deb; do
    dpkg-deb --field "$package"
    printf 'Filename: ./%s\nSize: %s\nSHA256: %s\n\n' "$package" "$(stat -c %s "$package")" "$(sha256sum <"$package" | cut -c-64)"
done >Packages
rm -rf /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/99mmdebstrap /var/lib/apt/lists/*_*
echo 'deb [trusted=yes] copy:/srv ./' >/etc/apt/sources.list
useradd --create-home --password '*' admin
echo 'admin ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/admin
systemctl mask systemd-sysctl.service systemd-binfmt.service proc-sys-fs-binfmt_misc.automount systemd-pstore.service \
    systemd-random-seed.service systemd-logind.service sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
    sys-fs-fuse-connections.mount dev-hugepages.mount getty.target timers.target e2scrub_reap.service
END
# shellcheck disable=SC2016 # The hook's own shell expands it.
mmdebstrap --mode=root --variant=apt --aptopt="$PWD/apt.conf" \
    --include="systemd-sysv,openssh-server,sudo,python3,python3-apt,iproute2,procps,$ahead" \
    --customize-hook='chroot "$1" sh <finish' \
    bookworm root.tar ${COPPICE_DEBIAN_MIRROR:+"$COPPICE_DEBIAN_MIRROR"}
rm apt.conf finish
