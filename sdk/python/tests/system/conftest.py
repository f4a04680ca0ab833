from collections.abc import Iterator

import pytest

from coppice import Client, Sandbox

from .support import small


@pytest.fixture
def client() -> Iterator[Client]:
    with Client() as client:
        yield client


@pytest.fixture(scope="module")
def box() -> Iterator[Sandbox]:
    """One for all the tests of a file."""
    with small(env={"FROM": "sandbox"}) as shared:
        yield shared
