# Generated from _async/template.py by scripts/generate.py. Do not edit.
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
from .client import Client
from .files import LocalPath
from .handle import Handle, create_or_undo
from .streams import EventStream

OnLog = Callable[[models.BuildLine], object]


class Build(Handle[models.Build]):
    """A template's build. A `with` block cancels one that it started, if that has not ended."""

    @classmethod
    def get(cls, build: str, *, client: Client | None = None) -> Build:
        api = client or Client()
        return cls(api, api.builds.get(build), own_client=client is None)

    def logs(self) -> EventStream[models.BuildLine | models.Build]:
        """Follows its log from the start. The last item is the record of the finished build."""
        return self.client.builds.events(self.id)

    def wait(self, *, on_log: OnLog | None = None) -> models.Build:
        """Returns the build once it is ready, or raises `BuildFailedError`."""
        return self._collect(self.logs(), on_log)

    def _collect(
        self, events: EventStream[models.BuildLine | models.Build], on_log: OnLog | None
    ) -> models.Build:
        with events:
            for event in events:
                if isinstance(event, models.Build):
                    self.info, self._should_discard = event, False
                else:
                    runtime.notify(on_log, event)
        if self.info.state == "ready":
            return self.info
        why = self.info.error.message if self.info.error else self.info.state
        error = errors.BuildFailedError(f"build {self.id} of {self.info.template} failed: {why}")
        error.build = self.info
        raise error

    def cancel(self) -> None:
        self.info = self.client.builds.cancel(self.id)

    def _fetch(self) -> models.Build:
        return self.client.builds.get(self.id)

    def _discard(self) -> None:
        self.cancel()


class Template:
    """Builds templates. `client.templates` lists, tags and deletes them."""

    @classmethod
    def build(
        cls,
        name: str,
        directory: LocalPath | None = None,
        *,
        dockerfile: str | Path | None = None,
        on_log: OnLog | None = None,
        client: Client | None = None,
        **options: Unpack[params.BuildOptions],
    ) -> models.Build:
        """Builds a template, and returns once sandboxes can be created from it.

        An interruption cancels the build. See `start_build` for the arguments.
        """
        started = cls.start_build(name, directory, dockerfile=dockerfile, client=client, **options)
        with started as build:
            events = build.logs()
            try:
                return build._collect(events, on_log)
            except errors.TransportError as error:
                if error is events.error:
                    # The build does not need this program, and a cancel would not get through.
                    build.keep()
                raise

    @classmethod
    def start_build(
        cls,
        name: str,
        directory: LocalPath | None = None,
        *,
        dockerfile: str | Path | None = None,
        client: Client | None = None,
        **options: Unpack[params.BuildOptions],
    ) -> Build:
        """Starts a build from a Dockerfile, an `image` or another `template`.

        Args:
            name: `NAME`, or `NAME:TAG`.
            directory: The build's context. What its `.dockerignore` names is not sent.
            dockerfile: A Dockerfile's text, or its `Path`. By default the directory's `Dockerfile`.
        """
        api = client or Client()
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
            request["context"] = [_upload_context(api, tar)]

        def create(key: str) -> Build:
            info = api.builds.create(name, idempotency_key=key, **request)
            return Build(api, info, created=True, own_client=client is None)

        return create_or_undo(create, Build._release)


def _find_dockerfile(directory: Path) -> Path:
    paths = [directory / name for name in ("Dockerfile", "Containerfile", "dockerfile")]
    return next(filter(Path.is_file, paths), paths[0])


def _upload_context(client: Client, tar: DirectoryTar) -> str:
    """The file is named after its digest, so that rebuilds do not fill the tenant's cache."""
    with tempfile.TemporaryFile() as file:
        name = f"sha256:{runtime.run_blocking(_save_with_digest, tar, file)}"
        file.seek(0)
        client.builds.put_file(name, file)
    return name


def _save_with_digest(chunks: Iterable[bytes], file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        file.write(chunk)
    return digest.hexdigest()
