"""JavaScript, on Node.js."""

import json
from dataclasses import asdict
from pathlib import Path

from ipykernel.kernelapp import IPKernelApp

from .variables import Changes
from .wrapper import Wrapper


class JavaScript(Wrapper):
    language_info = {"name": "javascript"}

    def program(self) -> list[str]:
        return ["node", str(Path(__file__).with_name("cells.mjs"))]

    def request(self, number: int, code: str, changes: Changes) -> str:
        return json.dumps({"cell": number, "code": code, **asdict(changes)}) + "\n"


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=JavaScript)
