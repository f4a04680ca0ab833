#!/bin/bash
# Makes the lab VM's `vmlinuz` and `lab.img` in the current folder, which holds the
# guest's own files in `lab/`. Run as root, in a mount namespace of its own:
#   lab-disk.sh CACHE_DIR SEED_DIR PROGRAM...
set -euo pipefail
cache=$1 seed=$2
shift 2

newest() {
    local file found=$1
    for file; do
        if [[ $file -nt $found ]]; then found=$file; fi
    done
    echo "$found"
}

kernel=$(dirname "$(newest "$cache"/kernel-*/vmlinuz)")
cp "$kernel/vmlinuz" vmlinuz
mkdir root
debugfs -R 'rdump / root' "$(newest "$cache"/base-*/disk)" 2>/dev/null

# Binding spares a copy of everything, as mkfs reads straight through the mounts.
mkdir lab/{bin,cache,lib,modules,seed}
mount --bind -o ro "$cache" lab/cache
mount --bind -o ro "$seed" lab/seed
mount --bind -o ro "$kernel/lib/modules" lab/modules
for program; do
    touch "lab/bin/${program##*/}"
    mount --bind -o ro "$program" "lab/bin/${program##*/}"
    # ldd may run what it is given, so it sees only what this host is meant to run.
    if [[ -x $program ]]; then
        { ldd "$program" 2>/dev/null || true; } | sed -n 's|^[^/]*\(/.*\) (0x.*|\1|p' |
            xargs -r -d '\n' cp -t lab/lib
    fi
done
getconf GNU_LIBC_VERSION >lab/glibc

mount --rbind lab root/mnt

# The disk lasts one run, so a journal would only slow it.
truncate --size 16G lab.img
mkfs.ext4 -q -b 4096 -m 0 -O ^has_journal -E lazy_itable_init=1,nodiscard -d root lab.img
umount --recursive root/mnt
rm -rf --one-file-system root
chown --reference=. vmlinuz lab.img
