# Generated from docs/openapi.json by scripts/generate.py. Do not edit.
"""The records that the API returns."""

from __future__ import annotations

from datetime import datetime

from ._model import Model, field, list_of, nested, timestamp


class Backup(Model):
    """The schedulers' whole record at one moment, in the store."""

    bytes: int = field()
    """Its own size, without the chunks that it keeps from collection."""
    created_at: datetime = field(timestamp)
    id: str = field()
    sandboxes: int = field()
    snapshots: int = field()


class BasicAuth(Model):
    """HTTP's basic authentication, as git uses it."""

    password: str = field(sensitive=True)
    username: str = field()


class Branches(Model):
    """The copies that a branch made, and the snapshot that they share."""

    items: list[Sandbox] = field(list_of(nested(lambda: Sandbox)))
    snapshot: Snapshot = field(nested(lambda: Snapshot))


class BucketInfo(Model):
    """The prefix of an S3 bucket that a volume stands for."""

    endpoint: str | None = field()
    """The server's URL. By default it is Amazon's for the region."""
    region: str | None = field()
    secret: str | None = field(sensitive=True)
    """The name of the secret that holds its keys. Without one, requests are not signed."""
    url: str = field()
    """`s3://BUCKET`, or `s3://BUCKET/PREFIX`."""
    virtual_hosted: bool = field(default=bool)
    """Put the bucket's name in front of the endpoint's host, and not in its path."""


class Build(Model):
    """One attempt at a template. Once it is ready, it is a version of that template."""

    created_at: datetime = field(timestamp)
    disk_mib: int = field()
    ended_at: datetime | None = field(timestamp)
    error: Reason | None = field(nested(lambda: Reason))
    """Why it failed."""
    id: str = field()
    memory_mib: int = field()
    state: str = field()
    """Where a build stands. One of building, ready, failed. More may be added."""
    tags: list[str] = field()
    """The tags that lead to it now."""
    template: str = field()
    vcpus: int = field()


class BuildFile(Model):
    """A tar that was uploaded for builds to read."""

    bytes: int = field()
    expires_at: datetime = field(timestamp)
    """Each build that reads it puts this off."""
    name: str = field()


class BuildLine(Model):
    """A line of a build's log."""

    at: datetime = field(timestamp)
    kind: str = field()
    """Who wrote a line of a build's log. One of step, note, stdout, stderr. More may be added."""
    line: int | None = field()
    """Of a step, its line in the Dockerfile."""
    text: str = field()


class Change(Model):
    """A step in a sandbox's life, and the data of a `sandbox` event."""

    at: datetime = field(timestamp)
    id: str = field()
    """Opaque. Send it as `Last-Event-ID` to carry on from here."""
    sandbox: Sandbox = field(nested(lambda: Sandbox))
    """As the change left it, with `env` and `network` empty."""


class ClassUse(Model):
    """A class of memory that some snapshot or sandbox has."""

    class_: str = field()
    format: str = field()
    """The VMM's snapshot format."""
    sandboxes: int = field()
    """Running, paused or suspended."""
    snapshots: int = field()
    vmm: str = field()
    workers: list[str] = field()
    """Those that can restore it. With none, only the disks can be used."""


class Cluster(Model):
    """A cluster at a glance."""

    capacity: Resources = field(nested(lambda: Resources))
    """What the workers that take sandboxes offer together."""
    id: str | None = field()
    leader: str | None = field()
    """The name of the member that leads."""
    members: list[Member] = field(list_of(nested(lambda: Member)))
    pools: list[Pool] = field(list_of(nested(lambda: Pool)))
    problem: Reason | None = field(nested(lambda: Reason))
    """Set when no leader answered. The rest is then the little that the gateway knows by itself."""
    reserved: Resources = field(nested(lambda: Resources))
    """How much of `capacity` is taken."""
    revocations: list[Revocation] = field(list_of(nested(lambda: Revocation)), default=list)
    sandboxes: dict[str, int] = field()
    """How many are in each state."""
    term: int | None = field()
    """Rises with each election."""
    workers: list[Worker] = field(list_of(nested(lambda: Worker)))


class Collection(Model):
    """The result of a round of compaction and collection."""

    backup_bytes: int | None = field()
    backup_objects: int | None = field()
    """Kept only for backups: their own chunks, and those of snapshots that are gone since."""
    compacted_snapshots: int = field()
    condemned_objects: int = field()
    """Found unused. They are deleted after a grace period."""
    deleted_bytes: int = field()
    deleted_objects: int = field()
    live_bytes: int = field()
    live_objects: int = field()


