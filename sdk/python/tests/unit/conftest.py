from collections.abc import Iterator

import pytest

from coppice import Client, Sandbox, _call, models

from .mock_gateway import MockGateway, record


@pytest.fixture(autouse=True)
def gateway(monkeypatch: pytest.MonkeyPatch) -> Iterator[MockGateway]:
    """Every client that a test makes goes to this by default, and never to a real cluster."""
    with MockGateway() as server:
        monkeypatch.setenv("COPPICE_URL", server.url)
        monkeypatch.setenv("COPPICE_API_KEY", "cop_test")
        monkeypatch.delenv("COPPICE_CA_FILE", raising=False)
        monkeypatch.setattr(_call, "FIRST_DELAY_S", 0.001)
        yield server
        server.shutdown()
        assert not server.answers, f"some answers were never asked for: {server.lines()}"


@pytest.fixture
def client() -> Iterator[Client]:
    with Client() as client:
        yield client


@pytest.fixture
def box(client: Client) -> Sandbox:
    return Sandbox(client, models.Sandbox(record()))
