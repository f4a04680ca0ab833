"""Archives laid out as the releases of Coppice, Firecracker and SeaweedFS are."""

import hashlib
import io
import tarfile
from pathlib import Path


def pack(archive: Path, programs: dict[str, bytes], suffix: str = ".sha256") -> str:
    """Returns the checksum, which it also writes beside the archive."""
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for name, content in programs.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
    Path(f"{archive}{suffix}").write_text(f"{checksum}  {archive.name}\n")
    return checksum


def coppice(folder: Path, version: str, program: bytes) -> Path:
    name = f"coppice-{version}-x86_64-linux"
    pack(folder / f"{name}.tar.gz", {f"{name}/coppice": program})
    return folder / f"{name}.tar.gz"


def firecracker(folder: Path, version: str, vmm: bytes, jailer: bytes) -> str:
    build = f"v{version}-x86_64"
    programs = {
        f"release-{build}/firecracker-{build}": vmm,
        f"release-{build}/jailer-{build}": jailer,
    }
    return pack(folder / f"firecracker-{build}.tgz", programs, ".sha256.txt")


def seaweedfs(folder: Path, program: bytes) -> Path:
    archive = folder / "linux_amd64.tar.gz"
    pack(archive, {"weed": program})
    checksum = hashlib.md5(archive.read_bytes()).hexdigest()
    Path(f"{archive}.md5").write_text(f"{checksum}\n")
    return archive


def stand_in(folder: Path, version: str, snapshot_format: str) -> str:
    """A Firecracker that only tells its versions, for hosts where the real one may not run."""
    script = f"""#!/bin/sh
case $1 in --version) echo Firecracker v{version} ;; *) echo v{snapshot_format}.0 ;; esac
""".encode()
    return firecracker(folder, version, script, script)
