# Generated from _async/branches.py by scripts/generate.py. Do not edit.
"""The copies that one branch call made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from typing_extensions import Self, Unpack

from .. import errors, models, params
from ..results import CommandResult
from . import runtime
from .handle import clean_up

if TYPE_CHECKING:
    from .sandbox import Sandbox

T = TypeVar("T")
Item = TypeVar("Item")


class Branches(list["Sandbox"]):
    """A list of sandboxes. A `with` block deletes them, except those on which `keep` was called."""

    def __init__(self, branches: Iterable[Sandbox], snapshot: models.Snapshot) -> None:
        super().__init__(branches)
        self.snapshot = snapshot
        """The moment that they all started from."""
        # The caller may add to the list a sandbox that this call did not create.
        self._created = tuple(self)

    def run(
        self, command: str | Sequence[str], **options: Unpack[params.CommandOptions]
    ) -> list[CommandResult]:
        """Runs a command in all of them at once. Each gets its index in `COPPICE_BRANCH_INDEX`."""

        def run(branch: Sandbox, index: int) -> CommandResult:
            own = options.copy()
            own["env"] = {"COPPICE_BRANCH_INDEX": str(index), **options.get("env", {})}
            return branch.run(command, **own)

        return self.map(run)

    @overload
    def map(self, function: Callable[[Sandbox, int], T]) -> list[T]: ...

    @overload
    def map(self, function: Callable[[Sandbox, Item], T], items: Iterable[Item]) -> list[T]: ...

    def map(
        self,
        function: Callable[[Sandbox, Any], T],
        items: Iterable[Any] | None = None,
    ) -> list[T]:
        """Calls `function(branch, item)` for all of them at once, and returns the results in order.

        The items are the branches' indexes by default. If a call raises, the others still finish,
        and `BranchError` then has what each returned or raised.
        """
        items = list(range(len(self)) if items is None else items)
        if len(items) != len(self):
            raise ValueError(f"there are {len(items)} items for {len(self)} branches")
        calls = [functools.partial(function, *it) for it in zip(self, items, strict=True)]
        outcomes = runtime.gather(calls)
        if failures := [it for it in outcomes if isinstance(it, BaseException)]:
            results = [it[0] if isinstance(it, tuple) else it for it in outcomes]
            raise errors.BranchError(results, failures) from failures[0]
        return [it[0] for it in outcomes if isinstance(it, tuple)]

    def _release(self) -> None:
        for outcome in runtime.gather(it._release for it in self._created):
            if isinstance(outcome, BaseException):
                raise outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        clean_up(self._release, self, is_unwinding=exception[0] is not None)
