"""The example for one host, with every source a file of the control machine."""

import os
from pathlib import Path

import archives
from control import BINARY, PLAYBOOKS, Operator
from hosts import Container, Site


def prepare(site: Site, name: str, box: Container, more_hosts: str = "") -> Operator:
    operator = Operator(site, name, "hosts.ini", box)
    example = (PLAYBOOKS / "examples/one-host.ini").read_text()
    for address in ["203.0.113.10", "127.0.0.1"]:
        example = example.replace(address, box.address)
    operator.inventory.write_text(example + more_hosts)
    archives.coppice(operator.folder, "0.1.0", BINARY.read_bytes())
    archives.stand_in(operator.folder, "1.16.2", site.qemu_format())
    weed = Path(os.environ["COPPICE_TEST_SEAWEEDFS"]).read_bytes()
    operator.settings = {
        "coppice_vmm": "qemu",
        "coppice_environment": {"COPPICE_VMM_DIRS": "/usr/bin"},
        "coppice_worker_settings": {
            "labels": {"host": "{{ inventory_hostname }}"},
            "disk_mib_per_s": 300,
        },
        "coppice_registry_auth": {"auths": {"registry.test": {"auth": "YTpi"}}},
        "coppice_tuning_wanted": True,
        "coppice_tuning_disable_ksm": False,
        "coppice_firecracker_wanted": True,
        "coppice_firecracker_archive": "firecracker-vVERSION-x86_64.tgz",
        "coppice_seaweedfs_archive": archives.seaweedfs(operator.folder, weed).name,
        "coppice_preflight_free_gib": {"scheduler": 1, "worker": 2},
    }
    return operator
