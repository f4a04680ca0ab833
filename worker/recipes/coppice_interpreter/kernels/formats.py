"""Adds to IPython's formats of a value those that a program can read."""

import contextlib
import datetime
import math
import sys
from typing import Any

from IPython.core.formatters import DisplayFormatter

from . import CHART_TYPE, TABLE_TYPE

# A larger table, list or chart keeps only its other formats.
MOST_VALUES = 1_000_000


class Formatter(DisplayFormatter):
    def format(self, obj: object, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        formats, metadata = super().format(obj, *args, **kwargs)
        # Reading a user's value can fail in any way, and the cell is not to blame.
        with contextlib.suppress(Exception):
            formats.update(_more_formats(obj) if formats else {})
        return formats, metadata


def _more_formats(value: Any) -> dict[str, object]:
    if isinstance(value, str):
        # Clients expect the text itself, not its `repr`.
        return {"text/plain": value.encode(errors="backslashreplace").decode()}
    if isinstance(value, dict | list):
        return {"application/json": _Plain().of(value)}
    if _is_a(value, "pandas", "DataFrame") and value.size <= MOST_VALUES:
        columns = {name: column.tolist() for name, column in value.items()}
        return {TABLE_TYPE: _Plain().of(columns)}
    if _is_a(value, "matplotlib.figure", "Figure"):
        from .charts import describe

        return {CHART_TYPE: _Plain().of(describe(value))}
    return {}


def _is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing: a value cannot come from a module that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class _Plain:
    """Makes strict JSON of a value. What is missing or not finite becomes `null`."""

    def __init__(self) -> None:
        self._left = MOST_VALUES

    def of(self, value: Any) -> object:
        self._left -= 1
        if self._left < 0:
            raise OverflowError
        match value:
            case None | bool() | int() | str():
                return value
            case float():
                return float(value) if math.isfinite(value) else None
            case dict():
                return {str(key): self.of(item) for key, item in value.items()}
            case list() | tuple():
                return [self.of(item) for item in value]
            case _ if type(value).__name__ in ("NAType", "NaTType"):
                return None
            case datetime.date() | datetime.time():
                return value.isoformat()
            case _ if _is_a(value, "numpy", "generic"):
                return self.of(value.item())
        return str(value)
