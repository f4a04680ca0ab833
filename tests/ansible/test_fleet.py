"""One fleet's life, in order: each test starts from what the one before it left."""

import http.client
import json
import re
import secrets
import shutil
import ssl
import tomllib
import urllib.request
from collections.abc import Iterator

import pytest
from control import BINARY, changes
from fleet import Fleet
from hosts import Site, run, wait_for


@pytest.fixture(scope="module")
def fleet(site: Site) -> Iterator[Fleet]:
    fleet = Fleet(site)
    try:
        fleet.start("edge", "one", "two", "three")
        yield fleet
    finally:
        fleet.destroy()


def firecrackers(fleet: Fleet, host: str) -> list[str]:
    """The releases that a worker is told to use, in order, which must be all that it has."""
    settings = tomllib.loads(
        fleet.hosts[host].sh("cat /etc/coppice/worker/config.toml")
    )
    present = fleet.hosts[host].sh("ls -d /opt/coppice/firecracker/*").split()
    assert sorted(settings["vmm_dirs"]) == present
    return [folder.split("/")[-1] for folder in settings["vmm_dirs"]]


def restarts(output: str) -> list[tuple[str, str]]:
    """The nodes that a run restarted, after checking that each was ready before the next."""
    found: list[tuple[str, str]] = []
    waiting = None
    for task in output.split("\nTASK [coppice_node : ")[1:]:
        title, body = task.split("\nTASK [")[0].split("]", 1)
        if title.startswith("Run the ") and (
            hosts := re.findall(r"\nchanged: \[(\w+)", body)
        ):
            assert len(hosts) == 1 and not waiting
            found.append(waiting := (title.split()[-1], hosts[0]))
        elif (
            waiting
            and title == f"Wait for the {waiting[0]}"
            and f"\nok: [{waiting[1]}" in body
        ):
            waiting = None
    assert not waiting
    return found


def test_preflight_names_what_a_host_lacks(fleet: Fleet) -> None:
    fleet.hosts["three"].sh("mv /dev/fuse /dev/hidden")
    refusal = fleet.refusal(
        "install.yml",
        coppice_vmm="firecracker",
        coppice_address="10.77.0.13",
        coppice_preflight_free_gib={"scheduler": 1, "worker": 10**6},
    )
    fleet.hosts["three"].sh("mv /dev/hidden /dev/fuse")
    for cause in [
        "no KVM",
        "no FUSE",
        "too little disk",
        "not one of its IPv4 addresses",
    ]:
        assert cause in refusal
    assert "is public" in fleet.refusal("install.yml", coppice_address="1.2.3.4")
    assert "deletes that folder" in fleet.refusal(
        "install.yml", coppice_cache_dir="/var/cache"
    )
    assert not fleet.hosts["one"].leftovers()


def test_preflight_refuses_a_wrong_checksum_and_a_bucket_out_of_reach(
    fleet: Fleet,
) -> None:
    assert "checksum" in fleet.refusal(
        "install.yml", "--limit=one", coppice_release_sha256="0" * 64
    )
    refusal = fleet.refusal(
        "install.yml",
        "--limit=one",
        coppice_store_endpoint=f"http://{fleet.hosts['one'].address}:9",
        coppice_store_secret_key="unused",
    )
    assert (
        "cannot use the bucket s3://coppice/fleet" in refusal
        and "unavailable" in refusal
    )
    assert not fleet.hosts["one"].holds("test -e /etc/coppice")


