"""One host's life, in order. Its shutdown takes the scheduler and the bucket down too."""

import urllib.error
import urllib.request
from collections.abc import Iterator

import archives
import one_host
import pytest
from control import Operator
from hosts import Container, Site, wait_for


@pytest.fixture(scope="module")
def box(site: Site) -> Iterator[Container]:
    box = Container(site, "solo", 22, cached=True)
    try:
        box.start()
        yield box
    finally:
        box.destroy()


@pytest.fixture(scope="module")
def operator(site: Site, box: Container) -> Operator:
    return one_host.prepare(site, "solo-operator", box)


def test_a_seaweedfs_that_fails_its_checksum_is_not_installed(
    operator: Operator, box: Container
) -> None:
    published = operator.folder / "linux_amd64.tar.gz.md5"
    checksum = published.read_text().strip()
    published.write_text("f" * 32)
    assert f"has the checksum {checksum}" in operator.refusal("prepare.yml")
    published.write_text(checksum)
    assert box.sh("ls /opt/coppice/seaweedfs") == ""


def test_an_install_checks_the_worker_before_it_starts(
    operator: Operator, box: Container
) -> None:
    output = operator.play("install.yml")
    assert output.index("saves and restores sandboxes") < output.index("Run the worker")
    assert box.sh("ls /opt/coppice/firecracker") == "1.16.2"
    assert not box.holds("test -e /var/lib/coppice-worker/coppice-check")


def test_a_container_gets_the_unit_that_tunes_the_kernel_and_never_runs_it(
    box: Container,
) -> None:
    assert box.sh("grep ^ExecStart /etc/systemd/system/coppice-tuning.service") == (
        "ExecStart=/usr/local/sbin/coppice-tune disable-swap disable-smt limit-timers "
        "avoid-cgroup-lock quiet-console raise-map-count"
    )
    assert box.sh("systemctl is-enabled coppice-tuning") == "enabled"
    assert box.sh("systemctl show --value -p ExecMainPID coppice-tuning") == "0"
    # With no step named, it would change nothing even if its guard failed.
    assert "Nothing was changed" in box.sh("coppice-tune")
    assert not box.holds("systemd-analyze condition ConditionVirtualization=!container")


def test_the_bucket_syncs_its_writes_and_exposes_only_its_s3_port(
    box: Container,
) -> None:
    files = box.sh("find /var/lib/coppice-seaweedfs -type f -exec lsattr {} +")
    assert ".dat" in files
    assert all("S" in line.split()[0] for line in files.splitlines())

    listening = box.sh("ss --listening --tcp --unix --numeric --processes")
    assert f"{box.address}:9000" in listening and "weed-" not in listening
    assert not box.holds("ls /tmp/seaweedfs-*")
    nobody = "setpriv --reuid nobody --regid nogroup --clear-groups"
    assert box.holds(f"{nobody} ls /run")
    assert not box.holds(f"{nobody} ls /run/coppice-seaweedfs")
    # The second path lists table buckets, which is another API on the same port.
    for path in ["coppice/fleet/cluster", "buckets"]:
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"http://{box.address}:9000/{path}")
    for unit in ["seaweedfs", "seaweedfs-proxy"]:
        box.sh(
            f"systemd-analyze security --offline=true --threshold=20 coppice-{unit}.service"
        )


def test_a_restart_of_the_service_leaves_a_sandbox_running(
    operator: Operator, box: Container
) -> None:
    operator.start_counting("counter")
    counted = operator.counting("counter")
    worker, others = box.pid("worker"), box.outliving()
    box.sh("systemctl restart coppice-worker")
    assert operator.counting("counter") > counted
    assert box.pid("worker") != worker and box.outliving() == others


def test_the_vmm_has_the_inventorys_disk_limit(box: Container) -> None:
    assert any(f"bps-total={300 << 20}," in line for line in box.outliving())


def test_a_reboot_keeps_a_sandbox_with_its_memory(
    operator: Operator, box: Container
) -> None:
    pid, count = operator.counting("counter")
    box.power_off()
    box.power_on()

    # Reading its record wakes no sandbox, so the platform must resume it.
    def is_running() -> bool:
        record, _ = operator.client("get", "counter", "--json").communicate()
        return '"state": "running"' in record and box.holds("pgrep qemu-system")

    wait_for("the sandbox to run again", is_running)
    after = operator.counting("counter")
    assert after[0] == pid and after[1] > count


def test_the_workers_registry_logins_are_for_root_alone(box: Container) -> None:
    logins = "/etc/coppice/worker/registry-auth.json"
    assert box.sh(f"stat -c '%U %a' {logins}").strip() == "root 600"
    assert '"auth": "YTpi"' in box.sh(f"cat {logins}")
    assert "registry_auth = " in box.sh("cat /etc/coppice/worker/config.toml")


def test_a_firecracker_that_fails_its_checksum_or_the_check_reaches_no_worker(
    operator: Operator, box: Container
) -> None:
    settings = "cat /etc/coppice/worker/config.toml"
    before = box.pid("worker"), box.sh(settings)
    checksum = archives.stand_in(operator.folder, "1.17.0", "12.0")
    published = operator.folder / "firecracker-v1.17.0-x86_64.tgz.sha256.txt"
    published.write_text("0" * 64)
    newer = {"coppice_firecracker_version": "1.17.0"}
    assert f"has the checksum {checksum}" in operator.refusal("install.yml", **newer)

    # Without its variable the worker looks in Firecracker's folders, where no VMM can run a guest.
    published.write_text(checksum)
    refusal = operator.refusal("install.yml", coppice_environment={}, **newer)
    assert "the check of /opt/coppice/firecracker/1.17.0 failed" in refusal
    assert (box.pid("worker"), box.sh(settings)) == before


def test_an_uninstall_does_not_wait_for_a_scheduler_that_is_down(
    operator: Operator, box: Container
) -> None:
    box.sh("systemctl stop coppice-scheduler")
    handovers = "journalctl -u coppice-worker | grep -c 'moving or suspending'"
    before = box.sh(handovers)
    operator.play(
        "uninstall.yml", confirm="uninstall", keep_nothing=True, purge_seaweedfs=True
    )
    assert box.sh(handovers) == before
    assert box.leftovers() == ""
