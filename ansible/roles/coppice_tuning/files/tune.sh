#!/bin/bash
# Changes the running kernel's settings to suit a host of hostile guests:
#   coppice-tune STEP...
# Every step is safe beside running VMs, and lasts until the next boot. One that cannot be done now
# says why, and does not keep the others from running. `coppice doctor` shows what is left.
set -uo pipefail

if [[ $(systemd-detect-virt --container) != none ]]; then
    echo "This may be a container, whose kernel is another machine's. Nothing was changed."
    exit 0
fi

KVM=/sys/module/kvm/parameters

# Fails if the kernel lacks the file.
holds() {
    [[ -e $1 && $(<"$1") == "$2" ]]
}

raise() {
    local now
    now=$(<"$1") && { ((now >= $2)) || echo "$2" >"$1"; }
}

disable_swap() {
    local area used_kib free_kib status=0
    while read -r area _ _ used_kib _; do
        # Compressed swap in memory reaches no disk.
        [[ $area == /* && $area != /dev/zram* ]] || continue
        read -r _ free_kib _ < <(grep ^MemAvailable: /proc/meminfo)
        if ((used_kib > free_kib / 2)); then
            echo "$area holds too much to read back into memory safely."
            status=1
        else
            # The kernel writes a space in a path as \040.
            swapoff "$(printf %b "$area")" || status=1
        fi
    done <<<"$(</proc/swaps)"
    return $status
}

disable_ksm() {
    ! holds /sys/kernel/mm/ksm/run 1 || echo 0 >/sys/kernel/mm/ksm/run
}

disable_smt() {
    ! holds /sys/devices/system/cpu/smt/active 1 || echo off >/sys/devices/system/cpu/smt/control
}

# At boot, this may run before udev has loaded KVM.
load_kvm() {
    [[ -d $KVM ]] || modprobe kvm
}

limit_timers() {
    load_kvm && raise $KVM/min_timer_period_us 500
}

avoid_cgroup_lock() {
    [[ $(uname -r) =~ ^6\.([0-9]|1[0-2])[.-] ]] || return 0
    load_kvm || return
    ! holds $KVM/nx_huge_pages never || return 0
    # Only a CPU without that flaw can do without the mitigation. KVM refuses while a VM runs.
    if holds /sys/devices/system/cpu/vulnerabilities/itlb_multihit "Not affected"; then
        echo never 2>/dev/null >$KVM/nx_huge_pages && return
    fi
    if grep -q ' /sys/fs/cgroup.*favordynmods' /proc/mounts; then
        return 0
    elif [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
        mount -o remount,favordynmods /sys/fs/cgroup
    else
        echo "With cgroups version 1, boot with cgroup_favordynmods=true."
        return 1
    fi
}

quiet_console() {
    echo 1 >/proc/sys/kernel/printk
}

raise_map_count() {
    raise /proc/sys/vm/max_map_count 1048576
}

for step in "$@"; do
    case $step in
    disable-swap) disable_swap ;;
    disable-ksm) disable_ksm ;;
    disable-smt) disable_smt ;;
    limit-timers) limit_timers ;;
    avoid-cgroup-lock) avoid_cgroup_lock ;;
    quiet-console) quiet_console ;;
    raise-map-count) raise_map_count ;;
    *)
        echo "There is no step $step." >&2
        exit 2
        ;;
    esac || echo "The step $step was not done." >&2
done