def test_install_gives_a_sandbox_through_haproxy(fleet: Fleet) -> None:
    fleet.play("install.yml")
    keys = {
        file.stem: file.stat().st_mode & 0o777 for file in fleet.secrets.glob("*.key")
    }
    assert keys == dict.fromkeys(["admin", "cluster", "minio", "tls"], 0o600)
    status = fleet.ask("cluster", "status")
    assert [member["voter"] for member in status["members"]] == [True] * 3
    assert [worker["state"] for worker in status["workers"]] == ["ready"] * 2
    assert firecrackers(fleet, "two") == ["1.13.2"]
    fleet.start_counting("counter")
    fleet.counting("counter")

    targets = json.loads((fleet.folder / "prometheus-targets.json").read_text())
    jobs = {(it["labels"]["job"], it["labels"]["node"]) for it in targets}
    assert jobs == {(f"coppice-{role}", name) for role, name in fleet.nodes()}
    for target in targets:
        assert (
            b"coppice_"
            in urllib.request.urlopen(f"http://{target['targets'][0]}/metrics").read()
        )


def test_minio_needs_no_download_and_is_not_replaced_by_an_empty_bucket(
    fleet: Fleet,
) -> None:
    # Every later run has no source for MinIO, as on a fleet that the last release installed.
    fleet.minio.unlink()
    del fleet.settings["coppice_minio_sha256"]
    fleet.regroup(minio=[], seaweedfs=["edge"])
    refusal = fleet.refusal("prepare.yml", "--limit=edge")
    fleet.regroup(minio=["edge"], seaweedfs=[])
    assert "Keep the host in the group coppice_minio" in refusal
    pid = fleet.balancer.pid("minio")
    fleet.play("prepare.yml", "--limit=edge")
    assert fleet.balancer.pid("minio") == pid


def test_only_the_worker_is_privileged(fleet: Fleet) -> None:
    for role, name in [*fleet.nodes(), ("haproxy", "edge"), ("minio", "edge")]:
        host = fleet.hosts[name]
        user = host.sh(f"ps -o user:32= -p {host.pid(role)}")
        assert user == ("root" if role == "worker" else f"coppice-{role}")
        if role != "worker":
            host.sh(
                f"systemd-analyze security --offline=true --threshold=20 coppice-{role}.service"
            )
    gateway = "setpriv --reuid coppice-gateway --regid coppice-gateway --clear-groups"
    assert fleet.hosts["one"].holds(f"{gateway} cat /etc/coppice/gateway/config.toml")
    assert not fleet.hosts["one"].holds(
        f"{gateway} cat /etc/coppice/scheduler/cluster.key"
    )


def test_a_websocket_passes(fleet: Fleet) -> None:
    serve = ["python3", "-m", "http.server", "-b", "127.0.0.1", "-d", "/run", "8000"]
    fleet.coppice("exec", "counter", "--detach", "--", *serve)
    wait_for(
        "the server",
        lambda: ":8000" in fleet.coppice("exec", "counter", "--", "ss", "-ltn"),
    )
    with fleet.client("forward", "counter", "18000:8000") as tunnel:
        try:
            wait_for("the tunnel", lambda: ":18000" in run("ss", "-ltn"))
            count = urllib.request.urlopen(
                "http://127.0.0.1:18000/count", timeout=120
            ).read()
        finally:
            tunnel.kill()
    assert int(count.split()[0]) == fleet.counting("counter")[0]


def test_a_second_run_changes_nothing_with_the_keys_in_a_vault(fleet: Fleet) -> None:
    encrypted = fleet.ansible("vault", "encrypt", *fleet.secrets.glob("*.key"))
    assert encrypted.returncode == 0, encrypted.stdout
    before = fleet.pids()
    output = fleet.play("install.yml")
    assert changes(output) == [] and re.findall(r"changed=(\d+)", output) == ["0"] * 4
    assert fleet.pids() == before


def test_a_lost_or_different_cluster_key_is_refused(fleet: Fleet) -> None:
    assert "steps in the runbook" in fleet.refusal(
        "install.yml", coppice_cluster_key="ab" * 32
    )
    empty = fleet.folder / "empty"
    assert "cluster.key is missing" in fleet.refusal(
        "install.yml", coppice_secrets_dir=str(empty)
    )
    assert not empty.exists()