class Command(Model):
    """A process in a sandbox."""

    argv: list[str] = field()
    """Cut to a length fit for a list."""
    exit_code: int | None = field()
    id: str = field()
    output_bytes: int = field()
    """How much it has printed so far, on both outputs together."""
    pid: int = field()
    reason: str | None = field()
    """How a command ended. One of exited, signaled, timeout, oom, lost. More may be added."""
    signal: int | None = field()
    """The number of the signal that ended it."""
    started_at: datetime = field(timestamp)
    state: str = field()
    """Whether a command is over. One of running, ended. More may be added."""


class Credential(Model):
    """A header that the gateway sets on HTTPS requests to a host. It grants no access by itself.

    Values are stored and shown as written, so put `${secret.NAME}` for whatever is secret.
    """

    basic: BasicAuth | None = field(nested(lambda: BasicAuth))
    header: str | None = field()
    """Give this and `value`, or else `basic`."""
    host: str = field()
    """`name` or `*.name`, with an optional `:port`."""
    path_prefix: str | None = field()
    """Every path, if left out."""
    value: str | None = field(sensitive=True)


class Defaults(Model):
    """What a tenant's new sandboxes get for the settings that a create leaves out. Null means
    that the tenant has no default of its own.
    """

    auto_resume: bool | None = field()
    history_s: int | None = field()
    idle_suspend_s: int | None = field()
    network: Network | None = field(nested(lambda: Network))
    """A create that names a policy gets that one alone."""
    on_ttl: str | None = field()
    """What happens at the end of `ttl_s`. At first it is `delete`."""
    retain_s: int | None = field()
    timeline: int | None = field()
    ttl_s: int | None = field()


class Delivery(Model):
    """One attempt to deliver an event."""

    at: datetime = field(timestamp)
    attempt: int = field()
    """Counts from 1. It starts again when the webhook is updated, or another scheduler leads."""
    duration_ms: int = field()
    error: str | None = field()
    event: str = field()
    """The event's id."""
    event_type: str = field()
    """What happened. An event that is named after a state says that the sandbox entered it. One
    of sandbox.starting, sandbox.running, sandbox.paused, sandbox.suspending,
    sandbox.suspended, sandbox.resuming, sandbox.failed, sandbox.deleted, sandbox.unreachable,
    sandbox.reachable, sandbox.updated, sandbox.snapshotted, sandbox.checkpoints_failing,
    sandbox.checkpoints_recovered, sandbox.history_expired, snapshot.expired,
    worker.unreachable, worker.reachable, worker.failed_over, worker.lost, events.dropped.
    More may be added.
    """
    outcome: str = field()
    """What became of an attempt to deliver an event. One of delivered, failed, abandoned. More
    may be added.
    """
    sandbox: str | None = field()
    status: int | None = field()
    """The receiver's HTTP status. Null if it gave none."""


class DiffEntry(Model):
    """A path that differs between two disks."""

    after: FileAttributes | None = field(nested(lambda: FileAttributes))
    """Null if it was removed."""
    before: FileAttributes | None = field(nested(lambda: FileAttributes))
    """Null if it was added."""
    change: str = field()
    """What happened to a path between two disks. One of added, modified, removed. More may be
    added.
    """
    changed: list[str] = field()
    """Empty unless it was modified."""
    kind: str = field()
    """What it is on the later disk, or what it was if it was removed. What an entry is. `other`
    is a socket, a FIFO or a device. One of file, folder, symlink, other. More may be added.
    """
    path: str = field()
    """Absolute. Bytes that are not UTF-8 show as U+FFFD."""
    path_base64: str | None = field()
    """The exact path, in URL-safe base64. It is present only if the path is not UTF-8."""
    size: int = field()
    """Its size in bytes on that same disk. A directory's is 0."""


class Entry(Model):
    """A file, a folder or a symlink."""

    group: str = field()
    kind: str = field()
    """What an entry is. `other` is a socket, a FIFO or a device. One of file, folder, symlink,
    other. More may be added.
    """
    may_be_behind: bool = field(default=bool)
    """Present, and true, if it was read from a disk that may lack its guest's last writes."""
    mode: str = field()
    """Its permissions, in octal."""
    modified_at: datetime = field(timestamp)
    name: str = field()
    owner: str = field()
    """A name, or the number where there is none."""
    path: str = field()
    """Absolute. Bytes that are not UTF-8 show as U+FFFD."""
    path_base64: str | None = field()
    """The exact path, in URL-safe base64. A stored disk gives it if the path is not UTF-8."""
    size_bytes: int = field()
    target: str | None = field()
    """What a symlink holds."""
    target_kind: str | None = field()
    """What a symlink leads to, unless that is missing. What an entry is. `other` is a socket, a
    FIFO or a device. One of file, folder, symlink, other. More may be added.
    """


