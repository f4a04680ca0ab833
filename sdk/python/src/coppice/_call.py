"""One call to the API, and the rules for sending it again. Nothing here does I/O.

A call is sent again only if a repeat cannot have a second effect. That holds if the failed attempt
is known to have had none, or if the route is `repeatable`; `scripts/routes.py` decides that.
"""

from __future__ import annotations

import json
import math
import os
import random
import re
import time
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timezone
from email.utils import parsedate_to_datetime
from typing import Any, Literal
from urllib.parse import quote

from . import errors
from ._model import Json, Model
from ._upload import Upload

FIRST_DELAY_S = 0.05
LONGEST_DELAY_S = 2.0

HAD_NO_EFFECT = (errors.ConnectError, errors.RateLimitedError, errors.NoLeaderError)
# These last until something is freed, perhaps by this same caller.
_FULL = (errors.NoCapacityError, errors.QuotaExceededError, errors.LimitExceededError)
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)


class GeneratedKey(str):
    """An idempotency key that the SDK made, and so knows every use of."""

    may_have_taken_effect = False

    @classmethod
    def random(cls) -> GeneratedKey:
        return cls(os.urandom(16).hex())


class Call:
    def __init__(
        self,
        method: str,
        path: str,
        *,
        repeatable: bool,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str | None] | None = None,
        json: Mapping[str, Any] | None = None,
        content: object = None,
        idempotency_key: str | None = None,
        generation: int | None = None,
        authorize: bool = True,
        when_full: Literal["fail", "wait", "drop_key"] = "fail",
    ) -> None:
        self.method, self.path, self.query = method, path, query or {}
        self.repeatable, self.generation, self.authorize = repeatable, generation, authorize
        self._when_full = when_full
        self.headers = {name: value for name, value in (headers or {}).items() if value is not None}
        self.body_timeout_s: float | None = None
        """How long the response's body may be silent, if not for the client's `timeout_s`."""
        self.unresolved: errors.CoppiceError | None = None
        """The failure of the latest attempt that may have taken effect."""
        self.upload = None if content is None else Upload(content)
        if json is not None:
            self.headers["Content-Type"] = "application/json"
            self.upload = Upload(_encode_body(json))
        if idempotency_key is None and method == "POST" and repeatable:
            idempotency_key = GeneratedKey.random()
        if idempotency_key is not None:
            self.headers["Idempotency-Key"] = idempotency_key
        self._generated_key = idempotency_key if isinstance(idempotency_key, GeneratedKey) else None
        if self._generated_key and self._generated_key.may_have_taken_effect:
            self._pin_generation()

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def target(self) -> str:
        """The path and the query."""
        pairs = [
            f"{name}={quote(_query_value(value), safe='')}"
            for name, given in self.query.items()
            for value in (given if _is_list(given) else [given])
            if value is not None
        ]
        return f"{self.path}?{'&'.join(pairs)}" if pairs else self.path

    def begin_attempt(self) -> None:
        if self._generated_key:
            self._generated_key.may_have_taken_effect = True

    def prepare_retry(self, error: errors.CoppiceError) -> bool:
        """Takes note of a failed attempt, and says whether another may follow."""
        error.idempotency_key = self.headers.get("Idempotency-Key")
        if isinstance(error, errors.LimitExceededError):
            if self._when_full != "wait":
                return self._when_full == "drop_key" and self._drop_guest_key()
        elif isinstance(error, HAD_NO_EFFECT):
            if self._generated_key and not self.unresolved:
                self._generated_key.may_have_taken_effect = False
        elif self.repeatable and _is_transient(error):
            self.unresolved = error
            self._pin_generation()
        else:
            return False
        return self.upload is None or self.upload.can_restart()

    def _pin_generation(self) -> None:
        """The first attempt ran in this generation or a later one. So if the sandbox is still in
        this one, its guest either knows the key or never got the request."""
        if self.generation is not None:
            self.headers["Coppice-Generation"] = str(self.generation)

    def _drop_guest_key(self) -> bool:
        """A guest that stores too many keys refuses new ones, but still takes a call with none."""
        is_repeat = "Coppice-Generation" in self.headers
        if self.generation is None or not self._generated_key or is_repeat:
            return False
        del self.headers["Idempotency-Key"]
        self._generated_key.may_have_taken_effect = False
        self._generated_key, self.repeatable = None, False
        return True


