#!/bin/sh
# Leaves the guests' kernel as `vmlinuz`, and its modules under `lib/modules`. Those that a guest
# loads on demand are under `on-demand/lib/modules` too.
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
release=$(basename lib/modules/*)
depmod --basedir . "$release"

# A guest keeps these in its memory, so that they match its kernel wherever it is restored. Drivers
# for hardware, and cluster and network filesystems, would triple their size.
cat >wanted <<'PATTERNS'
^kernel/net/(8021q|bridge|netfilter|netlink|packet|sched|tls|unix|xfrm)/
^kernel/net/ipv[46]/(netfilter/|[a-z]+_diag|ip_gre|ipip|tcp_bbr)
^kernel/drivers/net/(bonding|dummy|geneve|ifb|ipvlan|macvlan|macvtap|tun|veth|vrf|vxlan|wireguard)[./]
^kernel/drivers/block/(brd|loop|nbd|zram)[./]
^kernel/drivers/md/dm-(crypt|mod|snapshot|thin-pool)\.
^kernel/fs/(autofs|binfmt_misc|btrfs|erofs|exfat|fat|fuse|isofs|overlayfs|squashfs|udf|xfs)[./]
^kernel/fs/nls/nls_(ascii|cp437|iso8859-1|utf8)\.
^kernel/crypto/(af_alg|algif_[a-z]+|essiv|gcm|ghash-generic|lz4|xts|zstd)\.
^kernel/lib/ts_
PATTERNS
kept=$PWD/on-demand/lib/modules/$release
mkdir -p "$kept"
# Each line of `modules.dep` names a module and then all that it needs.
grep -E -f wanted "lib/modules/$release/modules.dep" | tr -d : | tr ' ' '\n' | sort -u |
    (cd "lib/modules/$release" && xargs cp --link --parents --target-directory="$kept" \
        modules.builtin modules.builtin.modinfo modules.order)
depmod --basedir on-demand "$release"
rm -rf --one-file-system linux-image-*.deb package root wanted
