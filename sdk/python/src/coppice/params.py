# Generated from docs/openapi.json by scripts/generate.py. Do not edit.
"""The bodies of requests, which methods take as keyword arguments.

A field that is left out takes the server's default, and `None` is sent as `null`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from typing_extensions import Required, TypedDict


class AddMember(TypedDict, total=False):
    """Adds a scheduler that is running, with an empty data directory."""

    endpoint: Required[str]
    """`HOST:PORT`"""
    name: Required[str]
    """As in its certificate."""


class BasicAuth(TypedDict, total=False):
    """HTTP's basic authentication, as git uses it."""

    password: Required[str]
    username: Required[str]


class BranchOptions(TypedDict, total=False):
    """Makes running copies of a sandbox. What is left out is as in the source."""

    auto_resume: bool | None
    """Whether a request wakes the sandbox when a timer suspended it. At first it does."""
    checkpoint_s: int | None
    """The longest that a change goes without a checkpoint. Null means none are taken. A create
    that leaves it out gets the tenant's default.
    """
    env: Mapping[str, str]
    """Laid over the source's."""
    failover: bool | None
    """If its worker falls silent, restore the last checkpoint on another."""
    history_s: int | None
    """Keep its history and its last disk for this many seconds after it is deleted. Null means
    that a delete drops them.
    """
    idle_suspend_s: int | None
    """Suspend after this many idle seconds. Null means never."""
    labels: Mapping[str, str]
    """Laid over the source's."""
    network: Network | None
    """In place of the source's."""
    on_ttl: Literal["delete", "suspend"] | None
    """What happens at the end of `ttl_s`. At first it is `delete`."""
    retain_s: int | None
    """Delete after this many seconds of suspension. Null means never."""
    snapshot: str | None
    """Copy the source as it was in this snapshot, such as a step's, and not as it is now."""
    timeline: int | None
    """Make each command a step, and keep this many steps. Null means no timeline."""
    ttl_s: int | None
    """Seconds from create, resume or this change until `on_ttl` happens. Null means never."""


class BranchSandbox(TypedDict, total=False):
    """Makes running copies of a sandbox. What is left out is as in the source."""

    auto_resume: bool | None
    """Whether a request wakes the sandbox when a timer suspended it. At first it does."""
    checkpoint_s: int | None
    """The longest that a change goes without a checkpoint. Null means none are taken. A create
    that leaves it out gets the tenant's default.
    """
    count: int | None
    """One, if left out."""
    env: Mapping[str, str]
    """Laid over the source's."""
    failover: bool | None
    """If its worker falls silent, restore the last checkpoint on another."""
    history_s: int | None
    """Keep its history and its last disk for this many seconds after it is deleted. Null means
    that a delete drops them.
    """
    idle_suspend_s: int | None
    """Suspend after this many idle seconds. Null means never."""
    labels: Mapping[str, str]
    """Laid over the source's."""
    network: Network | None
    """In place of the source's."""
    on_ttl: Literal["delete", "suspend"] | None
    """What happens at the end of `ttl_s`. At first it is `delete`."""
    retain_s: int | None
    """Delete after this many seconds of suspension. Null means never."""
    snapshot: str | None
    """Copy the source as it was in this snapshot, such as a step's, and not as it is now."""
    timeline: int | None
    """Make each command a step, and keep this many steps. Null means no timeline."""
    ttl_s: int | None
    """Seconds from create, resume or this change until `on_ttl` happens. Null means never."""


