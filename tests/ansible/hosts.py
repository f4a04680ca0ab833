"""Hosts that run systemd and sshd, on a bridge that leads nowhere else."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

HERE = Path(__file__).parent
CONTROL = "10.77.0.1"
CGROUPS = Path("/sys/fs/cgroup")


def run(*words: str | Path) -> str:
    done = subprocess.run(
        words, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, f"{words} failed: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def wait_for(what: str, holds: Callable[[], object], limit_s: float = 300) -> None:
    deadline = time.monotonic() + limit_s
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.3)


class Site:
    """The network, and the files that each host starts from."""

    def __init__(self, folder: Path) -> None:
        links = [
            line.split()[0]
            for line in run("ip", "-brief", "link", "show", "up").splitlines()
        ]
        assert not links, (
            "run these with `cargo xtask ansible`, which gives them a network"
        )
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "site", "up", "type", "bridge")
        run("ip", "address", "add", f"{CONTROL}/24", "dev", "site")

        self.folder, self.root, self.key = folder, folder / "root", folder / "ssh-key"
        self.root.mkdir()
        run(
            "tar",
            "-xpf",
            os.environ["COPPICE_TEST_HOST_ROOT"],
            "--exclude=./dev/*",
            "-C",
            self.root,
        )
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key)
        (self.root / "home/admin/.ssh").mkdir()
        shutil.copy(f"{self.key}.pub", self.root / "home/admin/.ssh/authorized_keys")
        (self.root / "etc/hosts").write_text("127.0.0.1 localhost\n")
        (self.root / "etc/resolv.conf").write_text("nameserver 127.0.0.1\n")
        (self.root / "etc/hostname").write_text("localhost\n")

        # No template can be built without a way out, so workers start with a full cache.
        self.cached = folder / "cached"
        cache = self.cached / "var/cache/coppice"
        cache.mkdir(parents=True)
        filled = Path(os.environ["COPPICE_CACHE_DIR"])
        run("cp", "-r", *filled.glob("kernel-*"), *filled.glob("base-*"), cache)
        self.ssh_options = [
            *[
                "-F",
                "/dev/null",
                "-i",
                str(self.key),
                "-oUser=admin",
                "-oIdentitiesOnly=yes",
            ],
            *[
                "-oStrictHostKeyChecking=no",
                "-oUserKnownHostsFile=/dev/null",
                "-oLogLevel=error",
            ],
        ]

    def qemu_format(self) -> str:
        """The format in the class of the snapshots that the hosts' QEMU takes."""
        version = run("chroot", self.root, "qemu-system-x86_64", "--version").split()[3]
        return ".".join(version.split(".")[:2])


class Host:
    def __init__(self, site: Site, name: str, number: int) -> None:
        self.site, self.name, self.number = site, name, number
        self.address, self.folder = f"10.77.0.{number}", site.folder / name
        self.mac = f"02:00:00:00:00:{number:02x}"

    def ssh(self, script: str) -> list[str]:
        quoted = script.replace("'", "'\\''")
        options = [*self.site.ssh_options, "-oConnectTimeout=30"]
        return ["ssh", *options, self.address, f"sudo sh -ec '{quoted}'"]

    def sh(self, script: str) -> str:
        return run(*self.ssh(script))

    def holds(self, script: str) -> bool:
        done = subprocess.run(
            self.ssh(script), capture_output=True, stdin=subprocess.DEVNULL
        )
        return done.returncode == 0

    def pid(self, role: str) -> str:
        return self.sh(f"systemctl show --value -p MainPID coppice-{role}")

    def outliving(self) -> list[str]:
        """The pid and command of each VMM, pager and egress gateway."""
        found = self.sh(
            "pgrep -af '^[^ ]*(qemu-system|firecracker|coppice (pager|egress))'"
        )
        return sorted(found.splitlines())

    def leftovers(self) -> str:
        return self.sh(
            """
            find / /run /sys/fs/cgroup /sys/fs/cgroup/*/ -xdev -iname '*coppice*'
            grep -h coppice /etc/passwd /etc/group || true
            cut -d" " -f2 /proc/mounts | grep coppice || true
            ps -eo comm | grep -E 'coppice|qemu|firecracker|haproxy|minio|weed' || true
            systemctl list-units --all --plain --no-legend 'coppice*'
            """
        )


