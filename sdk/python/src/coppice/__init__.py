"""The Python SDK of Coppice.

    from coppice import Sandbox

    with Sandbox.create() as box:
        print(box.run("echo hi").stdout)

Each class that makes requests has an asynchronous twin, such as `AsyncSandbox`.
"""

from . import errors, models, params
from ._async.branches import AsyncBranches
from ._async.client import AsyncClient
from ._async.commands import AsyncCommand
from ._async.downloads import AsyncDownload
from ._async.files import AsyncFiles, AsyncReadOnlyFiles, AsyncSandboxFiles
from ._async.paging import AsyncPager
from ._async.sandbox import AsyncSandbox
from ._async.snapshot import AsyncSnapshot
from ._async.streams import AsyncEventStream
from ._async.template import AsyncBuild, AsyncTemplate
from ._async.tunnel import AsyncTunnel
from ._async.volume import AsyncVolume
from ._events import CommandEvent
from ._sync.branches import Branches
from ._sync.client import Client
from ._sync.commands import Command
from ._sync.downloads import Download
from ._sync.files import Files, ReadOnlyFiles, SandboxFiles
from ._sync.paging import Pager
from ._sync.sandbox import Sandbox
from ._sync.snapshot import Snapshot
from ._sync.streams import EventStream
from ._sync.template import Build, Template
from ._sync.tunnel import Tunnel
from ._sync.volume import Volume
from ._version import __version__
from .errors import (
    AgentTooOldError,
    AgentUnresponsiveError,
    ApiError,
    BranchError,
    BuildFailedError,
    CommandError,
    CommandFailedError,
    CommandLostError,
    ConfigError,
    ConflictError,
    ConnectError,
    CoppiceError,
    DiskFullError,
    DiskUnreadableError,
    ForbiddenError,
    GuestError,
    HistoryChangedError,
    IdempotencyMismatchError,
    InternalError,
    InvalidRequestError,
    LimitExceededError,
    MethodNotAllowedError,
    NameTakenError,
    NoCapacityError,
    NoCompatibleWorkerError,
    NoLeaderError,
    NotFoundError,
    NotOnDiskError,
    PortClosedError,
    PortFailedError,
    ProgramNotFoundError,
    ProtocolError,
    QuotaExceededError,
    RangeNotSatisfiableError,
    RateLimitedError,
    RequestTimeoutError,
    SandboxFailedError,
    SandboxPausedError,
    SandboxSuspendedError,
    SnapshotFailedError,
    StartFailedError,
    StepUnsavedError,
    StoreUnavailableError,
    TooLargeError,
    TransportError,
    UnauthorizedError,
    UnavailableError,
    WorkerUnreachableError,
)
from .models import Exit, Gap
from .results import Cell, CellError, CellResult, CommandResult, Context, Output, Page

__all__ = [
    "AgentTooOldError",
    "AgentUnresponsiveError",
    "ApiError",
    "AsyncBranches",
    "AsyncBuild",
    "AsyncClient",
    "AsyncCommand",
    "AsyncDownload",
    "AsyncEventStream",
    "AsyncFiles",
    "AsyncPager",
    "AsyncReadOnlyFiles",
    "AsyncSandbox",
    "AsyncSandboxFiles",
    "AsyncSnapshot",
    "AsyncTemplate",
    "AsyncTunnel",
    "AsyncVolume",
    "BranchError",
    "Branches",
    "Build",
    "BuildFailedError",
    "Cell",
    "CellError",
    "CellResult",
    "Client",
    "Command",
    "CommandError",
    "CommandEvent",
    "CommandFailedError",
    "CommandLostError",
    "CommandResult",
    "ConfigError",
    "ConflictError",
    "ConnectError",
    "Context",
    "CoppiceError",
    "DiskFullError",
    "DiskUnreadableError",
    "Download",
    "EventStream",
    "Exit",
    "Files",
    "ForbiddenError",
    "Gap",
    "GuestError",
    "HistoryChangedError",
    "IdempotencyMismatchError",
    "InternalError",
    "InvalidRequestError",
    "LimitExceededError",
    "MethodNotAllowedError",
    "NameTakenError",
    "NoCapacityError",
    "NoCompatibleWorkerError",
    "NoLeaderError",
    "NotFoundError",
    "NotOnDiskError",
    "Output",
    "Page",
    "Pager",
    "PortClosedError",
    "PortFailedError",
    "ProgramNotFoundError",
    "ProtocolError",
    "QuotaExceededError",
    "RangeNotSatisfiableError",
    "RateLimitedError",
    "ReadOnlyFiles",
    "RequestTimeoutError",
    "Sandbox",
    "SandboxFailedError",
    "SandboxFiles",
    "SandboxPausedError",
    "SandboxSuspendedError",
    "Snapshot",
    "SnapshotFailedError",
    "StartFailedError",
    "StepUnsavedError",
    "StoreUnavailableError",
    "Template",
    "TooLargeError",
    "TransportError",
    "Tunnel",
    "UnauthorizedError",
    "UnavailableError",
    "Volume",
    "WorkerUnreachableError",
    "__version__",
    "errors",
    "models",
    "params",
]
