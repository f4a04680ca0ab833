import contextlib
import io
import os
import random
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import pytest

from coppice import NotFoundError, ProtocolError, Sandbox, Template, TransportError, _archive
from coppice._archive import DirectoryTar, unpack
from coppice._dockerignore import DockerIgnore

from .mock_gateway import MockGateway, hang_up, record, refuse, reply, stream

FILE = reply({"kind": "file"})
Entry = tuple[str, bytes, str]


def tar_of(*entries: Entry) -> io.BytesIO:
    """An entry is a name, a type, and a file's text or a link's target."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, kind, text in entries:
            entry, content = tarfile.TarInfo(name), text.encode() * (kind == tarfile.REGTYPE)
            entry.type, entry.linkname, entry.size, entry.mode = kind, text, len(content), 0o4777
            tar.addfile(entry, io.BytesIO(content))
    data.seek(0)
    return data


@pytest.fixture
def target(tmp_path: Path) -> Path:
    """A directory to unpack into, beside a file that must not change."""
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "target").mkdir()
    return tmp_path / "target"


def assert_contained(target: Path) -> None:
    precious = target.parent / "precious"
    assert sorted(os.listdir(target.parent)) == ["precious", "target"]
    assert (precious.read_text(), precious.stat().st_nlink) == ("mine", 1)


def test_a_directory_survives_packing(tmp_path: Path, target: Path) -> None:
    source, long_name = tmp_path / "source", "é" * 120
    (source / "empty").mkdir(parents=True)
    (source / long_name).write_bytes(b"x" * 300_001)
    (source / long_name).chmod(0o700)
    (source / "link").symlink_to("../precious")
    os.mkfifo(source / "pipe")
    unpack(io.BytesIO(b"".join(DirectoryTar(source))), target)
    assert sorted(os.listdir(target)) == ["empty", "link", long_name]
    assert os.readlink(target / "link") == "../precious"
    status = (target / long_name).stat()
    assert (status.st_size, status.st_mode & 0o777) == (300_001, 0o700)


ESCAPES: dict[str, list[Entry]] = {
    "parent": [("../precious", tarfile.REGTYPE, "x")],
    "through a link": [("up", tarfile.SYMTYPE, ".."), ("up/precious", tarfile.REGTYPE, "x")],
    "link as a directory": [("up", tarfile.SYMTYPE, ".."), ("up", tarfile.DIRTYPE, "")],
    "hard link": [("a", tarfile.LNKTYPE, "../precious")],
    "hard link to a link": [("a", tarfile.SYMTYPE, "../precious"), ("b", tarfile.LNKTYPE, "a")],
    "the target itself": [(".", tarfile.SYMTYPE, "..")],
    "sparse": [("a", tarfile.GNUTYPE_SPARSE, "")],
    "too deep": [("a/" * 300, tarfile.DIRTYPE, "")],
    "huge header": [("a" * (2 << 20), tarfile.REGTYPE, "x")],
}


@pytest.mark.parametrize("entries", ESCAPES.values(), ids=ESCAPES.keys())
def test_a_bad_archive_is_refused(target: Path, entries: list[Entry]) -> None:
    with pytest.raises(ProtocolError):
        unpack(tar_of(*entries), target)
    assert_contained(target)


def test_an_absolute_name_is_refused(target: Path) -> None:
    with pytest.raises(ProtocolError, match="outside"):
        unpack(tar_of((str(target.parent / "precious"), tarfile.REGTYPE, "x")), target)
    assert_contained(target)


def test_a_file_replaces_a_link_and_loses_setuid(target: Path) -> None:
    link, device = ("a", tarfile.SYMTYPE, "../precious"), ("null", tarfile.CHRTYPE, "")
    unpack(tar_of(link, ("a", tarfile.REGTYPE, "x"), device), target)
    assert os.listdir(target) == ["a"] and not (target / "a").stat().st_mode & 0o7000
    assert_contained(target)


def test_no_sequence_of_entries_escapes(target: Path) -> None:
    generator = random.Random(0)
    kinds = [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]
    names, links = ["a", "b", "a/b", "a/precious", "b/precious"], ["..", "../precious", "a", "b"]
    for _ in range(300):
        entries = [
            (generator.choice(names), generator.choice(kinds), generator.choice(links))
            for _ in range(3)
        ]
        with contextlib.suppress(ProtocolError, OSError):
            unpack(tar_of(*entries), target)
        assert_contained(target)
        shutil.rmtree(target)
        target.mkdir()


def test_a_private_directory_is_never_open_to_others(target: Path) -> None:
    def directory(name: str, mode: int) -> bytes:
        entry = tarfile.TarInfo(name)
        entry.type, entry.mode = tarfile.DIRTYPE, mode
        return entry.tobuf()

    with pytest.raises(ProtocolError):
        unpack(io.BytesIO(directory("private", 0o700) + directory("..", 0o700)), target)
    unpack(io.BytesIO(directory("fixed", 0o500) + directory("fixed/inner", 0o700)), target)
    modes = [(target / it).stat().st_mode & 0o777 for it in ("private", "fixed")]
    assert modes == [0o700, 0o500]


def test_entries_are_limited(target: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_archive, "MAX_ENTRIES", 2)
    unpack(tar_of(*[("a", tarfile.DIRTYPE, "")] * 2), target)
    with pytest.raises(ProtocolError, match="entries"):
        unpack(tar_of(*[("a", tarfile.DIRTYPE, "")] * 3), target)


@pytest.mark.parametrize(
    ("patterns", "excluded", "included"),
    [
        ("*.log", ["a.log", "a.log/b"], ["dir/a.log", "a.logs"]),
        ("**/*.log", ["a.log", "dir/sub/a.log"], ["log"]),
        ("**.log", ["a.log", "dir/a.log"], ["log"]),
        ("/build/\n# src", ["build", "build/a"], ["src", "src/build", "builder"]),
        ("*\n!src\nsrc/.env", [".git", "src/.env"], ["src", "src/a"]),
        ("a?[0-9]\n[^b]z\n\\*", ["ab1", "az", "*"], ["a/1", "abc", "bz"]),
        ("a/**/z\nb/**", ["a/z", "a/b/c/z", "b/c"], ["a/y", "b"]),
    ],
)
def test_dockerignore(patterns: str, excluded: list[str], included: list[str]) -> None:
    assert list(filter(DockerIgnore(patterns).excludes, excluded + included)) == excluded


def test_a_build_sends_only_what_is_not_ignored(gateway: MockGateway, tmp_path: Path) -> None:
    (tmp_path / "keys").mkdir()
    files = {".dockerignore": "keys\n!keys/public\n.*", "Dockerfile": "FROM scratch"}
    for name, text in {**files, "keys/private": "", "keys/public": ""}.items():
        (tmp_path / name).write_text(text)
    gateway.expect(reply({}), reply(record("bd1")))
    with Template.start_build("web:v2", tmp_path) as build:
        build.keep()
    context, request = gateway.requests
    with tarfile.open(fileobj=io.BytesIO(context.body)) as tar:
        assert tar.getnames() == ["Dockerfile", "keys/public"]
    assert (request.json()["dockerfile"], request.json()["tags"]) == ("FROM scratch", ["v2"])


def test_a_broken_download_starts_over_or_fails(gateway: MockGateway, box: Sandbox) -> None:
    broken = stream(b"the old and longer version", then=hang_up)
    gateway.expect(broken, stream(b"new"), broken)
    assert box.files.read("a") == b"new"
    with box.files.open("a") as download, pytest.raises(TransportError):
        list(download)


def test_a_failed_download_leaves_the_local_file(
    gateway: MockGateway, box: Sandbox, target: Path
) -> None:
    gateway.expect(FILE, stream(b"half", then=hang_up), refuse("not_found"))
    with pytest.raises(NotFoundError):
        box.files.download("a", target.parent / "precious")
    assert_contained(target)


def test_a_missing_sandbox_is_not_a_missing_file(gateway: MockGateway, box: Sandbox) -> None:
    gateway.expect(refuse("not_found"), FILE, refuse("not_found"), refuse("not_found"))
    assert not box.files.exists("a")
    with pytest.raises(NotFoundError):
        box.files.exists("a")


def test_transfers_take_flat_memory(gateway: MockGateway, box: Sandbox, target: Path) -> None:
    size, chunk = 48 << 20, bytes(1 << 16)
    gateway.keeps_bodies = False
    gateway.expect(FILE, stream(*[chunk] * (size // len(chunk))), reply(), reply())
    tracemalloc.start()
    try:
        box.files.download("a", target / "a")
        box.files.upload(target / "a", "a")
        box.files.upload(target, "directory")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (target / "a").stat().st_size == size and peak < size / 8
