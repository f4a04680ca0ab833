# Generated from _async/interpreter.py by scripts/generate.py. Do not edit.
"""The code interpreter, which runs in the template `code-interpreter-v1` and those built on it."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Mapping

import httpx

from .. import errors
from .._call import Call, parse_object, segment
from .._events import LineSplitter
from .._model import Json
from .._output import OutputBuffer
from ..results import Cell, CellError, CellResult, Context
from . import runtime
from .commands import OnOutput
from .http import Response
from .ports import Ports, read_response

PORT = 49_999
# The interpreter itself refuses to hold more output than this.
MAX_LINE_BYTES = 64 << 20
MAX_RESULTS = 10_000

_REFUSALS: Mapping[int, type[errors.ApiError]] = {
    400: errors.InvalidRequestError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    413: errors.TooLargeError,
}


class Contexts:
    """The interpreter's kernels. Each has variables of its own."""

    def __init__(self, ports: Ports) -> None:
        self._ports = ports

    def create(self, *, language: str | None = None, cwd: str | None = None) -> Context:
        body = {"language": language, "cwd": cwd}
        response = self._fetch(Call("POST", "/contexts", json=body, repeatable=False))
        return Context(parse_object(response.content))

    def list(self) -> builtins.list[Context]:
        response = self._fetch(Call("GET", "/contexts", repeatable=True))
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            return [Context(dict(it)) for it in response.json()]
        raise errors.ProtocolError("the interpreter's list of contexts is malformed")

    def restart(self, context: Context | str) -> None:
        """Replaces its kernel, which ends its cell and drops its variables."""
        self._fetch(Call("POST", f"{_path(context)}/restart", repeatable=False))

    def delete(self, context: Context | str) -> None:
        self._fetch(Call("DELETE", _path(context), repeatable=False))

    def _fetch(self, call: Call) -> httpx.Response:
        response = self._ports.fetch(PORT, call)
        if not response.is_success:
            raise _refusal(response)
        return response


class CellReader:
    """Collects one cell's output, and passes it to the callbacks as it comes."""

    def __init__(
        self,
        on_stdout: OnOutput | None,
        on_stderr: OnOutput | None,
        on_result: Callable[[CellResult], object] | None,
        max_output_bytes: int,
        timeout_s: float | None,
    ) -> None:
        self._cell, self._timeout_s = Cell(), timeout_s
        self._stdout, self._stderr = OutputBuffer(max_output_bytes), OutputBuffer(max_output_bytes)
        self._on_stdout, self._on_stderr, self._on_result = on_stdout, on_stderr, on_result
        self._room_for_results = max_output_bytes

    def read(self, response: Response) -> Cell:
        lines, cell = LineSplitter(MAX_LINE_BYTES), self._cell
        try:
            with runtime.time_limit(self._timeout_s, response.raw):
                while chunk := response.receive():
                    for line in lines.feed(chunk):
                        self._add(parse_object(line), len(line))
        finally:
            response.close()
        cell.stdout = self._stdout.value().decode(errors="replace")
        cell.stderr = self._stderr.value().decode(errors="replace")
        cell.truncated |= self._stdout.truncated or self._stderr.truncated
        return cell

    def _add(self, line: Json, size: int) -> None:
        cell = self._cell
        match line:
            case {"type": "stdout", "text": str(text)}:
                self._stdout.append(text.encode(errors="replace"))
                runtime.notify(self._on_stdout, text)
            case {"type": "stderr", "text": str(text)}:
                self._stderr.append(text.encode(errors="replace"))
                runtime.notify(self._on_stderr, text)
            case {"type": "result"}:
                if size <= self._room_for_results and len(cell.results) < MAX_RESULTS:
                    self._room_for_results -= size
                    cell.results.append(CellResult(line))
                else:
                    cell.truncated = True
                runtime.notify(self._on_result, CellResult(line))
            case {"type": "error"}:
                cell.error = CellError(line)
            case {"type": "number_of_executions", "execution_count": int(count)}:
                cell.execution_count = count


def check_started(response: Response) -> Response:
    """Retries end here, so that no error of a callback's own can make a cell run again."""
    if response.raw.status_code != 200:
        raise _refusal(read_response(response))
    return response


def execute_call(
    code: str, language: str | None, context: Context | str | None, env: Mapping[str, str] | None
) -> Call:
    context_id = context.id if isinstance(context, Context) else context
    body = {"code": code, "language": language, "context_id": context_id, "env_vars": env}
    return Call("POST", "/execute", json=body, repeatable=False)


def _path(context: Context | str) -> str:
    return f"/contexts/{segment(context.id if isinstance(context, Context) else context)}"


def _refusal(response: httpx.Response) -> errors.ApiError:
    kind = _REFUSALS.get(response.status_code, errors.ApiError)
    error = kind(f"the code interpreter answered {response.status_code}: {response.text[:1000]!r}")
    error.status = response.status_code
    return error