class Exit(Model):
    """The data of an `exit` event."""

    exit_code: int | None = field()
    reason: str = field()
    """How a command ended. One of exited, signaled, timeout, oom, lost. More may be added."""
    signal: int | None = field()
    """The number of the signal that ended it."""


class Fate(Model):
    outcome: str = field()
    """What became of one of a worker's sandboxes. One of moved, stuck, rolled_back, lost. More
    may be added.
    """
    reason: Reason | None = field(nested(lambda: Reason))
    sandbox: str = field()
    """Its id."""
    tenant: str = field()


class Fault(Model):
    """Something that could not be read back."""

    message: str = field()
    subject: str = field()
    """A snapshot's id, or a description of what else holds the image."""


class FileAttributes(Model):
    """A path's metadata on one of the two disks."""

    gid: int = field()
    kind: str = field()
    """What an entry is. `other` is a socket, a FIFO or a device. One of file, folder, symlink,
    other. More may be added.
    """
    mode: str = field()
    """Its permissions, in octal."""
    size: int = field()
    target: str | None = field()
    """What a symlink holds."""
    uid: int = field()


class FileChange(Model):
    """The data of a watch's `change` event."""

    is_folder: bool = field()
    kind: str = field()
    """What happened to a path. A move is `renamed` at the old one and `created` at the new.
    `overflow` has no path, and means that changes were missed. One of created, written,
    metadata, renamed, removed, overflow. More may be added.
    """
    path: str = field()
    """Relative to the watched folder."""


class Gap(Model):
    """The data of a `gap` event."""

    bytes: int = field()
    """Output that was dropped from the log before it was read."""


class Hardware(Model):
    """What a worker's host really has, and how much is in use by anything that runs there."""

    boot_id: str = field()
    """Workers on one machine have the same. It changes when the machine starts again."""
    cpu_busy_ms: int = field()
    """Since the host booted, summed over its processors."""
    cpu_idle_ms: int = field()
    """Likewise. Waiting for a disk counts as idle."""
    cpu_model: str = field()
    cpus: int = field()
    disk_mib: int = field()
    """Of the filesystem that holds the worker's data directory."""
    free_disk_mib: int = field()
    free_memory_mib: int = field()
    """With what the kernel would give back from its caches."""
    memory_mib: int = field()


class HostRule(Model):
    """A rule with several ports, or with a choice of how TLS is treated."""

    host: str = field()
    ports: list[int] = field(default=list)
    """For a name in `allow`, 80 and 443 if left out."""
    tls: str | None = field()
    """Whether the gateway ends TLS to check each request, or checks only the name in the hello.
    One of inspect, passthrough. More may be added.
    """


class Key(Model):
    """An API key, without its secret."""

    admin: bool = field()
    """Whether it may use `/v1/cluster`, and change pools."""
    created_at: datetime = field(timestamp)
    description: str = field()
    expires_at: datetime | None = field(timestamp)
    id: str = field()
    """Names it in audit records. It gives nothing of the secret away."""
    labels: dict[str, str] = field()
    """It reaches only the sandboxes that have all of these."""
    parent: str | None = field()
    """The id of the key that made it, and with which it ends. Null if an operator made it."""
    sandbox: str | None = field()
    """The id of the only sandbox that it reaches."""
    scopes: list[str] = field()
    """Every scope that it has, in order."""
    share: bool = field()
    """Whether it is a share link's key, which can neither make keys nor revoke itself."""
    tenant: str = field()
    volumes: list[str] | None = field()
    """The ids of the volumes that it reaches, with `:ro` after each that it may only read. Null
    if it reaches all.
    """


