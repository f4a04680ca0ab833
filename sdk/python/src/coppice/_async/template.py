"""Building templates."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, cast

from typing_extensions import Unpack

from .. import errors, models, params
from .._archive import DirectoryTar
from .._dockerignore import DockerIgnore
from . import runtime
from .client import AsyncClient
from .files import LocalPath
from .handle import AsyncHandle, create_or_undo
from .streams import AsyncEventStream

OnLog = Callable[[models.BuildLine], object]


class AsyncBuild(AsyncHandle[models.Build]):
    """A template's build. A `with` block cancels one that it started, if that has not ended."""

    @classmethod
    @runtime.awaitable_context
    async def get(cls, build: str, *, client: AsyncClient | None = None) -> AsyncBuild:
        api = client or AsyncClient()
        return cls(api, await api.builds.get(build), own_client=client is None)

    @runtime.awaitable_context
    async def logs(self) -> AsyncEventStream[models.BuildLine | models.Build]:
        """Follows its log from the start. The last item is the record of the finished build."""
        return await self.client.builds.events(self.id)

    async def wait(self, *, on_log: OnLog | None = None) -> models.Build:
        """Returns the build once it is ready, or raises `BuildFailedError`."""
        return await self._collect(await self.logs(), on_log)

    async def _collect(
        self, events: AsyncEventStream[models.BuildLine | models.Build], on_log: OnLog | None
    ) -> models.Build:
        async with events:
            async for event in events:
                if isinstance(event, models.Build):
                    self.info, self._should_discard = event, False
                else:
                    await runtime.notify(on_log, event)
        if self.info.state == "ready":
            return self.info
        why = self.info.error.message if self.info.error else self.info.state
        error = errors.BuildFailedError(f"build {self.id} of {self.info.template} failed: {why}")
        error.build = self.info
        raise error

    async def cancel(self) -> None:
        self.info = await self.client.builds.cancel(self.id)

    async def _fetch(self) -> models.Build:
        return await self.client.builds.get(self.id)

    async def _discard(self) -> None:
        await self.cancel()


class AsyncTemplate:
    """Builds templates. `client.templates` lists, tags and deletes them."""

    @classmethod
    async def build(
        cls,
        name: str,
        directory: LocalPath | None = None,
        *,
        dockerfile: str | Path | None = None,
        on_log: OnLog | None = None,
        client: AsyncClient | None = None,
        **options: Unpack[params.BuildOptions],
    ) -> models.Build:
        """Builds a template, and returns once sandboxes can be created from it.

        An interruption cancels the build. See `start_build` for the arguments.
        """
        started = cls.start_build(name, directory, dockerfile=dockerfile, client=client, **options)
        async with started as build:
            events = await build.logs()
            try:
                return await build._collect(events, on_log)
            except errors.TransportError as error:
                if error is events.error:
                    # The build does not need this program, and a cancel would not get through.
                    build.keep()
                raise

    @classmethod
    @runtime.awaitable_context
    async def start_build(
        cls,
        name: str,
        directory: LocalPath | None = None,
        *,
        dockerfile: str | Path | None = None,
        client: AsyncClient | None = None,
        **options: Unpack[params.BuildOptions],
    ) -> AsyncBuild:
        """Starts a build from a Dockerfile, an `image` or another `template`.

        Args:
            name: `NAME`, or `NAME:TAG`.
            directory: The build's context. What its `.dockerignore` names is not sent.
            dockerfile: A Dockerfile's text, or its `Path`. By default the directory's `Dockerfile`.
        """
        api = client or AsyncClient()
        request = cast(params.BuildTemplate, options.copy())
        name, _, tag = name.partition(":")
        if tag:
            request["tags"] = [*options.get("tags", ()), tag]
        if directory is not None and dockerfile is None:
            dockerfile = _find_dockerfile(Path(directory))
        path = dockerfile if isinstance(dockerfile, Path) else None
        if dockerfile is not None:
            request["dockerfile"] = path.read_text("utf-8-sig") if path else str(dockerfile)
        if directory is not None:
            tar = DirectoryTar(Path(directory), DockerIgnore.find(Path(directory), path))
            request["context"] = [await _upload_context(api, tar)]

        async def create(key: str) -> AsyncBuild:
            info = await api.builds.create(name, idempotency_key=key, **request)
            return AsyncBuild(api, info, created=True, own_client=client is None)

        return await create_or_undo(create, AsyncBuild._release)


def _find_dockerfile(directory: Path) -> Path:
    paths = [directory / name for name in ("Dockerfile", "Containerfile", "dockerfile")]
    return next(filter(Path.is_file, paths), paths[0])


async def _upload_context(client: AsyncClient, tar: DirectoryTar) -> str:
    """The file is named after its digest, so that rebuilds do not fill the tenant's cache."""
    with tempfile.TemporaryFile() as file:
        name = f"sha256:{await runtime.run_blocking(_save_with_digest, tar, file)}"
        file.seek(0)
        await client.builds.put_file(name, file)
    return name


def _save_with_digest(chunks: Iterable[bytes], file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        file.write(chunk)
    return digest.hexdigest()