def test_a_workers_restart_leaves_its_vm_and_daemons_alone(fleet: Fleet) -> None:
    host = fleet.holder()
    worker, others, counted = (
        host.pid("worker"),
        host.outliving(),
        fleet.counting("counter"),
    )
    assert len(others) == 3
    host.sh("systemctl restart coppice-worker")
    assert fleet.counting("counter") > counted
    assert host.pid("worker") != worker and host.outliving() == others


def test_a_reboot_moves_a_sandbox_with_its_memory(fleet: Fleet) -> None:
    host, (pid, count) = fleet.holder(), fleet.counting("counter")
    host.power_off()
    after = fleet.counting("counter")
    assert after[0] == pid and after[1] > count and fleet.holder() is not host
    host.power_on()

    def all_are_ready() -> bool:
        status = fleet.ask("cluster", "status")
        workers = [it["state"] == "ready" for it in status["workers"]]
        return all(workers + [it["reachable"] for it in status["members"]])

    wait_for("the host's nodes", all_are_ready)


def test_a_new_certificate_is_served_while_an_event_stream_goes_on(
    fleet: Fleet,
) -> None:
    context = ssl.create_default_context(cafile=fleet.authority)
    api = http.client.HTTPSConnection(
        fleet.balancer.address, context=context, timeout=120
    )
    headers = {
        "Authorization": f"Bearer {fleet.admin_key}",
        "Accept": "text/event-stream",
    }
    script = "echo before; until test -e /run/go; do sleep 1; done; echo after"
    api.request(
        "POST",
        "/v1/sandboxes/counter/commands",
        json.dumps({"command": script}),
        headers,
    )
    stream = api.getresponse()
    assert any(b'"before' in line for line in stream)

    old = shutil.copy(fleet.authority, fleet.folder / "old.crt")
    fleet.authority.unlink()
    fleet.play("install.yml", "--limit=edge")
    assert fleet.authority.read_text() != old.read_text()
    mismatched = fleet.refusal(
        "install.yml", "--limit=edge", coppice_haproxy_certificate=str(old)
    )
    assert "failed to validate" in mismatched

    fleet.coppice("exec", "counter", "--", "touch", "/run/go")
    assert b'"after' in stream.read()


def test_a_broken_release_stops_at_the_first_node(fleet: Fleet) -> None:
    script = '#!/bin/sh\ncase $1 in --version | doctor) ;; *) echo "it is broken" >&2; exit 1 ;; esac\n'
    before, leader = fleet.pids(), fleet.ask("cluster", "status")["leader"]
    broken = fleet.publish("0.1.1", script.encode())
    refusal = fleet.refusal("upgrade.yml", coppice_release_archive=broken)
    assert (
        "coppice-scheduler.service did not become ready" in refusal
        and "it is broken" in refusal
    )
    [(role, name)] = [node for node, pid in fleet.pids().items() if pid != before[node]]
    assert role == "scheduler" and name != leader
    fleet.counting("counter")

    # With that one down, no other may be restarted.
    settings = {"coppice_scheduler_settings": {"lease_s": 20}}
    assert "lose its majority" in fleet.refusal(
        "install.yml", f"--limit={leader}", **settings
    )
    assert fleet.hosts[leader].pid("scheduler") == before["scheduler", leader]
    fleet.play("install.yml", f"--limit={name}")


def test_an_upgrade_keeps_processes_and_the_firecracker_that_they_need(
    fleet: Fleet,
) -> None:
    host, leader = fleet.holder(), fleet.ask("cluster", "status")["leader"]
    others, (pid, count) = host.outliving(), fleet.counting("counter")
    # Bytes after its end make it another program that behaves alike.
    fleet.settings["coppice_release_archive"] = fleet.publish(
        "0.2.0", BINARY.read_bytes() + b"2"
    )
    fleet.choose_firecracker("1.16.0", "99.0")
    output = fleet.play("upgrade.yml")
    order = restarts(output)
    assert output.index("saves and restores sandboxes") < output.index("Run the worker")

    assert sorted(order) == sorted(fleet.nodes()) and order[2] == ("scheduler", leader)
    for (_, name), node in fleet.pids().items():
        assert (
            fleet.hosts[name].sh(
                f"tail -c1 /proc/{node}/exe; ls /opt/coppice/releases | wc -l"
            )
            == "21"
        )
    after = fleet.counting("counter")
    assert after[0] == pid and after[1] > count and host.outliving() == others
    assert (
        firecrackers(fleet, "two")
        == firecrackers(fleet, "three")
        == ["1.16.0", "1.13.2"]
    )


