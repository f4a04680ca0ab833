"""What can go wrong.

A `TransportError` means that the network or the gateway is down, and says nothing about the
sandbox. A `GuestError` means that Coppice answered, and that the sandbox's VM is dead or stuck.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from .models import Build
    from .results import CommandResult


class CoppiceError(Exception):
    """The base of all the SDK's errors."""

    idempotency_key: str | None = None
    """That of the POST which failed. Send the POST again under it to learn what it did."""


class ConfigError(CoppiceError):
    """No cluster was found, or its URL, key or CA file is unusable."""


class ProtocolError(CoppiceError):
    """An answer is not what the API promises, or a guest sent more than the SDK accepts."""


class TransportError(CoppiceError):
    """No answer came, or it broke off. The request may have had its effect."""


class ConnectError(TransportError):
    """No connection could be made, so the request had no effect."""


class GuestError(CoppiceError):
    """The sandbox's VM died, was replaced, or stopped answering."""


class CommandError(CoppiceError):
    """A command did not succeed. `result` has what it printed."""

    def __init__(self, result: CommandResult) -> None:
        super().__init__(result)
        self.result = result


class CommandFailedError(CommandError):
    """A command that was checked did not exit with 0."""

    def __str__(self) -> str:
        result = self.result
        how = {
            "exited": f"exited with {result.exit_code}",
            "signaled": f"was ended by signal {result.signal}",
            "timeout": "timed out",
            "oom": "ran out of memory",
        }.get(result.reason, f"ended as {result.reason}")
        # `repr` keeps a guest's control characters out of the terminal.
        output = (result.stderr or result.stdout)[-1000:]
        return f"command {result.id} {how}" + (f": {output!r}" if output else "")


class CommandLostError(CommandError, GuestError):
    """The sandbox died, was deleted or was rolled back while the command ran."""

    def __str__(self) -> str:
        return f"command {self.result.id} was lost: its sandbox died, or was deleted or rolled back"


class BranchError(CoppiceError):
    """The work failed in some branches. `results` has each branch's value or exception."""

    def __init__(self, results: Sequence[Any], errors: Sequence[BaseException]) -> None:
        super().__init__(results, errors)
        self.results, self.errors = results, errors

    def __str__(self) -> str:
        first = f"{type(self.errors[0]).__name__}: {self.errors[0]}"
        return f"{len(self.errors)} of {len(self.results)} branches failed, the first with {first}"


class ApiError(CoppiceError):
    """The server refused a request, or failed at it. Each known `code` has a subclass.

    `code` and `request_id` are empty if the answer came from something in between, such as a load
    balancer.
    """

    _by_code: ClassVar[dict[str, type[ApiError]]] = {}
    code = ""
    status = 500

    def __init_subclass__(cls, code: str = "", status: int = 500) -> None:
        if code:
            cls.code, cls.status, cls._by_code[code] = code, status, cls

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message
        self.request_id = ""
        self.retryable = False
        """Whether the same request may succeed later."""
        self.retry_after: float | None = None
        """How many seconds the server asked to wait."""

    def __str__(self) -> str:
        details = [self.code, self.request_id and f"request {self.request_id}"]
        return f"{self.message} ({', '.join(filter(None, details))})" if self.code else self.message

    @staticmethod
    def from_body(body: dict[str, Any]) -> ApiError:
        """The error that a response's body or an `error` event describes."""
        error = ApiError._by_code.get(body["code"], ApiError)(body["message"])
        error.code, error.request_id = body["code"], body["request_id"]
        error.retryable = body["retryable"]
        return error


class InvalidRequestError(ApiError, code="invalid_request", status=400):
    """A field is wrong. The message names it."""


class ProgramNotFoundError(ApiError, code="program_not_found", status=400):
    """A command's program is missing, or cannot be run."""


class NotOnDiskError(ApiError, code="not_on_disk", status=400):
    """The path is in a filesystem that only a running VM has."""


class UnauthorizedError(ApiError, code="unauthorized", status=401):
    """The key or token is missing, wrong, expired or revoked."""


