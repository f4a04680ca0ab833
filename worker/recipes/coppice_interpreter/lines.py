"""Turns what a Jupyter kernel publishes into the lines of an `/execute` answer."""

import json
import re
import time
from typing import Any

from .kernels import CHART_TYPE, TABLE_TYPE

FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE_TYPE: "data",
    CHART_TYPE: "chart",
}
BASE64_FIELDS = ("png", "jpeg", "pdf")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def line(kind: str, **fields: object) -> bytes:
    # In ASCII, because some clients also split lines at Unicode's separators.
    return json.dumps({"type": kind, **fields}, ensure_ascii=True).encode() + b"\n"


def error(name: str, value: str, traceback: str = "") -> bytes:
    return line("error", name=name, value=value, traceback=traceback)


def translate(kind: str, content: dict[str, Any]) -> bytes | None:
    match kind:
        case "execute_input":
            return line(
                "number_of_executions", execution_count=content["execution_count"]
            )
        case "stream":
            return line(content["name"], text=content["text"], timestamp=time.time_ns())
        case "error":
            traceback = COLOUR.sub("", "\n".join(content["traceback"]))
            return error(content["ename"], content["evalue"], traceback)
        case "execute_result" | "display_data" | "update_display_data":
            return _result(content["data"], is_main=kind == "execute_result")
    return None


def _result(formats: dict[str, Any], *, is_main: bool) -> bytes:
    fields = {FIELDS[kind]: it for kind, it in formats.items() if kind in FIELDS}
    for name in fields.keys() & BASE64_FIELDS:
        # Kernels break base64 into lines, which strict decoders refuse.
        fields[name] = str(fields[name]).replace("\n", "")
    if extra := {kind: it for kind, it in formats.items() if kind not in FIELDS}:
        fields["extra"] = extra
    return line("result", is_main_result=is_main, **fields)
