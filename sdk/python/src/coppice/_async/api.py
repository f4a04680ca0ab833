# Generated from docs/openapi.json by scripts/generate.py. Do not edit.
"""A method for each route of the API. They take ids or names, and return records."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from datetime import date, datetime

from typing_extensions import Unpack

from .. import _events, models, params
from .._call import Call, is_id, label_filter, segment
from .._events import CommandEvent
from . import runtime
from .downloads import AsyncDownload
from .http import AsyncHttp
from .paging import AsyncPager, read_usage
from .runtime import Content
from .streams import AsyncEventStream
from .tunnel import AsyncTunnel


class AsyncApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http
        self.builds = AsyncBuildsApi(http)
        self.cluster = AsyncClusterApi(http)
        self.commands = AsyncCommandsApi(http)
        self.events = AsyncEventsApi(http)
        self.files = AsyncFilesApi(http)
        self.keys = AsyncKeysApi(http)
        self.pools = AsyncPoolsApi(http)
        self.sandboxes = AsyncSandboxesApi(http)
        self.secrets = AsyncSecretsApi(http)
        self.snapshots = AsyncSnapshotsApi(http)
        self.templates = AsyncTemplatesApi(http)
        self.tenant = AsyncTenantApi(http)
        self.usage = AsyncUsageApi(http)
        self.volumes = AsyncVolumesApi(http)
        self.webhooks = AsyncWebhooksApi(http)

    async def health(self) -> None:
        """Check that the gateway is alive."""
        call = Call("GET", "/healthz", repeatable=True, authorize=False)
        await self._http.send(call)

    async def ready(self) -> None:
        """Check that the gateway serves requests.

        The gateway is ready once it has the keys and the routes, and stays ready while there
        is no leader.
        """
        call = Call("GET", "/readyz", repeatable=True, authorize=False)
        await self._http.send(call)


class AsyncBuildsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def create(
        self, name: str, *, idempotency_key: str | None = None, **body: Unpack[params.BuildTemplate]
    ) -> models.Build:
        """Build a version of a template.

        Its tags move only once it is ready, so until then the previous version serves.
        """
        call = Call(
            "POST",
            f"/v1/templates/{segment(name)}/builds",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Build(await self._http.json(call))

    def list(self, name: str) -> AsyncPager[models.Build]:
        """List a template's builds."""
        call = Call("GET", f"/v1/templates/{segment(name)}/builds", repeatable=True)
        return AsyncPager(self._http, call, models.Build)

    async def get(self, build: str) -> models.Build:
        """Get a build."""
        call = Call("GET", f"/v1/builds/{segment(build)}", repeatable=True)
        return models.Build(await self._http.json(call))

    async def cancel(self, build: str, *, idempotency_key: str | None = None) -> models.Build:
        """Stop a build.

        The steps that it finished are kept for the next.
        """
        call = Call(
            "POST",
            f"/v1/builds/{segment(build)}/cancel",
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Build(await self._http.json(call))

    def log(self, build: str) -> AsyncPager[models.BuildLine]:
        """Get a build's log so far."""
        call = Call("GET", f"/v1/builds/{segment(build)}/log", repeatable=True)
        return AsyncPager(self._http, call, models.BuildLine)

    @runtime.awaitable_context
    async def events(
        self, build: str, *, after: str | None = None
    ) -> AsyncEventStream[models.BuildLine | models.Build]:
        """Follow a build.

        The events are `start` (a `Build`), a `line` (a `BuildLine`) for each line of its log,
        and last `end` (the `Build`, ready or failed). An `error` event means only that the
        stream broke.

        Args:
            after: Resume after this event.
        """
        call = Call(
            "GET",
            f"/v1/builds/{segment(build)}/events",
            headers={"Last-Event-ID": after},
            repeatable=True,
        )
        return await AsyncEventStream.open(self._http, call, _events.BUILD)

    async def get_file(self, name: str) -> models.BuildFile:
        """See whether a build file has been uploaded."""
        call = Call("GET", f"/v1/build-files/{segment(name)}", repeatable=True)
        return models.BuildFile(await self._http.json(call))

    async def put_file(self, name: str, content: Content) -> models.BuildFile:
        """Upload a build's context, or an image's archive.

        The body is a tar, plain or compressed with gzip or zstd.
        """
        call = Call("PUT", f"/v1/build-files/{segment(name)}", content=content, repeatable=True)
        return models.BuildFile(await self._http.json(call))

    async def clear_cache(self) -> None:
        """Forget your build files, and the results of your builds' steps."""
        call = Call("DELETE", "/v1/build-cache", repeatable=False)
        await self._http.send(call)


class AsyncClusterApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http
        self.backups = AsyncClusterBackupsApi(http)
        self.keys = AsyncClusterKeysApi(http)
        self.members = AsyncClusterMembersApi(http)
        self.tenants = AsyncClusterTenantsApi(http)
        self.workers = AsyncClusterWorkersApi(http)

    async def get(self) -> models.Cluster:
        """Get the cluster's status.

        With no leader it has a `problem`, which schedulers answer, and where sandboxes last
        ran.
        """
        call = Call("GET", "/v1/cluster", repeatable=True)
        return models.Cluster(await self._http.json(call))

    def events(
        self,
        *,
        tenant: str | None = None,
        from_: datetime | str | None = None,
        to: datetime | str | None = None,
        type: str | Sequence[str] | None = None,
        sandbox: str | None = None,
        labels: Mapping[str, str] | None = None,
        worker: str | None = None,
        newest_first: bool | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.LifecycleEvent]:
        """List the events of every tenant and worker.

        A page may be short, or empty, and still have a `next_cursor`.

        Args:
            tenant: Only this tenant's.
            from_: Only from this time on.
            to: Only before this time.
            type: Only those of any of these types.
            sandbox: Only those of the sandbox with this id.
            labels: Only those that have all of these labels.
            worker: Only this worker's, and its sandboxes'.
            newest_first: Reverses the order.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            "/v1/cluster/events",
            query={
                "tenant": tenant,
                "from": from_,
                "to": to,
                "type": type,
                "sandbox": sandbox,
                "label": label_filter(labels),
                "worker": worker,
                "newest_first": newest_first,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.LifecycleEvent)

    def classes(self) -> AsyncPager[models.ClassUse]:
        """List the classes of memory that are in use.

        Needs an admin key. It tells which releases of a VMM the workers must keep.
        """
        call = Call("GET", "/v1/cluster/classes", repeatable=True)
        return AsyncPager(self._http, call, models.ClassUse)

    async def verify(self, *, idempotency_key: str | None = None) -> models.Verification:
        """Read every live snapshot back from the store.

        Needs an admin key.
        """
        call = Call("POST", "/v1/cluster/verify", idempotency_key=idempotency_key, repeatable=True)
        return models.Verification(await self._http.json(call))

    async def collect(self, *, idempotency_key: str | None = None) -> models.Collection:
        """Run a round of compaction and collection now.

        Needs an admin key.
        """
        call = Call("POST", "/v1/cluster/collect", idempotency_key=idempotency_key, repeatable=True)
        return models.Collection(await self._http.json(call))

    async def release_collection(self, *, idempotency_key: str | None = None) -> None:
        """Resume garbage collection after a restore.

        Needs an admin key. Objects that the restored state does not refer to will be deleted.
        The request fails while a worker has neither reconnected nor been declared lost.
        """
        call = Call(
            "POST", "/v1/cluster/collect/release", idempotency_key=idempotency_key, repeatable=True
        )
        await self._http.send(call)

    async def revoke_node(
        self, *, idempotency_key: str | None = None, **body: Unpack[params.RevokeNode]
    ) -> models.Revocation:
        """Revoke a worker's or a gateway's certificates and join tokens.

        Every node refuses its calls until it joins again with a token that is made after
        this.
        """
        call = Call(
            "POST",
            "/v1/cluster/revocations",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Revocation(await self._http.json(call))


class AsyncClusterBackupsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def create(self, *, idempotency_key: str | None = None) -> models.Backup:
        """Back the schedulers up now.

        Needs an admin key.
        """
        call = Call("POST", "/v1/cluster/backups", idempotency_key=idempotency_key, repeatable=True)
        return models.Backup(await self._http.json(call))

    def list(self) -> AsyncPager[models.Backup]:
        """List the backups in the store.

        Needs an admin key.
        """
        call = Call("GET", "/v1/cluster/backups", repeatable=True)
        return AsyncPager(self._http, call, models.Backup)

    async def delete(self, backup: str) -> None:
        """Delete a backup.

        Needs an admin key.
        """
        call = Call("DELETE", f"/v1/cluster/backups/{segment(backup)}", repeatable=True)
        await self._http.send(call)


class AsyncClusterKeysApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def create(self, **body: Unpack[params.CreateKey]) -> models.NewKey:
        """Make an API key."""
        call = Call("POST", "/v1/cluster/keys", json=body, repeatable=False)
        return models.NewKey(await self._http.json(call))

    def list(self, *, tenant: str | None = None) -> AsyncPager[models.Key]:
        """List API keys.

        Short-lived keys are left out.

        Args:
            tenant: A tenant's name.
        """
        call = Call("GET", "/v1/cluster/keys", query={"tenant": tenant}, repeatable=True)
        return AsyncPager(self._http, call, models.Key)

    async def revoke(self, key: str) -> None:
        """Revoke an API key.

        The keys that descend from it end too, with their tokens and all that is open under
        any of them.
        """
        call = Call("DELETE", f"/v1/cluster/keys/{segment(key)}", repeatable=True)
        await self._http.send(call)


class AsyncClusterMembersApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    def list(self) -> AsyncPager[models.Member]:
        """List the schedulers."""
        call = Call("GET", "/v1/cluster/members", repeatable=True)
        return AsyncPager(self._http, call, models.Member)

    async def add(
        self, *, idempotency_key: str | None = None, **body: Unpack[params.AddMember]
    ) -> models.Member:
        """Add a scheduler."""
        call = Call(
            "POST",
            "/v1/cluster/members",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Member(await self._http.json(call))

    async def remove(self, member: str) -> None:
        """Remove a scheduler."""
        call = Call("DELETE", f"/v1/cluster/members/{segment(member)}", repeatable=False)
        await self._http.send(call)


class AsyncClusterTenantsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    def list(self) -> AsyncPager[models.Tenant]:
        """List tenants."""
        call = Call("GET", "/v1/cluster/tenants", repeatable=True)
        return AsyncPager(self._http, call, models.Tenant)

    async def get(self, tenant: str) -> models.Tenant:
        """Get a tenant."""
        call = Call("GET", f"/v1/cluster/tenants/{segment(tenant)}", repeatable=True)
        return models.Tenant(await self._http.json(call))

    async def set(self, tenant: str, **body: Unpack[params.SetQuota]) -> models.Tenant:
        """Make a tenant, or replace its quota and defaults.

        It keeps what it already holds beyond a new limit.
        """
        call = Call("PUT", f"/v1/cluster/tenants/{segment(tenant)}", json=body, repeatable=True)
        return models.Tenant(await self._http.json(call))

    async def set_defaults(self, tenant: str, **body: Unpack[params.SetDefaults]) -> models.Tenant:
        """Replace a tenant's defaults."""
        call = Call(
            "PUT", f"/v1/cluster/tenants/{segment(tenant)}/defaults", json=body, repeatable=True
        )
        return models.Tenant(await self._http.json(call))

    async def set_maxima(self, tenant: str, **body: Unpack[params.SetMaxima]) -> models.Tenant:
        """Replace a tenant's maxima.

        A sandbox whose timers exceed them gets the maximum instead, counted from now. If its
        `ttl_s` is shortened, its `on_ttl` becomes `suspend`. A sandbox that is too large
        keeps its size.
        """
        call = Call(
            "PUT", f"/v1/cluster/tenants/{segment(tenant)}/maxima", json=body, repeatable=True
        )
        return models.Tenant(await self._http.json(call))


class AsyncClusterWorkersApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    def list(self) -> AsyncPager[models.Worker]:
        """List the workers."""
        call = Call("GET", "/v1/cluster/workers", repeatable=True)
        return AsyncPager(self._http, call, models.Worker)

    async def get(self, worker: str) -> models.Worker:
        """Get a worker."""
        call = Call("GET", f"/v1/cluster/workers/{segment(worker)}", repeatable=True)
        return models.Worker(await self._http.json(call))

    def sandboxes(self, worker: str) -> AsyncPager[models.WorkerSandbox]:
        """List a worker's sandboxes.

        While the worker drains, each says whether it is moving, and if not, why.
        """
        call = Call("GET", f"/v1/cluster/workers/{segment(worker)}/sandboxes", repeatable=True)
        return AsyncPager(self._http, call, models.WorkerSandbox)

    async def cordon(
        self,
        worker: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.ChangeWorker],
    ) -> models.WorkerChange:
        """Stop placing sandboxes on a worker."""
        call = Call(
            "POST",
            f"/v1/cluster/workers/{segment(worker)}/cordon",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.WorkerChange(await self._http.json(call))

    async def uncordon(
        self,
        worker: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.ChangeWorker],
    ) -> models.WorkerChange:
        """End a worker's cordon or drain."""
        call = Call(
            "POST",
            f"/v1/cluster/workers/{segment(worker)}/uncordon",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.WorkerChange(await self._http.json(call))

    async def drain(
        self,
        worker: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.ChangeWorker],
    ) -> models.WorkerChange:
        """Cordon a worker, and move its sandboxes with their processes alive."""
        call = Call(
            "POST",
            f"/v1/cluster/workers/{segment(worker)}/drain",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.WorkerChange(await self._http.json(call))

    async def declare_lost(
        self,
        worker: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.ChangeWorker],
    ) -> models.WorkerChange:
        """Declare an unresponsive worker permanently lost.

        Its certificate is revoked. Each of its sandboxes goes back to its last snapshot, or
        to what it was made from.
        """
        call = Call(
            "POST",
            f"/v1/cluster/workers/{segment(worker)}/declare-lost",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.WorkerChange(await self._http.json(call))


class AsyncCommandsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def start(
        self,
        sandbox: str,
        *,
        idempotency_key: str | None = None,
        generation: int | None = None,
        **body: Unpack[params.StartCommand],
    ) -> models.Command:
        """Start a command in the background.

        Args:
            generation: The sandbox's. Without it, no lost call is retried.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/commands",
            json=body,
            idempotency_key=idempotency_key,
            generation=generation,
            repeatable=generation is not None,
            when_full="drop_key",
        )
        return models.Command(await self._http.json(call))

    async def run(
        self,
        sandbox: str,
        *,
        wait_s: int = 3600,
        idempotency_key: str | None = None,
        generation: int | None = None,
        **body: Unpack[params.StartCommand],
    ) -> models.CommandResult:
        """Run a command, and wait up to `wait_s` for its output.

        Args:
            generation: The sandbox's. Without it, no lost call is retried.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/commands",
            json={**body, "wait_s": wait_s},
            idempotency_key=idempotency_key,
            generation=generation,
            repeatable=generation is not None,
            when_full="drop_key",
        )
        return models.CommandResult(await self._http.json(call))

    @runtime.awaitable_context
    async def stream(
        self,
        sandbox: str,
        *,
        idempotency_key: str | None = None,
        generation: int | None = None,
        **body: Unpack[params.StartCommand],
    ) -> AsyncEventStream[CommandEvent]:
        """Start a command, and follow its events.

        Args:
            generation: The sandbox's. Without it, no lost call is retried.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/commands",
            json=body,
            idempotency_key=idempotency_key,
            generation=generation,
            repeatable=generation is not None,
            when_full="drop_key",
        )
        return await AsyncEventStream.open(self._http, call, _events.COMMAND)

    def list(self, sandbox: str, *, history: bool | None = None) -> AsyncPager[models.Command]:
        """List a sandbox's commands.

        They come from its history if it stays suspended, has failed, or was deleted with
        `history_s`. The history also has the commands that a rollback undid.

        Args:
            history: Read the history, and wake nothing.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/commands",
            query={"history": history},
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Command)

    async def get(
        self, sandbox: str, command: str, *, wait_s: int | None = None, history: bool | None = None
    ) -> models.Command:
        """Get a command, or wait for it to end.

        Args:
            wait_s: Wait up to this long for it to end.
            history: Read the history, and wake nothing.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/commands/{segment(command)}",
            query={"wait_s": wait_s, "history": history},
            repeatable=True,
        )
        return models.Command(await self._http.json(call))

    @runtime.awaitable_context
    async def events(
        self, sandbox: str, command: str, *, history: bool | None = None, after: str | None = None
    ) -> AsyncEventStream[CommandEvent]:
        """Follow a command's events.

        First `start` (a Command); then `stdout` and `stderr` (Output) and `gap` (Gap); last
        `exit` (Exit). If the last is `error` (ErrorBody), reconnect with `Last-Event-ID`.

        Args:
            history: Read the history, and wake nothing.
            after: Begin after this event.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/commands/{segment(command)}/events",
            query={"history": history},
            headers={"Last-Event-ID": after},
            repeatable=True,
        )
        return await AsyncEventStream.open(self._http, call, _events.COMMAND)

    async def write_stdin(
        self,
        sandbox: str,
        command: str,
        content: Content,
        *,
        close: bool | None = None,
        idempotency_key: str | None = None,
        generation: int | None = None,
    ) -> None:
        """Write to a command's stdin.

        Args:
            close: Close it after these bytes.
            generation: The sandbox's. Without it, no lost call is retried.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/commands/{segment(command)}/stdin",
            query={"close": close},
            content=content,
            idempotency_key=idempotency_key,
            generation=generation,
            repeatable=generation is not None,
            when_full="wait",
        )
        await self._http.send(call)

    async def signal(
        self,
        sandbox: str,
        command: str,
        *,
        idempotency_key: str | None = None,
        generation: int | None = None,
        **body: Unpack[params.SendSignal],
    ) -> None:
        """Send a signal to a command.

        Args:
            generation: The sandbox's. Without it, no lost call is retried.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/commands/{segment(command)}/signal",
            json=body,
            idempotency_key=idempotency_key,
            generation=generation,
            repeatable=generation is not None,
        )
        await self._http.send(call)

    async def resize(
        self,
        sandbox: str,
        command: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.TerminalSize],
    ) -> None:
        """Resize a command's terminal."""
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/commands/{segment(command)}/resize",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        await self._http.send(call)


class AsyncEventsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    @runtime.awaitable_context
    async def follow(
        self, *, labels: Mapping[str, str] | None = None, after: str | None = None
    ) -> AsyncEventStream[models.Change]:
        """Follow the changes to your sandboxes.

        First `start`; then a `sandbox` (Change) for each change, and now and then a `mark`,
        which only moves the id on. It ends only with `error` (ErrorBody).

        Args:
            labels: Only those that have all of these labels.
            after: Begin after this event.
        """
        call = Call(
            "GET",
            "/v1/events",
            query={"label": label_filter(labels)},
            headers={"Last-Event-ID": after},
            repeatable=True,
        )
        return await AsyncEventStream.open(self._http, call, _events.CHANGES)

    def list(
        self,
        *,
        from_: datetime | str | None = None,
        to: datetime | str | None = None,
        type: str | Sequence[str] | None = None,
        sandbox: str | None = None,
        labels: Mapping[str, str] | None = None,
        worker: str | None = None,
        newest_first: bool | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.LifecycleEvent]:
        """List the events of the last 7 days.

        A page may be short, or empty, and still have a `next_cursor`.

        Args:
            from_: Only from this time on.
            to: Only before this time.
            type: Only those of any of these types.
            sandbox: An id, or a live sandbox's name.
            labels: Only those that have all of these labels.
            worker: Only those on this worker.
            newest_first: Reverses the order.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            "/v1/events/history",
            query={
                "from": from_,
                "to": to,
                "type": type,
                "sandbox": sandbox,
                "label": label_filter(labels),
                "worker": worker,
                "newest_first": newest_first,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.LifecycleEvent)


class AsyncFilesApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    @runtime.awaitable_context
    async def read(
        self,
        sandbox: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        user: str | None = None,
        range: str | None = None,
    ) -> AsyncDownload:
        """Download a file.

        A sandbox that this request does not wake, or that has failed, is read from its stored
        disk.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            user: The guest user. Relative paths start in its home directory.
            range: One range, such as `bytes=0-99`.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/files",
            query={"path": path, "path_base64": path_base64, "user": user},
            headers={"Range": range},
            repeatable=True,
        )
        return await AsyncDownload.open(self._http, call)

    async def write(
        self,
        sandbox: str,
        path: str,
        content: Content,
        *,
        user: str | None = None,
        mode: str | None = None,
    ) -> None:
        """Upload a file.

        It makes the directories above the file, and replaces the file at once or not at all.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            user: Who owns what is made.
            mode: Permissions in octal, such as `755`.
        """
        call = Call(
            "PUT",
            f"/v1/sandboxes/{segment(sandbox)}/files",
            query={"path": path, "user": user, "mode": mode},
            content=content,
            repeatable=True,
        )
        await self._http.send(call)

    async def remove(self, sandbox: str, path: str, *, user: str | None = None) -> None:
        """Remove a file, or a directory with all that it holds.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            user: The guest user. Relative paths start in its home directory.
        """
        call = Call(
            "DELETE",
            f"/v1/sandboxes/{segment(sandbox)}/files",
            query={"path": path, "user": user},
            repeatable=False,
        )
        await self._http.send(call)

    async def stat(
        self,
        sandbox: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        user: str | None = None,
    ) -> models.Entry:
        """Describe a file, a directory or a symlink.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            user: The guest user. Relative paths start in its home directory.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/files/stat",
            query={"path": path, "path_base64": path_base64, "user": user},
            repeatable=True,
        )
        return models.Entry(await self._http.json(call))

    def list(
        self,
        sandbox: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        user: str | None = None,
        depth: int | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.Entry]:
        """List a directory.

        Depth first and by name. Symlinks inside it are not followed.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            user: The guest user. Relative paths start in its home directory.
            depth: How many levels: 1 to 32, and 1 if left out.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/files/list",
            query={
                "path": path,
                "path_base64": path_base64,
                "user": user,
                "depth": depth,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Entry)

    async def mkdir(
        self, sandbox: str, *, idempotency_key: str | None = None, **body: Unpack[params.MakeFolder]
    ) -> models.Entry:
        """Make a directory."""
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/files/mkdir",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Entry(await self._http.json(call))

    async def move(self, sandbox: str, **body: Unpack[params.MoveFile]) -> models.Entry:
        """Move a file or a directory."""
        call = Call(
            "POST", f"/v1/sandboxes/{segment(sandbox)}/files/move", json=body, repeatable=False
        )
        return models.Entry(await self._http.json(call))

    @runtime.awaitable_context
    async def watch(
        self,
        sandbox: str,
        path: str,
        *,
        user: str | None = None,
        recursive: bool | None = None,
        after: str | None = None,
    ) -> AsyncEventStream[models.FileChange]:
        """Follow the changes to a directory.

        Server-sent events: `start` once changes are being logged, a `change` for each, and an
        `error` if the stream breaks.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            user: The guest user. Relative paths start in its home directory.
            recursive: Also watch its subdirectories.
            after: Resume after this event.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/files/watch",
            query={"path": path, "user": user, "recursive": recursive},
            headers={"Last-Event-ID": after},
            repeatable=True,
        )
        return await AsyncEventStream.open(self._http, call, _events.WATCH)

    @runtime.awaitable_context
    async def read_archive(
        self,
        sandbox: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        user: str | None = None,
    ) -> AsyncDownload:
        """Download a directory as a tar.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            user: The guest user. Relative paths start in its home directory.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/archive",
            query={"path": path, "path_base64": path_base64, "user": user},
            repeatable=True,
        )
        return await AsyncDownload.open(self._http, call)

    async def write_archive(
        self, sandbox: str, path: str, content: Content, *, user: str | None = None
    ) -> None:
        """Unpack a tar into a directory.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            user: Who owns what is made.
        """
        call = Call(
            "PUT",
            f"/v1/sandboxes/{segment(sandbox)}/archive",
            query={"path": path, "user": user},
            content=content,
            repeatable=True,
        )
        await self._http.send(call)


class AsyncKeysApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def create(self, **body: Unpack[params.CreateChildKey]) -> models.NewKey:
        """Make a narrower key.

        It is never wider or longer-lived than the caller's key, and is revoked with it.
        """
        call = Call("POST", "/v1/keys", json=body, repeatable=False)
        return models.NewKey(await self._http.json(call))

    def list(
        self, *, page_size: int | None = None, cursor: str | None = None
    ) -> AsyncPager[models.Key]:
        """List your keys.

        A key sees itself and the keys that descend from it. One that an operator made also
        sees every key that its tenant made.

        Args:
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET", "/v1/keys", query={"limit": page_size, "cursor": cursor}, repeatable=True
        )
        return AsyncPager(self._http, call, models.Key)

    async def revoke(self, key: str) -> None:
        """Revoke one of your keys.

        The keys that descend from it end too, with their tokens and all that is open under
        any of them.
        """
        call = Call("DELETE", f"/v1/keys/{segment(key)}", repeatable=True)
        await self._http.send(call)

    async def current(self) -> models.Key:
        """Get the key that makes this call.

        It says what the key may do. This works while there is no leader.
        """
        call = Call("GET", "/v1/key", repeatable=True)
        return models.Key(await self._http.json(call))

    async def create_sign_in_code(self) -> models.SignInCode:
        """Make a code that signs a browser in with your key.

        It works once, for two minutes. Open `/console/#code=CODE` to use it.
        """
        call = Call("POST", "/v1/sign-in/codes", repeatable=False)
        return models.SignInCode(await self._http.json(call))

    async def sign_in(self, **body: Unpack[params.SignIn]) -> models.NewKey:
        """Exchange a code for the key that it stands for.

        The code is a sign-in code or a share link's. This needs no key.
        """
        call = Call("POST", "/v1/sign-in", json=body, repeatable=False, authorize=False)
        return models.NewKey(await self._http.json(call))


class AsyncPoolsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    def list(self) -> AsyncPager[models.Pool]:
        """List the warm pools."""
        call = Call("GET", "/v1/pools", repeatable=True)
        return AsyncPager(self._http, call, models.Pool)

    async def set(self, template: str, **body: Unpack[params.SetPool]) -> models.Pool:
        """Make, resize or remove a template's warm pool of one size.

        Needs an admin key.
        """
        call = Call("PUT", f"/v1/pools/{segment(template)}", json=body, repeatable=True)
        return models.Pool(await self._http.json(call))


class AsyncSandboxesApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def create(
        self, *, idempotency_key: str | None = None, **body: Unpack[params.CreateSandbox]
    ) -> models.Sandbox:
        """Create a sandbox."""
        call = Call(
            "POST", "/v1/sandboxes", json=body, idempotency_key=idempotency_key, repeatable=True
        )
        return models.Sandbox(await self._http.json(call))

    def list(
        self,
        *,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
        template: str | None = None,
        search: str | None = None,
        newest_first: bool | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.Sandbox]:
        """List sandboxes.

        A page examines at most 10,000 records. With a filter it may therefore be short, or
        empty, and still have a `next_cursor`.

        Args:
            state: Only those in this state.
            labels: Only those that have all of these labels.
            template: Only those of this template.
            search: Part of the id, the name, the template's name or a label's `NAME=VALUE`,
                in either case.
            newest_first: Reverses the order.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            "/v1/sandboxes",
            query={
                "state": state,
                "label": label_filter(labels),
                "template": template,
                "search": search,
                "newest_first": newest_first,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Sandbox)

    async def get(self, sandbox: str) -> models.Sandbox:
        """Get a sandbox.

        This does not count as activity, and does not wake the sandbox. A deleted sandbox can
        be read by id for an hour, or for its `history_s` if that is longer.
        """
        call = Call("GET", f"/v1/sandboxes/{segment(sandbox)}", repeatable=True)
        return models.Sandbox(await self._http.json(call))

    async def update(self, sandbox: str, **body: Unpack[params.UpdateSandbox]) -> models.Sandbox:
        """Change a sandbox's name, labels, environment, port settings or lifetime."""
        call = Call(
            "PATCH", f"/v1/sandboxes/{segment(sandbox)}", json=body, repeatable=is_id(sandbox, "sb")
        )
        return models.Sandbox(await self._http.json(call))

    async def delete(self, sandbox: str) -> None:
        """Delete a sandbox.

        The snapshots that a user took of it stay.
        """
        call = Call("DELETE", f"/v1/sandboxes/{segment(sandbox)}", repeatable=is_id(sandbox, "sb"))
        await self._http.send(call)

    async def delete_many(
        self, *, state: str | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[models.Sandbox]:
        """Delete the sandboxes that match.

        At least one filter must be given.

        Args:
            state: Only those in this state.
            labels: Only those that have all of these labels.
        """
        call = Call(
            "DELETE",
            "/v1/sandboxes",
            query={"state": state, "label": label_filter(labels)},
            repeatable=False,
        )
        return await AsyncPager(self._http, call, models.Sandbox).all()

    async def pause(self, sandbox: str, *, idempotency_key: str | None = None) -> models.Sandbox:
        """Stop a sandbox's vCPUs.

        This frees no memory.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/pause",
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Sandbox(await self._http.json(call))

    async def suspend(self, sandbox: str, *, idempotency_key: str | None = None) -> models.Sandbox:
        """Save a sandbox to the store, and stop its VM."""
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/suspend",
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Sandbox(await self._http.json(call))

    async def resume(
        self,
        sandbox: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.ResumeSandbox],
    ) -> models.Sandbox:
        """Continue a paused or suspended sandbox."""
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/resume",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Sandbox(await self._http.json(call))

    async def rollback(
        self,
        sandbox: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.RollbackSandbox],
    ) -> models.Sandbox:
        """Put a sandbox back to a snapshot."""
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/rollback",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Sandbox(await self._http.json(call))

    async def branch(
        self,
        sandbox: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.BranchSandbox],
    ) -> models.Branches:
        """Make running copies of a sandbox.

        It makes all of them or none, and leaves the source as it was. With `snapshot` they
        start from an earlier moment of it, such as a step's.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/branch",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Branches(await self._http.json(call))

    async def undo(
        self, sandbox: str, *, idempotency_key: str | None = None, **body: Unpack[params.UndoSteps]
    ) -> models.Sandbox:
        """Take back a sandbox's last commands.

        The sandbox is saved first, and `last_undo` in the answer names that snapshot.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/undo",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Sandbox(await self._http.json(call))

    def timeline(
        self,
        sandbox: str,
        *,
        files_changed: bool | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.Step]:
        """List a sandbox's steps.

        This does not count as activity, and does not wake the sandbox. A sandbox without
        `timeline` has no steps.

        Args:
            files_changed: Count the files that each step changed. A page then holds at most
                100.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/timeline",
            query={"files_changed": files_changed, "limit": page_size, "cursor": cursor},
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Step)

    async def lineage(self, sandbox: str) -> models.Lineage:
        """Get the sandboxes and snapshots that are related to a sandbox."""
        call = Call("GET", f"/v1/sandboxes/{segment(sandbox)}/lineage", repeatable=True)
        return models.Lineage(await self._http.json(call))

    def diff(
        self,
        sandbox: str,
        *,
        from_: str | None = None,
        path: str | None = None,
        exclude: str | Sequence[str] | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.DiffEntry]:
        """List the paths that a sandbox changed.

        A running sandbox is captured for the first page, and runs on. A suspended one is not
        woken.

        Args:
            from_: A snapshot or a sandbox. By default, what the sandbox started from.
            path: Only this absolute path, and what it holds.
            exclude: A pattern for paths to leave out, as in `.gitignore` but without `!`.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/diff",
            query={
                "from": from_,
                "path": path,
                "exclude": exclude,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.DiffEntry)

    @runtime.awaitable_context
    async def patch(
        self,
        sandbox: str,
        *,
        from_: str | None = None,
        path: str | None = None,
        exclude: str | Sequence[str] | None = None,
    ) -> AsyncDownload:
        """Download a sandbox's changes as a patch.

        Args:
            from_: A snapshot or a sandbox. By default, what the sandbox started from.
            path: The absolute path that names start from.
            exclude: A pattern for paths to leave out, as in `.gitignore` but without `!`.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/patch",
            query={"from": from_, "path": path, "exclude": exclude},
            repeatable=True,
        )
        return await AsyncDownload.open(self._http, call)

    async def snapshot(
        self,
        sandbox: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.CreateSnapshot],
    ) -> models.Snapshot:
        """Take a snapshot of a sandbox."""
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/snapshots",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Snapshot(await self._http.json(call))

    async def set_network(self, sandbox: str, **body: Unpack[params.Network]) -> models.Sandbox:
        """Replace a sandbox's outbound policy.

        This works in any state, and does not wake the sandbox.
        """
        call = Call("PUT", f"/v1/sandboxes/{segment(sandbox)}/network", json=body, repeatable=True)
        return models.Sandbox(await self._http.json(call))

    def network_log(self, sandbox: str) -> AsyncPager[models.NetworkRecord]:
        """List what a sandbox reached and was refused.

        This works in any state, and wakes nothing.
        """
        call = Call("GET", f"/v1/sandboxes/{segment(sandbox)}/network/log", repeatable=True)
        return AsyncPager(self._http, call, models.NetworkRecord)

    async def metrics(self, sandbox: str) -> models.Metrics:
        """Measure a sandbox's CPU, memory and disk.

        It wakes nothing. A sandbox that is not running gives the last sample that its host
        took.
        """
        call = Call("GET", f"/v1/sandboxes/{segment(sandbox)}/metrics", repeatable=True)
        return models.Metrics(await self._http.json(call))

    def metric_series(
        self, sandbox: str, *, from_: datetime | str | None = None, to: datetime | str | None = None
    ) -> AsyncPager[models.MetricSample]:
        """List the samples that the host has taken of a sandbox.

        This works in any state, and wakes nothing.

        Args:
            from_: Leave out the samples before this.
            to: Leave out the samples after this.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/metrics/series",
            query={"from": from_, "to": to},
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.MetricSample)

    async def port_url(
        self,
        sandbox: str,
        port: int,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.CreatePortUrl],
    ) -> models.PortUrl:
        """Get a URL and a token that open one port."""
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/ports/{segment(port)}/url",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.PortUrl(await self._http.json(call))

    @runtime.awaitable_context
    async def tunnel(self, sandbox: str, port: int) -> AsyncTunnel:
        """Open a TCP connection to a port, as a WebSocket.

        Binary messages carry the bytes. The text `end` says that its sender has no more. The
        gateway closes with 1000 once both have, or with 1011 and the cause if the connection
        breaks.
        """
        call = Call(
            "GET", f"/v1/sandboxes/{segment(sandbox)}/ports/{segment(port)}/tunnel", repeatable=True
        )
        return await AsyncTunnel.open(self._http, call)

    async def revoke_tokens(self, sandbox: str, *, idempotency_key: str | None = None) -> None:
        """Revoke every token and signed URL of a sandbox.

        This works in any state, and does not wake the sandbox. Requests and streams that use
        the tokens are ended.
        """
        call = Call(
            "POST",
            f"/v1/sandboxes/{segment(sandbox)}/tokens/revoke",
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        await self._http.send(call)

    async def share(self, sandbox: str, **body: Unpack[params.CreateShare]) -> models.NewShare:
        """Make a link that shows a sandbox in the console.

        The link has a key of its own, for this sandbox alone, which ends with the caller's.
        Revoke that key to end the link.
        """
        call = Call("POST", f"/v1/sandboxes/{segment(sandbox)}/shares", json=body, repeatable=False)
        return models.NewShare(await self._http.json(call))

    def shares(
        self, sandbox: str, *, page_size: int | None = None, cursor: str | None = None
    ) -> AsyncPager[models.Key]:
        """List a sandbox's share links.

        Args:
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            f"/v1/sandboxes/{segment(sandbox)}/shares",
            query={"limit": page_size, "cursor": cursor},
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Key)


class AsyncSecretsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def set(self, name: str, **body: Unpack[params.SetSecret]) -> None:
        """Make or replace a secret."""
        call = Call("PUT", f"/v1/secrets/{segment(name)}", json=body, repeatable=True)
        await self._http.send(call)

    def list(self) -> AsyncPager[models.Secret]:
        """List secrets."""
        call = Call("GET", "/v1/secrets", repeatable=True)
        return AsyncPager(self._http, call, models.Secret)

    async def delete(self, name: str) -> None:
        """Delete a secret.

        The requests that would carry it are refused from then on.
        """
        call = Call("DELETE", f"/v1/secrets/{segment(name)}", repeatable=False)
        await self._http.send(call)


class AsyncSnapshotsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http
        self.files = AsyncSnapshotsFilesApi(http)

    def list(
        self,
        *,
        sandbox: str | None = None,
        kind: str | None = None,
        labels: Mapping[str, str] | None = None,
        newest_first: bool | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.Snapshot]:
        """List snapshots.

        Args:
            sandbox: Only those of this sandbox.
            kind: If left out, every kind but `step`.
            labels: Only those that have all of these labels.
            newest_first: Reverses the order.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            "/v1/snapshots",
            query={
                "sandbox": sandbox,
                "kind": kind,
                "label": label_filter(labels),
                "newest_first": newest_first,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Snapshot)

    async def get(self, snapshot: str) -> models.Snapshot:
        """Get a snapshot."""
        call = Call("GET", f"/v1/snapshots/{segment(snapshot)}", repeatable=True)
        return models.Snapshot(await self._http.json(call))

    async def delete(self, snapshot: str) -> None:
        """Delete a snapshot.

        The sandboxes and snapshots that descend from it stay whole.
        """
        call = Call(
            "DELETE", f"/v1/snapshots/{segment(snapshot)}", repeatable=is_id(snapshot, "sn")
        )
        await self._http.send(call)

    async def keep(
        self,
        snapshot: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.CreateSnapshot],
    ) -> models.Snapshot:
        """Keep a step, or any other snapshot.

        It makes a `user` snapshot with the same content and an id of its own. Nothing is
        uploaded.
        """
        call = Call(
            "POST",
            f"/v1/snapshots/{segment(snapshot)}/keep",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Snapshot(await self._http.json(call))

    async def lineage(self, snapshot: str) -> models.Lineage:
        """Get the sandboxes and snapshots that are related to a snapshot."""
        call = Call("GET", f"/v1/snapshots/{segment(snapshot)}/lineage", repeatable=True)
        return models.Lineage(await self._http.json(call))

    def diff(
        self,
        snapshot: str,
        *,
        from_: str | None = None,
        path: str | None = None,
        exclude: str | Sequence[str] | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.DiffEntry]:
        """List the paths that changed up to a snapshot.

        Args:
            from_: A snapshot or a sandbox. By default, what the sandbox started from.
            path: Only this absolute path, and what it holds.
            exclude: A pattern for paths to leave out, as in `.gitignore` but without `!`.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            f"/v1/snapshots/{segment(snapshot)}/diff",
            query={
                "from": from_,
                "path": path,
                "exclude": exclude,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.DiffEntry)

    @runtime.awaitable_context
    async def patch(
        self,
        snapshot: str,
        *,
        from_: str | None = None,
        path: str | None = None,
        exclude: str | Sequence[str] | None = None,
    ) -> AsyncDownload:
        """Download the changes up to a snapshot as a patch.

        Args:
            from_: A snapshot or a sandbox. By default, what the sandbox started from.
            path: The absolute path that names start from.
            exclude: A pattern for paths to leave out, as in `.gitignore` but without `!`.
        """
        call = Call(
            "GET",
            f"/v1/snapshots/{segment(snapshot)}/patch",
            query={"from": from_, "path": path, "exclude": exclude},
            repeatable=True,
        )
        return await AsyncDownload.open(self._http, call)

    @runtime.awaitable_context
    async def export_disk(self, snapshot: str) -> AsyncDownload:
        """Download a snapshot's disk."""
        call = Call("GET", f"/v1/snapshots/{segment(snapshot)}/disk", repeatable=True)
        return await AsyncDownload.open(self._http, call)


class AsyncSnapshotsFilesApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    @runtime.awaitable_context
    async def read(
        self,
        snapshot: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        user: str | None = None,
        range: str | None = None,
    ) -> AsyncDownload:
        """Download a file from a snapshot.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            user: The guest user. Relative paths start in its home directory.
            range: One range, such as `bytes=0-99`.
        """
        call = Call(
            "GET",
            f"/v1/snapshots/{segment(snapshot)}/files",
            query={"path": path, "path_base64": path_base64, "user": user},
            headers={"Range": range},
            repeatable=True,
        )
        return await AsyncDownload.open(self._http, call)

    async def stat(
        self,
        snapshot: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        user: str | None = None,
    ) -> models.Entry:
        """Describe a file, a directory or a symlink in a snapshot.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            user: The guest user. Relative paths start in its home directory.
        """
        call = Call(
            "GET",
            f"/v1/snapshots/{segment(snapshot)}/files/stat",
            query={"path": path, "path_base64": path_base64, "user": user},
            repeatable=True,
        )
        return models.Entry(await self._http.json(call))

    def list(
        self,
        snapshot: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        user: str | None = None,
        depth: int | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.Entry]:
        """List a snapshot's directory.

        Depth first and by name. Symlinks inside it are not followed.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            user: The guest user. Relative paths start in its home directory.
            depth: How many levels: 1 to 32, and 1 if left out.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            f"/v1/snapshots/{segment(snapshot)}/files/list",
            query={
                "path": path,
                "path_base64": path_base64,
                "user": user,
                "depth": depth,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Entry)

    @runtime.awaitable_context
    async def read_archive(
        self,
        snapshot: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        user: str | None = None,
    ) -> AsyncDownload:
        """Download a snapshot's directory as a tar.

        Args:
            path: A path in the sandbox. A relative one, or `~/…`, starts at the user's home.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            user: The guest user. Relative paths start in its home directory.
        """
        call = Call(
            "GET",
            f"/v1/snapshots/{segment(snapshot)}/archive",
            query={"path": path, "path_base64": path_base64, "user": user},
            repeatable=True,
        )
        return await AsyncDownload.open(self._http, call)


class AsyncTemplatesApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    def list(self) -> AsyncPager[models.Template]:
        """List templates."""
        call = Call("GET", "/v1/templates", repeatable=True)
        return AsyncPager(self._http, call, models.Template)

    async def get(self, name: str) -> models.Template:
        """Get a template, with the progress of its build."""
        call = Call("GET", f"/v1/templates/{segment(name)}", repeatable=True)
        return models.Template(await self._http.json(call))

    async def delete(self, name: str) -> None:
        """Delete a template, with its builds and pools.

        The sandboxes and snapshots that came from it are not harmed.
        """
        call = Call("DELETE", f"/v1/templates/{segment(name)}", repeatable=False)
        await self._http.send(call)

    async def set_tag(self, name: str, tag: str, **body: Unpack[params.SetTag]) -> models.Build:
        """Make or move a tag."""
        call = Call(
            "PUT", f"/v1/templates/{segment(name)}/tags/{segment(tag)}", json=body, repeatable=True
        )
        return models.Build(await self._http.json(call))

    async def delete_tag(self, name: str, tag: str) -> None:
        """Delete a tag."""
        call = Call(
            "DELETE", f"/v1/templates/{segment(name)}/tags/{segment(tag)}", repeatable=False
        )
        await self._http.send(call)


class AsyncTenantApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def get(self) -> models.Tenant:
        """Get the key's own tenant."""
        call = Call("GET", "/v1/tenant", repeatable=True)
        return models.Tenant(await self._http.json(call))

    async def set_defaults(self, **body: Unpack[params.SetDefaults]) -> models.Tenant:
        """Replace the defaults of the key's own tenant.

        They apply to the sandboxes that are created afterwards, whichever key creates them.
        """
        call = Call("PUT", "/v1/tenant/defaults", json=body, repeatable=True)
        return models.Tenant(await self._http.json(call))


class AsyncUsageApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def get(
        self,
        *,
        from_: date | str | None = None,
        to: date | str | None = None,
        by: str | None = None,
        tenant: str | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> models.UsageReport:
        """Sum what sandboxes have used.

        It includes the sandboxes that are running, up to this moment. An admin key sees every
        tenant.

        Args:
            from_: A date or a time, in UTC. By default, the start of the month.
            to: The first moment that is left out, at most 400 days after `from`. By default,
                now.
            by: `day` (the default), `hour`, `key`, `template`, `sandbox`, `tenant` or
                `label:NAME`.
            tenant: Only this tenant.
            page_size: The most items in a page: 1 to 10,000, which is the default.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            "/v1/usage",
            query={
                "from": from_,
                "to": to,
                "by": by,
                "tenant": tenant,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return await read_usage(self._http, call)


class AsyncVolumesApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http
        self.files = AsyncVolumesFilesApi(http)
        self.versions = AsyncVolumesVersionsApi(http)

    async def create(
        self, *, idempotency_key: str | None = None, **body: Unpack[params.CreateVolume]
    ) -> models.Volume:
        """Create a volume.

        A copy takes the same time whatever the size of its source.
        """
        call = Call(
            "POST", "/v1/volumes", json=body, idempotency_key=idempotency_key, repeatable=True
        )
        return models.Volume(await self._http.json(call))

    def list(
        self, *, page_size: int | None = None, cursor: str | None = None
    ) -> AsyncPager[models.Volume]:
        """List volumes.

        Args:
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET", "/v1/volumes", query={"limit": page_size, "cursor": cursor}, repeatable=True
        )
        return AsyncPager(self._http, call, models.Volume)

    async def get(self, volume: str) -> models.Volume:
        """Get a volume, with the sandboxes that mount it."""
        call = Call("GET", f"/v1/volumes/{segment(volume)}", repeatable=True)
        return models.Volume(await self._http.json(call))

    async def delete(self, volume: str) -> None:
        """Delete a volume, with its versions.

        While a sandbox in any state but deleted mounts it, the answer is a 409 that names the
        sandbox.
        """
        call = Call("DELETE", f"/v1/volumes/{segment(volume)}", repeatable=is_id(volume, "vo"))
        await self._http.send(call)

    async def rollback(
        self,
        volume: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.RollbackVolume],
    ) -> models.Volume:
        """Put a volume back to one of its versions.

        The sandboxes that mount it see the change as they would another's writes.
        """
        call = Call(
            "POST",
            f"/v1/volumes/{segment(volume)}/rollback",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Volume(await self._http.json(call))


class AsyncVolumesFilesApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    @runtime.awaitable_context
    async def read(
        self,
        volume: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        range: str | None = None,
    ) -> AsyncDownload:
        """Download a file from a volume.

        Args:
            path: A path from the volume's root.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            range: One range, such as `bytes=0-99`.
        """
        call = Call(
            "GET",
            f"/v1/volumes/{segment(volume)}/files",
            query={"path": path, "path_base64": path_base64},
            headers={"Range": range},
            repeatable=True,
        )
        return await AsyncDownload.open(self._http, call)

    async def write(
        self,
        volume: str,
        path: str,
        content: Content,
        *,
        user: str | None = None,
        mode: str | None = None,
    ) -> None:
        """Upload a file to a volume.

        It makes the directories above the file, and replaces the file at once or not at all.

        Args:
            path: A path from the volume's root.
            user: Who owns what is made: `UID` or `UID:GID`.
            mode: Permissions in octal, such as `755`.
        """
        call = Call(
            "PUT",
            f"/v1/volumes/{segment(volume)}/files",
            query={"path": path, "user": user, "mode": mode},
            content=content,
            repeatable=True,
        )
        await self._http.send(call)

    async def remove(self, volume: str, path: str) -> None:
        """Remove a volume's file, or a directory with all that it holds.

        Args:
            path: A path from the volume's root.
        """
        call = Call(
            "DELETE", f"/v1/volumes/{segment(volume)}/files", query={"path": path}, repeatable=False
        )
        await self._http.send(call)

    async def stat(
        self, volume: str, path: str | None = None, *, path_base64: str | None = None
    ) -> models.Entry:
        """Describe a file, a directory or a symlink in a volume.

        Args:
            path: A path from the volume's root.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
        """
        call = Call(
            "GET",
            f"/v1/volumes/{segment(volume)}/files/stat",
            query={"path": path, "path_base64": path_base64},
            repeatable=True,
        )
        return models.Entry(await self._http.json(call))

    def list(
        self,
        volume: str,
        path: str | None = None,
        *,
        path_base64: str | None = None,
        depth: int | None = None,
        page_size: int | None = None,
        cursor: str | None = None,
    ) -> AsyncPager[models.Entry]:
        """List a volume's directory.

        Depth first and by name. Symlinks inside it are not followed.

        Args:
            path: A path from the volume's root.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
            depth: How many levels: 1 to 32, and 1 if left out.
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            f"/v1/volumes/{segment(volume)}/files/list",
            query={
                "path": path,
                "path_base64": path_base64,
                "depth": depth,
                "limit": page_size,
                "cursor": cursor,
            },
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Entry)

    async def mkdir(
        self, volume: str, *, idempotency_key: str | None = None, **body: Unpack[params.MakeFolder]
    ) -> models.Entry:
        """Make a directory in a volume."""
        call = Call(
            "POST",
            f"/v1/volumes/{segment(volume)}/files/mkdir",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.Entry(await self._http.json(call))

    async def move(self, volume: str, **body: Unpack[params.MoveFile]) -> models.Entry:
        """Move a file or a directory within a volume."""
        call = Call(
            "POST", f"/v1/volumes/{segment(volume)}/files/move", json=body, repeatable=False
        )
        return models.Entry(await self._http.json(call))

    @runtime.awaitable_context
    async def read_archive(
        self, volume: str, path: str | None = None, *, path_base64: str | None = None
    ) -> AsyncDownload:
        """Download a volume's directory as a tar.

        Args:
            path: A path from the volume's root.
            path_base64: In place of `path`, the `path_base64` of an entry whose path is not
                UTF-8.
        """
        call = Call(
            "GET",
            f"/v1/volumes/{segment(volume)}/archive",
            query={"path": path, "path_base64": path_base64},
            repeatable=True,
        )
        return await AsyncDownload.open(self._http, call)

    async def write_archive(
        self, volume: str, path: str, content: Content, *, user: str | None = None
    ) -> None:
        """Unpack a tar into a volume's directory.

        Args:
            path: A path from the volume's root.
            user: Who owns what is made: `UID` or `UID:GID`.
        """
        call = Call(
            "PUT",
            f"/v1/volumes/{segment(volume)}/archive",
            query={"path": path, "user": user},
            content=content,
            repeatable=True,
        )
        await self._http.send(call)


class AsyncVolumesVersionsApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def create(
        self,
        volume: str,
        *,
        idempotency_key: str | None = None,
        **body: Unpack[params.CreateVolumeVersion],
    ) -> models.VolumeVersion:
        """Give a volume's latest commit a name."""
        call = Call(
            "POST",
            f"/v1/volumes/{segment(volume)}/versions",
            json=body,
            idempotency_key=idempotency_key,
            repeatable=True,
        )
        return models.VolumeVersion(await self._http.json(call))

    def list(
        self, volume: str, *, page_size: int | None = None, cursor: str | None = None
    ) -> AsyncPager[models.VolumeVersion]:
        """List a volume's versions.

        Args:
            page_size: The most items on the page: 1 to 1000, and 100 if left out.
            cursor: The `next_cursor` of the page before.
        """
        call = Call(
            "GET",
            f"/v1/volumes/{segment(volume)}/versions",
            query={"limit": page_size, "cursor": cursor},
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.VolumeVersion)

    async def get(self, volume: str, version: str) -> models.VolumeVersion:
        """Get a version of a volume."""
        call = Call(
            "GET", f"/v1/volumes/{segment(volume)}/versions/{segment(version)}", repeatable=True
        )
        return models.VolumeVersion(await self._http.json(call))

    async def delete(self, volume: str, version: str) -> None:
        """Delete a version of a volume.

        It is refused while a mount pins the version.
        """
        call = Call(
            "DELETE", f"/v1/volumes/{segment(volume)}/versions/{segment(version)}", repeatable=False
        )
        await self._http.send(call)


class AsyncWebhooksApi:
    def __init__(self, http: AsyncHttp) -> None:
        self._http = http

    async def create(
        self, *, idempotency_key: str | None = None, **body: Unpack[params.CreateWebhook]
    ) -> models.NewWebhook:
        """Make a webhook.

        It is sent the tenant's events from now on, at least once and in order for each
        sandbox.
        """
        call = Call(
            "POST", "/v1/webhooks", json=body, idempotency_key=idempotency_key, repeatable=True
        )
        return models.NewWebhook(await self._http.json(call))

    def list(self) -> AsyncPager[models.Webhook]:
        """List webhooks."""
        call = Call("GET", "/v1/webhooks", repeatable=True)
        return AsyncPager(self._http, call, models.Webhook)

    async def get(self, webhook: str) -> models.Webhook:
        """Show a webhook."""
        call = Call("GET", f"/v1/webhooks/{segment(webhook)}", repeatable=True)
        return models.Webhook(await self._http.json(call))

    async def update(self, webhook: str, **body: Unpack[params.UpdateWebhook]) -> models.Webhook:
        """Change a webhook.

        The events that wait for a retry are tried at once, with the new settings.
        """
        call = Call("PATCH", f"/v1/webhooks/{segment(webhook)}", json=body, repeatable=True)
        return models.Webhook(await self._http.json(call))

    async def delete(self, webhook: str) -> None:
        """Delete a webhook."""
        call = Call("DELETE", f"/v1/webhooks/{segment(webhook)}", repeatable=True)
        await self._http.send(call)

    def deliveries(
        self, webhook: str, *, outcome: str | None = None, sandbox: str | None = None
    ) -> AsyncPager[models.Delivery]:
        """List a webhook's deliveries.

        The latest 200 attempts of each outcome are kept. While the bucket is away, the page
        may be `partial`.

        Args:
            sandbox: A sandbox's id.
        """
        call = Call(
            "GET",
            f"/v1/webhooks/{segment(webhook)}/deliveries",
            query={"outcome": outcome, "sandbox": sandbox},
            repeatable=True,
        )
        return AsyncPager(self._http, call, models.Delivery)
