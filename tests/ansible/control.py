"""What an operator has: an inventory, the playbooks, and the command line."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from hosts import HERE, Host, Site, wait_for

PLAYBOOKS = HERE.parent.parent / "ansible"
BINARY = Path(os.environ["COPPICE_TEST_BINARY"])
# It starts no program, since each costs an emulated guest dearly.
COUNTER = """mkfifo /run/never; exec 3<>/run/never
while :; do echo $$ $((++n)) 1<>/run/count; read -t 0.5 -u 3; done"""


class Operator:
    def __init__(self, site: Site, name: str, inventory: str, balancer: Host) -> None:
        self.site, self.folder, self.balancer = site, site.folder / name, balancer
        self.folder.mkdir()
        self.inventory, self.secrets = self.folder / inventory, self.folder / "secrets"
        self.authority = self.secrets / "tls.crt"
        self.settings: dict[str, Any] = {}
        self.hidden: set[str] = set()
        self.admin_key = ""
        self.vault_password = self.folder / "vault-password"
        self.vault_password.write_text("a password for the tests\n")

    def ansible(
        self, program: str, *words: str | Path
    ) -> subprocess.CompletedProcess[str]:
        shared = [
            "-oControlMaster=auto",
            "-oControlPersist=300",
            *self.site.ssh_options,
        ]
        variables = {
            "PATH": os.environ["PATH"],
            "LC_ALL": "C.UTF-8",
            "HOME": str(self.site.folder),
            "ANSIBLE_SSH_ARGS": shlex.join(shared),
            "ANSIBLE_SSH_CONTROL_PATH": f"{self.site.folder}/ssh/%%h",
            "ANSIBLE_TIMEOUT": "120",
            "ANSIBLE_VAULT_PASSWORD_FILE": str(self.vault_password),
        }
        line = [sys.executable, "-m", "ansible", program]
        if other := os.environ.get("COPPICE_TEST_ANSIBLE_BIN"):
            line = [f"{other}/ansible-{program}"]
        else:
            variables["PYTHONPATH"] = os.environ["PYTHONPATH"]
        (self.site.folder / "ssh").mkdir(exist_ok=True)
        return subprocess.run(
            [*line, *words],
            cwd=PLAYBOOKS,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def attempt(
        self, playbook: str, extra: dict[str, Any], *flags: str
    ) -> tuple[bool, str]:
        """Each run is as talkative as Ansible gets about tasks, and is searched for secrets."""
        (self.folder / "group_vars").mkdir(exist_ok=True)
        (self.folder / "group_vars/all.json").write_text(json.dumps(self.settings))
        words = [
            "-i",
            self.inventory,
            "-vvv",
            "--diff",
            "-e",
            json.dumps(extra),
            *flags,
        ]
        done = self.ansible("playbook", *words, playbook)
        (self.folder / "last.log").write_text(done.stdout)
        for file in self.secrets.glob("*.key"):
            if not (text := file.read_text()).startswith("$ANSIBLE_VAULT"):
                self.hidden.update(re.findall(r"\S{32,}", text))
                self.admin_key = (
                    text.strip() if file.name == "admin.key" else self.admin_key
                )
        assert not [secret for secret in self.hidden if secret in done.stdout]
        assert not re.search(r"PRIVATE KEY|copjoin1_", done.stdout)
        return done.returncode == 0, done.stdout

    def play(self, playbook: str, *flags: str, **extra: Any) -> str:
        passed, output = self.attempt(playbook, extra, *flags)
        assert passed, failures(output)
        return output

    def refusal(self, playbook: str, *flags: str, **extra: Any) -> str:
        passed, output = self.attempt(playbook, extra, *flags)
        assert not passed, f"{playbook} passed"
        return " ".join(failures(output).split())

    def client(self, *words: str) -> subprocess.Popen[str]:
        variables = {
            "COPPICE_URL": f"https://{self.balancer.address}",
            "COPPICE_API_KEY": self.admin_key,
            "COPPICE_CA_FILE": str(self.authority),
        }
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [BINARY, *words],
            env=variables,
            stdin=subprocess.DEVNULL,
            text=True,
            **pipes,
        )

    def coppice(self, *words: str) -> str:
        client = self.client(*words)
        output, errors = client.communicate(timeout=1800)
        assert client.returncode == 0, f"coppice {words}: {errors}"
        return output.strip()

    def ask(self, *words: str) -> Any:
        return json.loads(self.coppice(*words, "--json"))

    def start_counting(self, name: str, *flags: str) -> None:
        self.coppice("create", "--name", name, "--memory", "256", *flags)
        self.coppice("exec", name, "--detach", "--", "bash", "-c", COUNTER)

    def counting(self, name: str) -> tuple[int, int]:
        """The counter's pid and count, once it has been seen to rise."""

        def read() -> tuple[int, int]:
            script = "until grep -s . /run/count; do sleep 0.2; done"
            pid, count = self.coppice("exec", name, "--", "sh", "-c", script).split()
            return int(pid), int(count)

        first = read()
        wait_for("the count to rise", lambda: read() > first, 120)
        return first


def failures(output: str) -> str:
    found = re.findall(
        r"^(?:fatal|failed|\[?ERROR).*(?:\n(?: .*)?$)*", output, re.MULTILINE
    )
    return "\n".join(found) or output[-3000:]


def changes(output: str) -> list[str]:
    """The tasks that changed something."""
    tasks = output.split("\nTASK [")[1:]
    return [
        task.split("]")[0]
        for task in tasks
        if re.search("^changed: ", task, re.MULTILINE)
    ]
