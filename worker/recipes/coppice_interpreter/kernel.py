"""A Jupyter kernel's process, from its start to its end."""

import asyncio
import contextlib
import logging
import os
import signal
import tempfile
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path

import zmq
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from . import languages, lines
from .execution import Execution
from .refusal import Refusal

START_LIMIT_S = 300
INTERRUPT_AGAIN_S = 5


class Launcher(AsyncKernelManager):
    """Finds a kernel by its language, where Jupyter goes by its name."""

    def __init__(self, language: str) -> None:
        super().__init__(transport="ipc")
        self._language = language

    @property
    def kernel_spec(self) -> KernelSpec:
        return languages.kernel_spec(self._language)


class Kernel:
    """Runs one cell at a time. One task owns the process, and cleans up however it ends."""

    def __init__(
        self, language: str, cwd: str, env: dict[str, str], sockets: Path
    ) -> None:
        self._launcher = Launcher(language)
        self._client: AsyncKernelClient | None = None
        self._execution: Execution | None = None
        self._settled = asyncio.Event()
        self._stopping = asyncio.Event()
        self._life = asyncio.create_task(self._live(cwd, env, sockets))
        # Why it runs no more cells.
        self.fate: str | None = None

    async def ready(self) -> AsyncKernelClient:
        await self._settled.wait()
        if self.fate or not self._client:
            raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"the kernel {self.fate}")
        return self._client

    async def stop(self) -> None:
        self.fate = self.fate or "was stopped"
        self._stopping.set()
        await asyncio.shield(self._life)

    @contextlib.asynccontextmanager
    async def execute(
        self, code: str, metadata: dict[str, object], *, counts: bool = True
    ) -> AsyncIterator[Execution]:
        """Starts a cell. On leaving, one that still runs is interrupted and waited for."""
        client = await self.ready()
        content = {
            "code": code,
            "silent": False,
            "store_history": counts,
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        request = client.session.msg("execute_request", content, metadata=metadata)
        self._execution = execution = Execution(request["msg_id"])
        client.shell_channel.send(request)
        try:
            yield execution
        finally:
            await execution.begun.wait()
            while not execution.ended.is_set():
                await self._launcher.interrupt_kernel()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(execution.ended.wait(), INTERRUPT_AGAIN_S)
            self._execution = None

    async def _live(self, cwd: str, env: dict[str, str], sockets: Path) -> None:
        with tempfile.TemporaryDirectory(dir=sockets) as folder:
            self._launcher.ip = f"{folder}/socket"
            self._launcher.connection_file = f"{folder}/connection.json"
            try:
                await self._launcher.start_kernel(cwd=cwd, env=env)
                await self._supervise()
            except Exception as error:
                logging.exception("a kernel failed")
                self.fate = self.fate or f"failed: {error}"
            self._settled.set()
            if self._execution:
                why = f"the kernel {self.fate}, and the context's variables are gone"
                self._execution.end(lines.error("KernelEnded", why))
            if self._launcher.has_kernel:
                await self._launcher.shutdown_kernel(now=True)

    async def _supervise(self) -> None:
        """Listens to the kernel until it ends or is to stop."""
        client = self._launcher.client()
        # Past its default limit ZeroMQ drops messages, even the one that ends a cell.
        client.context.setsockopt(zmq.RCVHWM, 0)
        client.start_channels(stdin=False, hb=False, control=False)
        duties = (self._listen(client), self._await_exit(), self._stopping.wait())
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            client.stop_channels()

    async def _listen(self, client: AsyncKernelClient) -> None:
        await client.wait_for_ready(timeout=START_LIMIT_S)
        self._client = client
        self._settled.set()
        while True:
            message = await client.get_iopub_msg()
            # What a thread prints between cells has no reader.
            cause = message["parent_header"].get("msg_id")
            if self._execution and self._execution.request_id == cause:
                self._execution.take(message["msg_type"], message["content"])
            # Replies say nothing that was not published.
            is_status = message["msg_type"] == "status"
            while is_status and await client.shell_channel.msg_ready():
                await client.get_shell_msg()

    async def _await_exit(self) -> None:
        provisioner = self._launcher.provisioner
        exited, loop = asyncio.Event(), asyncio.get_running_loop()
        with open(os.pidfd_open(provisioner.pid), "rb", buffering=0) as process:
            loop.add_reader(process, exited.set)
            try:
                await exited.wait()
            finally:
                loop.remove_reader(process)
        self.fate = self.fate or _fate(await provisioner.poll())


def _fate(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory"
    if status < 0:
        return f"ended by signal {-status}"
    return f"exited with status {status}"
