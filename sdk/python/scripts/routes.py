"""Renders `api.py`, which has a method for each route, and decides which of them may be retried."""

import re
import sys
import textwrap
from dataclasses import dataclass, field

from names import METHODS
from schemas import Json, Schemas, docstring, identifier, name_of, operations

# A POST may be repeated under its idempotency key, except for these. A secret is shown only once,
# and no key is stored for a move.
UNREPEATABLE_POSTS = {
    "create_child_key",
    "create_key",
    "create_share",
    "create_sign_in_code",
    "move_file",
    "move_volume_file",
    "sign_in",
}

# The guest stores these routes' keys, so a rollback forgets them.
REPEATABLE_WITHIN_A_GENERATION = {"run_command", "write_stdin", "signal_command"}

# What to do about `limit_exceeded`. A guest refuses new commands' keys once it has too many, and
# takes none of an input while the command has yet to read what came before.
WHEN_FULL = {"run_command": "drop_key", "write_stdin": "wait"}

# A DELETE or a PATCH may be repeated only if it names its target by id, since a name can pass to
# something else in between. These path parameters take an id or a name; the value is ids' prefix.
ID_PREFIXES = {"sandbox": "sb", "snapshot": "sn", "volume": "vo"}
ALWAYS_IDS = {"backup", "key", "webhook"}

# The type of each stream's items, and its format in `_events.py`.
STREAMS = {
    "follow_build": ("models.BuildLine | models.Build", "BUILD"),
    "follow_changes": ("models.Change", "CHANGES"),
    "follow_command": ("CommandEvent", "COMMAND"),
    "run_command": ("CommandEvent", "COMMAND"),
    "watch_folder": ("models.FileChange", "WATCH"),
}

# `run_command` has a method for each of its answers: the status, the media type and a summary.
RUN_COMMAND = {
    "start": ("201", "application/json", "Start a command in the background."),
    "run": ("200", "application/json", "Run a command, and wait up to `wait_s` for its output."),
    "stream": ("200", "text/event-stream", "Start a command, and follow its events."),
}

RENAMED = {"limit": "page_size", "label": "labels", "Last-Event-ID": "after", "Range": "range"}

HEADER = '''"""A method for each route of the API. They take ids or names, and return records."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from datetime import date, datetime

from typing_extensions import Unpack

from .. import _events, models, params
from .._call import Call, is_id, label_filter, segment
from .._events import CommandEvent
from .downloads import AsyncDownload
from .http import AsyncHttp
from .paging import AsyncPager, read_usage
from .runtime import Content
from .streams import AsyncEventStream
from .tunnel import AsyncTunnel
from . import runtime
'''


@dataclass
class Method:
    """The parts of one method, as source code."""

    positional: list[str] = field(default_factory=list)
    keywords: list[str] = field(default_factory=list)
    variadic: list[str] = field(default_factory=list)
    call_options: list[str] = field(default_factory=list)
    argument_docs: list[str] = field(default_factory=list)

    def signature(self) -> str:
        keywords = ["*", *self.keywords] if self.keywords else []
        return ", ".join(["self", *self.positional, *keywords, *self.variadic])

    def document(self, name: str, text: str) -> None:
        wrapped = textwrap.fill(f"{name}: {text}", 82, subsequent_indent="    ")
        self.argument_docs.append(textwrap.indent(wrapped, "    "))