def test_new_credentials_reach_every_process_and_an_unneeded_firecracker_goes(
    fleet: Fleet,
) -> None:
    # The old password stops working at once, so whatever still has it is found out.
    password = secrets.token_hex(16) + ' "$HOME" `id` \\'
    fleet.hidden.add(password[:32])
    fleet.settings["coppice_minio_password"] = password
    fleet.choose_firecracker("1.17.0", "100.0")
    host = fleet.holder()
    others, (pid, _) = host.outliving(), fleet.counting("counter")
    order = restarts(fleet.play("install.yml"))

    assert set(order) == {node for node in fleet.nodes() if node[0] != "gateway"}
    assert fleet.counting("counter")[0] == pid and host.outliving() == others
    # Nothing has read these yet, so the pager must ask the bucket.
    fleet.coppice(
        "exec",
        "counter",
        "--timeout",
        "5m",
        "--",
        "sh",
        "-c",
        "cat /usr/lib/git-core/git-http-* | wc -c",
    )
    fleet.coppice("snapshot", "counter")
    fleet.coppice("cluster", "backup")
    assert (
        firecrackers(fleet, "two")
        == firecrackers(fleet, "three")
        == ["1.17.0", "1.13.2"]
    )


def test_a_worker_is_added_and_another_is_drained_and_removed(fleet: Fleet) -> None:
    fleet.start("spare")
    fleet.regroup(workers=["two", "three", "spare"])
    refusal = fleet.refusal(
        "add-worker.yml", node="spare", coppice_firecracker_older=[]
    )
    assert f"Snapshots need the format {fleet.format}" in refusal
    fleet.settings["coppice_firecracker_older"] = [fleet.first_firecracker]
    fleet.play("add-worker.yml", node="spare")
    assert firecrackers(fleet, "spare") == ["1.17.0", "1.13.2"]

    leaving, (pid, _) = fleet.holder(), fleet.counting("counter")
    fleet.play("remove-worker.yml", node=leaving.name)
    assert f"readmit={leaving.name}" in fleet.refusal("install.yml")
    fleet.regroup(workers=[it for it in fleet.groups["workers"] if it != leaving.name])
    states = {
        it["name"]: it["state"] for it in fleet.ask("cluster", "status")["workers"]
    }
    assert states == {
        "two": "ready",
        "three": "ready",
        "spare": "ready",
        leaving.name: "lost",
    }
    assert fleet.counting("counter")[0] == pid
    assert not re.search("worker|qemu|outliving", leaving.leftovers())


def test_a_removed_gateway_is_revoked_until_it_is_readmitted(fleet: Fleet) -> None:
    host, unit = fleet.hosts["one"], "coppice-gateway"
    host.sh(f"cp -a /var/lib/{unit} /root/data; cp -a /etc/coppice/gateway /root/etc")
    fleet.play("remove-gateway.yml", node="one")
    assert "gateway" not in host.leftovers()
    again = "timeout 60 coppice gateway --config /root/etc/config.toml --data-dir /root/data"
    host.sh("sed -i /join_token_file/d /root/etc/config.toml")
    assert "revoked" in host.sh(f"{again} 2>&1 || true")
    fleet.counting("counter")

    assert "readmit=one" in fleet.refusal("install.yml")
    fleet.play("install.yml", "--limit=one", readmit="one")
    fleet.play("prepare.yml", "--limit=one")


