"""IPython, with variables for each cell and the formats that E2B's clients know."""

import os
import random
import sys
from collections.abc import Mapping
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from ipykernel.zmqshell import ZMQInteractiveShell
from traitlets.config import Config

from .formats import Formatter
from .variables import Variables


class Shell(ZMQInteractiveShell):
    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)
        self.configurables.append(self.display_formatter)

    def ask_exit(self) -> None:
        """Has `exit()` end the cell, as in a script, where IPython would end the kernel."""
        raise SystemExit


class Python(IPythonKernel):
    shell_class = Shell
    _variables = Variables()
    _is_fresh = True

    async def execute_request(
        self, stream: Any, ident: Any, parent: dict[str, Any]
    ) -> None:
        if self._is_fresh and parent["content"]["store_history"]:
            self._is_fresh = False
            _reseed()
        changes = self._variables.changes(parent)
        _set(changes.lasting)
        before = {name: os.environ.get(name) for name in changes.passing}
        try:
            _set(changes.passing)
            await super().execute_request(stream, ident, parent)
        finally:
            _set(before)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _reseed() -> None:
    """Every sandbox of a template gets the same warm kernel, generators included."""
    random.seed()
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()


if __name__ == "__main__":
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "NoColor"
    IPKernelApp.launch_instance(kernel_class=Python, config=config)
