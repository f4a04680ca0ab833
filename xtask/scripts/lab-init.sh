#!/bin/bash
# Process 1 of the lab VM. It runs /mnt/job with its output on the first serial port,
# and writes the exit status to the second.
set -euo pipefail
export PATH=/mnt/bin:/usr/sbin:/usr/bin HOME=/root

mount -t devtmpfs dev /dev
mount -t proc proc /proc
# Rebooting ends QEMU. Setting a terminal's mode first waits until its output has gone.
trap 'stty -onlcr; echo b >/proc/sysrq-trigger' EXIT
stty -onlcr

mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t fusectl fusectl /sys/fs/fuse/connections
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 1777 /tmp /var/tmp
chmod +x /mnt/bin/*

# Programs linked on a newer host need its libraries, which also run the older programs here.
if ! getconf GNU_LIBC_VERSION | cat /mnt/glibc - | sort --version-sort --check=quiet; then
    cp --remove-destination /mnt/lib/* /usr/lib/x86_64-linux-gnu/
fi

ln -s /mnt/modules /usr/lib/modules
ln -sf /mnt/bin/modprobe /usr/sbin/modprobe
modprobe --all kvm-amd tun
chmod 666 /dev/fuse /dev/net/tun # As udev leaves them on a real host.
ip link set lo up

# While it runs a nested guest, QEMU 7.2 can overlook an interrupt until the next one comes. If that
# was the timer's, no other may come. So the real-time clock is always set to raise one.
while sleep 5; do
    echo 0 >/sys/class/rtc/rtc0/wakealarm
    echo +8 >/sys/class/rtc/rtc0/wakealarm
done &

status=0
cd /tmp
bash /mnt/job </dev/null || status=$?
echo "$status" >/dev/ttyS1
