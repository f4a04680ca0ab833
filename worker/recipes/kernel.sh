#!/bin/sh
# Leaves the guests' kernel as `vmlinuz`, and its modules under `lib/modules`.
# shellcheck source-path=SCRIPTDIR source=debian.sh
. "$(dirname "$0")/debian.sh"

# Only apt's view of the archive is wanted: installing the kernel would pull in a whole system.
# shellcheck disable=SC2016 # The hook's own shell expands these.
bootstrap --variant=extract --setup-hook='
    export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
    apt-get -qq update
    apt-get -qq download $(apt-cache depends linux-image-6.12-cloud-amd64 | sed -n "s/.*Depends: //p")'
dpkg-deb --extract linux-image-*.deb package
mv package/boot/vmlinuz-* vmlinuz
mv package/lib lib
depmod --basedir . "$(basename lib/modules/*)"
rm -rf --one-file-system linux-image-*.deb package root
