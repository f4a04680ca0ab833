"""A host with cgroups version 2 and a /dev/kvm of its own: the lab VM, booted with systemd."""

import os
import shutil
import subprocess
from pathlib import Path

from hosts import Container, Host, run, wait_for

SETUP = """\
[Service]
Type=oneshot
ExecStart=modprobe --all kvm-amd tun virtio_net
ExecStart=chmod 666 /dev/fuse /dev/net/tun
ExecStart=ip address add {address}/24 dev eth0
ExecStart=ip link set eth0 up
"""


class Machine(Host):
    process: subprocess.Popen[bytes] | None = None

    def start(self, twin: Container, programs: dict[str, Path]) -> None:
        """Takes the place of `twin`, with its files and `programs`.

        Ansible's modules are too slow under emulation, so the playbooks have run on that.
        """
        kernel = max(
            self.site.cached.glob("var/cache/coppice/kernel-*"), key=os.path.getmtime
        )
        root, disk = self.folder / "root", self.folder / "disk"
        root.mkdir(parents=True)
        run("cp", "-al", f"{self.site.root}/.", f"{self.site.cached}/.", root)
        run("cp", "-al", kernel / "lib/modules", root / "usr/lib")
        run("cp", "-al", "--remove-destination", f"{twin.folder}/upper/.", root)
        # By these an overlay marks the files that were deleted.
        run("find", root, "-type", "c", "-delete")
        twin.destroy()
        for path, program in programs.items():
            shutil.copyfile(program, root / path)
        units = root / "etc/systemd/system"
        (units / "lab.service").write_text(SETUP.format(address=self.address))
        (units / "multi-user.target.wants/lab.service").symlink_to("../lab.service")
        run("mkfs.ext4", "-q", "-b4096", "-O^has_journal", "-d", root, disk, "32G")
        shutil.rmtree(root)

        run("ip", "tuntap", "add", self.name, "mode", "tap")
        run("ip", "link", "set", self.name, "up", "master", "site")
        # xtask/src/lab.rs says why each of these is needed. The host's KVM is never used.
        arguments = (
            "console=ttyS0 panic=-1 root=/dev/nvme0n1 rw rootwait mitigations=off "
            "rootflags=noinit_itable nvme_core.io_timeout=20 nvme_core.max_retries=50 "
            "tsc=reliable no_timer_check "
            f"tsc_early_khz={os.environ['COPPICE_TEST_TSC_KHZ']}"
        )
        self.process = process = subprocess.Popen(
            [
                *["qemu-system-x86_64", "-M", "q35", "-accel", "tcg", "-m", "3G"],
                *[
                    "-cpu",
                    os.environ["COPPICE_TEST_LAB_CPU"],
                    "-nodefaults",
                    "-no-reboot",
                ],
                *["-display", "none", "-serial", f"file:{self.folder}/console"],
                *["-kernel", kernel / "vmlinuz", "-append", arguments],
                *["-drive", f"id=lab,file={disk},format=raw,if=none,cache=unsafe"],
                *["-device", "nvme,serial=lab,drive=lab"],
                *["-netdev", f"tap,id=site,ifname={self.name},script=no,downscript=no"],
                *["-device", f"virtio-net-pci,netdev=site,romfile=,mac={self.mac}"],
            ],
            stdin=subprocess.DEVNULL,
        )
        wait_for(
            "sshd in the VM",
            lambda: process.poll() is not None or self.holds("true"),
            900,
        )
        assert process.poll() is None, (self.folder / "console").read_text(
            errors="replace"
        )

    def destroy(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
