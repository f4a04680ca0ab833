#!/usr/bin/python
"""Asks the running process, not the last run's results, so a run that was cut short is finished."""

from __future__ import annotations

import http.client
import re
import time
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: coppice_probe
short_description: Tell whether a Coppice node is ready, and runs with the settings on its disk
description: Returns C(ready), C(current) and C(lost_vms). It changes nothing.
author: The Coppice project
options:
  role: {description: The node's role., type: str, required: true}
  wait_s: {description: How long a node that runs may take to be ready., type: int, default: 0}
  require: {description: Fail with its log unless it is ready., type: bool, default: false}
"""


def read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def fetch(address: str, path: str) -> str | None:
    connection = http.client.HTTPConnection(address, timeout=5)
    try:
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.read().decode() if answer.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def lost_vms(address: str) -> int:
    series = r'^coppice_worker_adoptions_total\{outcome="lost"\} (\d+)'
    found = re.search(series, fetch(address, "/metrics") or "", re.MULTILINE)
    return int(found[1]) if found else 0


def variables(pid: str) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in read(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs}


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "role": {"type": "str", "required": True},
            "wait_s": {"type": "int", "default": 0},
            "require": {"type": "bool", "default": False},
        },
        supports_check_mode=True,
    )
    role = module.params["role"]
    unit, environment = f"coppice-{role}.service", f"/etc/coppice/{role}/environment"

    def main_pid() -> str:
        return module.run_command(["systemctl", "show", "--value", "-pMainPID", unit])[
            1
        ].strip()

    pid, ready, address = main_pid(), False, ""
    deadline = time.monotonic() + module.params["wait_s"]
    # The wait ends with the process, since one that exits will not do better at its next start.
    while Path(f"/proc/{pid or 0}").exists():
        address = variables(pid).get("READY_ADDRESS", "")
        ready = bool(address) and fetch(address, "/readyz") is not None
        if ready or time.monotonic() >= deadline:
            break
        time.sleep(0.2)

    if module.params["require"] and not ready:
        log = module.run_command(
            ["journalctl", "--no-pager", "-ocat", "-n15", "-u", unit]
        )[1]
        module.fail_json(msg=f"{unit} did not become ready. Its log ends:\n{log}")

    written = re.search('^SETTINGS_DIGEST="(.*)"$', read(environment), re.MULTILINE)
    current = (
        written is not None and variables(pid).get("SETTINGS_DIGEST") == written[1]
    )
    lost = lost_vms(address) if ready and role == "worker" else 0
    module.exit_json(changed=False, ready=ready, current=current, lost_vms=lost)


if __name__ == "__main__":
    main()
