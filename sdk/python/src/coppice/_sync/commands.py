# Generated from _async/commands.py by scripts/generate.py. Do not edit.
"""A command in a sandbox."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import errors, models
from .._events import CommandEvent
from .._output import MAX_OUTPUT_BYTES, OutputBuffer
from ..results import CommandResult, Output
from . import runtime
from .handle import Handle
from .streams import EventStream

if TYPE_CHECKING:
    from .sandbox import Sandbox

MAX_STDIN_BYTES = 1 << 20
OnOutput = Callable[[str], object]

# An open stream reports these as the reason `lost`. A stream that reconnects gets the error.
_LOSSES = (errors.SandboxFailedError, errors.NotFoundError, errors.HistoryChangedError)


class Command(Handle[models.Command]):
    """A command, which runs on whatever happens to this program.

    A `with` block kills a command that it started, if that is still running.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        info: models.Command,
        *,
        created: bool = False,
        history: bool = False,
    ) -> None:
        super().__init__(sandbox.client, info, created=created)
        self._sandbox, self._history = sandbox, history or None

    def events(self, *, after: str | None = None) -> EventStream[CommandEvent]:
        """Follows its `Output` from the start, with a `Gap` where some was dropped, to its `Exit`."""
        commands = self.client.commands
        return commands.events(self._sandbox.id, self.id, history=self._history, after=after)

    def wait(
        self,
        *,
        check: bool = False,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
    ) -> CommandResult:
        """Waits for its end, and returns its output from the start. See `Sandbox.run`."""
        result = self._collect(self.events(), on_stdout, on_stderr, max_output_bytes)
        return result.check() if check else result

    def write(self, data: str | bytes) -> None:
        """Writes to a command that has `stdin_open` or a terminal.

        It goes in pieces of 1 MiB. If the command leaves no room for the next one within `retry_s`,
        `LimitExceededError` says how much was written.
        """
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data), MAX_STDIN_BYTES):
            try:
                self._write_stdin(data[start : start + MAX_STDIN_BYTES], close=None)
            except errors.LimitExceededError as error:
                error.message = f"after the first {start} bytes: {error.message}"
                raise

    def close_stdin(self) -> None:
        self._write_stdin(b"", close=True)

    def signal(self, signal: int | str) -> None:
        """Sends a signal, given by number or by a name such as `"TERM"`."""
        box, commands = self._sandbox, self.client.commands
        commands.signal(box.id, self.id, signal=signal, generation=box.info.generation)

    def kill(self) -> None:
        """Sends SIGKILL, unless the command has ended."""
        with contextlib.suppress(errors.ConflictError):
            self.signal("KILL")

    def resize(self, cols: int, rows: int) -> None:
        self.client.commands.resize(self._sandbox.id, self.id, cols=cols, rows=rows)

    def _write_stdin(self, data: bytes, close: bool | None) -> None:
        box, commands = self._sandbox, self.client.commands
        commands.write_stdin(box.id, self.id, data, close=close, generation=box.info.generation)

    def _collect(
        self,
        events: EventStream[CommandEvent],
        on_stdout: OnOutput | None,
        on_stderr: OnOutput | None,
        max_output_bytes: int,
    ) -> CommandResult:
        has_gap, cause = False, None
        with events:
            stdout, stderr = OutputBuffer(max_output_bytes), OutputBuffer(max_output_bytes)
            sinks = {"stdout": (stdout, on_stdout), "stderr": (stderr, on_stderr)}
            while True:
                try:
                    event = next(events)
                except _LOSSES as error:
                    event, cause = models.Exit({"reason": "lost"}), error
                if isinstance(event, models.Exit):
                    break
                if isinstance(event, Output):
                    buffer, callback = sinks[event.stream]
                    buffer.append(event.data)
                    if callback:
                        runtime.notify(callback, event.text)
                else:
                    has_gap = True
        self._should_discard = False
        self.info = models.Command({**self.info.raw, **event.raw, "state": "ended"})
        result = CommandResult(
            id=self.id,
            reason=event.reason,
            exit_code=event.exit_code,
            signal=event.signal,
            stdout_bytes=stdout.value(),
            stderr_bytes=stderr.value(),
            truncated=has_gap or stdout.truncated or stderr.truncated,
        )
        if result.reason == "lost":
            raise errors.CommandLostError(result) from cause
        return result

    def _fetch(self) -> models.Command:
        return self.client.commands.get(self._sandbox.id, self.id, history=self._history)

    def _discard(self) -> None:
        self.kill()
