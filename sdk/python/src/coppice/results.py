"""What commands, cells and lists return."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

from . import _model
from .errors import CommandFailedError

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a list."""

    items: list[T]
    next_cursor: str | None
    partial: bool
    """Whether a node that knows of more items did not answer."""
    may_be_behind: bool
    """Whether it was read from a disk that may lack its last writes."""


@dataclass(frozen=True)
class Output:
    """A piece of what a command printed. A terminal's output is all `stdout`."""

    stream: Literal["stdout", "stderr"]
    data: bytes

    @property
    def text(self) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        return self.data.decode(errors="replace")


@dataclass(frozen=True, repr=False)
class CommandResult:
    """How a command ended, and what it printed."""

    id: str
    reason: str
    """`exited`, `signaled`, `timeout`, `oom` or `lost`. More may be added."""
    exit_code: int | None
    signal: int | None
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    """Whether output is missing: it was over `max_output_bytes`, or the sandbox had dropped it."""

    @cached_property
    def stdout(self) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        return self.reason == "exited" and self.exit_code == 0

    def check(self) -> CommandResult:
        """Raises `CommandFailedError` unless the command exited with 0."""
        if not self.ok:
            raise CommandFailedError(self)
        return self

    def __repr__(self) -> str:
        stdout, stderr = (
            repr(it[:200]) + "..." * (len(it) > 200) for it in (self.stdout, self.stderr)
        )
        ending = f"reason={self.reason!r}, exit_code={self.exit_code}"
        return f"CommandResult({ending}, stdout={stdout}, stderr={stderr})"


class CellResult(_model.Model):
    """A value that a cell displayed, in each format that it has."""

    is_main_result: bool = _model.field(default=bool)
    """Whether it is the value of the cell's last expression."""
    text: str | None = _model.field()
    html: str | None = _model.field()
    markdown: str | None = _model.field()
    latex: str | None = _model.field()
    javascript: str | None = _model.field()
    svg: str | None = _model.field()
    png: bytes | None = _model.field(base64.b64decode)
    jpeg: bytes | None = _model.field(base64.b64decode)
    pdf: bytes | None = _model.field(base64.b64decode)
    json: Any = _model.field()
    data: dict[str, list[Any]] | None = _model.field()
    """A `DataFrame`'s columns."""
    chart: dict[str, Any] | None = _model.field()
    """A matplotlib figure's data."""
    extra: dict[str, Any] = _model.field(default=dict)
    """Other formats, by media type."""

    def __repr__(self) -> str:
        formats = sorted(self.raw.keys() - {"type", "is_main_result"})
        return f"CellResult(text={self.text!r:.200}, formats={formats})"


class CellError(_model.Model):
    """The exception that ended a cell."""

    name: str = _model.field(default=str)
    value: str = _model.field(default=str)
    traceback: str = _model.field(default=str)


class Context(_model.Model):
    """A kernel of the code interpreter, with its variables."""

    id: str = _model.field()
    language: str = _model.field()
    cwd: str = _model.field()


@dataclass
class Cell:
    """What running a cell produced."""

    results: list[CellResult] = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    error: CellError | None = None
    execution_count: int | None = None
    truncated: bool = False
    """Whether output or results were left out for being over `max_output_bytes`."""

    @property
    def text(self) -> str | None:
        """The value of the cell's last expression."""
        return next((it.text for it in self.results if it.is_main_result), None)
