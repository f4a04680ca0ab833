"""Finds the cluster, by the same rules as the command line."""

from __future__ import annotations

import functools
import ipaddress
import os
import re
import ssl
import urllib.request
from pathlib import Path

import httpx

from .errors import ConfigError

URL, KEY = "COPPICE_URL", "COPPICE_API_KEY"
DEFAULT_DATA_DIR = "/var/lib/coppice"
ADVICE = f"start one with `coppice dev`, or set {URL} and {KEY}"


class Config:
    def __init__(
        self, url: str | None, api_key: str | None, ca_file: str | os.PathLike[str] | None
    ) -> None:
        url = url or os.environ.get(URL)
        api_key = (os.environ.get(KEY) or None) if api_key is None else api_key
        if not url:
            url, local_key = _read_local()
            api_key = local_key if api_key is None else api_key
        elif api_key is None:
            # The local key must never travel to an address that something else chose.
            raise ConfigError(f"there is a URL and no key; set {KEY}, or pass `api_key`")

        self.api_key = api_key.strip()
        if not re.fullmatch(r"[!-~]*", self.api_key):
            raise ConfigError("the API key holds a space, or a character that is not plain ASCII")
        self.url = _parse_url(url)
        self.proxy = _proxy_for(self.url)
        self.tls = _tls_context(self.url, ca_file or os.environ.get("COPPICE_CA_FILE"))


def _read_local() -> tuple[str, str]:
    path = Path(os.environ.get("COPPICE_DATA_DIR") or DEFAULT_DATA_DIR, "env")
    try:
        text = path.read_text("utf-8-sig", "replace")
    except FileNotFoundError:
        raise ConfigError(f"found no running Coppice ({path} does not exist); {ADVICE}") from None
    except OSError as error:
        advice = f"run as the user of `coppice dev`, or set {URL} and {KEY}"
        raise ConfigError(f"cannot read {path}: {error.strerror}; {advice}") from None
    assignments = re.findall(r"^\s*(?:export\s+)?(\w+)=(.*)$", text, re.MULTILINE)
    values = {name: value.strip().strip("'\"") for name, value in assignments}
    for name in (URL, KEY):
        if not values.get(name):
            raise ConfigError(f"{path} has no {name}; start `coppice dev` to rewrite it")
    return values[URL], values[KEY]


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL as error:
        raise ConfigError(f"{text!r} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise ConfigError(f"{text!r} is not an http:// or https:// URL of a gateway")
    return url


def _proxy_for(url: httpx.URL) -> str | None:
    """Proxy variables apply, except to loopback addresses."""
    try:
        is_loopback = ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        is_loopback = url.host == "localhost" or url.host.endswith(".localhost")
    if is_loopback or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _tls_context(url: httpx.URL, ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    if url.scheme == "http":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not ca_file:
        return _public_roots()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ConfigError(f"cannot read certificates from {ca_file}: {error}") from None


@functools.cache
def _public_roots() -> ssl.SSLContext:
    """The system's certificates and httpx's. Loading them takes longer than most calls."""
    context = httpx.create_ssl_context()
    context.load_default_certs()
    return context