@dataclass
class Route:
    schemas: Schemas
    verb: str
    path: str
    operation: Json

    @property
    def id(self) -> str:
        return str(self.operation["operationId"])

    def render(self, name: str) -> str:
        method = Method()
        self._add_parameters(method)
        self._add_body(method, name)
        self._add_retry_rule(method)
        if not any(self.operation["security"]):
            method.call_options.append("authorize=False")

        text = f"{self.operation['summary']}.\n\n{self.operation.get('description', '')}".strip()
        status = min(self.operation["responses"])
        content = self.operation["responses"][status].get("content", {})
        media_type = next(iter(content), "")
        if self.id == "run_command":
            status, media_type, text = RUN_COMMAND[name]
            content = self.operation["responses"][status]["content"]
        schema = name_of(content.get(media_type, {}).get("schema", {}))
        prefix, returns, statement = self._response(status, media_type, schema)

        if method.argument_docs:
            text += "\n\n" + "\n".join(["Args:", *method.argument_docs])
        path = re.sub(r"\{(\w+)\}", r"{segment(\1)}", self.path)
        arguments = [repr(self.verb), f'f"{path}"' if "{" in path else repr(path)]
        return (
            f"    {prefix} {name}({method.signature()}) -> {returns}:\n"
            f"{docstring(text, 8)}"
            f"        call = Call({', '.join(arguments + method.call_options)})\n"
            f"        {statement}\n"
        )

    def _add_parameters(self, method: Method) -> None:
        sent: dict[str, list[str]] = {"query": [], "header": []}
        for parameter in self.operation.get("parameters", []):
            key = parameter["name"]
            if key in ("Idempotency-Key", "Coppice-Generation"):
                continue
            name = value = identifier(RENAMED.get(key, key))
            annotation = self.schemas.annotation(parameter["schema"], is_input=True)
            annotation = annotation.removesuffix(" | None")
            description = parameter.get("description")
            if key == "label":
                annotation, value = "Mapping[str, str]", "label_filter(labels)"
                description = "Only those that have all of these labels."
            elif annotation == "Sequence[str]":
                annotation = "str | Sequence[str]"
            elif annotation == "datetime" or (self.id == "get_usage" and key in ("from", "to")):
                annotation = "datetime | str" if annotation == "datetime" else "date | str"

            if parameter.get("required"):
                method.positional.append(f"{name}: {annotation}")
            elif key == "path" and not self.path.endswith(("/diff", "/patch")):
                method.positional.append(f"{name}: {annotation} | None = None")
            else:
                method.keywords.append(f"{name}: {annotation} | None = None")
            if parameter["in"] != "path":
                sent[parameter["in"]].append(f"{key!r}: {value}")
                if description:
                    method.document(name, description)
        for option, entries in (("query", sent["query"]), ("headers", sent["header"])):
            if entries:
                method.call_options.append(f"{option}={{{', '.join(entries)}}}")

    def _add_body(self, method: Method, name: str) -> None:
        for media_type, content in self.operation.get("requestBody", {}).get("content", {}).items():
            if media_type != "application/json":
                method.positional.append("content: Content")
                method.call_options.append("content=content")
                continue
            body = "StartCommand" if self.id == "run_command" else name_of(content["schema"])
            method.variadic.append(f"**body: Unpack[params.{body}]")
            if self.id == "run_command" and name == "run":
                method.keywords.append("wait_s: int = 3600")
                method.call_options.append("json={**body, 'wait_s': wait_s}")
            else:
                method.call_options.append("json=body")

    def _add_retry_rule(self, method: Method) -> None:
        target = match[1] if (match := re.search(r"\{(\w+)\}$", self.path)) else ""
        repeatable = "False"
        if self.verb in ("GET", "PUT"):
            repeatable = "True"
        elif self.verb == "POST" and self.id not in UNREPEATABLE_POSTS:
            method.keywords.append("idempotency_key: str | None = None")
            method.call_options.append("idempotency_key=idempotency_key")
            repeatable = "True"
            if self.id in REPEATABLE_WITHIN_A_GENERATION:
                method.keywords.append("generation: int | None = None")
                method.call_options.append("generation=generation")
                method.document("generation", "The sandbox's. Without it, no lost call is retried.")
                repeatable = "generation is not None"
        elif self.verb != "POST" and target in ID_PREFIXES:
            repeatable = f"is_id({target}, {ID_PREFIXES[target]!r})"
        elif self.verb != "POST" and target in ALWAYS_IDS:
            repeatable = "True"
        method.call_options.append(f"repeatable={repeatable}")
        if self.id in WHEN_FULL:
            method.call_options.append(f"when_full={WHEN_FULL[self.id]!r}")

    def _response(self, status: str, media_type: str, schema: str) -> tuple[str, str, str]:
        """What comes before the method's name, its return type, and its last statement."""
        plain, opens = "async def", "@runtime.awaitable_context\n    async def"
        if status == "101":
            return opens, "AsyncTunnel", "return await AsyncTunnel.open(self._http, call)"
        if media_type in ("", "text/plain"):
            return plain, "None", "await self._http.send(call)"
        if media_type == "text/event-stream":
            item, stream = STREAMS[self.id]
            statement = f"return await AsyncEventStream.open(self._http, call, _events.{stream})"
            return opens, f"AsyncEventStream[{item}]", statement
        if media_type != "application/json":
            return opens, "AsyncDownload", "return await AsyncDownload.open(self._http, call)"
        model = f"models.{schema.removeprefix('Page_')}"
        if self.id == "get_usage":
            return plain, model, "return await read_usage(self._http, call)"
        if not schema.startswith("Page_"):
            return plain, model, f"return {model}(await self._http.json(call))"
        pager = f"AsyncPager(self._http, call, {model})"
        if self.verb == "GET":
            return "def", f"AsyncPager[{model}]", f"return {pager}"
        return plain, f"builtins.list[{model}]", f"return await {pager}.all()"


def class_name(namespace: str) -> str:
    return f"Async{namespace.title().replace('.', '').replace('_', '')}Api"


def render_api(spec: Json) -> str:
    schemas = Schemas(spec)
    routes = {it.id: it for it in (Route(schemas, *parts) for parts in operations(spec))}
    named = {id for methods in METHODS.values() for id in methods.values()}
    if missing := routes.keys() - named:
        sys.exit(f"these routes have no method in scripts/names.py: {', '.join(sorted(missing))}")
    if gone := named - routes.keys():
        sys.exit(f"scripts/names.py has routes that do not exist: {', '.join(sorted(gone))}")

    parts = [HEADER]
    for namespace, methods in METHODS.items():
        text = f"class {class_name(namespace)}:\n"
        text += "    def __init__(self, http: AsyncHttp) -> None:\n        self._http = http\n"
        for child in filter(None, METHODS):
            parent, _, attribute = child.rpartition(".")
            if parent == namespace:
                text += f"        self.{attribute} = {class_name(child)}(http)\n"
        parts += [text, *(routes[id].render(name) for name, id in methods.items())]
    return "\n".join(parts)
