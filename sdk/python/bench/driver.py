"""Times the SDK against bare httpx, for `tests/bench/src/groups/sdks.rs`.

Its argument is `sync` or `async`. For each line `ACTION SIDE` on stdin, it does that once and
prints the seconds that it took.
"""

import asyncio
import json
import os
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from coppice import AsyncClient, AsyncSandbox, Client, Sandbox

IDS = os.environ["COPPICE_BENCH_SANDBOXES"].split(",")
BARRIER = {"SIMULATED_BARRIER": str(len(IDS))}

# httpx's pool takes quadratic time, so the baseline has a client for each sandbox.
BARE_OPTIONS: dict[str, Any] = {
    "base_url": os.environ["COPPICE_URL"],
    "headers": {"Authorization": f"Bearer {os.environ['COPPICE_API_KEY']}"},
    "limits": httpx.Limits(keepalive_expiry=20),
    "timeout": None,
    "trust_env": False,
    "verify": ssl.create_default_context(),
}


def run_request(index: int, env: dict[str, str]) -> dict[str, Any]:
    return {
        "url": f"/v1/sandboxes/{IDS[index]}/commands",
        "headers": {"Accept": "text/event-stream", "Idempotency-Key": os.urandom(16).hex()},
        "json": {"command": "true", "env": env},
    }


def stdout_of(response: httpx.Response) -> str:
    lines = response.raise_for_status().text.splitlines()
    events = [json.loads(it[5:]) for it in lines if it.startswith("data:")]
    assert events[-1]["exit_code"] == 0
    return "".join(it.get("text", "") for it in events)


def drive_sync() -> None:
    client = Client()
    boxes = [Sandbox.get(it, client=client) for it in IDS]
    bare = [httpx.Client(**BARE_OPTIONS) for _ in IDS]

    def get(side: str) -> str:
        if side == "sdk":
            return client.sandboxes.get(IDS[0]).id
        return str(bare[0].get(f"/v1/sandboxes/{IDS[0]}").raise_for_status().json()["id"])

    def run(side: str, index: int, env: dict[str, str]) -> str:
        if side == "sdk":
            return boxes[index].run("true", env=env, check=True).stdout
        return stdout_of(bare[index].post(**run_request(index, env)))

    with ThreadPoolExecutor(len(IDS)) as threads:
        for action, side in map(str.split, sys.stdin):
            start = time.perf_counter()
            if action == "many":
                runs = [threads.submit(run, side, it, BARRIER) for it in range(len(IDS))]
                assert [it.result() for it in runs] == IDS
            else:
                assert (get(side) if action == "get" else run(side, 0, {})) == IDS[0]
            print(time.perf_counter() - start, flush=True)


async def drive_async() -> None:
    client = AsyncClient()
    boxes = [await AsyncSandbox.get(it, client=client) for it in IDS]
    bare = [httpx.AsyncClient(**BARE_OPTIONS) for _ in IDS]

    async def get(side: str) -> str:
        if side == "sdk":
            return (await client.sandboxes.get(IDS[0])).id
        return str((await bare[0].get(f"/v1/sandboxes/{IDS[0]}")).raise_for_status().json()["id"])

    async def run(side: str, index: int, env: dict[str, str]) -> str:
        if side == "sdk":
            return (await boxes[index].run("true", env=env, check=True)).stdout
        return stdout_of(await bare[index].post(**run_request(index, env)))

    for action, side in map(str.split, sys.stdin):
        start = time.perf_counter()
        if action == "many":
            assert await asyncio.gather(*(run(side, it, BARRIER) for it in range(len(IDS)))) == IDS
        else:
            assert await (get(side) if action == "get" else run(side, 0, {})) == IDS[0]
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "async":
        asyncio.run(drive_async())
    else:
        drive_sync()