class BuildOptions(TypedDict, total=False):
    """Builds a version of a template, from one of `image`, `archive`, `dockerfile` and
    `template`.
    """

    archive: str | None
    """A build file that holds an OCI layout, or what `docker save` wrote."""
    args: Mapping[str, str]
    """The values of `ARG`s."""
    disk_mib: int | None
    image: str | None
    """An image in a registry. With `archive`, one of the images in that."""
    memory_mib: int | None
    network: Network | None
    """What the steps and the start command may reach. Left out, that is `public`."""
    no_cache: bool
    """Repeat every step, even those whose results are kept."""
    ready: Readiness | None
    registries: Mapping[str, Registry]
    """How to reach each registry, by its name in an image's. None of it is stored."""
    secrets: Mapping[str, str | Mapping[str, Any]]
    """The secrets of `RUN --mount=type=secret`, by id. None of them is stored."""
    start: str | Sequence[str] | None
    """In place of `ENTRYPOINT` and `CMD`. An empty list starts nothing. A script for `/bin/sh`,
    or a program and its arguments.
    """
    tags: Sequence[str]
    """The tags that lead to the new version once it is ready. With none, `latest` does."""
    target: str | None
    """The stage to build, in place of the last."""
    template: str | None
    """Another template, as `NAME`, `NAME:TAG` or `NAME@BUILD`."""
    timeout_s: int | None
    """For the whole build. Left out, an hour."""
    vcpus: int | None
    """This and the other two sizes are the build's, and those of a sandbox that asks for none."""


class BuildTemplate(TypedDict, total=False):
    """Builds a version of a template, from one of `image`, `archive`, `dockerfile` and
    `template`.
    """

    archive: str | None
    """A build file that holds an OCI layout, or what `docker save` wrote."""
    args: Mapping[str, str]
    """The values of `ARG`s."""
    context: Sequence[str]
    """The build files that `COPY` reads. Each is a tar, laid over those before it. One that is
    given as `NAME/` is unpacked in a folder of that name.
    """
    disk_mib: int | None
    dockerfile: str | None
    """A Dockerfile's text."""
    image: str | None
    """An image in a registry. With `archive`, one of the images in that."""
    memory_mib: int | None
    network: Network | None
    """What the steps and the start command may reach. Left out, that is `public`."""
    no_cache: bool
    """Repeat every step, even those whose results are kept."""
    ready: Readiness | None
    registries: Mapping[str, Registry]
    """How to reach each registry, by its name in an image's. None of it is stored."""
    secrets: Mapping[str, str | Mapping[str, Any]]
    """The secrets of `RUN --mount=type=secret`, by id. None of them is stored."""
    start: str | Sequence[str] | None
    """In place of `ENTRYPOINT` and `CMD`. An empty list starts nothing. A script for `/bin/sh`,
    or a program and its arguments.
    """
    tags: Sequence[str]
    """The tags that lead to the new version once it is ready. With none, `latest` does."""
    target: str | None
    """The stage to build, in place of the last."""
    template: str | None
    """Another template, as `NAME`, `NAME:TAG` or `NAME@BUILD`."""
    timeout_s: int | None
    """For the whole build. Left out, an hour."""
    vcpus: int | None
    """This and the other two sizes are the build's, and those of a sandbox that asks for none."""


class ChangeWorker(TypedDict, total=False):
    """The options of a cordon, an uncordon, a drain and a declaration of loss."""

    dry_run: bool | None
    """Change nothing, and answer with what would happen."""


class CommandOptions(TypedDict, total=False):
    """Starts a command. Give `command` or `argv`."""

    cwd: str | None
    """The user's home, if left out."""
    env: Mapping[str, str]
    """Laid over the sandbox's."""
    keep_awake: bool | None
    """Whether the sandbox counts as busy while it runs. True, if left out."""
    pty: TerminalSize | None
    """Run it on a terminal, all of whose output is `stdout`."""
    stdin: str | None
    """The start of its standard input."""
    stdin_open: bool | None
    """Keep standard input open for later writes."""
    timeout_s: int | None
    """Kill it and its children after this many seconds of the sandbox's running time."""
    user: str | None
    """A name, a uid, or either with `:group`. Root, if left out."""