class LifecycleEvent(Model):
    """Something that happened to a sandbox, a snapshot or a worker."""

    at: datetime = field(timestamp)
    id: str = field()
    """Opaque, and unique in the cluster. Send it as `cursor` to list from here."""
    previous_state: str | None = field()
    """The sandbox's state before an event that is named after a state. Null for a new sandbox.
    Where a sandbox is in its life. One of starting, running, paused, suspending, suspended,
    resuming, failed, unreachable, deleted. More may be added.
    """
    reason: Reason | None = field(nested(lambda: Reason))
    sandbox: Sandbox | None = field(nested(lambda: Sandbox))
    """As the event left it, with `env` and `network` empty."""
    snapshot: str | None = field()
    """The id of the snapshot that was taken, or that expired."""
    tenant: str | None = field()
    """Null for a worker's event."""
    type: str = field()
    """What happened. An event that is named after a state says that the sandbox entered it. One
    of sandbox.starting, sandbox.running, sandbox.paused, sandbox.suspending,
    sandbox.suspended, sandbox.resuming, sandbox.failed, sandbox.deleted, sandbox.unreachable,
    sandbox.reachable, sandbox.updated, sandbox.snapshotted, sandbox.checkpoints_failing,
    sandbox.checkpoints_recovered, sandbox.history_expired, snapshot.expired,
    worker.unreachable, worker.reachable, worker.failed_over, worker.lost, events.dropped.
    More may be added.
    """
    worker: str | None = field()
    """The worker that the event is about, or that the sandbox is on or has just left."""


class Lineage(Model):
    """The sandboxes and snapshots that are related to one: its ancestors, and all their
    descendants.
    """

    items: list[LineageNode] = field(list_of(nested(lambda: LineageNode)))
    """The one that was asked for, and then the others, the nearest first."""
    truncated: bool = field()
    """Whether the search stopped at its limit of 5,000 records."""


class LineageNode(Model):
    """A sandbox or a snapshot in a lineage."""

    created_at: datetime = field(timestamp)
    id: str = field()
    kind: str | None = field()
    """A snapshot's kind. Why a snapshot was taken, which decides how long it lives. One of user,
    branch, suspend, checkpoint, step. More may be added.
    """
    name: str | None = field()
    parent: str | None = field()
    """The snapshot that it descends from, which the list may lack."""
    sandbox: str = field()
    """The id of the sandbox that a snapshot was taken of, or a sandbox's own."""
    state: str | None = field()
    """A sandbox's state. Where a sandbox is in its life. One of starting, running, paused,
    suspending, suspended, resuming, failed, unreachable, deleted. More may be added.
    """
    step: Step | None = field(nested(lambda: Step))
    """The step that ended with this snapshot. Its `text` is cut to 120 bytes."""
    type: str = field()
    """What a node of a lineage is. One of sandbox, snapshot. More may be added."""


class Maxima(Model):
    """The most that any one of a tenant's sandboxes may have. Null means no maximum."""

    disk_mib: int | None = field()
    history_s: int | None = field()
    memory_mib: int | None = field()
    retain_s: int | None = field()
    """A sandbox that would have no `retain_s` gets this one."""
    ttl_s: int | None = field()
    """A sandbox that would have no `ttl_s` gets this one."""
    vcpus: int | None = field()


class Member(Model):
    """A scheduler in the Raft group."""

    behind: int = field()
    """How many entries its log lacks."""
    endpoint: str = field()
    leader: bool = field()
    name: str = field()
    """Empty when there is no leader to ask."""
    reachable: bool = field()
    """Whether it has answered the leader lately; or the gateway, when there is no leader."""
    voter: bool = field()
    """False while it catches up."""


class MetricSample(Model):
    """What the host measured of a sandbox at one moment. The guest cannot falsify it."""

    at: datetime = field(timestamp)
    cpu_ms: int = field()
    """Since the sandbox was made. It includes the time that the host spent on its devices."""
    cpu_percent: float = field()
    """Of all vCPUs together, since the sample before: 0 to 100."""
    disk_bytes: int = field()
    disk_used_bytes: int = field()
    """The data in its last snapshot, plus what it has written since."""
    memory_bytes: int = field()
    memory_shared_bytes: int = field()
    """What it maps from its snapshot, and may share with other sandboxes."""
    memory_used_bytes: int = field()
    """The host's memory that is this sandbox's alone, its guest's caches included."""
    received_bytes: int = field()
    sent_bytes: int = field()
    """Its outbound traffic since it was made, with packet headers. Requests to its API and ports
    do not count.
    """
    vcpus: int = field()


class Metrics(Model):
    """A running sandbox's are as the guest itself counts. Its root can falsify them, so they are
    no basis for a bill. In any other state they are the last sample that the host took.
    """

    cpu_ms: int = field()
    """Summed over the vCPUs, since the guest booted."""
    cpu_percent: float = field()
    """Of all vCPUs together, over the last 200 ms: 0 to 100."""
    disk_bytes: int = field()
    disk_used_bytes: int = field()
    memory_bytes: int = field()
    """The sandbox's size, less what its kernel keeps."""
    memory_cache_bytes: int = field()
    memory_used_bytes: int = field()
    """What cannot be freed for a new program."""
    sampled_at: datetime | None = field(timestamp)
    """When the host took the sample. It is null if the guest gave these figures just now."""
    vcpus: int = field()