def own_cgroups() -> Iterator[Path]:
    if (CGROUPS / "cgroup.controllers").exists():
        # A cgroup that holds processes can give its children no controllers.
        yield CGROUPS
        return
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        yield (
            CGROUPS
            / (controllers.removeprefix("name=") or "unified")
            / path.lstrip("/")
        )


class Container(Host):
    def __init__(
        self, site: Site, name: str, number: int, *, cached: bool = False
    ) -> None:
        super().__init__(site, name, number)
        self.layers = f"{site.cached}:{site.root}" if cached else str(site.root)
        self.cgroups = [own / f"{site.folder.name}-{name}" for own in own_cgroups()]
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.folder.mkdir()
        self.power_on()

    def power_on(self) -> None:
        # In every hierarchy, so that its systemd sees the top of none.
        for cgroup in self.cgroups:
            cgroup.mkdir()
            if (cgroup / "tasks").exists() and (cgroup / "cpuset.cpus").exists():
                for name in ["cpuset.cpus", "cpuset.mems"]:
                    (cgroup / name).write_text((cgroup.parent / name).read_text())
        enter = "".join(f"echo 0 >{cgroup}/cgroup.procs; " for cgroup in self.cgroups)
        namespaces = "--net --pid --mount --uts --ipc --cgroup --kill-child"
        line = [
            "sh",
            "-ec",
            f'{enter} exec unshare {namespaces} "$@"',
            "-",
            HERE / "container.sh",
        ]
        self.process = process = subprocess.Popen(
            [*line, self.folder, self.layers],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        net = f"/proc/{process.pid}/ns/net"
        wait_for(
            "its network", lambda: os.readlink(net) != os.readlink("/proc/self/ns/net")
        )
        inner = ["name", "eth0", "address", self.mac, "netns", str(process.pid)]
        run(
            "ip",
            "link",
            "add",
            self.name,
            "up",
            "master",
            "site",
            "type",
            "veth",
            "peer",
            *inner,
        )
        run(
            "nsenter",
            f"--net={net}",
            "ip",
            "address",
            "add",
            f"{self.address}/24",
            "dev",
            "eth0",
        )
        run("nsenter", f"--net={net}", "ip", "link", "set", "eth0", "up")
        wait_for(
            f"sshd on {self.name}",
            lambda: process.poll() is not None or self.holds("true"),
        )
        assert process.poll() is None, f"{self.name} did not start"

    def power_off(self) -> None:
        """An orderly shutdown: systemd stops each unit, kills what is left, and exits."""
        assert self.process
        # The connection may end before the answer.
        self.holds("systemctl poweroff")
        self.process.wait(600)
        self.cut_power()

    def destroy(self) -> None:
        """As a fire would: nothing is stopped in good order, and no file is left."""
        self.cut_power()
        shutil.rmtree(self.folder, ignore_errors=True)

    def cut_power(self) -> None:
        if self.process:
            subprocess.run(["ip", "link", "delete", self.name], capture_output=True)
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()
            self.process = None

        def gone(cgroup: Path) -> bool:
            subprocess.run(
                ["find", cgroup, "-type", "d", "-delete"], capture_output=True
            )
            return not cgroup.exists()

        wait_for(
            "its cgroups to empty", lambda: all([gone(it) for it in self.cgroups]), 60
        )
        # Ansible's connection to it would hang.
        for socket in self.site.folder.glob(f"ssh/{self.address}"):
            socket.unlink()
