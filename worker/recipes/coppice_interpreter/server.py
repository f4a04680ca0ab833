"""The routes."""

import asyncio
import base64
import contextlib
import json
from http import HTTPStatus
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import Application, RequestHandler

from . import languages, lines
from .contexts import HOME, Cell, Context, Contexts
from .refusal import Refusal, invalid

BODY_BYTES = 16 << 20
# Keeps proxies from closing the answer of a silent cell. Clients skip such lines.
KEEPALIVE_S = 20


class Route(RequestHandler):
    def initialize(self, contexts: Contexts) -> None:
        self.contexts = contexts

    def fields(self, *known: str) -> dict[str, Any]:
        if len(self.request.body) > BODY_BYTES:
            why = (
                f"a request holds at most {BODY_BYTES >> 20} MiB; upload data as files"
            )
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, why)
        try:
            fields = json.loads(self.request.body or "{}")
        except (ValueError, RecursionError) as error:
            raise invalid(f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise invalid("the body must be a JSON object")
        if unknown := fields.keys() - known:
            raise invalid(f"there is no field {min(unknown)[:80]!r}")
        return fields

    def sandbox_env(self) -> dict[str, str]:
        """The gateway sends these along, as this process is older than its sandbox."""
        name = "Coppice-Sandbox-Env"
        header = self.request.headers.get(name)
        try:
            return _variables(name, header and json.loads(base64.b64decode(header)))
        except ValueError:
            raise invalid(f"{name} must be JSON in base64") from None

    def answer(self, body: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(body))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        _, error, _ = kwargs.get("exc_info", (None, None, None))
        self.set_status(error.status if isinstance(error, Refusal) else status_code)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(str(error).encode(errors="replace"))

    def log_exception(self, typ: Any, value: BaseException | None, tb: Any) -> None:
        if not isinstance(value, Refusal):
            super().log_exception(typ, value, tb)


class Health(Route):
    def get(self) -> None:
        self.answer("OK")


class Execute(Route):
    _running: asyncio.Task[None] | None = None

    async def post(self) -> None:
        context, cell = self._asked()
        self.set_header("Content-Type", "application/x-ndjson")
        # Tornado forgets a flush that is under way when another begins.
        self._sending = asyncio.Lock()
        self._running = running = asyncio.create_task(self._run(context, cell))
        while not running.done():
            await asyncio.wait([running], timeout=KEEPALIVE_S)
            if not running.done():
                await self._send(lines.line("keepalive"))
        if not running.cancelled():
            running.result()

    def on_connection_close(self) -> None:
        if self._running:
            self._running.cancel()

    def _asked(self) -> tuple[Context, Cell]:
        fields = self.fields("code", "context_id", "language", "env_vars")
        code = _text(fields, "code")
        context_id, language = _text(fields, "context_id"), _text(fields, "language")
        if code is None:
            raise invalid("`code` is missing")
        if context_id and language:
            raise invalid("give `context_id` or `language`, not both")
        own_env = _variables("`env_vars`", fields.get("env_vars"))
        cell = Cell(code, self.sandbox_env(), own_env)
        if context_id:
            context = self.contexts.get(context_id)
        else:
            context = self.contexts.default(languages.named(language))
        context.check(cell)
        return context, cell

    async def _run(self, context: Context, cell: Cell) -> None:
        # The headers, so that the client knows its cell to be waiting.
        await self._send(b"")
        try:
            await context.run(cell, self._send)
        except Refusal as refusal:
            await self._send(lines.error("KernelEnded", str(refusal)))

    async def _send(self, line: bytes) -> None:
        async with self._sending:
            self.write(line)
            # `on_connection_close` deals with that.
            with contextlib.suppress(StreamClosedError):
                await asyncio.shield(self.flush())


class AllContexts(Route):
    def get(self) -> None:
        self.answer([_describe(context) for context in self.contexts.all()])

    async def post(self) -> None:
        fields, sandbox_env = self.fields("language", "cwd"), self.sandbox_env()
        language = languages.named(_text(fields, "language"))
        context = self.contexts.add(language, _text(fields, "cwd") or HOME)
        try:
            await context.start(sandbox_env)
        except Refusal:
            await self.contexts.remove(context)
            raise
        self.answer(_describe(context))


class OneContext(Route):
    async def delete(self, context_id: str) -> None:
        await self.contexts.remove(self.contexts.get(context_id))


class Restart(Route):
    async def post(self, context_id: str) -> None:
        context, sandbox_env = self.contexts.get(context_id), self.sandbox_env()
        await context.stop()
        await context.start(sandbox_env)


def application(contexts: Contexts) -> Application:
    routes = {
        "/health": Health,
        "/execute": Execute,
        "/contexts": AllContexts,
        "/contexts/([^/]+)": OneContext,
        "/contexts/([^/]+)/restart": Restart,
    }
    shared = {"contexts": contexts}
    return Application([(path, route, shared) for path, route in routes.items()])


def _describe(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": context.cwd}


def _text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if value is not None and not _is_text(value):
        raise invalid(f"`{name}` must be a string of valid Unicode")
    return value


def _is_text(value: object) -> bool:
    """JSON can also spell half of a surrogate pair, which no kernel can be sent."""
    return isinstance(value, str) and value == value.encode(errors="replace").decode()


def _variables(source: str, given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, dict) or not all(map(_is_text, [*given, *given.values()])):
        raise invalid(f"{source} must map names to strings")
    for name, value in given.items():
        if not name or "=" in name or "\0" in name + value:
            raise invalid(f"{source}: {name[:80]!r} has no name, or holds `=` or NUL")
    return given
