import ssl
from pathlib import Path

import pytest

from coppice import Client, ConfigError
from coppice._config import Config

from .mock_gateway import MockGateway, reply


@pytest.fixture
def env_file(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.delenv("COPPICE_URL")
    monkeypatch.delenv("COPPICE_API_KEY")
    monkeypatch.setenv("COPPICE_DATA_DIR", str(tmp_path))
    return tmp_path / "env"


def test_the_local_server_needs_no_settings(gateway: MockGateway, env_file: Path) -> None:
    lines = [
        "export COPPICE_API_KEY=old",
        f"export COPPICE_URL='{gateway.url}'",
        "COPPICE_API_KEY=k=",
    ]
    env_file.write_text("\ufeff" + "\r\n".join(lines), "utf-8")
    gateway.expect(reply({}), reply({}))
    with Client() as local, Client(api_key="other") as with_key:
        local.tenant.get()
        with_key.tenant.get()
    assert gateway.headers("Authorization") == ["Bearer k=", "Bearer other"]


def test_the_local_key_never_goes_to_another_url(gateway: MockGateway, env_file: Path) -> None:
    env_file.write_text("export COPPICE_URL=http://127.0.0.1\nexport COPPICE_API_KEY=secret\n")
    with pytest.raises(ConfigError, match="no key"):
        Client(gateway.url)


def test_a_missing_server_is_named_with_what_to_do(env_file: Path) -> None:
    with pytest.raises(ConfigError, match="coppice dev"):
        Client()
    env_file.write_text("")
    with pytest.raises(ConfigError, match="has no COPPICE_URL"):
        Client()


@pytest.mark.parametrize("url", ["localhost:7878", "ftp://a.test", "http://", "http://a.test:x"])
def test_a_bad_url_is_refused(url: str) -> None:
    with pytest.raises(ConfigError, match="URL"):
        Client(url)


def test_a_bad_key_is_refused_and_not_shown() -> None:
    with pytest.raises(ConfigError) as caught:
        Client(api_key="cop_a\nb")
    assert "cop_a" not in str(caught.value)
    assert "cop_test" not in repr(Client())


def test_https_verifies_and_a_bad_ca_file_is_named(tmp_path: Path) -> None:
    assert Config("https://a.test", "k", None).tls.verify_mode == ssl.CERT_REQUIRED
    with pytest.raises(ConfigError, match="absent"):
        Client("https://a.test", ca_file=tmp_path / "absent")


def test_proxy_variables_apply_except_to_loopback(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("http_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", "direct.test")
    hosts = ["a.test", "direct.test:1", "127.0.0.2", "[::1]", "localhost"]
    proxies = [Config(f"http://{it}", "k", None).proxy for it in hosts]
    assert proxies == ["http://proxy.test:3128", None, None, None, None]
