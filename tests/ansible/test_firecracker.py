"""The example for one host, and then a worker's unit, as it ships, on real Firecracker."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import one_host
import pytest
from control import PLAYBOOKS, Operator
from hosts import Container, Site, wait_for
from machine import Machine

Hosts = tuple[Container, Container, Machine]


@pytest.fixture
def hosts(site: Site) -> Iterator[Hosts]:
    box, twin = (
        Container(site, "box", 20, cached=True),
        Container(site, "twin", 21, cached=True),
    )
    made = (box, twin, Machine(site, "metal", 21))
    try:
        box.start()
        twin.start()
        yield made
    finally:
        for host in made:
            host.destroy()


def install(site: Site, box: Container, twin: Container) -> Operator:
    second = f"[coppice_workers]\nmetal ansible_host={twin.address}\n"
    operator = one_host.prepare(site, "one-host", box, second)
    operator.play("install.yml")
    # This also stores the template's disk, which would take the VM long.
    flags = ["--memory", "256", "--worker-label", "host=box"]
    assert operator.coppice("run", *flags, "--", "echo", "hello") == "hello"
    return operator


def move_to_firecracker(operator: Operator, twin: Container, metal: Machine) -> None:
    twin.sh(
        """
        systemctl stop coppice-worker
        sed -i /^COPPICE_VMM_DIRS=/d /etc/coppice/worker/environment
        sed -i '/^vmm =/s/qemu/firecracker/' /etc/coppice/worker/config.toml
        """
    )
    # The lab's release takes the place of the stand-in, whatever its version.
    real = Path(os.environ["COPPICE_TEST_FIRECRACKER"])
    names = ["firecracker", "jailer"]
    metal.start(
        twin, {f"opt/coppice/firecracker/1.16.2/{name}": real / name for name in names}
    )

    def has_joined() -> bool:
        workers = operator.ask("cluster", "status")["workers"]
        return ("firecracker", "ready") in [(it["vmm"], it["state"]) for it in workers]

    wait_for("the worker in the VM", has_joined, 600)
    assert metal.sh("stat -fc %T /sys/fs/cgroup") == "cgroup2fs"


def check_tuning(metal: Machine) -> None:
    """The VM has a kernel of its own, so the unit has run there at boot."""

    def warnings() -> set[str]:
        flags = "--vmm firecracker --vmm-dirs /opt/coppice/firecracker/1.16.2"
        rows = json.loads(metal.sh(f"coppice doctor --json {flags} || true"))
        warned = {row["check"] for row in rows if row["ok"] and row["remedy"]}
        # The VM boots without mitigations, and has no ECC.
        return warned - {"mitigations", "ecc"}

    assert warnings() == set()
    metal.sh(
        """
        dd if=/dev/zero of=/swap bs=1M count=4 status=none
        chmod 600 /swap; mkswap /swap; swapon /swap
        echo 200 >/sys/module/kvm/parameters/min_timer_period_us
        echo 7 >/proc/sys/kernel/printk
        echo 65530 >/proc/sys/vm/max_map_count
        """
    )
    assert warnings() == {"swap", "kvm timers", "console", "mappings"}
    metal.sh("systemctl restart coppice-tuning")
    assert warnings() == set()


def test_a_firecracker_sandbox_outlives_its_workers_restart(
    site: Site, hosts: Hosts
) -> None:
    box, twin, metal = hosts
    operator = install(site, box, twin)
    move_to_firecracker(operator, twin, metal)
    check_tuning(metal)

    operator.start_counting("counter", "--worker-label", "host=metal")
    pid, count = operator.counting("counter")
    worker, others = metal.pid("worker"), metal.outliving()
    assert len(others) == 3
    metal.sh("systemctl daemon-reload; systemctl restart coppice-worker")
    wait_for("the worker", lambda: is_ready(f"http://{metal.address}:9871/readyz"))
    assert operator.counting("counter") > (pid, count)
    assert metal.pid("worker") != worker and metal.outliving() == others
    assert metal.sh("cat /sys/fs/cgroup/coppice/*/cpu.max") == "200000 100000"

    # The new worker has other mounts than the pager that it adopted.
    branch = operator.coppice("branch", "counter", "-n", "1")
    assert operator.counting(branch)[0] == pid

    ending = (PLAYBOOKS / "roles/coppice_node/files/end-sandboxes.sh").read_text()
    metal.sh(
        "systemctl kill --kill-who=main -s KILL coppice-worker; systemctl stop coppice-worker"
    )
    metal.sh(f"set -- /var/lib/coppice-worker\n{ending}")
    assert metal.sh("find /sys/fs/cgroup -name 'coppice*'") == ""


def is_ready(url: str) -> bool:
    return subprocess.run(["curl", "-fsm30", url], capture_output=True).returncode == 0