class MountedVolume(Model):
    """A volume in a sandbox."""

    name: str | None = field()
    on_branch: str = field()
    """What a branch's copies mount: the same volume, or each a copy of its own. One of share,
    copy. More may be added.
    """
    path: str = field()
    read_only: bool = field()
    version: str | None = field()
    """The version that the mount is pinned to."""
    volume: str = field()
    """The volume's id."""


class Network(Model):
    """A sandbox's outbound policy. `deny` wins, and the default allows nothing."""

    allow: list[str | HostRule] = field(list_of(nested(lambda: HostRule)), default=list)
    allow_udp: list[str | HostRule] = field(list_of(nested(lambda: HostRule)), default=list)
    """The names and ports that UDP may go to, as in `time.example.com:123`."""
    credentials: list[Credential] = field(list_of(nested(lambda: Credential)), default=list)
    deny: list[str | HostRule] = field(list_of(nested(lambda: HostRule)), default=list)


class NetworkRecord(Model):
    """Something that a sandbox reached or was refused. Repeats are counted in one record."""

    count: int = field()
    detail: str = field()
    """The rule that allowed it, or why it was refused or failed."""
    first_at: datetime = field(timestamp)
    host: str = field()
    """A name or an address."""
    last_at: datetime = field(timestamp)
    outcome: str = field()
    """The outcome of a lookup or connection. One of allowed, refused, failed. More may be added."""
    port: int | None = field()
    """Null for a lookup."""
    protocol: str = field()
    """`dns`, `udp`, `tcp`, `tls` (not terminated), `http` or `https`."""


class Pool(Model):
    """VMs of one template and size, restored ahead of need. Each serves one sandbox, ever."""

    disk_mib: int = field()
    max_target: int | None = field()
    """The most to keep, if the pool follows demand."""
    memory_mib: int = field()
    ready: int = field()
    """How many wait now."""
    target: int = field()
    """The fewest to keep, across the fleet."""
    template: str = field()
    tenant: str | None = field()
    """Whose template it is. A built-in one is everyone's."""
    vcpus: int = field()
    wanted: int | None = field()
    """How many demand calls for now, if the pool follows it."""


class PortUrl(Model):
    """Opens one port of one sandbox to whoever has it."""

    expires_at: datetime = field(timestamp)
    """It ends sooner if its API key, or the sandbox's tokens, are revoked."""
    token: str = field(sensitive=True)
    """For programs to send as `Coppice-Port-Token`."""
    url: str = field(sensitive=True)
    """It holds the token, which a browser then keeps as a cookie."""


class Quota(Model):
    """What a tenant may hold and do. Null means no limit."""

    memory_mib: int | None = field()
    """Of the sandboxes that have a worker."""
    requests_per_second: int | None = field()
    """Counted by each gateway for itself."""
    sandboxes: int | None = field()
    """In any state but deleted."""
    snapshots: int | None = field()
    """Those that users took."""
    vcpus: int | None = field()
    """Of the sandboxes that have a worker."""
    volume_bytes: int | None = field()
    """The size of its volumes' files, plus 512 bytes for each name. Versions do not count."""


class Reason(Model):
    """Why a sandbox is in its state, or why something failed."""

    code: str = field()
    """For programs to match on, such as `shutdown`, `memory_pressure` or `out_of_memory`."""
    message: str = field()


class Recovery(Model):
    """The loss of a sandbox's VM. The work between `saved_at` and the loss is gone."""

    at: datetime = field(timestamp)
    reason: Reason = field(nested(lambda: Reason))
    saved_at: datetime = field(timestamp)
    """When the state that it went back to was saved, or the sandbox was made if that was later."""


class Resources(Model):
    disk_mib: int = field()
    memory_mib: int = field()
    vcpus: int = field()


class Revocation(Model):
    """A node whose calls every other node refuses, until it joins again with a newer token."""

    name: str = field()
    revoked_at: datetime = field(timestamp)
    """The join tokens made until this time are void, with every certificate that came from one."""
    role: str = field()
    """`worker` or `gateway`."""