class Backoff:
    """Exponential delays with jitter, for `budget_s` from the first failure."""

    def __init__(self, budget_s: float) -> None:
        self._budget_s = budget_s
        self._first_failure: float | None = None
        self._delay_s = FIRST_DELAY_S

    def next_delay(self, error: errors.CoppiceError, limit_s: float = math.inf) -> float | None:
        """Returns None if the delay would end after the budget, or after the shorter `limit_s`."""
        now = time.monotonic()
        if self._first_failure is None:
            self._first_failure = now
        asked_s = error.retry_after if isinstance(error, errors.ApiError) else None
        delay_s = (asked_s or 0) + self._delay_s * random.uniform(0.5, 1)
        self._delay_s = min(2 * self._delay_s, LONGEST_DELAY_S)
        remaining_s = self._first_failure + min(self._budget_s, limit_s) - now
        return delay_s if delay_s < remaining_s else None


def segment(value: str | int) -> str:
    """Escapes an id or a name for a URL's path."""
    if not isinstance(value, str | int):
        raise TypeError(f"expected an id or a name, not {type(value).__name__}; pass its `id`")
    # A URL cannot hold these, and without them the request would reach another route.
    if value in ("", ".", ".."):
        raise ValueError(f"{value!r} is neither an id nor a name")
    return quote(str(value), safe="")


def is_id(text: str, prefix: str) -> bool:
    """No name may have the shape of an id."""
    return re.fullmatch(prefix + "[0-9a-hjkmnp-tv-z]{18}", text) is not None


def label_filter(labels: Mapping[str, str] | None) -> list[str]:
    labels = labels or {}
    if any("=" in name for name in labels):
        raise ValueError("a label's name cannot hold `=`")
    return [f"{name}={value}" for name, value in labels.items()]


def parse_object(data: bytes) -> Json:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise errors.ProtocolError(f"expected a JSON object from Coppice, and got {data[:80]!r}")
    return value


def response_error(status: int, headers: Mapping[str, str], body: bytes) -> errors.ApiError:
    try:
        error = errors.ApiError.from_body(parse_object(body))
    except (errors.ProtocolError, KeyError, TypeError):
        error = errors.ApiError(f"the server answered {status}, and not in Coppice's format")
        error.retryable = status in _TRANSIENT_STATUSES
    error.status, error.retry_after = status, _retry_after(headers.get("retry-after", ""))
    return error


def _is_transient(error: errors.CoppiceError) -> bool:
    """Whether the error should clear within moments."""
    if not isinstance(error, errors.ApiError):
        return isinstance(error, errors.TransportError)
    if not error.code:
        return error.retryable
    return error.retryable and error.status in (408, 503) and not isinstance(error, _FULL)


def _retry_after(text: str) -> float | None:
    """The gateway gives seconds, but a proxy may give a date."""
    if text.isdecimal():
        return float(text)
    try:
        return max(0, parsedate_to_datetime(text).timestamp() - time.time())
    except ValueError:
        return None


def _is_list(value: object) -> bool:
    return not isinstance(value, str) and isinstance(value, Iterable)


def _query_value(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime):
        return value.astimezone(timezone.utc).isoformat().replace("+00:00", "Z")
    return value.isoformat() if isinstance(value, date) else str(value)


def _encode_body(fields: Mapping[str, Any]) -> bytes:
    """A field that is a keyword in Python, such as `from_`, loses its underscore."""
    return _encoder.encode({name.removesuffix("_"): it for name, it in fields.items()}).encode()


def _to_json(value: object) -> object:
    if isinstance(value, Model):
        return value.raw
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_list(value) and isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"a request cannot hold a value of type {type(value).__name__}")


_encoder = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=_to_json)
