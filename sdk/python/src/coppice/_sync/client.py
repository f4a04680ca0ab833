# Generated from _async/client.py by scripts/generate.py. Do not edit.
"""The client of one cluster."""

from __future__ import annotations

import os
from collections.abc import Mapping

from .._config import Config
from .api import Api
from .closing import Closeable
from .http import Http


class Client(Api, Closeable):
    """Has a method for every route, as in `client.sandboxes.list()`. It connects when first used.

    Args:
        url: By default `COPPICE_URL`, or else that of the local `coppice dev`.
        api_key: By default `COPPICE_API_KEY`, or else that of the local `coppice dev`. The empty
            string sends no key.
        ca_file: The certificates to trust instead of the system's. By default `COPPICE_CA_FILE`.
        retry_s: How long to retry a call after its first failure. Streams get twice as long.
        timeout_s: How long each attempt waits for an answer. By default, while the gateway is up.
        headers: Sent with every request.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        retry_s: float = 30,
        timeout_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        config = Config(url, api_key, ca_file)
        super().__init__(Http(config, retry_s, timeout_s, headers or {}))

    @property
    def url(self) -> str:
        return self._http.url

    def close(self) -> None:
        """Closes the idle connections. A later call makes a new one."""
        self._http.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"
