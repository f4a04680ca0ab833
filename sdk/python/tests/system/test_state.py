"""Snapshots, timelines, branches and volumes."""

from pathlib import Path

import pytest

import coppice
from coppice import Client, Sandbox, Snapshot, Volume

from .support import eventually, small, unique


def test_a_snapshot_is_read_compared_restored_and_deleted(box: Sandbox, tmp_path: Path) -> None:
    box.files.write("/work/a", "one\n")
    with box.snapshot() as snapshot:
        box.files.write("/work/a", "two\n")
        snapshot.files.download("/work", tmp_path)
        assert (tmp_path / "a").read_text() == snapshot.files.read_text("/work/a") == "one\n"
        assert [(it.path, it.change) for it in box.diff(snapshot.id, path="/work")] == [
            ("/work/a", "modified")
        ]
        assert b"+one" in snapshot.patch(path="/work")

        sleeper = box.start("echo ready; sleep 999")
        with pytest.raises(coppice.CommandLostError):
            sleeper.wait(on_stdout=lambda _: box.rollback(snapshot))
        assert box.files.read("/work/a") == b"one\n"
    with pytest.raises(coppice.NotFoundError):
        Snapshot.get(snapshot.id)


def test_a_command_outlives_a_pause_and_a_suspend(box: Sandbox) -> None:
    with box.start("cat", stdin_open=True) as cat:
        box.pause()
        with pytest.raises(coppice.SandboxPausedError):
            cat.write("refused")
        box.suspend()
        assert box.info.state == "suspended"
        box.resume()
        cat.write("kept")
        cat.close_stdin()
        assert cat.wait(check=True).stdout == "kept"
    assert box.run("sleep 999", timeout_s=1).reason == "timeout"
    assert box.metrics().memory_used_bytes > 0


def test_steps_are_listed_and_undone(box: Sandbox) -> None:
    box.update(timeline=5)
    box.run("echo 42 > /answer", check=True)
    box.run("rm /answer", check=True)
    eventually(lambda: [it.state for it in box.timeline()] == ["saved", "saved"])
    first, _ = box.timeline()
    assert first.snapshot and Snapshot.get(first.snapshot).files.read("/answer") == b"42\n"
    box.undo()
    assert box.files.exists("/answer")
    box.update(timeline=None)
    assert box.info.timeline is None


def test_one_branch_is_kept(box: Sandbox, client: Client) -> None:
    with box.branch(2) as branches:
        results = branches.run("echo $COPPICE_BRANCH_INDEX")
        assert [it.stdout for it in results] == ["0\n", "1\n"]
        branches[1].keep()
    assert [it.refresh().state for it in branches] == ["deleted", "running"]
    branches[1].delete()


def test_a_volume_has_versions_and_a_branch_deletes_its_copy(
    client: Client, tmp_path: Path
) -> None:
    (tmp_path / "a").write_text("one")
    with Volume.create(unique("data")) as volume:
        volume.files.upload(tmp_path, "/set")
        volume.create_version("v1")
        volume.files.write("/set/a", "two")
        assert volume.at("v1").read("/set/a") == b"one"
        assert [it.name for it in volume.versions()] == ["v1"]
        assert [it.name for it in volume.files.list()] == ["set"]
        with Volume.create(unique("copy"), from_=f"{volume.id}@v1") as copy:
            copy.files.download("/set/a", tmp_path / "b")
            assert (tmp_path / "b").read_text() == "one" and not copy.files.exists("/b")

        mount = coppice.params.VolumeMount(volume=volume.id, path="/data", on_branch="copy")
        with small(volumes=[mount]) as box, box.branch() as (branch,):
            assert branch.run("cat /data/set/a").stdout == "two"
        with pytest.raises(coppice.NotFoundError):
            client.volumes.get(branch.info.volumes[0].volume)
        volume.rollback("v1")
        assert volume.files.read("/set/a") == b"one"