class Sandbox(Model):
    """A Linux microVM."""

    all_ports_public: bool = field(default=bool)
    """No port needs one, as E2B's routes have it by default. Setting `public_ports` ends that."""
    auto_resume: bool = field()
    checkpoint_error: Reason | None = field(nested(lambda: Reason))
    """Set once several checkpoints in a row have failed, until a snapshot succeeds."""
    checkpoint_s: int | None = field()
    created_at: datetime = field(timestamp)
    created_by: str | None = field()
    """The id of the API key that made it. Null if an earlier release did."""
    disk_mib: int = field()
    env: dict[str, str] = field(sensitive=True)
    """What every command's environment starts from."""
    expires_at: datetime | None = field(timestamp)
    """When `on_ttl` happens."""
    failover: bool = field(default=bool)
    generation: int = field()
    """Rises when the sandbox's history is replaced, as by a rollback or a disk-only resume."""
    history_s: int | None = field()
    """How long its history and its last disk are kept after it is deleted."""
    history_until: datetime | None = field(timestamp)
    """For a deleted sandbox with `history_s`, when its history and its last disk are dropped."""
    id: str = field()
    idle_since: datetime | None = field(timestamp)
    """Since when nothing has used it. Null while it is in use, and for about 10 seconds after.
    For a sandbox on a worker, only a get or a list has this.
    """
    idle_suspend_s: int | None = field()
    labels: dict[str, str] = field()
    last_checkpoint_at: datetime | None = field(timestamp)
    last_recovery: Recovery | None = field(nested(lambda: Recovery))
    """The last time that its VM was lost and it went back to a saved state."""
    last_undo: Undo | None = field(nested(lambda: Undo))
    """Its last undo, for as long as the snapshot that reverses it is kept."""
    memory_mib: int = field()
    name: str | None = field()
    """Unique in its tenant. It works wherever the id does."""
    network: Network = field(nested(lambda: Network), default=dict)
    on_ttl: str = field()
    """What happens at the end of `ttl_s`. At first it is `delete`."""
    parent_snapshot: str | None = field()
    """The snapshot that it descends from."""
    public_ports: list[int] = field(default=list)
    """Ports that need no token."""
    reason: Reason | None = field(nested(lambda: Reason))
    retain_s: int | None = field()
    retained_until: datetime | None = field(timestamp)
    """For a suspended sandbox with `retain_s`, when it is deleted."""
    rewrite_host: bool = field(default=bool)
    """Its servers see each request to a port as one for `localhost`, as dev servers require."""
    state: str = field()
    """Where a sandbox is in its life. One of starting, running, paused, suspending, suspended,
    resuming, failed, unreachable, deleted. More may be added.
    """
    template: str = field()
    template_build: str | None = field()
    """The version of that template. A built-in one has none."""
    timeline: int | None = field()
    """How many steps it keeps. Null if it has no timeline."""
    ttl_s: int | None = field()
    vcpus: int = field()
    vmm: str | None = field()
    """`firecracker` or `qemu`."""
    volumes: list[MountedVolume] = field(list_of(nested(lambda: MountedVolume)), default=list)
    worker: str | None = field()
    worker_labels: dict[str, str] = field(default=dict)
    """It is placed only on workers that have all these labels."""


class Secret(Model):
    """A secret, without its value."""

    created_at: datetime = field(timestamp)
    hosts: list[str] = field()
    """The only hosts that it may go to."""
    name: str = field()
    updated_at: datetime = field(timestamp)


class SignInCode(Model):
    """Stands for the caller's API key, once and for a short time."""

    code: str = field(sensitive=True)
    expires_at: datetime = field(timestamp)


class Snapshot(Model):
    """A sandbox's memory, devices and disk at one moment."""

    changed_bytes: int = field()
    """Memory and disk that changed since the snapshot before."""
    class_: str | None = field()
    """Its memory restores only on workers of this class. Null when it holds a disk alone."""
    created_at: datetime = field(timestamp)
    disk_mib: int = field()
    disk_synced: bool = field()
    """Whether the guest flushed its filesystems first."""
    expires_at: datetime | None = field(timestamp)
    id: str = field()
    kind: str = field()
    """Why a snapshot was taken, which decides how long it lives. One of user, branch, suspend,
    checkpoint, step. More may be added.
    """
    labels: dict[str, str] = field()
    memory_mib: int = field()
    name: str | None = field()
    """Unique in its tenant. It works wherever the id does."""
    parent: str | None = field()
    """Its nearest ancestor that still exists."""
    sandbox: str = field()
    """The id of the sandbox that it was taken of."""
    template: str = field()
    template_build: str | None = field()
    """The version of that template. A built-in one has none."""
    uploaded_bytes: int = field()
    """What it added to the store."""
    vcpus: int = field()


