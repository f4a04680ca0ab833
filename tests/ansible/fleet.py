"""Four containers with every role among them, and a fifth to add."""

import functools
import http.server
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import archives
from control import BINARY, Operator
from hosts import CONTROL, Container, Site, run

ROLES = {"schedulers": "scheduler", "gateways": "gateway", "workers": "worker"}


class Downloads(http.server.SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


class Fleet(Operator):
    def __init__(self, site: Site) -> None:
        names = ["edge", "one", "two", "three", "spare"]
        self.hosts = {
            name: Container(site, name, 10 + number, cached=name not in ["edge", "one"])
            for number, name in enumerate(names)
        }
        super().__init__(site, "fleet", "hosts.json", self.hosts["edge"])
        self.groups = {
            "schedulers": ["one", "two", "three"],
            "gateways": ["one", "two"],
            "workers": ["two", "three"],
            "balancers": ["edge"],
            "minio": ["edge"],
        }
        self.regroup()

        self.served = self.folder / "served"
        self.served.mkdir()
        handler = functools.partial(Downloads, directory=str(self.served))
        self.server = http.server.ThreadingHTTPServer((CONTROL, 80), handler)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

        # This fleet stands for one that was installed with MinIO, which had this name.
        self.minio = self.folder / "minio.RELEASE.2025-04-22T22-12-26Z"
        self.minio.symlink_to(os.environ["COPPICE_TEST_MINIO"])
        # The stand-ins take QEMU's format, so the fleet's real snapshots decide which are kept.
        self.format = site.qemu_format()
        self.settings = {
            "coppice_vmm": "qemu",
            "coppice_release_archive": self.publish("0.1.0", BINARY.read_bytes()),
            "coppice_minio_sha256": run("sha256sum", self.minio).split()[0],
            "coppice_preflight_free_gib": {"scheduler": 1, "worker": 2},
            "coppice_firecracker_wanted": True,
            "coppice_firecracker_archive": f"http://{CONTROL}/firecracker-vVERSION-x86_64.tgz",
            # This goes over the `vmm_dirs` in a worker's file, where it would find no QEMU.
            "coppice_environment": {"COPPICE_VMM_DIRS": "/usr/bin"},
            # The hosts share a busy machine, and an election should come only from a restart.
            "coppice_scheduler_settings": {"election_timeout_ms": 3000},
            "coppice_ready_timeout_s": 300,
        }
        self.first_firecracker = self.choose_firecracker("1.13.2", self.format)

    def regroup(self, **groups: list[str]) -> None:
        self.groups.update(groups)
        inventory = {
            f"coppice_{group}": {
                "hosts": {it: {"ansible_host": self.hosts[it].address} for it in names}
            }
            for group, names in self.groups.items()
        }
        self.inventory.write_text(json.dumps(inventory))

    def publish(self, version: str, program: bytes) -> str:
        return (
            f"http://{CONTROL}/{archives.coppice(self.served, version, program).name}"
        )

    def choose_firecracker(self, version: str, snapshot_format: str) -> dict[str, str]:
        checksum = archives.stand_in(self.served, version, snapshot_format)
        self.settings["coppice_firecracker_version"] = version
        return {"version": version, "format": snapshot_format, "sha256": checksum}

    def start(self, *names: str) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: self.hosts[name].start(), names))

    def nodes(self) -> list[tuple[str, str]]:
        return [
            (role, name) for group, role in ROLES.items() for name in self.groups[group]
        ]

    def pids(self) -> dict[tuple[str, str], str]:
        return {(role, name): self.hosts[name].pid(role) for role, name in self.nodes()}

    def holder(self) -> Container:
        """The worker that has the only running sandbox."""
        workers = self.ask("cluster", "status")["workers"]
        [name] = [worker["name"] for worker in workers if worker["sandboxes"]]
        return self.hosts[name]

    def destroy(self) -> None:
        self.server.shutdown()
        for host in self.hosts.values():
            host.destroy()