class ForbiddenError(ApiError, code="forbidden", status=403):
    """The key may not do this, or the guest's filesystem denied it."""


class NotFoundError(ApiError, code="not_found", status=404):
    """It does not exist, or the key does not reach it."""


class MethodNotAllowedError(ApiError, code="method_not_allowed", status=405):
    """The route does not take this method."""


class RequestTimeoutError(ApiError, code="request_timeout", status=408):
    """The request's body came too slowly."""


class ConflictError(ApiError, code="conflict", status=409):
    """The resource's state does not allow this."""


class NameTakenError(ApiError, code="name_taken", status=409):
    """Something else has the name."""


class IdempotencyMismatchError(ApiError, code="idempotency_mismatch", status=409):
    """The idempotency key was used for a different request."""


class HistoryChangedError(ApiError, code="history_changed", status=409):
    """The sandbox went back to an earlier state, or an event id or a cursor is too old."""


class NoCompatibleWorkerError(ApiError, code="no_compatible_worker", status=409):
    """No worker can restore this memory. `disk_only` works on any worker."""


class SandboxPausedError(ApiError, code="sandbox_paused", status=409):
    """Resume the sandbox first."""


class SandboxSuspendedError(ApiError, code="sandbox_suspended", status=409):
    """Resume the sandbox first."""


class SandboxFailedError(ApiError, GuestError, code="sandbox_failed", status=409):
    """The VM died. Resume the sandbox with `disk_only`, roll it back or delete it."""


class AgentTooOldError(ApiError, code="agent_too_old", status=409):
    """The guest's agent predates this call. A resume with `disk_only` upgrades it."""


class StepUnsavedError(ApiError, code="step_unsaved", status=409):
    """The moment that an undo would go back to was not saved."""


class TooLargeError(ApiError, code="too_large", status=413):
    """A body, a diff or a patch is over its limit."""


class RangeNotSatisfiableError(ApiError, code="range_not_satisfiable", status=416):
    """The range lies outside the file."""


class DiskUnreadableError(ApiError, code="disk_unreadable", status=422):
    """A stored filesystem is corrupt, or too costly to read."""


class QuotaExceededError(ApiError, code="quota_exceeded", status=429):
    """The tenant has reached its quota."""


class RateLimitedError(ApiError, code="rate_limited", status=429):
    """The tenant is over its request rate."""


class LimitExceededError(ApiError, code="limit_exceeded", status=429):
    """There are too many commands, streams or the like."""


class InternalError(ApiError, code="internal", status=500):
    """The server has a bug. Its log has the `request_id`."""


class StartFailedError(ApiError, code="start_failed", status=500):
    """The VM did not start."""


class BuildFailedError(ApiError, code="build_failed", status=500):
    """The template did not build."""

    build: Build | None = None
    """The record of the build, if one was being waited for."""


class SnapshotFailedError(ApiError, code="snapshot_failed", status=500):
    """The snapshot failed, and the sandbox is unchanged."""


class AgentUnresponsiveError(ApiError, GuestError, code="agent_unresponsive", status=502):
    """The guest's agent did not answer, or not validly."""


class PortClosedError(ApiError, code="port_closed", status=502):
    """Nothing in the sandbox listens on the port."""


class PortFailedError(ApiError, code="port_failed", status=502):
    """The server on the port dropped the connection, or does not speak HTTP."""


class NoLeaderError(ApiError, code="no_leader", status=503):
    """The schedulers have no leader."""


class NoCapacityError(ApiError, code="no_capacity", status=503):
    """No worker has room."""


class WorkerUnreachableError(ApiError, code="worker_unreachable", status=503):
    """The sandbox's worker does not answer."""


class StoreUnavailableError(ApiError, code="store_unavailable", status=503):
    """The bucket cannot be read or written."""


class UnavailableError(ApiError, code="unavailable", status=503):
    """The cluster cannot serve the request for now."""


class DiskFullError(ApiError, code="disk_full", status=507):
    """The disk has no room."""
