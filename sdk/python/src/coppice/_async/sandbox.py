"""A sandbox: a virtual machine to run commands in, which can be saved, branched and rolled back."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import httpx
from typing_extensions import Unpack

from .. import errors, models, params
from .._call import Call
from .._events import CommandEvent
from .._output import MAX_OUTPUT_BYTES
from ..results import Cell, CellResult, CommandResult, Context
from . import interpreter, runtime
from .branches import AsyncBranches
from .client import AsyncClient
from .commands import AsyncCommand, OnOutput
from .files import AsyncSandboxFiles
from .handle import AsyncHandle, create_or_undo
from .paging import AsyncPager
from .ports import MAX_BODY_BYTES, AsyncPorts
from .snapshot import AsyncSnapshot
from .streams import AsyncEventStream
from .tunnel import AsyncTunnel

T = TypeVar("T")
Item = TypeVar("Item")

# The console recognises a terminal by this command, which `coppice shell` also sends.
LOGIN_SHELL = "command -v bash >/dev/null && exec bash -l; exec sh -l"


class AsyncSandbox(AsyncHandle[models.Sandbox]):
    """Get one from `create`, `get` or `branch`. A `with` block deletes one that it created."""

    def __init__(
        self,
        client: AsyncClient,
        info: models.Sandbox,
        *,
        created: bool = False,
        own_client: bool = False,
    ) -> None:
        super().__init__(client, info, created=created, own_client=own_client)
        self._ports = AsyncPorts(client, self.id)
        self._volume_copies: builtins.list[str] = []
        self.files = AsyncSandboxFiles(client.files, self.id)
        self.contexts = interpreter.AsyncContexts(self._ports)

    @classmethod
    @runtime.awaitable_context
    async def create(
        cls, *, client: AsyncClient | None = None, **options: Unpack[params.CreateSandbox]
    ) -> AsyncSandbox:
        """Creates a sandbox from a `template` or a `snapshot`, and returns once it runs."""
        api = client or AsyncClient()

        async def create(key: str) -> AsyncSandbox:
            info = await api.sandboxes.create(idempotency_key=key, **options)
            return cls(api, info, created=True, own_client=client is None)

        return await create_or_undo(create, cls._release)

    @classmethod
    @runtime.awaitable_context
    async def get(cls, sandbox: str, *, client: AsyncClient | None = None) -> AsyncSandbox:
        """Finds a sandbox by its id or name, and does not wake it. A `with` block leaves it."""
        api = client or AsyncClient()
        return cls(api, await api.sandboxes.get(sandbox), own_client=client is None)

    connect = get

    @classmethod
    def list(
        cls,
        *,
        labels: Mapping[str, str] | None = None,
        state: str | None = None,
        client: AsyncClient | None = None,
    ) -> AsyncPager[AsyncSandbox]:
        """Lists the sandboxes that have all these labels, oldest first."""
        api = client or AsyncClient()
        return api.sandboxes.list(labels=labels, state=state).map(lambda info: cls(api, info))

    # Commands

    async def run(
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
        events = await self._launch(
            self.client.commands.stream, self._kill_followed, command, options
        )
        async with AsyncCommand(self, models.Command(events.start), created=True) as running:
            try:
                result = await running._collect(events, on_stdout, on_stderr, max_output_bytes)
            except errors.CoppiceError as error:
                if error is events.error:
                    # The command is out of reach, and may be followed again later.
                    running.keep()
                raise
        return result.check() if check else result

    @runtime.awaitable_context
    async def start(
        self, command: str | Sequence[str], **options: Unpack[params.CommandOptions]
    ) -> AsyncCommand:
        """Starts a command in the background."""
        info = await self._launch(self.client.commands.start, self._kill, command, options)
        return AsyncCommand(self, info, created=True)

    @runtime.awaitable_context
    async def terminal(
        self,
        command: str | Sequence[str] = LOGIN_SHELL,
        *,
        cols: int = 80,
        rows: int = 24,
        **options: Unpack[params.CommandOptions],
    ) -> AsyncCommand:
        """Starts a shell, or another command, on a terminal."""
        options["pty"] = options.get("pty") or {"cols": cols, "rows": rows}
        return await self.start(command, **options)

    async def command(self, id: str, *, history: bool = False) -> AsyncCommand:
        """Finds a command that anyone started. With `history`, also one that a rollback undid."""
        info = await self.client.commands.get(self.id, id, history=history)
        return AsyncCommand(self, info, history=history)

    def commands(self, *, history: bool = False) -> AsyncPager[models.Command]:
        return self.client.commands.list(self.id, history=history)

    async def _launch(
        self,
        send: Callable[..., Awaitable[T]],
        kill: Callable[[T], Awaitable[None]],
        command: str | Sequence[str],
        options: params.CommandOptions,
    ) -> T:
        program = {"command" if isinstance(command, str) else "argv": command}
        request = {"generation": self.info.generation, **program, **options}
        try:
            return await create_or_undo(
                lambda key: send(self.id, idempotency_key=key, **request), kill
            )
        except errors.HistoryChangedError:
            # With the new generation, later commands can be retried again.
            with contextlib.suppress(errors.CoppiceError):
                await self.refresh()
            raise

    async def _kill(self, command: models.Command) -> None:
        await AsyncCommand(self, command).kill()

    async def _kill_followed(self, events: AsyncEventStream[CommandEvent]) -> None:
        await events.close()
        await self._kill(models.Command(events.start))

    async def run_code(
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
        reader = interpreter.AsyncCellReader(
            on_stdout, on_stderr, on_result, max_output_bytes, timeout_s
        )
        try:
            response = await self._ports.perform(interpreter.PORT, call, interpreter.check_started)
        except errors.PortClosedError as error:
            error.message += "; cells need the template `code-interpreter-v1`"
            raise
        try:
            return await reader.read(response)
        except errors.TransportError as error:
            # The gateway can report a guest's death only by cutting the answer short.
            with contextlib.suppress(errors.TransportError, errors.ApiError):
                await self.refresh()
            if self.info.state in ("failed", "deleted"):
                raise errors.GuestError(f"sandbox {self.id} is {self.info.state}") from error
            raise

    # Ports and the network

    async def port_url(self, port: int, *, ttl_s: int | None = None) -> models.PortUrl:
        """Makes a link that opens a port in a browser, by default for an hour."""
        return await self.client.sandboxes.port_url(self.id, port, ttl_s=ttl_s)

    async def request(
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
        return await self._ports.fetch(port, call, max_bytes)

    @runtime.awaitable_context
    async def tunnel(self, port: int) -> AsyncTunnel:
        """Opens a TCP connection to a port."""
        return await self.client.sandboxes.tunnel(self.id, port)

    async def revoke_tokens(self) -> None:
        """Voids every link and token that was given out for its ports."""
        await self.client.sandboxes.revoke_tokens(self.id)

    async def set_network(self, **policy: Unpack[params.Network]) -> None:
        """Replaces its whole outbound policy. With no arguments, it allows nothing."""
        self.info = await self.client.sandboxes.set_network(self.id, **policy)

    def network_log(self) -> AsyncPager[models.NetworkRecord]:
        return self.client.sandboxes.network_log(self.id)

    # Lifecycle

    async def metrics(self) -> models.Metrics:
        return await self.client.sandboxes.metrics(self.id)

    async def update(self, **changes: Unpack[params.UpdateSandbox]) -> None:
        """Changes the given fields. `None` removes a limit, a label or a variable."""
        self.info = await self.client.sandboxes.update(self.id, **changes)

    async def pause(self) -> None:
        """Stops its CPUs. It keeps its memory on the worker."""
        self.info = await self.client.sandboxes.pause(self.id)

    async def suspend(self) -> None:
        """Saves it, with its memory and processes, and frees its resources."""
        self.info = await self.client.sandboxes.suspend(self.id)

    async def resume(self, **options: Unpack[params.ResumeSandbox]) -> None:
        self.info = await self.client.sandboxes.resume(self.id, **options)

    async def delete(self) -> None:
        await self.client.sandboxes.delete(self.id)

    # Snapshots, the timeline and diffs

    @runtime.awaitable_context
    async def snapshot(self, **options: Unpack[params.CreateSnapshot]) -> AsyncSnapshot:
        """Saves its disk and memory, while it runs on. The snapshot outlives the sandbox."""

        async def create(key: str) -> AsyncSnapshot:
            info = await self.client.sandboxes.snapshot(self.id, idempotency_key=key, **options)
            return AsyncSnapshot(self.client, info, created=True)

        return await create_or_undo(create, AsyncSnapshot._release)

    async def rollback(self, snapshot: AsyncSnapshot | str) -> None:
        """Puts it back to a snapshot or a step's snapshot, and discards its present state."""
        id = snapshot if isinstance(snapshot, str) else snapshot.id
        self.info = await self.client.sandboxes.rollback(self.id, snapshot=id)

    async def undo(self, steps: int = 1) -> None:
        """Takes back its last commands. It must have been given a `timeline`."""
        self.info = await self.client.sandboxes.undo(self.id, steps=steps)

    def timeline(self, *, files_changed: bool = False) -> AsyncPager[models.Step]:
        """Lists its steps, oldest first."""
        return self.client.sandboxes.timeline(self.id, files_changed=files_changed)

    def diff(
        self, from_: str | None = None, *, path: str | None = None, exclude: Sequence[str] = ()
    ) -> AsyncPager[models.DiffEntry]:
        """Lists the paths that differ.

        Args:
            from_: A snapshot or a sandbox. By default, what this was created or branched from.
            path: Only this absolute path, and what it holds.
            exclude: Patterns for paths to leave out, as in `.gitignore`.
        """
        sandboxes = self.client.sandboxes
        return sandboxes.diff(self.id, from_=from_, path=path, exclude=exclude, page_size=1000)

    async def patch(
        self, from_: str | None = None, *, path: str | None = None, exclude: Sequence[str] = ()
    ) -> bytes:
        """Returns the differences as a patch for `git apply`, with names relative to `path`."""
        patch = await self.client.sandboxes.patch(self.id, from_=from_, path=path, exclude=exclude)
        return await patch.read()

    # Branches

    @runtime.awaitable_context
    async def branch(
        self, count: int = 1, **options: Unpack[params.BranchOptions]
    ) -> AsyncBranches:
        """Makes running copies, with its memory and processes. They outlive this sandbox."""

        async def create(key: str) -> AsyncBranches:
            sandboxes = self.client.sandboxes
            made = await sandboxes.branch(self.id, count=count, idempotency_key=key, **options)
            return AsyncBranches(map(self._adopt_branch, made.items), made.snapshot)

        return await create_or_undo(create, AsyncBranches._release)

    @overload
    async def map(
        self, task: str | Sequence[str], over: int, **options: Unpack[params.BranchOptions]
    ) -> builtins.list[CommandResult]: ...

    @overload
    async def map(
        self,
        task: Callable[[AsyncSandbox, int], Awaitable[T]],
        over: int,
        **options: Unpack[params.BranchOptions],
    ) -> builtins.list[T]: ...

    @overload
    async def map(
        self,
        task: Callable[[AsyncSandbox, Item], Awaitable[T]],
        over: Iterable[Item],
        **options: Unpack[params.BranchOptions],
    ) -> builtins.list[T]: ...

    async def map(
        self,
        task: str | Sequence[str] | Callable[[AsyncSandbox, Any], Awaitable[Any]],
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
        async with self.branch(len(items), **options) as branches:
            return await branches.map(task, items) if callable(task) else await branches.run(task)

    def _adopt_branch(self, info: models.Sandbox) -> AsyncSandbox:
        branch = type(self)(self.client, info, created=True)
        branch._volume_copies = [it.volume for it in info.volumes if it.on_branch == "copy"]
        return branch

    async def _fetch(self) -> models.Sandbox:
        return await self.client.sandboxes.get(self.id)

    async def _discard(self) -> None:
        with contextlib.suppress(errors.NotFoundError):
            await self.delete()
        for id in self._volume_copies:
            # A copy that another sandbox has mounted since is in use, and stays.
            with contextlib.suppress(errors.NotFoundError, errors.ConflictError):
                volume = await self.client.volumes.get(id)
                if volume.made_for == self.id:
                    await self.client.volumes.delete(id)
