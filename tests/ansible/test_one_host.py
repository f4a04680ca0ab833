"""The example for one host, on real Firecracker under the units as they ship."""

import os
from collections.abc import Iterator
from pathlib import Path

import archives
import pytest
from control import BINARY, PLAYBOOKS, Operator
from hosts import Site, run
from machine import Machine


@pytest.fixture
def machine(site: Site) -> Iterator[Machine]:
    machine = Machine(site, "box", 20)
    try:
        machine.start()
        yield machine
    finally:
        machine.destroy()


def test_a_firecracker_sandbox_outlives_its_workers_restart(
    site: Site, machine: Machine
) -> None:
    operator = Operator(site, "one-host", "hosts.ini", machine)
    example = (PLAYBOOKS / "examples/one-host.ini").read_text()
    operator.inventory.write_text(example.replace("203.0.113.10", machine.address))
    archives.coppice(operator.folder, "0.1.0", BINARY.read_bytes())
    lab, minio = (
        Path(os.environ["COPPICE_TEST_FIRECRACKER"]),
        os.environ["COPPICE_TEST_MINIO"],
    )
    programs = [(lab / name).read_bytes() for name in ["firecracker", "jailer"]]
    operator.settings = {
        "coppice_firecracker_archive": "firecracker-vVERSION-x86_64.tgz",
        "coppice_firecracker_sha256": archives.firecracker(
            operator.folder, "1.12.1", *programs
        ),
        "coppice_minio_program": minio,
        "coppice_minio_sha256": run("sha256sum", minio).split()[0],
        "coppice_ready_timeout_s": 600,
    }
    operator.play("install.yml")
    assert machine.sh("stat -fc %T /sys/fs/cgroup") == "cgroup2fs"
    assert [it["vmm"] for it in operator.ask("cluster", "status")["workers"]] == [
        "firecracker"
    ]

    operator.start_counting("counter")
    pid, count = operator.counting("counter")
    worker, others = machine.pid("worker"), machine.outliving()
    assert len(others) == 3
    machine.sh("systemctl daemon-reload; systemctl restart coppice-worker")
    assert operator.counting("counter") > (pid, count)
    assert machine.pid("worker") != worker and machine.outliving() == others
    assert machine.sh("cat /sys/fs/cgroup/coppice/*/cpu.max") == "200000 100000"

    # The new worker has other mounts than the pager that it adopted.
    [branch] = operator.coppice("branch", "counter", "-n", "1").split()
    assert operator.counting(branch)[0] == pid

    # This release can run nothing, so only the kept one can bring the process back.
    operator.coppice("rm", branch)
    operator.coppice("suspend", "counter")
    operator.settings["coppice_firecracker_version"] = "1.16.0"
    operator.settings["coppice_firecracker_sha256"] = archives.stand_in(
        operator.folder, "1.16.0", "99.0"
    )
    operator.play("upgrade.yml")
    assert "99.0" in operator.ask("cluster", "status")["workers"][0]["class"]
    operator.coppice("resume", "counter")
    assert operator.counting("counter")[0] == pid

    operator.play("uninstall.yml", confirm="uninstall", purge_minio=True)
    assert machine.leftovers() == ""