class CreateChildKey(TypedDict, total=False):
    """Makes a key that is no wider than the caller's, and ends with it. It has every limit of
    the caller's key, and those given here.
    """

    description: str | None
    labels: Mapping[str, str] | None
    """Limits it to the sandboxes that have all of these. Not with `sandbox`."""
    sandbox: str | None
    """Limits it to this sandbox, given by id or name."""
    scopes: Sequence[str] | None
    """The highest of these counts, since it includes the others."""
    ttl_s: int | None
    """Seconds until it expires, which may not be after the caller's key does."""
    volumes: Sequence[str] | None
    """Grants it these volumes and no others, by id or name. Add `:ro` to one that it may only
    read. With `sandbox` or `labels`, it gets none unless they are given here.
    """


class CreateKey(TypedDict, total=False):
    """Makes an API key that may do everything in its tenant, and the tenant if that is new."""

    admin: bool | None
    description: str | None
    tenant: str | None
    """The caller's, if left out."""
    ttl_s: int | None
    """Seconds until it expires. Null means never."""


class CreatePortUrl(TypedDict, total=False):
    """Asks for a URL that opens one port."""

    ttl_s: int | None
    """How long it lasts: an hour if left out, and 30 days at most."""


class CreateSandbox(TypedDict, total=False):
    """Makes a sandbox from a template or a snapshot. The tenant's defaults fill in what is left
    out.
    """

    auto_resume: bool | None
    """Whether a request wakes the sandbox when a timer suspended it. At first it does."""
    checkpoint_s: int | None
    """The longest that a change goes without a checkpoint. Null means none are taken. A create
    that leaves it out gets the tenant's default.
    """
    disk_mib: int | None
    disk_only: bool | None
    """Boot the source's disk afresh, leaving its memory behind."""
    env: Mapping[str, str]
    """Laid over the snapshot's, if there is one."""
    failover: bool | None
    """If its worker falls silent, restore the last checkpoint on another."""
    history_s: int | None
    """Keep its history and its last disk for this many seconds after it is deleted. Null means
    that a delete drops them.
    """
    idle_suspend_s: int | None
    """Suspend after this many idle seconds. Null means never."""
    labels: Mapping[str, str]
    memory_mib: int | None
    name: str | None
    network: Network | None
    """If left out it has its tenant's default, or else reaches nothing, whatever a snapshot's
    sandbox could.
    """
    on_ttl: Literal["delete", "suspend"] | None
    """What happens at the end of `ttl_s`. At first it is `delete`."""
    public_ports: Sequence[int] | None
    """Ports that need no token."""
    retain_s: int | None
    """Delete after this many seconds of suspension. Null means never."""
    rewrite_host: bool | None
    """Its servers see each request to a port as one for `localhost`, as dev servers require."""
    snapshot: str | None
    """A snapshot's id or name."""
    template: str | None
    """`base`, unless this or `snapshot` is given."""
    timeline: int | None
    """Make each command a step, and keep this many steps. Null means no timeline."""
    ttl_s: int | None
    """Seconds from create, resume or this change until `on_ttl` happens. Null means never."""
    vcpus: int | None
    volumes: Sequence[VolumeMount]
    """Fixed for the sandbox's life. A snapshot passes on none of its sandbox's."""
    worker_labels: Mapping[str, str]
    """It is placed only on workers that have all these labels."""


class CreateShare(TypedDict, total=False):
    """Makes a link that shows one sandbox in the console."""

    description: str | None
    scope: str | None
    """`read`, which is the default, or `use`, which adds its terminal, files and ports. What a
    key may do. Each scope includes those before it. One of read, use, manage. More may be
    added.
    """
    ttl_s: int | None
    """Seconds until it expires: 30 days at most. If left out, a day, or less if the caller's key
    expires sooner.
    """


class CreateSnapshot(TypedDict, total=False):
    """Takes a snapshot of a sandbox, which runs on, or keeps the content of another snapshot."""

    labels: Mapping[str, str]
    name: str | None
    ttl_s: int | None
    """Delete it after this many seconds."""


class CreateVolume(TypedDict, total=False):
    """Makes an empty volume, a copy, or one that stands for a bucket."""

    bucket: VolumeBucket | None
    from_: str | None
    """Start as a copy of `VOLUME` or of `VOLUME@VERSION`. Not with `bucket`."""
    name: Required[str]


