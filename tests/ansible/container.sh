#!/bin/bash
# Becomes a container's systemd. Run it as process 1 of new pid, mount, UTS, IPC and cgroup
# namespaces, already inside its own network namespace and cgroups:
#   container.sh DIR LOWER_DIRS
# Of the machine's devices it gets the harmless ones, FUSE and tun. It can set no sysctl outside its
# network, nor the clock, and loads no module.
set -euo pipefail
cd "$1"
mkdir -p upper work root
mount -t overlay overlay -o "lowerdir=$2,upperdir=upper,workdir=work" root

mount -t proc proc root/proc
mount --bind root/proc/sys/net root/proc/sys/net
for path in root/proc/{sys,sysrq-trigger,irq,bus}; do
    [[ -e $path ]] || continue
    mount --rbind "$path" "$path"
    mount -o remount,bind,ro "$path"
done
mount -t sysfs -o ro sysfs root/sys

if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    mount -t cgroup2 cgroup2 root/sys/fs/cgroup
else
    mount -t tmpfs -o mode=755 tmpfs root/sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        name=${controllers#name=}
        folder=root/sys/fs/cgroup/${name:-unified}
        mkdir "$folder"
        case $controllers in
        '') mount -t cgroup2 cgroup2 "$folder" ;;
        name=*) mount -t cgroup -o "none,$controllers" cgroup "$folder" ;;
        *) mount -t cgroup -o "$controllers" cgroup "$folder" ;;
        esac
    done </proc/self/cgroup
fi

mount -t tmpfs -o mode=755 tmpfs root/dev
mkdir root/dev/{net,pts,shm}
for device in null zero full random urandom tty fuse net/tun; do
    cp -a "/dev/$device" "root/dev/$device"
    chmod 666 "root/dev/$device"
done
mount -t devpts -o newinstance,ptmxmode=666 devpts root/dev/pts
ln -s pts/ptmx root/dev/ptmx

cd root
pivot_root . mnt
umount --lazy /mnt
hostname "$(basename "$1")"
exec env -i container=coppice-test setpriv \
    --bounding-set=-sys_time,-sys_module,-sys_rawio,-sys_boot,-syslog,-wake_alarm,-audit_control,-audit_read,-mac_admin,-mac_override \
    /lib/systemd/systemd
