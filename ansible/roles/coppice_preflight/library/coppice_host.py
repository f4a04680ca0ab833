#!/usr/bin/python
"""What can be checked before anything is installed."""

from __future__ import annotations

import hashlib
import ipaddress
import platform
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: coppice_host
short_description: Fail with all that a host lacks for its Coppice roles
description: Returns C(key_digest), which tells cluster keys apart. It changes nothing.
author: The Coppice project
options:
  address: {description: Where its nodes are to listen., type: str, required: true}
  may_be_public: {description: Whether that may be a public address., type: bool, default: false}
  vmm: {description: The VMM of its worker if it has one., type: str, default: ""}
  free_gib: {description: The room that each data directory needs., type: dict, required: true}
"""

CLUSTER_KEY = Path("/etc/coppice/scheduler/cluster.key")


def system() -> Iterator[str]:
    if not Path("/etc/debian_version").exists():
        yield "it runs neither Debian nor Ubuntu"
    if not Path("/run/systemd/system").is_dir():
        yield "it does not run systemd"
    if platform.machine() != "x86_64":
        yield f"it is {platform.machine()}, and Coppice is built for x86_64"


def network(address: str, may_be_public: bool) -> Iterator[str]:
    try:
        if ipaddress.IPv4Address(address).is_global and not may_be_public:
            yield (
                f"{address} is public, and some nodes speak plain HTTP: set coppice_address to "
                "a private one, or coppice_address_may_be_public if a firewall guards it"
            )
        with socket.socket() as probe:
            probe.bind((address, 0))
    except (OSError, ValueError):
        yield f"{address} is not one of its IPv4 addresses: set coppice_address to its private one"


def devices(vmm: str) -> Iterator[str]:
    if vmm == "firecracker":
        if not {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split()):
            yield "no KVM: the processor offers neither vmx nor svm. Turn on virtualisation"
        elif not Path("/dev/kvm").exists():
            yield "no KVM: there is no /dev/kvm. Load kvm_intel or kvm_amd"
    if not Path("/dev/fuse").exists():
        yield "no FUSE: there is no /dev/fuse. Load the module fuse"
    if not Path("/dev/net/tun").exists():
        yield "no tap devices: there is no /dev/net/tun. Load the module tun"


def disk(folder: Path, needed: float) -> Iterator[str]:
    # A full disk must not keep settings or a mended release from a node that has data.
    if folder.is_dir() and any(folder.iterdir()):
        return
    nearest = next(path for path in [folder, *folder.parents] if path.exists())
    free = shutil.disk_usage(nearest).free / 2**30
    if free < needed:
        yield f"too little disk: {folder} needs {needed:g} GiB, and {nearest} has {free:.1f} free"


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "address": {"type": "str", "required": True},
            "may_be_public": {"type": "bool", "default": False},
            "vmm": {"type": "str", "default": ""},
            "free_gib": {"type": "dict", "required": True},
        },
        supports_check_mode=True,
    )
    faults = list(system())
    faults += network(module.params["address"], module.params["may_be_public"])
    if module.params["vmm"]:
        faults += devices(module.params["vmm"])
    for folder, needed in module.params["free_gib"].items():
        faults += disk(Path(folder), float(needed))
    if faults:
        module.fail_json(msg="This host is not ready:\n" + "\n".join(faults))
    held = CLUSTER_KEY.read_bytes().strip().lower() if CLUSTER_KEY.exists() else b""
    module.exit_json(
        changed=False, key_digest=hashlib.sha256(held).hexdigest() if held else ""
    )


if __name__ == "__main__":
    main()