class CreateVolumeVersion(TypedDict, total=False):
    """Gives a volume's latest commit a name."""

    name: Required[str]


class CreateWebhook(TypedDict, total=False):
    """Makes a webhook, which is sent the tenant's events from then on."""

    description: str | None
    enabled: bool | None
    """True, if left out."""
    events: Sequence[str]
    """The types of event to send, such as `sandbox.failed`. Empty means all."""
    labels: Mapping[str, str]
    """Send only the events of sandboxes that have all these labels."""
    secret: str | None
    """One is generated if this is left out. A secret that signs deliveries: `whsec_`, and 24 to
    64 bytes in base64.
    """
    url: Required[str]
    """An HTTP or HTTPS URL, at an address that a sandbox could be allowed to reach."""


class Credential(TypedDict, total=False):
    """A header that the gateway sets on HTTPS requests to a host. It grants no access by itself.

    Values are stored and shown as written, so put `${secret.NAME}` for whatever is secret.
    """

    basic: BasicAuth | None
    header: str | None
    """Give this and `value`, or else `basic`."""
    host: Required[str]
    """`name` or `*.name`, with an optional `:port`."""
    path_prefix: str | None
    """Every path, if left out."""
    value: str | None


class HostRule(TypedDict, total=False):
    """A rule with several ports, or with a choice of how TLS is treated."""

    host: Required[str]
    ports: Sequence[int]
    """For a name in `allow`, 80 and 443 if left out."""
    tls: str | None
    """Whether the gateway ends TLS to check each request, or checks only the name in the hello.
    One of inspect, passthrough. More may be added.
    """


class MakeFolder(TypedDict, total=False):
    """Makes a folder, and those above it. One that is there already is no error."""

    path: Required[str]
    user: str | None
    """The guest user. Relative paths start in its home directory, and it owns new files."""


class MoveFile(TypedDict, total=False):
    """Gives a file or folder a new path on the same filesystem, in one step."""

    destination: Required[str]
    """The whole new path, not a folder to move into. The folders above it are made."""
    overwrite: bool | None
    """Replaces a file, or an empty folder, that is in the way."""
    source: Required[str]
    user: str | None
    """The guest user. Relative paths start in its home directory, and it owns new directories."""


class Network(TypedDict, total=False):
    """A sandbox's outbound policy. `deny` wins, and the default allows nothing."""

    allow: Sequence[str | HostRule]
    allow_udp: Sequence[str | HostRule]
    """The names and ports that UDP may go to, as in `time.example.com:123`."""
    credentials: Sequence[Credential]
    deny: Sequence[str | HostRule]


class Readiness(TypedDict, total=False):
    """When a template's start command counts as warm. All that is given must hold."""

    command: str | Sequence[str] | None
    """It is run until it succeeds. A script for `/bin/sh`, or a program and its arguments."""
    port: int | None
    """It must take a TCP connection."""
    timeout_s: int | None
    """Left out, 120."""


class Registry(TypedDict, total=False):
    password: str | None
    plain_http: bool
    """Speak to it without TLS."""
    username: str | None


class ResumeSandbox(TypedDict, total=False):
    """Continues a paused or suspended sandbox."""

    disk_mib: int | None
    disk_only: bool | None
    """Boot its disk afresh. This revives a failed sandbox, and only this lets sizes change."""
    memory_mib: int | None
    vcpus: int | None


class RevokeNode(TypedDict, total=False):
    """Revokes a node's certificates, and the join tokens that have been made for it so far."""

    name: Required[str]
    """As in its certificate."""
    role: Required[str]
    """`worker` or `gateway`."""


class RollbackSandbox(TypedDict, total=False):
    """Puts a sandbox back to a snapshot."""

    snapshot: Required[str]
    """A snapshot's id or name."""


class RollbackVolume(TypedDict, total=False):
    """Puts a volume back to one of its versions."""

    version: Required[str]
    """The version's name."""


