"""Pauses and snapshots that keep no memory. Each ends in a cold boot."""

from conftest import Create, eventually
from e2b import SandboxState

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def test_a_timeout_can_keep_the_disk_alone(create: Create) -> None:
    sandbox = create(
        lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}}
    )
    sandbox.files.write("kept", "yes")
    boot = sandbox.files.read(BOOT_ID)
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    sandbox.connect()
    assert sandbox.files.read("kept") == "yes"
    assert sandbox.files.read(BOOT_ID) != boot


def test_a_snapshot_of_the_disk_boots_and_its_source_still_pauses(
    create: Create,
) -> None:
    source = create()
    source.files.write("kept", "yes")
    boot = source.files.read(BOOT_ID)
    copy = create(template=source.create_snapshot(mode="filesystem").snapshot_id)
    assert copy.files.read("kept") == "yes"
    assert copy.files.read(BOOT_ID) != boot
    source.pause()
    assert source.connect().files.read(BOOT_ID) == boot
