"""Bash. It runs interactively, because only then does it outlive an interrupt."""

import shlex
from pathlib import Path

from ipykernel.kernelapp import IPKernelApp

from .variables import Changes
from .wrapper import Wrapper


class Bash(Wrapper):
    language_info = {"name": "bash"}

    @property
    def _folder(self) -> Path:
        return Path(self.parent.connection_file).parent

    def program(self) -> list[str]:
        script = Path(__file__).with_name("cells.sh")
        return ["bash", str(script), str(self._folder / "number")]

    def request(self, number: int, code: str, changes: Changes) -> str:
        """All goes by files, since an interrupt can cut a line of the shell's input in two."""
        cell, run = self._folder / "cell", self._folder / "run"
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
        cell.write_text(f"{code}\n\n__leave\n")
        run.write_text(" ".join([":;", *lasting, *passing, "source", str(cell)]))
        (self._folder / "number").write_text(str(number))
        return f"source {run} </dev/null\n"


def _is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=Bash)