def test_a_scheduler_is_replaced_by_another_host(fleet: Fleet) -> None:
    fleet.hosts["one"].destroy()
    fleet.regroup(schedulers=["two", "three", "spare"], gateways=["two"])
    fleet.play("replace-scheduler.yml", node="spare", old="one")
    members = fleet.ask("cluster", "status")["members"]
    assert sorted(it["name"] for it in members if it["voter"] and it["reachable"]) == [
        "spare",
        "three",
        "two",
    ]
    assert len(members) == 3
    fleet.counting("counter")


def test_a_backup_brings_a_process_back_after_every_node_is_lost(fleet: Fleet) -> None:
    pid, count = fleet.counting("counter")
    fleet.coppice("suspend", "counter")
    [backup] = set(re.findall(r"Took the backup (\S+)", fleet.play("backup.yml")))
    for name in ["two", "three", "spare"]:
        fleet.hosts[name].destroy()
    fleet.start("two", "three", "spare")
    fleet.regroup(workers=["three"])

    assert "confirm=restore" in fleet.refusal("restore.yml")
    fleet.play("restore.yml", confirm="restore", backup=backup)
    assert fleet.ask("get", "counter")["state"] == "suspended"
    for worker in fleet.ask("cluster", "status")["workers"]:
        if worker["name"] != "three" and worker["state"] != "lost":
            fleet.coppice("cluster", "declare-lost", worker["name"])
    fleet.coppice("resume", "counter")
    after = fleet.counting("counter")
    assert after[0] == pid and after[1] > count


def test_a_lost_quorum_is_restored_from_its_survivor(fleet: Fleet) -> None:
    fleet.coppice("update", "counter", "--label", "after=the-backup")
    counted = fleet.counting("counter")
    for name in ["two", "three"]:
        fleet.hosts[name].sh(
            "systemctl stop coppice-scheduler; rm -r /var/lib/coppice-scheduler/*"
        )
    assert "no such backup" in fleet.refusal(
        "restore.yml", confirm="restore", backup="1"
    )
    fleet.play("restore.yml", confirm="restore", survivor="spare")
    assert fleet.ask("get", "counter")["labels"] == {"after": "the-backup"}
    fleet.hosts["spare"].sh("test -d /var/lib/coppice-scheduler/aside-*/log")
    assert fleet.counting("counter") > counted


def test_a_roll_stops_at_a_worker_that_lost_a_vm(fleet: Fleet) -> None:
    host, extra = fleet.holder(), "/run/systemd/system/coppice-worker.service.d"
    [vmm] = [it.split()[0] for it in host.outliving() if "qemu" in it]
    fault = f"[Service]\nExecStopPost=/bin/kill -9 {vmm}"
    host.sh(f"mkdir {extra}; echo '{fault}' > {extra}/fault.conf")
    refusal = fleet.refusal(
        "install.yml", "--limit=three", coppice_worker_settings={"labels": {"a": "b"}}
    )
    host.sh(f"rm -r {extra}")
    assert "1 of this worker's VMs did not survive" in refusal


def test_uninstall_leaves_nothing(fleet: Fleet) -> None:
    # The tests put these there, and only a worker's uninstall would take them.
    for name in ["two", "spare"]:
        fleet.hosts[name].sh("rm -r /var/cache/coppice")
    assert "You have no copy" in fleet.refusal(
        "uninstall.yml", confirm="uninstall", coppice_cluster_key="ab" * 32
    )
    assert "Take a last backup" in fleet.play("uninstall.yml", confirm="uninstall")
    assert [fleet.hosts[name].leftovers() for name in ["two", "three", "spare"]] == [
        ""
    ] * 3
    assert fleet.balancer.sh("ls /var/lib/coppice-minio") == "coppice"
    assert fleet.balancer.sh("ls /opt/coppice/*") == fleet.minio.name
    fleet.play("uninstall.yml", "--limit=edge", confirm="uninstall", purge_minio=True)
    assert fleet.balancer.leftovers() == ""
