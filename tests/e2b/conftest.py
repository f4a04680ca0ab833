"""What the tests of E2B's Python SDK share. `topics/e2b.rs` runs them."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from e2b import Sandbox

# With any other, what the SDK does not send to Coppice could go to the hosted service.
assert os.environ["E2B_DOMAIN"].endswith(".invalid")

# The size that the other system tests have booted already.
MEMORY_MB = 256
PATIENCE_S = 60 * float(os.environ["COPPICE_TEST_PATIENCE"])

Create = Callable[..., Sandbox]


def eventually(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


@pytest.fixture
def create() -> Iterator[Create]:
    made: list[Sandbox] = []

    def small(**options: Any) -> Sandbox:
        made.append(Sandbox.create(memory_mb=MEMORY_MB, **options))
        return made[-1]

    yield small
    for sandbox in made:
        sandbox.kill()


@pytest.fixture(scope="module")
def sandbox() -> Iterator[Sandbox]:
    """One for all the tests of a file."""
    with Sandbox.create(memory_mb=MEMORY_MB, envs={"FROM": "sandbox"}) as shared:
        yield shared