class RunCommand(TypedDict, total=False):
    """Starts a command. Give `command` or `argv`."""

    argv: Sequence[str] | None
    """A program and its arguments, run with no shell."""
    command: str | None
    """A script for bash, or for sh where there is no bash."""
    cwd: str | None
    """The user's home, if left out."""
    env: Mapping[str, str]
    """Laid over the sandbox's."""
    keep_awake: bool | None
    """Whether the sandbox counts as busy while it runs. True, if left out."""
    pty: TerminalSize | None
    """Run it on a terminal, all of whose output is `stdout`."""
    stdin: str | None
    """The start of its standard input."""
    stdin_open: bool | None
    """Keep standard input open for later writes."""
    timeout_s: int | None
    """Kill it and its children after this many seconds of the sandbox's running time."""
    user: str | None
    """A name, a uid, or either with `:group`. Root, if left out."""
    wait_s: int | None
    """Answer with its output, once it ends or this many seconds pass."""


class SendSignal(TypedDict, total=False):
    """Sends a signal to a command."""

    signal: Required[int | str]
    """A Linux signal's number, or its name with or without `SIG`."""


class SetDefaults(TypedDict, total=False):
    """Replaces all of a tenant's defaults. One that is null or left out is removed."""

    auto_resume: bool | None
    history_s: int | None
    idle_suspend_s: int | None
    network: Network | None
    """A create that names a policy gets that one alone."""
    on_ttl: Literal["delete", "suspend"] | None
    """What happens at the end of `ttl_s`. At first it is `delete`."""
    retain_s: int | None
    timeline: int | None
    ttl_s: int | None


class SetMaxima(TypedDict, total=False):
    """Replaces all of a tenant's maxima. One that is null or left out is lifted."""

    disk_mib: int | None
    history_s: int | None
    memory_mib: int | None
    retain_s: int | None
    """A sandbox that would have no `retain_s` gets this one."""
    ttl_s: int | None
    """A sandbox that would have no `ttl_s` gets this one."""
    vcpus: int | None


class SetPool(TypedDict, total=False):
    """Makes a template's pool of one size, or changes its target. A size left out is the
    template's.
    """

    disk_mib: int | None
    max_target: int | None
    """Lets the pool grow with demand from `target` up to this. Left out, it stays at `target`."""
    memory_mib: int | None
    target: Required[int]
    """Zero removes the pool."""
    tenant: str | None
    """Whose template it is, if not yours."""
    vcpus: int | None


class SetQuota(TypedDict, total=False):
    """Makes a tenant, or replaces its quota and `checkpoint_s`. A limit that is null is lifted,
    and so is one that is left out, except `volume_bytes`.
    """

    checkpoint_s: int | None
    """For its new sandboxes that give none. Null means never, and left out the cluster's
    default.
    """
    memory_mib: int | None
    """Of the sandboxes that have a worker."""
    requests_per_second: int | None
    """Counted by each gateway for itself."""
    sandboxes: int | None
    """In any state but deleted."""
    snapshots: int | None
    """Those that users took."""
    vcpus: int | None
    """Of the sandboxes that have a worker."""
    volume_bytes: int | None
    """The size of its volumes' files, plus 512 bytes for each name. Versions do not count."""


class SetSecret(TypedDict, total=False):
    """Makes a secret, or replaces it."""

    hosts: Required[Sequence[str]]
    """The only hosts that it may go to: `name`, `*.name`, or `*` for any."""
    value: Required[str]
    """One line. No route ever gives it back."""


class SetTag(TypedDict, total=False):
    """Makes a tag, or moves it."""

    target: Required[str]
    """The id of one of the template's ready builds, or another of its tags."""


class SignIn(TypedDict, total=False):
    """Exchanges a code for the API key that it stands for."""

    code: Required[str]
    """A sign-in code, or a share link's."""


