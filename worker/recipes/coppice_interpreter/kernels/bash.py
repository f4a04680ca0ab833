"""Bash. It runs interactively, because only then does it outlive an interrupt."""

import shlex
from pathlib import Path

from ipykernel.kernelapp import IPKernelApp

from .variables import Changes
from .wrapper import Wrapper


class Bash(Wrapper):
    language_info = {"name": "bash"}
    program = ["bash", str(Path(__file__).with_name("cells.sh"))]

    def request(self, number: int, code: str, changes: Changes) -> str:
        # The file names the cell's lines in errors, and keeps its commands off our pipe.
        cell = Path(self.parent.connection_file).with_name("cell")
        cell.write_text(code)
        lasting = [
            f"unset {name};"
            if value is None
            else f"export {name}={shlex.quote(value)};"
            for name, value in changes.lasting.items()
            if _is_name(name)
        ]
        passing = [
            f"{name}={shlex.quote(value)}"
            for name, value in changes.passing.items()
            if _is_name(name)
        ]
        words = [f"__cell={number};", *lasting, *passing, "source", str(cell)]
        return " ".join(words) + " </dev/null\n"


def _is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=Bash)