class Step(Model):
    """One command of a sandbox that has a timeline."""

    at: datetime = field(timestamp)
    """When the command ended, or when it started if it still runs."""
    before: str | None = field()
    """The snapshot of the machine before the command. Null until it is saved."""
    command: str = field()
    """The command's id."""
    exit_code: int | None = field()
    files_changed: int | None = field()
    """How many paths other than directories differ between `before` and `snapshot`, up to
    10,000. Null unless the request asked for it and it could be counted.
    """
    number: int = field()
    """Rises in the order in which the commands began, with gaps. A saved step's is never used
    again.
    """
    reason: str | None = field()
    """How the command ended. How a command ended. One of exited, signaled, timeout, oom, lost.
    More may be added.
    """
    signal: int | None = field()
    """The number of the signal that ended the command."""
    snapshot: str | None = field()
    """The snapshot of the machine after the command. Null until it is saved."""
    started_at: datetime = field(timestamp)
    state: str = field()
    """Whether a step's snapshots are durable. One of running, saving, saved, unsaved. More may
    be added.
    """
    text: str = field()
    """The command line, cut to 1 KiB."""
    undo_snapshot: str | None = field()
    """The sandbox as it was just before the last undo that began with this step."""
    undone: bool = field()
    """Whether an undo or a rollback went back to before it. Its snapshots are still kept."""


class StoredBytes(Model):
    """What a tenant has in the store."""

    measured_at: datetime = field(timestamp)
    stored_bytes: int = field()
    """After compression. Data that several snapshots share counts once."""
    tenant: str = field()


class Template(Model):
    """What sandboxes start from."""

    built: bool = field()
    """Whether a version of it is in the store. A built-in one is built by its first create."""
    built_in: bool = field(default=bool)
    """Every tenant has it, and none can change it."""
    disk_mib: int = field()
    memory_mib: int = field()
    name: str = field()
    progress: str | None = field()
    """What a build or a first boot is doing now."""
    tags: dict[str, str] = field(default=dict)
    """The build that each of its tags leads to."""
    vcpus: int = field()
    """This and the other two sizes are those of a sandbox that asks for none."""


class Tenant(Model):
    """An owner of sandboxes, snapshots and secrets. It can neither see nor name another's."""

    checkpoint_s: int | None = field()
    """For its new sandboxes that give none. Null means never, and absent the cluster's default."""
    defaults: Defaults = field(nested(lambda: Defaults), default=dict)
    maxima: Maxima = field(nested(lambda: Maxima), default=dict)
    name: str = field()
    quota: Quota = field(nested(lambda: Quota))
    usage: Usage = field(nested(lambda: Usage))


class Undo(Model):
    """An undo that took place."""

    at: datetime = field(timestamp)
    snapshot: str = field()
    """The sandbox as it was just before the undo. A rollback to this reverses the undo."""
    steps: int = field()


class Usage(Model):
    """What counts against a quota now."""

    memory_mib: int = field()
    sandboxes: int = field()
    snapshots: int = field()
    vcpus: int = field()
    volume_bytes: int | None = field()


class UsageItem(Model):
    """What one group of a tenant's sandboxes used."""

    cpu_used_s: float = field()
    """The CPU time that the VMs took, as their hosts measured it."""
    egress_bytes: int = field()
    """What the guests sent on their network interfaces, with packet headers."""
    group: str | None = field()
    """A day, an hour, a key's id, a template, a sandbox's id, the tenant or a label's value. It
    is null for the sandboxes that have no such key or label.
    """
    memory_mib_s: float = field()
    """The same for memory."""
    tenant: str = field()
    uploaded_bytes: int = field()
    """What their snapshots, checkpoints and steps wrote to the store."""
    vcpu_s: float = field()
    """The vCPUs that were reserved, times the seconds for which they were. It is exact to the
    millisecond.
    """


class UsageReport(Model):
    """What was used in a range of time."""

    from_: datetime = field(timestamp)
    items: list[UsageItem] = field(list_of(nested(lambda: UsageItem)))
    """By tenant, and then by group. A group that used nothing is left out."""
    next_cursor: str | None = field()
    """Send it as `cursor` for the next page, with this page's `from` and `to`. Null on the last."""
    stored: list[StoredBytes] = field(list_of(nested(lambda: StoredBytes)))
    """What each tenant stores now, whatever the range. It is empty until the first round of
    collection, and on every page but the first.
    """
    to: datetime = field(timestamp)
    """The first moment that is left out."""


class Verification(Model):
    """The result of reading every live snapshot back from the store."""

    faults: list[Fault] = field(list_of(nested(lambda: Fault)))
    """Empty when all are whole."""
    snapshots: int = field()
    """How many were read."""


