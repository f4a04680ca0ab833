"""A Jupyter kernel around another program, which runs the cells.

The program takes each cell on its standard input. When that has ended, it writes a line of
JSON to the descriptor that its last argument names: `cell`, the cell's number, and perhaps a
`result` or an `error`.
"""

import codecs
import contextlib
import json
import os
import selectors
import signal
import subprocess
from typing import Any

from ipykernel.kernelbase import Kernel

from .variables import Changes, Variables

# All that a pipe holds.
READ_BYTES = 64 << 10


class Wrapper(Kernel):
    implementation = "coppice"
    implementation_version = "1"
    banner = ""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # An interrupt goes to the whole process group, and is for the program. That would
        # inherit a signal that is ignored, but not a handler.
        signal.signal(signal.SIGINT, lambda *_: None)
        self._variables = Variables()
        self._selector = selectors.DefaultSelector()
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace")
            for name in ("stdout", "stderr")
        }
        (reports, report), stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        self._process = subprocess.Popen(
            [*self.program(), str(report)],
            stdin=subprocess.PIPE,
            stdout=stdout[1],
            stderr=stderr[1],
            pass_fds=[report],
        )
        for theirs in (report, stdout[1], stderr[1]):
            os.close(theirs)
        self._selector.register(stdout[0], selectors.EVENT_READ, "stdout")
        self._selector.register(stderr[0], selectors.EVENT_READ, "stderr")
        self._selector.register(reports, selectors.EVENT_READ, "report")
        self._selector.register(
            os.pidfd_open(self._process.pid), selectors.EVENT_READ, "exit"
        )

    def start(self) -> None:
        super().start()
        for key in self._selector.get_map().values():
            if key.data in self._decoders:
                os.set_blocking(key.fd, False)
                self.io_loop.add_handler(key.fd, self._discard, self.io_loop.READ)

    def _discard(self, output: int, _: int) -> None:
        """Runs between cells, so that no job in the background waits on a full pipe."""
        with contextlib.suppress(BlockingIOError):
            if not os.read(output, READ_BYTES):
                self.io_loop.remove_handler(output)

    def program(self) -> list[str]:
        raise NotImplementedError

    def request(self, number: int, code: str, changes: Changes) -> str:
        """What to write to the program to have it run a cell."""
        raise NotImplementedError

    def pre_handler_hook(self) -> None:
        """Leaves our handler of interrupts in place."""

    def post_handler_hook(self) -> None:
        """Leaves our handler of interrupts in place."""

    def do_execute(self, code: str, *_: Any, **__: Any) -> dict[str, Any]:
        number = self.execution_count
        changes = self._variables.changes(self.get_parent("shell"))
        report = self._run(number, self.request(number, code, changes))
        if "result" in report:
            formats = {"text/plain": report["result"]}
            self._publish("execute_result", execution_count=number, data=formats)
        if "error" in report:
            self._publish("error", **report["error"])
        status = "error" if "error" in report else "ok"
        return {"status": status, "execution_count": number}

    def _run(self, number: int, request: str) -> dict[str, Any]:
        """Passes the program's output on until it reports on the cell."""
        if self._process.poll() is None and self._process.stdin:
            self._process.stdin.write(request.encode())
            self._process.stdin.flush()
        unread = b""
        while True:
            unread += self._read(timeout=None)
            *reports, unread = unread.split(b"\n")
            for report in map(json.loads, reports):
                if report["cell"] == number:
                    self._read(timeout=0)
                    return dict(report)
            if self._process.poll() is not None:
                self._read(timeout=0)
                self._end_too()

    def _read(self, timeout: float | None) -> bytes:
        """Publishes the output that there is, and returns what came of a report."""
        reported = b""
        for key, _ in self._selector.select(timeout):
            if key.data == "exit":
                continue
            if not (data := os.read(key.fd, READ_BYTES)):
                self._selector.unregister(key.fd)
            elif key.data == "report":
                reported = data
            elif text := self._decoders[key.data].decode(data):
                self._publish("stream", name=key.data, text=text)
        return reported

    def _publish(self, kind: str, **content: object) -> None:
        self.send_response(self.iopub_socket, kind, content)

    def _end_too(self) -> None:
        """The state was the program's. The server tells the client, and starts afresh."""
        self.parent.iopub_thread.stop()
        self.parent.iopub_thread.socket.close(linger=1000)
        self.parent.context.destroy(linger=1000)
        status = self._process.returncode
        os._exit(status if status >= 0 else 128 - status)
