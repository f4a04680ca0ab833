# Generated from _async/sandbox.py by scripts/generate.py. Do not edit.
"""A sandbox: a virtual machine to run commands in, which can be saved, branched and rolled back."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import httpx
from typing_extensions import Unpack

from .. import errors, models, params
from .._call import Call
from .._events import CommandEvent
from .._output import MAX_OUTPUT_BYTES
from ..results import Cell, CellResult, CommandResult, Context
from . import interpreter, runtime
from .branches import Branches
from .client import Client
from .commands import Command, OnOutput
from .files import SandboxFiles
from .handle import Handle, create_or_undo
from .paging import Pager
from .ports import MAX_BODY_BYTES, Ports
from .snapshot import Snapshot
from .streams import EventStream
from .tunnel import Tunnel

T = TypeVar("T")
Item = TypeVar("Item")

# The console recognises a terminal by this command, which `coppice shell` also sends.
LOGIN_SHELL = "command -v bash >/dev/null && exec bash -l; exec sh -l"


class Sandbox(Handle[models.Sandbox]):
    """Get one from `create`, `get` or `branch`. A `with` block deletes one that it created."""

    def __init__(
        self,
        client: Client,
        info: models.Sandbox,
        *,
        created: bool = False,
        own_client: bool = False,
    ) -> None:
        super().__init__(client, info, created=created, own_client=own_client)
        self._ports = Ports(client, self.id)
        self._volume_copies: builtins.list[str] = []
        self.files = SandboxFiles(client.files, self.id)
        self.contexts = interpreter.Contexts(self._ports)

    @classmethod
    def create(
        cls, *, client: Client | None = None, **options: Unpack[params.CreateSandbox]
    ) -> Sandbox:
        """Creates a sandbox from a `template` or a `snapshot`, and returns once it runs."""
        api = client or Client()

        def create(key: str) -> Sandbox:
            info = api.sandboxes.create(idempotency_key=key, **options)
            return cls(api, info, created=True, own_client=client is None)

        return create_or_undo(create, cls._release)

    @classmethod
    def get(cls, sandbox: str, *, client: Client | None = None) -> Sandbox:
        """Finds a sandbox by its id or name, and does not wake it. A `with` block leaves it."""
        api = client or Client()
        return cls(api, api.sandboxes.get(sandbox), own_client=client is None)

    connect = get

    @classmethod
    def list(
        cls,
        *,
        labels: Mapping[str, str] | None = None,
        state: str | None = None,
        client: Client | None = None,
    ) -> Pager[Sandbox]:
        """Lists the sandboxes that have all these labels, oldest first."""
        api = client or Client()
        return api.sandboxes.list(labels=labels, state=state).map(lambda info: cls(api, info))

    # Commands

    def run(
        self,
        command: str | Sequence[str],
        *,
        check: bool = False,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
        **options: Unpack[params.CommandOptions],
    ) -> CommandResult:
        """Runs a command to its end. An interruption, such as Ctrl-C, kills it.

        Args:
            command: A shell script, or a program and its arguments.
            check: Raise `CommandFailedError` unless it exits with 0.
            on_stdout: Gets the output as it comes, as does `on_stderr`.
            max_output_bytes: For each of stdout and stderr. Longer output loses its middle.

        Raises:
            CommandLostError: The sandbox died, or was deleted or rolled back, meanwhile.
        """
        events = self._launch(self.client.commands.stream, self._kill_followed, command, options)
        with Command(self, models.Command(events.start), created=True) as running:
            try:
                result = running._collect(events, on_stdout, on_stderr, max_output_bytes)
            except errors.CoppiceError as error:
                if error is events.error:
                    # The command is out of reach, and may be followed again later.
                    running.keep()
                raise
        return result.check() if check else result

    def start(
        self, command: str | Sequence[str], **options: Unpack[params.CommandOptions]
    ) -> Command:
        """Starts a command in the background."""
        info = self._launch(self.client.commands.start, self._kill, command, options)
        return Command(self, info, created=True)

    def terminal(
        self,
        command: str | Sequence[str] = LOGIN_SHELL,
        *,
        cols: int = 80,
        rows: int = 24,
        **options: Unpack[params.CommandOptions],
    ) -> Command:
        """Starts a shell, or another command, on a terminal."""
        options["pty"] = options.get("pty") or {"cols": cols, "rows": rows}
        return self.start(command, **options)

    def command(self, id: str, *, history: bool = False) -> Command:
        """Finds a command that anyone started. With `history`, also one that a rollback undid."""
        info = self.client.commands.get(self.id, id, history=history)
        return Command(self, info, history=history)

    def commands(self, *, history: bool = False) -> Pager[models.Command]:
        return self.client.commands.list(self.id, history=history)

    def _launch(
        self,
        send: Callable[..., T],
        kill: Callable[[T], None],
        command: str | Sequence[str],
        options: params.CommandOptions,
    ) -> T:
        program = {"command" if isinstance(command, str) else "argv": command}
        request = {"generation": self.info.generation, **program, **options}
        try:
            return create_or_undo(lambda key: send(self.id, idempotency_key=key, **request), kill)
        except errors.HistoryChangedError:
            # With the new generation, later commands can be retried again.
            with contextlib.suppress(errors.CoppiceError):
                self.refresh()
            raise

    def _kill(self, command: models.Command) -> None:
        Command(self, command).kill()

    def _kill_followed(self, events: EventStream[CommandEvent]) -> None:
        events.close()
        self._kill(models.Command(events.start))

    def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        context: Context | str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        on_result: Callable[[CellResult], object] | None = None,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
    ) -> Cell:
        """Runs a cell, in a sandbox of the template `code-interpreter-v1`.

        An exception in the cell is returned as its `error`. After `timeout_s`, this interrupts the
        cell and raises `TimeoutError`; the variables are kept.
        """
        call = interpreter.execute_call(code, language, context, env)
        reader = interpreter.CellReader(
            on_stdout, on_stderr, on_result, max_output_bytes, timeout_s
        )
        try:
            response = self._ports.perform(interpreter.PORT, call, interpreter.check_started)
        except errors.PortClosedError as error:
            error.message += "; cells need the template `code-interpreter-v1`"
            raise
        try:
            return reader.read(response)
        except errors.TransportError as error:
            # The gateway can report a guest's death only by cutting the answer short.
            with contextlib.suppress(errors.TransportError, errors.ApiError):
                self.refresh()
            if self.info.state in ("failed", "deleted"):
                raise errors.GuestError(f"sandbox {self.id} is {self.info.state}") from error
            raise

    # Ports and the network

    def port_url(self, port: int, *, ttl_s: int | None = None) -> models.PortUrl:
        """Makes a link that opens a port in a browser, by default for an hour."""
        return self.client.sandboxes.port_url(self.id, port, ttl_s=ttl_s)

    def request(
        self,
        port: int,
        path: str = "/",
        *,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        content: runtime.Content | None = None,
        json: Any = None,
        max_bytes: int = MAX_BODY_BYTES,
    ) -> httpx.Response:
        """Sends an HTTP request to a server in the sandbox, and returns its answer as it is.

        Raises `PortClosedError` if nothing listens there yet.
        """
        if not path.startswith("/"):
            raise ValueError("the path must start with `/`")
        if json is not None:
            content = httpx.Request("POST", "/", json=json).content
            headers = httpx.Headers(headers)
            headers.setdefault("Content-Type", "application/json")
        method = method.upper()
        repeatable = method in ("GET", "HEAD")
        call = Call(method, path, headers=headers, content=content, repeatable=repeatable)
        return self._ports.fetch(port, call, max_bytes)

    def tunnel(self, port: int) -> Tunnel:
        """Opens a TCP connection to a port."""
        return self.client.sandboxes.tunnel(self.id, port)

    def revoke_tokens(self) -> None:
        """Voids every link and token that was given out for its ports."""
        self.client.sandboxes.revoke_tokens(self.id)

    def set_network(self, **policy: Unpack[params.Network]) -> None:
        """Replaces its whole outbound policy. With no arguments, it allows nothing."""
        self.info = self.client.sandboxes.set_network(self.id, **policy)

    def network_log(self) -> Pager[models.NetworkRecord]:
        return self.client.sandboxes.network_log(self.id)

    # Lifecycle

    def metrics(self) -> models.Metrics:
        return self.client.sandboxes.metrics(self.id)

    def update(self, **changes: Unpack[params.UpdateSandbox]) -> None:
        """Changes the given fields. `None` removes a limit, a label or a variable."""
        self.info = self.client.sandboxes.update(self.id, **changes)

    def pause(self) -> None:
        """Stops its CPUs. It keeps its memory on the worker."""
        self.info = self.client.sandboxes.pause(self.id)

    def suspend(self) -> None:
        """Saves it, with its memory and processes, and frees its resources."""
        self.info = self.client.sandboxes.suspend(self.id)

    def resume(self, **options: Unpack[params.ResumeSandbox]) -> None:
        self.info = self.client.sandboxes.resume(self.id, **options)

    def delete(self) -> None:
        self.client.sandboxes.delete(self.id)

    # Snapshots, the timeline and diffs

    def snapshot(self, **options: Unpack[params.CreateSnapshot]) -> Snapshot:
        """Saves its disk and memory, while it runs on. The snapshot outlives the sandbox."""

        def create(key: str) -> Snapshot:
            info = self.client.sandboxes.snapshot(self.id, idempotency_key=key, **options)
            return Snapshot(self.client, info, created=True)

        return create_or_undo(create, Snapshot._release)

    def rollback(self, snapshot: Snapshot | str) -> None:
        """Puts it back to a snapshot or a step's snapshot, and discards its present state."""
        id = snapshot if isinstance(snapshot, str) else snapshot.id
        self.info = self.client.sandboxes.rollback(self.id, snapshot=id)

    def undo(self, steps: int = 1) -> None:
        """Takes back its last commands. It must have been given a `timeline`."""
        self.info = self.client.sandboxes.undo(self.id, steps=steps)

    def timeline(self, *, files_changed: bool = False) -> Pager[models.Step]:
        """Lists its steps, oldest first."""
        return self.client.sandboxes.timeline(self.id, files_changed=files_changed)

    def diff(
        self, from_: str | None = None, *, path: str | None = None, exclude: Sequence[str] = ()
    ) -> Pager[models.DiffEntry]:
        """Lists the paths that differ.

        Args:
            from_: A snapshot or a sandbox. By default, what this was created or branched from.
            path: Only this absolute path, and what it holds.
            exclude: Patterns for paths to leave out, as in `.gitignore`.
        """
        sandboxes = self.client.sandboxes
        return sandboxes.diff(self.id, from_=from_, path=path, exclude=exclude, page_size=1000)

    def patch(
        self, from_: str | None = None, *, path: str | None = None, exclude: Sequence[str] = ()
    ) -> bytes:
        """Returns the differences as a patch for `git apply`, with names relative to `path`."""
        patch = self.client.sandboxes.patch(self.id, from_=from_, path=path, exclude=exclude)
        return patch.read()

    # Branches

    def branch(self, count: int = 1, **options: Unpack[params.BranchOptions]) -> Branches:
        """Makes running copies, with its memory and processes. They outlive this sandbox."""

        def create(key: str) -> Branches:
            sandboxes = self.client.sandboxes
            made = sandboxes.branch(self.id, count=count, idempotency_key=key, **options)
            return Branches(map(self._adopt_branch, made.items), made.snapshot)

        return create_or_undo(create, Branches._release)

    @overload
    def map(
        self, task: str | Sequence[str], over: int, **options: Unpack[params.BranchOptions]
    ) -> builtins.list[CommandResult]: ...

    @overload
    def map(
        self,
        task: Callable[[Sandbox, int], T],
        over: int,
        **options: Unpack[params.BranchOptions],
    ) -> builtins.list[T]: ...

    @overload
    def map(
        self,
        task: Callable[[Sandbox, Item], T],
        over: Iterable[Item],
        **options: Unpack[params.BranchOptions],
    ) -> builtins.list[T]: ...

    def map(
        self,
        task: str | Sequence[str] | Callable[[Sandbox, Any], Any],
        over: int | Iterable[Any],
        **options: Unpack[params.BranchOptions],
    ) -> builtins.list[Any]:
        """Runs a task in new branches at once, deletes them, and returns the results in order.

        Args:
            task: A command, or a function of a branch and its item. The function can save its
                branch with `branch.keep()`. See `Branches.map` for what happens if it raises.
            over: An item for each branch, or how many branches to make.
        """
        if not callable(task) and not isinstance(over, int):
            raise TypeError("a command takes a number of branches; use a function to pass items")
        if isinstance(over, int) and over < 0:
            raise ValueError("the number of branches cannot be negative")
        if not (items := [*(range(over) if isinstance(over, int) else over)]):
            return []
        with self.branch(len(items), **options) as branches:
            return branches.map(task, items) if callable(task) else branches.run(task)

    def _adopt_branch(self, info: models.Sandbox) -> Sandbox:
        branch = type(self)(self.client, info, created=True)
        branch._volume_copies = [it.volume for it in info.volumes if it.on_branch == "copy"]
        return branch

    def _fetch(self) -> models.Sandbox:
        return self.client.sandboxes.get(self.id)

    def _discard(self) -> None:
        with contextlib.suppress(errors.NotFoundError):
            self.delete()
        for id in self._volume_copies:
            # A copy that another sandbox has mounted since is in use, and stays.
            with contextlib.suppress(errors.NotFoundError, errors.ConflictError):
                volume = self.client.volumes.get(id)
                if volume.made_for == self.id:
                    self.client.volumes.delete(id)