class StartCommand(TypedDict, total=False):
    """Starts a command. Give `command` or `argv`."""

    argv: Sequence[str] | None
    """A program and its arguments, run with no shell."""
    command: str | None
    """A script for bash, or for sh where there is no bash."""
    cwd: str | None
    """The user's home, if left out."""
    env: Mapping[str, str]
    """Laid over the sandbox's."""
    keep_awake: bool | None
    """Whether the sandbox counts as busy while it runs. True, if left out."""
    pty: TerminalSize | None
    """Run it on a terminal, all of whose output is `stdout`."""
    stdin: str | None
    """The start of its standard input."""
    stdin_open: bool | None
    """Keep standard input open for later writes."""
    timeout_s: int | None
    """Kill it and its children after this many seconds of the sandbox's running time."""
    user: str | None
    """A name, a uid, or either with `:group`. Root, if left out."""


class TerminalSize(TypedDict, total=False):
    """A terminal's size, in characters."""

    cols: Required[int]
    rows: Required[int]


class UndoSteps(TypedDict, total=False):
    """Puts a sandbox back to how it was before its last commands, memory and processes included."""

    steps: int | None
    """How many steps to take back, not counting those already undone. One, if left out."""


class UpdateSandbox(TypedDict, total=False):
    """A JSON merge patch: what is left out stays as it is, and null takes a value away."""

    auto_resume: bool | None
    """Whether a request wakes the sandbox when a timer suspended it. At first it does."""
    checkpoint_s: int | None
    """The longest that a change goes without a checkpoint. Null means none are taken. A create
    that leaves it out gets the tenant's default.
    """
    env: Mapping[str, str | None] | None
    """Applies to the commands that start afterwards."""
    failover: bool | None
    """If its worker falls silent, restore the last checkpoint on another."""
    history_s: int | None
    """Keep its history and its last disk for this many seconds after it is deleted. Null means
    that a delete drops them.
    """
    idle_suspend_s: int | None
    """Suspend after this many idle seconds. Null means never."""
    labels: Mapping[str, str | None] | None
    name: str | None
    on_ttl: Literal["delete", "suspend"] | None
    """What happens at the end of `ttl_s`. At first it is `delete`."""
    public_ports: Sequence[int] | None
    """In place of those that it has."""
    retain_s: int | None
    """Delete after this many seconds of suspension. Null means never."""
    rewrite_host: bool | None
    """Its servers see each request to a port as one for `localhost`, as dev servers require."""
    timeline: int | None
    """Make each command a step, and keep this many steps. Null means no timeline."""
    ttl_s: int | None
    """Seconds from create, resume or this change until `on_ttl` happens. Null means never."""


class UpdateWebhook(TypedDict, total=False):
    """Replaces each field that is given. The others stay as they are."""

    description: str | None
    enabled: bool | None
    """A webhook that is enabled again is sent only the events from then on."""
    events: Sequence[str] | None
    labels: Mapping[str, str] | None
    secret: str | None
    """A secret that signs deliveries: `whsec_`, and 24 to 64 bytes in base64."""
    url: str | None


class VolumeBucket(TypedDict, total=False):
    """A prefix of your own S3 bucket, to be used as a volume."""

    endpoint: str | None
    """The server's URL. By default it is Amazon's for the region."""
    region: str | None
    secret: str | None
    """The name of the secret that holds its keys. Without one, requests are not signed."""
    url: Required[str]
    """`s3://BUCKET`, or `s3://BUCKET/PREFIX`."""
    virtual_hosted: bool
    """Put the bucket's name in front of the endpoint's host, and not in its path."""


class VolumeMount(TypedDict, total=False):
    """Mounts a volume in a new sandbox."""

    on_branch: str | None
    """`share`, if left out. What a branch's copies mount: the same volume, or each a copy of its
    own. One of share, copy. More may be added.
    """
    path: Required[str]
    """An absolute path in the sandbox."""
    read_only: bool | None
    volume: Required[str]
    """Its id or name. `VOLUME@VERSION` pins a version, and makes the mount read-only."""


class VolumeOptions(TypedDict, total=False):
    """Makes an empty volume, a copy, or one that stands for a bucket."""

    bucket: VolumeBucket | None
    from_: str | None
    """Start as a copy of `VOLUME` or of `VOLUME@VERSION`. Not with `bucket`."""
