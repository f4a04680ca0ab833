"""Volumes through E2B's Python SDK. `topics/e2b.rs` runs this."""

import asyncio
import io
import uuid
from collections.abc import Iterator

import pytest
from conftest import Create
from e2b import (
    AsyncVolume,
    AuthenticationException,
    SandboxException,
    Volume,
    VolumeException,
    VolumeFileType,
    VolumeNotFoundException,
    VolumePathNotFoundException,
)


@pytest.fixture
def volume() -> Iterator[Volume]:
    made = Volume.create(f"Data_{uuid.uuid4().hex[:8]}")
    yield made
    Volume.destroy(made.volume_id)


def test_a_volume_is_listed_found_and_destroyed(volume: Volume) -> None:
    assert (volume.volume_id, volume.name) in [
        (it.volume_id, it.name) for it in Volume.list()
    ]
    assert Volume.connect(volume.volume_id).name == volume.name
    for name in [volume.name, "a b", ""]:
        with pytest.raises(VolumeException, match="400"):
            Volume.create(name)
    assert Volume.destroy(volume.volume_id)
    assert not Volume.destroy(volume.volume_id)
    with pytest.raises(VolumeNotFoundException):
        Volume.connect(volume.volume_id)


def test_only_force_replaces_a_file_or_makes_its_folders(volume: Volume) -> None:
    with pytest.raises(VolumePathNotFoundException):
        volume.write_file("/a/b/é.txt", "one")
    entry = volume.write_file("/a/b/é.txt", "one", force=True)
    assert (entry.name, entry.path, entry.type) == (
        "é.txt",
        "/a/b/é.txt",
        VolumeFileType.FILE,
    )
    assert (entry.size, entry.mode, volume.get_info("/a").mode) == (3, 0o666, 0o777)
    with pytest.raises(VolumeException, match="409"):
        volume.write_file("/a/b/é.txt", "two")
    with pytest.raises(VolumeException, match="409"):
        volume.make_dir("/a")
    assert volume.make_dir("/a", force=True).type == VolumeFileType.DIRECTORY
    assert volume.read_file("a/b/é.txt") == "one"

    content = bytes(range(256)) * 4096
    entry = volume.write_file(
        "/a/b/é.txt", io.BytesIO(content), uid=7, mode=0o600, force=True
    )
    assert (entry.size, entry.uid, entry.mode) == (len(content), 7, 0o600)
    assert b"".join(volume.read_file("/a/b/é.txt", format="stream")) == content


def test_folders_are_listed_changed_and_removed(volume: Volume) -> None:
    made = volume.make_dir("/a", uid=1, gid=2, mode=0o750)
    assert (made.uid, made.gid, made.mode) == (1, 2, 0o750)
    volume.write_file("/a/empty", b"")
    assert [it.path for it in volume.list("/")] == ["/a"]
    assert [it.path for it in volume.list("/", depth=2)] == ["/a", "/a/empty"]
    changed = volume.update_metadata("/a", gid=3)
    assert (changed.uid, changed.gid, changed.mode) == (1, 3, 0o750)
    volume.remove("/a")
    assert not volume.exists("/a/empty")
    with pytest.raises(VolumePathNotFoundException):
        volume.remove("/a")
    with pytest.raises(VolumeException, match="400"):
        volume.remove("/")


def test_a_token_opens_only_its_own_volume(volume: Volume) -> None:
    async def visit() -> None:
        other = await AsyncVolume.create(f"other-{volume.name}")
        try:
            await other.write_file("/a", "async")
            assert await other.read_file("/a") == "async"
            with pytest.raises(AuthenticationException):
                await other.read_file("/a", token=volume.token)
        finally:
            await AsyncVolume.destroy(other.volume_id)

    asyncio.run(visit())


def test_a_mounted_volume_is_shared_with_the_content_api(
    volume: Volume, create: Create
) -> None:
    with pytest.raises(SandboxException, match="no-such"):
        create(volume_mounts={"/mnt/data": "no-such"})
    volume.write_file("/in/question", "6 * 7", force=True)
    sandbox = create(volume_mounts={"/mnt/data": volume})
    assert sandbox.get_info().volume_mounts == [
        {"name": volume.name, "path": "/mnt/data"}
    ]
    sandbox.commands.run(
        "cd /mnt/data/in && echo $(($(<question))) > answer && sync answer"
    )
    assert volume.read_file("/in/answer") == "42\n"
    with pytest.raises(VolumeException, match=sandbox.sandbox_id):
        Volume.destroy(volume.volume_id)
