"""Turns the inventory into nodes, and settings into the files that hold them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ansible.errors import AnsibleFilterError


def nodes(hosts: Iterable[str], hostvars: Mapping[str, Any]) -> list[dict[str, str]]:
    def node(host: str) -> dict[str, str]:
        given = hostvars[host]
        ssh = str(given.get("ansible_host", host))
        name = given.get("coppice_name", re.sub("[^a-z0-9]+", "-", host.lower()))
        address = given.get("coppice_address", ssh)
        return {"host": host, "name": str(name), "address": str(address), "ssh": ssh}

    return [node(host) for host in hosts]


def toml(settings: Mapping[str, Any]) -> str:
    """A setting of null is left out."""

    def value(item: Any) -> str:
        if isinstance(item, Mapping):
            pairs = (f"{value(str(key))} = {value(item[key])}" for key in sorted(item))
            return "{ " + ", ".join(pairs) + " }"
        if isinstance(item, (list, tuple)):
            return "[" + ", ".join(map(value, item)) + "]"
        return json.dumps(item, ensure_ascii=False, default=str)

    kept = sorted(key for key in settings if settings[key] is not None)
    return "".join(f"{key} = {value(settings[key])}\n" for key in kept)


def environment(variables: Mapping[str, Any]) -> str:
    """Lines that systemd and sh read alike. Empty values are left out."""
    lines = []
    for name in sorted(variables):
        given = variables[name]
        text = str(given).lower() if isinstance(given, bool) else str(given).strip()
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or "\n" in text:
            raise AnsibleFilterError(
                f"{name} needs a plain name and a value of one line"
            )
        if text:
            quoted = re.sub(r'([\\"$`])', r"\\\1", text)
            lines.append(f'{name}="{quoted}"\n')
    return "".join(lines)


def source(place: str, folder: str) -> str:
    """A URL as it is, or a path on the control machine that starts at `folder`."""
    return place if "://" in place else os.path.join(folder, os.path.expanduser(place))


def plain(text: str) -> str:
    """A file's text without what an editor may have added."""
    return str(text).lstrip("\ufeff").replace("\r\n", "\n").strip()


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {
            "coppice_nodes": nodes,
            "coppice_toml": toml,
            "coppice_variables": environment,
            "coppice_source": source,
            "coppice_plain": plain,
        }
