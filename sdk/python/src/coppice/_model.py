"""The base of the generated models.

A model wraps the JSON that the server sent, and decodes a field when it is read. So a call pays
nothing for the fields that go unused, and those that a later server adds are still in `raw`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

Json = dict[str, Any]
Decoder = Callable[[Any], Any]


class Model:
    """A record from the API."""

    def __init__(self, raw: Json) -> None:
        self.raw = raw
        """The JSON that the server sent."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and (type(self), self.raw) == (type(other), other.raw)

    def __repr__(self) -> str:
        fields = (it for cls in reversed(type(self).__mro__) for it in vars(cls).values())
        shown = [
            f"{it.name}={'...' if it.sensitive else repr(getattr(self, it.name))}"
            for it in fields
            if isinstance(it, _Field) and self.raw.get(it.key) is not None
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


class _Field:
    def __init__(
        self, decode: Decoder | None, default: Callable[[], Any] | None, sensitive: bool
    ) -> None:
        self._decode, self._default, self.sensitive = decode, default, sensitive

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.key = name, name.removesuffix("_")

    def __get__(self, model: Model | None, owner: type) -> Any:
        if model is None:
            return self
        value = model.raw.get(self.key)
        if value is None and self._default:
            value = self._default()
        return self._decode(value) if self._decode and value is not None else value

    def __set__(self, model: Model, value: object) -> None:
        raise AttributeError(f"{self.name} is read-only; a record only reports the server's state")


def field(
    decode: Decoder | None = None,
    *,
    default: Callable[[], Any] | None = None,
    sensitive: bool = False,
) -> Any:
    return _Field(decode, default, sensitive)


def nested(model: Callable[[], type[Model]]) -> Decoder:
    """Decodes an object, and leaves any other alternative, such as a rule's short form, as it is."""
    return lambda value: model()(value) if isinstance(value, dict) else value


def list_of(decode: Decoder) -> Decoder:
    return lambda values: [decode(it) for it in values]


def timestamp(text: str) -> datetime:
    # Python 3.10 reads neither `Z` nor a fraction of any length.
    text = re.sub(r"\.(\d+)", lambda match: f".{match[1]:0<6.6}", text)
    return datetime.fromisoformat(text.replace("Z", "+00:00"))
