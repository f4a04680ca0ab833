"""A context is a language, a folder and the kernel that holds its variables."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from . import languages
from .kernel import Kernel
from .refusal import Refusal, invalid

HOME = "/home/user"
# Each is a process of some 50 MiB, and E2B's clients make them without a token.
MOST_CONTEXTS = 12
WARM_UP = f"__import__('{__package__}.kernels.warm_up', fromlist=['run']).run()"


@dataclass(frozen=True)
class Cell:
    code: str
    sandbox_env: dict[str, str]
    own_env: dict[str, str]


class Context:
    def __init__(self, language: str, cwd: str, sockets: Path) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._sockets = sockets
        self._kernel: Kernel | None = None
        self._turn = asyncio.Lock()
        self._is_removed = False

    async def start(self, sandbox_env: dict[str, str]) -> Kernel:
        """The context's kernel, which is a new one if the last has ended."""
        if self._is_removed:
            raise Refusal(HTTPStatus.NOT_FOUND, f"the context {self.id} was removed")
        if not self._kernel or self._kernel.fate:
            env = {**os.environ, **sandbox_env}
            self._kernel = Kernel(self.language, self.cwd, env, self._sockets)
        kernel = self._kernel
        await kernel.ready()
        return kernel

    async def stop(self) -> None:
        if self._kernel:
            await self._kernel.stop()

    async def remove(self) -> None:
        self._is_removed = True
        await self.stop()

    def check(self, cell: Cell) -> None:
        if cell.own_env and self.language not in languages.OWN:
            raise invalid(
                f"a {self.language} cell cannot have variables of its own; "
                "give them to the sandbox, or set them in the code"
            )

    async def run(self, cell: Cell, send: Callable[[bytes], Awaitable[None]]) -> None:
        """Cancelling this interrupts the cell. The next one waits until it has ended."""
        env: dict[str, object] = {"sandbox": cell.sandbox_env, "own": cell.own_env}
        async with self._turn:
            kernel = await self.start(cell.sandbox_env)
            async with kernel.execute(cell.code, {"env": env}) as execution:
                async for line in execution.output():
                    await send(line)

    async def warm_up(self) -> None:
        kernel = await self.start({})
        async with kernel.execute(WARM_UP, {}, counts=False) as execution:
            await execution.ended.wait()


class Contexts:
    def __init__(self, sockets: Path) -> None:
        self._sockets = sockets
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        for language in languages.OWN:
            self.default(language)

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def get(self, context_id: str) -> Context:
        if context_id not in self._by_id:
            why = f"there is no context {context_id[:80]!r}"
            raise Refusal(HTTPStatus.NOT_FOUND, why)
        return self._by_id[context_id]

    def default(self, language: str) -> Context:
        """Where a cell runs that names no context."""
        context = self._defaults.get(language)
        if not context or context.id not in self._by_id:
            context = self._defaults[language] = self.add(language, HOME)
        return context

    def add(self, language: str, cwd: str) -> Context:
        if len(self._by_id) >= MOST_CONTEXTS:
            why = f"a sandbox holds at most {MOST_CONTEXTS} contexts; remove one"
            raise Refusal(HTTPStatus.CONFLICT, why)
        cwd = os.path.join(HOME, cwd)
        if not os.path.isdir(cwd):
            raise invalid(f"there is no folder {cwd[:200]!r} in the sandbox")
        context = Context(language, cwd, self._sockets)
        self._by_id[context.id] = context
        return context

    async def remove(self, context: Context) -> None:
        self._by_id.pop(context.id, None)
        await context.remove()