class Volume(Model):
    """Files that any number of sandboxes can mount, and that outlive them."""

    bucket: BucketInfo | None = field(nested(lambda: BucketInfo))
    """Set if its files are the objects in a bucket of your own."""
    copied_from: str | None = field()
    """The id of the volume that it was copied from, which may since have been deleted."""
    created_at: datetime = field(timestamp)
    created_by: str | None = field()
    """The id of the API key that made it."""
    entries: int = field()
    """How many names it holds."""
    id: str = field()
    made_for: str | None = field()
    """The id of the sandbox that a branch made it for."""
    modified_at: datetime = field(timestamp)
    mounted_by: list[str] = field(default=list)
    """The ids of up to 100 sandboxes that mount it. Only a get has this, and only if there are
    any.
    """
    name: str | None = field()
    """Unique in its tenant. It works wherever the id does. A branch's copy has none."""
    size_bytes: int = field()
    """The size of its files, as of its latest commit. It is 0 for a bucket, as `entries` is."""


class VolumeVersion(Model):
    """A volume's content at one moment, which `VOLUME@NAME` refers to."""

    created_at: datetime = field(timestamp)
    entries: int = field()
    name: str = field()
    size_bytes: int = field()
    volume: str = field()
    """The volume's id."""


class Webhook(Model):
    """A webhook, without its secret."""

    created_at: datetime = field(timestamp)
    created_by: str | None = field()
    """The id of the API key that made it. The webhook outlives that key."""
    description: str = field()
    enabled: bool = field()
    events: list[str] = field()
    """The types of event that it is sent. Empty means all."""
    format: str = field()
    """The form of a webhook's bodies and signatures, and of the names in its `events`. One of
    standard, e2b. More may be added.
    """
    id: str = field()
    labels: dict[str, str] = field()
    last_error: str | None = field()
    """Why the last attempt to deliver that event failed."""
    pending_since: datetime | None = field(timestamp)
    """The time of the oldest event that waits to be delivered. Null if none does."""
    url: str = field()


class Worker(Model):
    """A machine that runs sandboxes."""

    capacity: Resources = field(nested(lambda: Resources))
    """With its overcommit included. Zero vCPUs means no limit."""
    class_: str | None = field()
    """Memory restores only on a worker of the same class."""
    endpoint: str = field()
    hardware: Hardware | None = field(nested(lambda: Hardware))
    """As of its last heartbeat. Null until the leader has had one."""
    labels: dict[str, str] = field()
    name: str = field()
    pooled: int = field()
    """VMs that wait in warm pools."""
    release: str = field()
    """Coppice's version."""
    reserved: Resources = field(nested(lambda: Resources))
    sandboxes: int = field()
    state: str = field()
    """Whether a worker takes sandboxes. One of ready, cordoned, draining, unreachable, lost.
    More may be added.
    """
    vmm: str | None = field()
    """`firecracker` or `qemu`."""


class WorkerChange(Model):
    """A worker, and what a change to it did to its sandboxes, or would do."""

    sandboxes: list[Fate] = field(list_of(nested(lambda: Fate)))
    worker: Worker = field(nested(lambda: Worker))


class WorkerSandbox(Model):
    """A sandbox on a worker, of whichever tenant."""

    drain: str | None = field()
    """Null unless the worker is draining. How far a drain has got with a sandbox that is still
    on the worker. One of queued, moving, stuck. More may be added.
    """
    id: str = field()
    memory_mib: int = field()
    name: str | None = field()
    """Null for another tenant's."""
    reason: Reason | None = field(nested(lambda: Reason))
    """Why it is stuck."""
    state: str = field()
    """Where a sandbox is in its life. One of starting, running, paused, suspending, suspended,
    resuming, failed, unreachable, deleted. More may be added.
    """
    target: str | None = field()
    """The worker that it is moving to."""
    tenant: str = field()
    vcpus: int = field()


class CommandResult(Command):
    """A command that was waited for, with what it printed."""

    stderr: str = field()
    stdout: str = field()
    """Bytes that are not UTF-8 become U+FFFD. The event stream has them exactly."""
    truncated: bool = field()
    """Whether output was left out between the head and the tail."""


class NewKey(Key):
    """A key that was just made."""

    secret: str = field(sensitive=True)
    """What to send as the bearer token. It is never shown again."""


class NewShare(Key):
    """A share link that was just made. Revoke its key to end it."""

    code: str = field(sensitive=True)
    """The link is `/console/sandboxes/SANDBOX#code=CODE`. The code is never shown again."""


class NewWebhook(Webhook):
    """A webhook that was just made."""

    secret: str = field(sensitive=True)
    """No other route gives it back. A secret that signs deliveries: `whsec_`, and 24 to 64 bytes
    in base64.
    """
