"""Connects the official Python client to `coppice mcp` and to `/mcp`."""

import os
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import httpx2
import pytest
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

URL = os.environ["COPPICE_URL"]
LABELS = {"test": os.environ["COPPICE_TEST_LABEL"]}
PATIENCE_S = 120 * int(os.environ.get("COPPICE_TEST_PATIENCE", "1"))
# The size that the other system tests have booted already.
MEMORY_MIB = 256


def sandbox_ids(reply: str) -> list[str]:
    return re.findall(r"\bsb[0-9a-z]{10,}", reply)


def command_id(reply: str) -> str:
    return re.findall(r"\bcm[0-9a-z]{10,}", reply)[-1]


def eventually(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)


class Model:
    """Calls tools as a model would, and reads their text."""

    def __init__(self, portal: BlockingPortal, client: Client) -> None:
        self.portal, self.client = portal, client

    def tools(self) -> dict[str, Any]:
        listed = self.portal.call(self.client.list_tools)
        return {tool.name: tool for tool in listed.tools}

    def attempt(self, tool: str, **arguments: Any) -> tuple[bool, str]:
        result = self.portal.call(self.client.call_tool, tool, arguments)
        [content] = result.content
        return not result.is_error, content.text

    def call(self, tool: str, **arguments: Any) -> str:
        succeeded, text = self.attempt(tool, **arguments)
        assert succeeded, text
        return text

    def error(self, tool: str, **arguments: Any) -> str:
        succeeded, text = self.attempt(tool, **arguments)
        assert not succeeded, text
        return text

    def create(self, **arguments: Any) -> str:
        [sandbox] = sandbox_ids(self.call("create_sandbox", **arguments))
        return sandbox

    def run(self, sandbox: str, command: str) -> str:
        """Waits for the command to end."""
        return self.call("run_command", sandbox=sandbox, command=command, wait_s=300)


class User:
    """Sets up keys, sandboxes and servers, and removes them afterwards."""

    def __init__(self, stack: ExitStack, admin_key: str) -> None:
        self.stack = stack
        self.portal = stack.enter_context(start_blocking_portal())
        self.http = stack.enter_context(
            httpx2.Client(
                base_url=f"{URL}/v1",
                headers={"authorization": f"Bearer {admin_key}"},
                timeout=PATIENCE_S,
            )
        )
        stack.callback(self.api, "DELETE", f"/sandboxes?label=test={LABELS['test']}")

    def api(self, method: str, path: str, **body: Any) -> Any:
        response = self.http.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def key(self, **limits: Any) -> str:
        """By default it reaches all the test's sandboxes, and labels those it makes."""
        reach = {} if "sandbox" in limits else {"labels": LABELS}
        key = self.api("POST", "/keys", **reach, **limits)
        self.stack.callback(self.http.delete, f"/keys/{key['id']}")
        return key["secret"]

    def sandbox(self, **settings: Any) -> str:
        settings |= {"memory_mib": MEMORY_MIB, "labels": LABELS}
        return self.api("POST", "/sandboxes", **settings)["id"]

    def stdio(self, *flags: str, key: str | None = None, mode: str = "auto") -> Model:
        server = StdioServerParameters(
            command=os.environ["COPPICE_TEST_BINARY"],
            args=["mcp", f"--memory={MEMORY_MIB}", *flags],
            env={"COPPICE_URL": URL, "COPPICE_API_KEY": key or self.key()},
        )
        return self._connect(Client(server, mode=mode))

    def gateway(
        self, query: str = "", key: str | None = None, mode: str = "auto"
    ) -> Model:
        headers = {"authorization": f"Bearer {key or self.key()}"}

        @asynccontextmanager
        async def transport() -> AsyncIterator[Any]:
            async with (
                httpx2.AsyncClient(headers=headers, timeout=PATIENCE_S) as http,
                streamable_http_client(
                    f"{URL}/mcp{query}", http_client=http
                ) as streams,
            ):
                yield streams

        return self._connect(Client(transport(), mode=mode))

    def _connect(self, client: Client) -> Model:
        connected = self.portal.wrap_async_context_manager(client)
        return Model(self.portal, self.stack.enter_context(connected))


@pytest.fixture
def user() -> Iterator[User]:
    with ExitStack() as stack:
        yield User(stack, os.environ["COPPICE_API_KEY"])
