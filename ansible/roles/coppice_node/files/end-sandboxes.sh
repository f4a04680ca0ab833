#!/bin/sh
# Ends the VMs and daemons that a stopped worker has left, and removes their cgroups.
#   end-sandboxes.sh DATA_DIR
set -eu

end() {
    tries=0
    while [ -d "$1" ] && ! rmdir "$1" 2>/dev/null; do
        xargs -r kill -KILL <"$1/cgroup.procs" 2>/dev/null || true
        tries=$((tries + 1))
        if [ "$tries" -gt 300 ]; then
            echo "cannot empty the cgroup $1" >&2
            exit 1
        fi
        sleep 0.1
        echo "ended what ran in $1"
    done
}

for record in "$1"/worker/vms/*/cgroup; do
    [ -f "$record" ] || continue
    grep -E '^/sys/fs/cgroup/(.*/)?coppice[-/][^/]+$' "$record" | while read -r cgroup; do end "$cgroup"; done
done
for hierarchy in /sys/fs/cgroup /sys/fs/cgroup/unified /sys/fs/cgroup/systemd; do
    end "$hierarchy/coppice-outliving"
done
rmdir /sys/fs/cgroup/coppice /sys/fs/cgroup/*/system.slice/coppice-worker.service 2>/dev/null || true
