# Generated from _async/paging.py by scripts/generate.py. Do not edit.
"""Lists that page by themselves."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from .. import models
from .._call import Call
from .._model import Json
from ..results import Page
from .http import Http

T = TypeVar("T")
U = TypeVar("U")


class Pager(Generic[T]):
    """A list that fetches each page when iteration reaches it. Every iteration starts anew."""

    def __init__(self, http: Http, call: Call, decode: Callable[[Json], T]) -> None:
        self._http, self._call, self._decode = http, call, decode

    def __iter__(self) -> Iterator[T]:
        for page in self.pages():
            for item in page.items:
                yield item

    def all(self) -> list[T]:
        return [item for item in self]

    def pages(self) -> Iterator[Page[T]]:
        call = self._call
        while True:
            body = self._http.json(call)
            cursor = body.get("next_cursor")
            items = [self._decode(it) for it in body["items"]]
            yield Page(items, cursor, body.get("partial", False), body.get("may_be_behind", False))
            if not cursor:
                return
            call = _with_query(call, {"cursor": cursor})

    def map(self, function: Callable[[T], U]) -> Pager[U]:
        """The same list, with a function applied to each item."""
        return Pager(self._http, self._call, lambda it: function(self._decode(it)))


def read_usage(http: Http, call: Call) -> models.UsageReport:
    """Joins a report's pages, which must all cover the first one's range."""
    report = http.json(call)
    while cursor := report.get("next_cursor"):
        query = {"cursor": cursor, "from": report["from"], "to": report["to"]}
        page = http.json(_with_query(call, query))
        report["items"] += page["items"]
        report["next_cursor"] = page.get("next_cursor")
    return models.UsageReport(report)


def _with_query(call: Call, query: Json) -> Call:
    changed = copy.copy(call)
    changed.query = {**call.query, **query}
    return changed
