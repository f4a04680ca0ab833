// Generated from docs/openapi.json by `npm run generate`. Do not edit.

export type paths = Record<string, never>;
export type webhooks = Record<string, never>;
export interface components {
    schemas: {
        /** @description Adds a scheduler that is running, with an empty data directory. */
        AddMember: {
            /** @description `HOST:PORT` */
            endpoint: string;
            /** @description As in its certificate. */
            name: string;
        };
        /** @description What differs in a modified path. `owner` covers the group too, and `target` is a symlink's. One of kind, content, mode, owner, target. More may be added. */
        Aspect: "kind" | "content" | "mode" | "owner" | "target" | (string & {});
        BTreeMap: {
            [key: string]: string;
        };
        /** @description The schedulers' whole record at one moment, in the store. */
        Backup: {
            /**
             * Format: int64
             * @description Its own size, without the chunks that it keeps from collection.
             */
            bytes: number;
            created_at: components["schemas"]["Timestamp"];
            id: string;
            /** Format: int64 */
            sandboxes: number;
            /** Format: int64 */
            snapshots: number;
        };
        /** @description HTTP's basic authentication, as git uses it. */
        BasicAuth: {
            password: string;
            username: string;
        };
        /**
         * Format: binary
         * @description Raw bytes.
         */
        Binary: string;
        /** @description Makes running copies of a sandbox. What is left out is as in the source. */
        BranchSandbox: {
            /** @description Whether a request wakes the sandbox when a timer suspended it. At first it does. */
            auto_resume?: boolean | null;
            /**
             * Format: int32
             * @description The longest that a change goes without a checkpoint. Null means none are taken. A
             *     create that leaves it out gets the tenant's default.
             */
            checkpoint_s?: number | null;
            /**
             * Format: int32
             * @description One, if left out.
             */
            count?: number | null;
            /** @description Laid over the source's. */
            env?: {
                [key: string]: string;
            };
            /** @description If its worker falls silent, restore the last checkpoint on another. */
            failover?: boolean | null;
            /**
             * Format: int32
             * @description Keep its history and its last disk for this many seconds after it is deleted. Null
             *     means that a delete drops them.
             */
            history_s?: number | null;
            /**
             * Format: int32
             * @description Suspend after this many idle seconds. Null means never.
             */
            idle_suspend_s?: number | null;
            /** @description Laid over the source's. */
            labels?: {
                [key: string]: string;
            };
            network?: components["schemas"]["Network"] | null;
            on_ttl?: components["schemas"]["OnTtl"] | null;
            /**
             * Format: int32
             * @description Delete after this many seconds of suspension. Null means never.
             */
            retain_s?: number | null;
            /** @description Copy the source as it was in this snapshot, such as a step's, and not as it is now. */
            snapshot?: string | null;
            /**
             * Format: int32
             * @description Make each command a step, and keep this many steps. Null means no timeline.
             */
            timeline?: number | null;
            /**
             * Format: int32
             * @description Seconds from create, resume or this change until `on_ttl` happens. Null means never.
             */
            ttl_s?: number | null;
        };
        /** @description The copies that a branch made, and the snapshot that they share. */
        Branches: {
            items: components["schemas"]["Sandbox"][];
            snapshot: components["schemas"]["Snapshot"];
        };
        /** @description The prefix of an S3 bucket that a volume stands for. */
        BucketInfo: {
            /** @description The server's URL. By default it is Amazon's for the region. */
            endpoint?: string | null;
            region?: string | null;
            /** @description The name of the secret that holds its keys. Without one, requests are not signed. */
            secret?: string | null;
            /** @description `s3://BUCKET`, or `s3://BUCKET/PREFIX`. */
            url: string;
            /** @description Put the bucket's name in front of the endpoint's host, and not in its path. */
            virtual_hosted?: boolean;
        };
        /** @description One attempt at a template. Once it is ready, it is a version of that template. */
        Build: {
            created_at: components["schemas"]["Timestamp"];
            /** Format: int32 */
            disk_mib: number;
            ended_at?: components["schemas"]["Timestamp"] | null;
            error?: components["schemas"]["Reason"] | null;
            id: string;
            /** Format: int32 */
            memory_mib: number;
            state: components["schemas"]["BuildState"];
            /** @description The tags that lead to it now. */
            tags: string[];
            template: string;
            /** Format: int32 */
            vcpus: number;
        };
        /** @description A tar that was uploaded for builds to read. */
        BuildFile: {
            /** Format: int64 */
            bytes: number;
            /** @description Each build that reads it puts this off. */
            expires_at: components["schemas"]["Timestamp"];
            name: string;
        };
        /** @description A line of a build's log. */
        BuildLine: {
            at: components["schemas"]["Timestamp"];
            kind: components["schemas"]["BuildLineKind"];
            /**
             * Format: int32
             * @description Of a step, its line in the Dockerfile.
             */
            line?: number | null;
            text: string;
        };
        /** @description Who wrote a line of a build's log. One of step, note, stdout, stderr. More may be added. */
        BuildLineKind: "step" | "note" | "stdout" | "stderr" | (string & {});
        /** @description The value of a build secret: text, or any bytes in base64. */
        BuildSecret: string | {
            base64: string;
        };
        /** @description Where a build stands. One of building, ready, failed. More may be added. */
        BuildState: "building" | "ready" | "failed" | (string & {});
        /** @description Builds a version of a template, from one of `image`, `archive`, `dockerfile` and `template`. */
        BuildTemplate: {
            /**
             * @description A build file that holds an OCI layout, or what `docker save` wrote.
             * @default null
             */
            archive?: string | null;
            /**
             * @description The values of `ARG`s.
             * @default {}
             */
            args?: components["schemas"]["BTreeMap"];
            /**
             * @description The build files that `COPY` reads. Each is a tar, laid over those before it. One that is
             *     given as `NAME/` is unpacked in a folder of that name.
             * @default []
             */
            context?: string[];
            /**
             * Format: int32
             * @default null
             */
            disk_mib?: number | null;
            /**
             * @description A Dockerfile's text.
             * @default null
             */
            dockerfile?: string | null;
            /**
             * @description An image in a registry. With `archive`, one of the images in that.
             * @default null
             */
            image?: string | null;
            /**
             * Format: int32
             * @default null
             */
            memory_mib?: number | null;
            /** @default null */
            network?: components["schemas"]["Network"] | null;
            /**
             * @description Repeat every step, even those whose results are kept.
             * @default false
             */
            no_cache?: boolean;
            /** @default null */
            ready?: components["schemas"]["Readiness"] | null;
            /**
             * @description How to reach each registry, by its name in an image's. None of it is stored.
             * @default {}
             */
            registries?: {
                [key: string]: components["schemas"]["Registry"];
            };
            /**
             * @description The secrets of `RUN --mount=type=secret`, by id. None of them is stored.
             * @default {}
             */
            secrets?: {
                [key: string]: components["schemas"]["BuildSecret"];
            };
            /** @default null */
            start?: components["schemas"]["Program"] | null;
            /**
             * @description The tags that lead to the new version once it is ready. With none, `latest` does.
             * @default []
             */
            tags?: string[];
            /**
             * @description The stage to build, in place of the last.
             * @default null
             */
            target?: string | null;
            /**
             * @description Another template, as `NAME`, `NAME:TAG` or `NAME@BUILD`.
             * @default null
             */
            template?: string | null;
            /**
             * Format: int32
             * @description For the whole build. Left out, an hour.
             * @default null
             */
            timeout_s?: number | null;
            /**
             * Format: int32
             * @description This and the other two sizes are the build's, and those of a sandbox that asks for none.
             * @default null
             */
            vcpus?: number | null;
        };
        /** @description A step in a sandbox's life, and the data of a `sandbox` event. */
        Change: {
            at: components["schemas"]["Timestamp"];
            /** @description Opaque. Send it as `Last-Event-ID` to carry on from here. */
            id: string;
            /** @description As the change left it, with `env` and `network` empty. */
            sandbox: components["schemas"]["Sandbox"];
        };
        /** @description The options of a cordon, an uncordon, a drain and a declaration of loss. */
        ChangeWorker: {
            /** @description Change nothing, and answer with what would happen. */
            dry_run?: boolean | null;
        };
        /** @description A class of memory that some snapshot or sandbox has. */
        ClassUse: {
            class: string;
            /** @description The VMM's snapshot format. */
            format: string;
            /**
             * Format: int64
             * @description Running, paused or suspended.
             */
            sandboxes: number;
            /** Format: int64 */
            snapshots: number;
            vmm: string;
            /** @description Those that can restore it. With none, only the disks can be used. */
            workers: string[];
        };
        /** @description A cluster at a glance. */
        Cluster: {
            /** @description What the workers that take sandboxes offer together. */
            capacity: components["schemas"]["Resources"];
            id?: string | null;
            /** @description The name of the member that leads. */
            leader?: string | null;
            members: components["schemas"]["Member"][];
            pools: components["schemas"]["Pool"][];
            problem?: components["schemas"]["Reason"] | null;
            /** @description How much of `capacity` is taken. */
            reserved: components["schemas"]["Resources"];
            revocations?: components["schemas"]["Revocation"][];
            /** @description How many are in each state. */
            sandboxes: {
                [key: string]: number;
            };
            /**
             * Format: int64
             * @description Rises with each election.
             */
            term?: number | null;
            workers: components["schemas"]["Worker"][];
        };
        /** @description The result of a round of compaction and collection. */
        Collection: {
            /** Format: int64 */
            backup_bytes?: number;
            /**
             * Format: int64
             * @description Kept only for backups: their own chunks, and those of snapshots that are gone since.
             */
            backup_objects?: number;
            /** Format: int64 */
            compacted_snapshots: number;
            /**
             * Format: int64
             * @description Found unused. They are deleted after a grace period.
             */
            condemned_objects: number;
            /** Format: int64 */
            deleted_bytes: number;
            /** Format: int64 */
            deleted_objects: number;
            /** Format: int64 */
            live_bytes: number;
            /** Format: int64 */
            live_objects: number;
        };
        /** @description A process in a sandbox. */
        Command: {
            /** @description Cut to a length fit for a list. */
            argv: string[];
            /** Format: int32 */
            exit_code?: number | null;
            id: string;
            /**
             * Format: int64
             * @description How much it has printed so far, on both outputs together.
             */
            output_bytes: number;
            /** Format: int32 */
            pid: number;
            reason?: components["schemas"]["ExitReason"] | null;
            /**
             * Format: int32
             * @description The number of the signal that ended it.
             */
            signal?: number | null;
            started_at: components["schemas"]["Timestamp"];
            state: components["schemas"]["CommandState"];
        };
        /** @description A command that was waited for, with what it printed. */
        CommandResult: components["schemas"]["Command"] & {
            stderr: string;
            /** @description Bytes that are not UTF-8 become U+FFFD. The event stream has them exactly. */
            stdout: string;
            /** @description Whether output was left out between the head and the tail. */
            truncated: boolean;
        };
        /** @description Whether a command is over. One of running, ended. More may be added. */
        CommandState: "running" | "ended" | (string & {});
        /**
         * @description Makes a key that is no wider than the caller's, and ends with it. It has every limit of the
         *     caller's key, and those given here.
         */
        CreateChildKey: {
            description?: string | null;
            labels?: components["schemas"]["BTreeMap"] | null;
            /** @description Limits it to this sandbox, given by id or name. */
            sandbox?: string | null;
            /** @description The highest of these counts, since it includes the others. */
            scopes?: components["schemas"]["KeyScope"][] | null;
            /**
             * Format: int32
             * @description Seconds until it expires, which may not be after the caller's key does.
             */
            ttl_s?: number | null;
            /**
             * @description Grants it these volumes and no others, by id or name. Add `:ro` to one that it may only read.
             *     With `sandbox` or `labels`, it gets none unless they are given here.
             */
            volumes?: string[] | null;
        };
        /** @description Makes an API key that may do everything in its tenant, and the tenant if that is new. */
        CreateKey: {
            admin?: boolean | null;
            description?: string | null;
            /** @description The caller's, if left out. */
            tenant?: string | null;
            /**
             * Format: int32
             * @description Seconds until it expires. Null means never.
             */
            ttl_s?: number | null;
        };
        /** @description Asks for a URL that opens one port. */
        CreatePortUrl: {
            /**
             * Format: int32
             * @description How long it lasts: an hour if left out, and 30 days at most.
             */
            ttl_s?: number | null;
        };
        /** @description Makes a sandbox from a template or a snapshot. The tenant's defaults fill in what is left out. */
        CreateSandbox: {
            /** @description Whether a request wakes the sandbox when a timer suspended it. At first it does. */
            auto_resume?: boolean | null;
            /**
             * Format: int32
             * @description The longest that a change goes without a checkpoint. Null means none are taken. A
             *     create that leaves it out gets the tenant's default.
             */
            checkpoint_s?: number | null;
            /** Format: int32 */
            disk_mib?: number | null;
            /** @description Boot the source's disk afresh, leaving its memory behind. */
            disk_only?: boolean | null;
            /** @description Laid over the snapshot's, if there is one. */
            env?: {
                [key: string]: string;
            };
            /** @description If its worker falls silent, restore the last checkpoint on another. */
            failover?: boolean | null;
            /**
             * Format: int32
             * @description Keep its history and its last disk for this many seconds after it is deleted. Null
             *     means that a delete drops them.
             */
            history_s?: number | null;
            /**
             * Format: int32
             * @description Suspend after this many idle seconds. Null means never.
             */
            idle_suspend_s?: number | null;
            labels?: {
                [key: string]: string;
            };
            /** Format: int32 */
            memory_mib?: number | null;
            name?: string | null;
            network?: components["schemas"]["Network"] | null;
            on_ttl?: components["schemas"]["OnTtl"] | null;
            /** @description Ports that need no token. */
            public_ports?: number[] | null;
            /**
             * Format: int32
             * @description Delete after this many seconds of suspension. Null means never.
             */
            retain_s?: number | null;
            /** @description Its servers see each request to a port as one for `localhost`, as dev servers require. */
            rewrite_host?: boolean | null;
            /** @description A snapshot's id or name. */
            snapshot?: string | null;
            /** @description `base`, unless this or `snapshot` is given. */
            template?: string | null;
            /**
             * Format: int32
             * @description Make each command a step, and keep this many steps. Null means no timeline.
             */
            timeline?: number | null;
            /**
             * Format: int32
             * @description Seconds from create, resume or this change until `on_ttl` happens. Null means never.
             */
            ttl_s?: number | null;
            /** Format: int32 */
            vcpus?: number | null;
            /** @description Fixed for the sandbox's life. A snapshot passes on none of its sandbox's. */
            volumes?: components["schemas"]["VolumeMount"][];
            /** @description It is placed only on workers that have all these labels. */
            worker_labels?: {
                [key: string]: string;
            };
        };
        /** @description Makes a link that shows one sandbox in the console. */
        CreateShare: {
            description?: string | null;
            scope?: components["schemas"]["KeyScope"] | null;
            /**
             * Format: int32
             * @description Seconds until it expires: 30 days at most. If left out, a day, or less if the caller's key
             *     expires sooner.
             */
            ttl_s?: number | null;
        };
        /** @description Takes a snapshot of a sandbox, which runs on, or keeps the content of another snapshot. */
        CreateSnapshot: {
            labels?: {
                [key: string]: string;
            };
            name?: string | null;
            /**
             * Format: int32
             * @description Delete it after this many seconds.
             */
            ttl_s?: number | null;
        };
        /** @description Makes an empty volume, a copy, or one that stands for a bucket. */
        CreateVolume: {
            bucket?: components["schemas"]["VolumeBucket"] | null;
            /** @description Start as a copy of `VOLUME` or of `VOLUME@VERSION`. Not with `bucket`. */
            from?: string | null;
            name: string;
        };
        /** @description Gives a volume's latest commit a name. */
        CreateVolumeVersion: {
            name: string;
        };
        /** @description Makes a webhook, which is sent the tenant's events from then on. */
        CreateWebhook: {
            description?: string | null;
            /** @description True, if left out. */
            enabled?: boolean | null;
            /** @description The types of event to send, such as `sandbox.failed`. Empty means all. */
            events?: string[];
            /** @description Send only the events of sandboxes that have all these labels. */
            labels?: {
                [key: string]: string;
            };
            secret?: components["schemas"]["SigningSecret"] | null;
            /** @description An HTTP or HTTPS URL, at an address that a sandbox could be allowed to reach. */
            url: string;
        };
        /**
         * @description A header that the gateway sets on HTTPS requests to a host. It grants no access by itself.
         *
         *     Values are stored and shown as written, so put `${secret.NAME}` for whatever is secret.
         */
        Credential: {
            basic?: components["schemas"]["BasicAuth"] | null;
            /** @description Give this and `value`, or else `basic`. */
            header?: string | null;
            /** @description `name` or `*.name`, with an optional `:port`. */
            host: string;
            /** @description Every path, if left out. */
            path_prefix?: string | null;
            value?: string | null;
        };
        /**
         * @description What a tenant's new sandboxes get for the settings that a create leaves out. Null means that
         *     the tenant has no default of its own.
         */
        Defaults: {
            auto_resume?: boolean | null;
            /** Format: int32 */
            history_s?: number | null;
            /** Format: int32 */
            idle_suspend_s?: number | null;
            network?: components["schemas"]["Network"] | null;
            on_ttl?: components["schemas"]["OnTtl"] | null;
            /** Format: int32 */
            retain_s?: number | null;
            /** Format: int32 */
            timeline?: number | null;
            /** Format: int32 */
            ttl_s?: number | null;
        };
        /** @description One attempt to deliver an event. */
        Delivery: {
            at: components["schemas"]["Timestamp"];
            /**
             * Format: int32
             * @description Counts from 1. It starts again when the webhook is updated, or another scheduler leads.
             */
            attempt: number;
            /** Format: int32 */
            duration_ms: number;
            error?: string | null;
            /** @description The event's id. */
            event: string;
            event_type: components["schemas"]["EventType"];
            outcome: components["schemas"]["DeliveryOutcome"];
            sandbox?: string | null;
            /**
             * Format: int32
             * @description The receiver's HTTP status. Null if it gave none.
             */
            status?: number | null;
        };
        /** @description What became of an attempt to deliver an event. One of delivered, failed, abandoned. More may be added. */
        DeliveryOutcome: "delivered" | "failed" | "abandoned" | (string & {});
        /** @description What happened to a path between two disks. One of added, modified, removed. More may be added. */
        DiffChange: "added" | "modified" | "removed" | (string & {});
        /** @description A path that differs between two disks. */
        DiffEntry: {
            after?: components["schemas"]["FileAttributes"] | null;
            before?: components["schemas"]["FileAttributes"] | null;
            change: components["schemas"]["DiffChange"];
            /** @description Empty unless it was modified. */
            changed: components["schemas"]["Aspect"][];
            /** @description What it is on the later disk, or what it was if it was removed. */
            kind: components["schemas"]["EntryKind"];
            /** @description Absolute. Bytes that are not UTF-8 show as U+FFFD. */
            path: string;
            /** @description The exact path, in URL-safe base64. It is present only if the path is not UTF-8. */
            path_base64?: string | null;
            /**
             * Format: int64
             * @description Its size in bytes on that same disk. A directory's is 0.
             */
            size: number;
        };
        /** @description How far a drain has got with a sandbox that is still on the worker. One of queued, moving, stuck. More may be added. */
        DrainState: "queued" | "moving" | "stuck" | (string & {});
        /** @description A file, a folder or a symlink. */
        Entry: {
            group: string;
            kind: components["schemas"]["EntryKind"];
            /** @description Present, and true, if it was read from a disk that may lack its guest's last writes. */
            may_be_behind?: boolean;
            /** @description Its permissions, in octal. */
            mode: string;
            modified_at: components["schemas"]["Timestamp"];
            name: string;
            /** @description A name, or the number where there is none. */
            owner: string;
            /** @description Absolute. Bytes that are not UTF-8 show as U+FFFD. */
            path: string;
            /** @description The exact path, in URL-safe base64. A stored disk gives it if the path is not UTF-8. */
            path_base64?: string | null;
            /** Format: int64 */
            size_bytes: number;
            /** @description What a symlink holds. */
            target?: string | null;
            target_kind?: components["schemas"]["EntryKind"] | null;
        };
        /** @description What an entry is. `other` is a socket, a FIFO or a device. One of file, folder, symlink, other. More may be added. */
        EntryKind: "file" | "folder" | "symlink" | "other" | (string & {});
        /** @description The body of every error response, and the data of an `error` event. */
        ErrorBody: {
            /** @description For programs to match on. New codes may be added. */
            code: string;
            /** @description For people: what failed, and what to do next. */
            message: string;
            /** @description Finds the request in the server's log. */
            request_id: string;
            /** @description Whether the same request may succeed later. */
            retryable: boolean;
        };
        /** @description What happened. An event that is named after a state says that the sandbox entered it. One of sandbox.starting, sandbox.running, sandbox.paused, sandbox.suspending, sandbox.suspended, sandbox.resuming, sandbox.failed, sandbox.deleted, sandbox.unreachable, sandbox.reachable, sandbox.updated, sandbox.snapshotted, sandbox.checkpoints_failing, sandbox.checkpoints_recovered, sandbox.history_expired, snapshot.expired, worker.unreachable, worker.reachable, worker.failed_over, worker.lost, events.dropped. More may be added. */
        EventType: "sandbox.starting" | "sandbox.running" | "sandbox.paused" | "sandbox.suspending" | "sandbox.suspended" | "sandbox.resuming" | "sandbox.failed" | "sandbox.deleted" | "sandbox.unreachable" | "sandbox.reachable" | "sandbox.updated" | "sandbox.snapshotted" | "sandbox.checkpoints_failing" | "sandbox.checkpoints_recovered" | "sandbox.history_expired" | "snapshot.expired" | "worker.unreachable" | "worker.reachable" | "worker.failed_over" | "worker.lost" | "events.dropped" | (string & {});
        /** @description The data of an `exit` event. */
        Exit: {
            /** Format: int32 */
            exit_code?: number | null;
            reason: components["schemas"]["ExitReason"];
            /**
             * Format: int32
             * @description The number of the signal that ended it.
             */
            signal?: number | null;
        };
        /** @description How a command ended. One of exited, signaled, timeout, oom, lost. More may be added. */
        ExitReason: "exited" | "signaled" | "timeout" | "oom" | "lost" | (string & {});
        Fate: {
            outcome: components["schemas"]["FateOutcome"];
            reason?: components["schemas"]["Reason"] | null;
            /** @description Its id. */
            sandbox: string;
            tenant: string;
        };
        /** @description What became of one of a worker's sandboxes. One of moved, stuck, rolled_back, lost. More may be added. */
        FateOutcome: "moved" | "stuck" | "rolled_back" | "lost" | (string & {});
        /** @description Something that could not be read back. */
        Fault: {
            message: string;
            /** @description A snapshot's id, or a description of what else holds the image. */
            subject: string;
        };
        /** @description A path's metadata on one of the two disks. */
        FileAttributes: {
            /** Format: int32 */
            gid: number;
            kind: components["schemas"]["EntryKind"];
            /** @description Its permissions, in octal. */
            mode: string;
            /** Format: int64 */
            size: number;
            /** @description What a symlink holds. */
            target?: string | null;
            /** Format: int32 */
            uid: number;
        };
        /** @description The data of a watch's `change` event. */
        FileChange: {
            is_folder: boolean;
            kind: components["schemas"]["FileChangeKind"];
            /** @description Relative to the watched folder. */
            path: string;
        };
        /** @description What happened to a path. A move is `renamed` at the old one and `created` at the new. `overflow` has no path, and means that changes were missed. One of created, written, metadata, renamed, removed, overflow. More may be added. */
        FileChangeKind: "created" | "written" | "metadata" | "renamed" | "removed" | "overflow" | (string & {});
        /** @description The data of a `gap` event. */
        Gap: {
            /**
             * Format: int64
             * @description Output that was dropped from the log before it was read.
             */
            bytes: number;
        };
        /** @description What a worker's host really has, and how much is in use by anything that runs there. */
        Hardware: {
            /** @description Workers on one machine have the same. It changes when the machine starts again. */
            boot_id: string;
            /**
             * Format: int64
             * @description Since the host booted, summed over its processors.
             */
            cpu_busy_ms: number;
            /**
             * Format: int64
             * @description Likewise. Waiting for a disk counts as idle.
             */
            cpu_idle_ms: number;
            cpu_model: string;
            /** Format: int32 */
            cpus: number;
            /**
             * Format: int64
             * @description Of the filesystem that holds the worker's data directory.
             */
            disk_mib: number;
            /** Format: int64 */
            free_disk_mib: number;
            /**
             * Format: int64
             * @description With what the kernel would give back from its caches.
             */
            free_memory_mib: number;
            /** Format: int64 */
            memory_mib: number;
        };
        /** @description A rule with several ports, or with a choice of how TLS is treated. */
        HostRule: {
            host: string;
            /** @description For a name in `allow`, 80 and 443 if left out. */
            ports?: number[];
            tls?: components["schemas"]["TlsMode"] | null;
        };
        /** @description An API key, without its secret. */
        Key: {
            /** @description Whether it may use `/v1/cluster`, and change pools. */
            admin: boolean;
            created_at: components["schemas"]["Timestamp"];
            description: string;
            expires_at?: components["schemas"]["Timestamp"] | null;
            /** @description Names it in audit records. It gives nothing of the secret away. */
            id: string;
            /** @description It reaches only the sandboxes that have all of these. */
            labels: components["schemas"]["BTreeMap"];
            /** @description The id of the key that made it, and with which it ends. Null if an operator made it. */
            parent?: string | null;
            /** @description The id of the only sandbox that it reaches. */
            sandbox?: string | null;
            /** @description Every scope that it has, in order. */
            scopes: components["schemas"]["KeyScope"][];
            /** @description Whether it is a share link's key, which can neither make keys nor revoke itself. */
            share: boolean;
            tenant: string;
            /**
             * @description The ids of the volumes that it reaches, with `:ro` after each that it may only read. Null if
             *     it reaches all.
             */
            volumes?: string[] | null;
        };
        /** @description What a key may do. Each scope includes those before it. One of read, use, manage. More may be added. */
        KeyScope: "read" | "use" | "manage" | (string & {});
        /** @description Something that happened to a sandbox, a snapshot or a worker. */
        LifecycleEvent: {
            at: components["schemas"]["Timestamp"];
            /** @description Opaque, and unique in the cluster. Send it as `cursor` to list from here. */
            id: string;
            previous_state?: components["schemas"]["SandboxState"] | null;
            reason?: components["schemas"]["Reason"] | null;
            sandbox?: components["schemas"]["Sandbox"] | null;
            /** @description The id of the snapshot that was taken, or that expired. */
            snapshot?: string | null;
            /** @description Null for a worker's event. */
            tenant?: string | null;
            type: components["schemas"]["EventType"];
            /** @description The worker that the event is about, or that the sandbox is on or has just left. */
            worker?: string | null;
        };
        /** @description The sandboxes and snapshots that are related to one: its ancestors, and all their descendants. */
        Lineage: {
            /** @description The one that was asked for, and then the others, the nearest first. */
            items: components["schemas"]["LineageNode"][];
            /** @description Whether the search stopped at its limit of 5,000 records. */
            truncated: boolean;
        };
        /** @description A sandbox or a snapshot in a lineage. */
        LineageNode: {
            created_at: components["schemas"]["Timestamp"];
            id: string;
            kind?: components["schemas"]["SnapshotKind"] | null;
            name?: string | null;
            /** @description The snapshot that it descends from, which the list may lack. */
            parent?: string | null;
            /** @description The id of the sandbox that a snapshot was taken of, or a sandbox's own. */
            sandbox: string;
            state?: components["schemas"]["SandboxState"] | null;
            step?: components["schemas"]["Step"] | null;
            type: components["schemas"]["LineageNodeType"];
        };
        /** @description What a node of a lineage is. One of sandbox, snapshot. More may be added. */
        LineageNodeType: "sandbox" | "snapshot" | (string & {});
        /** @description Makes a folder, and those above it. One that is there already is no error. */
        MakeFolder: {
            path: string;
            /** @description The guest user. Relative paths start in its home directory, and it owns new files. */
            user?: string | null;
        };
        /** @description The most that any one of a tenant's sandboxes may have. Null means no maximum. */
        Maxima: {
            /** Format: int32 */
            disk_mib?: number | null;
            /** Format: int32 */
            history_s?: number | null;
            /** Format: int32 */
            memory_mib?: number | null;
            /**
             * Format: int32
             * @description A sandbox that would have no `retain_s` gets this one.
             */
            retain_s?: number | null;
            /**
             * Format: int32
             * @description A sandbox that would have no `ttl_s` gets this one.
             */
            ttl_s?: number | null;
            /** Format: int32 */
            vcpus?: number | null;
        };
        /** @description A scheduler in the Raft group. */
        Member: {
            /**
             * Format: int64
             * @description How many entries its log lacks.
             */
            behind: number;
            endpoint: string;
            leader: boolean;
            /** @description Empty when there is no leader to ask. */
            name: string;
            /** @description Whether it has answered the leader lately; or the gateway, when there is no leader. */
            reachable: boolean;
            /** @description False while it catches up. */
            voter: boolean;
        };
        /** @description What the host measured of a sandbox at one moment. The guest cannot falsify it. */
        MetricSample: {
            at: components["schemas"]["Timestamp"];
            /**
             * Format: int64
             * @description Since the sandbox was made. It includes the time that the host spent on its devices.
             */
            cpu_ms: number;
            /**
             * Format: double
             * @description Of all vCPUs together, since the sample before: 0 to 100.
             */
            cpu_percent: number;
            /** Format: int64 */
            disk_bytes: number;
            /**
             * Format: int64
             * @description The data in its last snapshot, plus what it has written since.
             */
            disk_used_bytes: number;
            /** Format: int64 */
            memory_bytes: number;
            /**
             * Format: int64
             * @description What it maps from its snapshot, and may share with other sandboxes.
             */
            memory_shared_bytes: number;
            /**
             * Format: int64
             * @description The host's memory that is this sandbox's alone, its guest's caches included.
             */
            memory_used_bytes: number;
            /** Format: int64 */
            received_bytes: number;
            /**
             * Format: int64
             * @description Its outbound traffic since it was made, with packet headers. Requests to its API and ports
             *     do not count.
             */
            sent_bytes: number;
            /** Format: int32 */
            vcpus: number;
        };
        /**
         * @description A running sandbox's are as the guest itself counts. Its root can falsify them, so they are no
         *     basis for a bill. In any other state they are the last sample that the host took.
         */
        Metrics: {
            /**
             * Format: int64
             * @description Summed over the vCPUs, since the guest booted.
             */
            cpu_ms: number;
            /**
             * Format: double
             * @description Of all vCPUs together, over the last 200 ms: 0 to 100.
             */
            cpu_percent: number;
            /** Format: int64 */
            disk_bytes: number;
            /** Format: int64 */
            disk_used_bytes: number;
            /**
             * Format: int64
             * @description The sandbox's size, less what its kernel keeps.
             */
            memory_bytes: number;
            /** Format: int64 */
            memory_cache_bytes: number;
            /**
             * Format: int64
             * @description What cannot be freed for a new program.
             */
            memory_used_bytes: number;
            sampled_at?: components["schemas"]["Timestamp"] | null;
            /** Format: int32 */
            vcpus: number;
        };
        /** @description A volume in a sandbox. */
        MountedVolume: {
            name?: string | null;
            on_branch: components["schemas"]["OnBranch"];
            path: string;
            read_only: boolean;
            /** @description The version that the mount is pinned to. */
            version?: string | null;
            /** @description The volume's id. */
            volume: string;
        };
        /** @description Gives a file or folder a new path on the same filesystem, in one step. */
        MoveFile: {
            /** @description The whole new path, not a folder to move into. The folders above it are made. */
            destination: string;
            /** @description Replaces a file, or an empty folder, that is in the way. */
            overwrite?: boolean | null;
            source: string;
            /** @description The guest user. Relative paths start in its home directory, and it owns new directories. */
            user?: string | null;
        };
        /** @description A sandbox's outbound policy. `deny` wins, and the default allows nothing. */
        Network: {
            allow?: components["schemas"]["Rule"][];
            /** @description The names and ports that UDP may go to, as in `time.example.com:123`. */
            allow_udp?: components["schemas"]["Rule"][];
            credentials?: components["schemas"]["Credential"][];
            deny?: components["schemas"]["Rule"][];
        };
        /** @description The outcome of a lookup or connection. One of allowed, refused, failed. More may be added. */
        NetworkOutcome: "allowed" | "refused" | "failed" | (string & {});
        /** @description Something that a sandbox reached or was refused. Repeats are counted in one record. */
        NetworkRecord: {
            /** Format: int64 */
            count: number;
            /** @description The rule that allowed it, or why it was refused or failed. */
            detail: string;
            first_at: components["schemas"]["Timestamp"];
            /** @description A name or an address. */
            host: string;
            last_at: components["schemas"]["Timestamp"];
            outcome: components["schemas"]["NetworkOutcome"];
            /**
             * Format: int32
             * @description Null for a lookup.
             */
            port?: number | null;
            /** @description `dns`, `udp`, `tcp`, `tls` (not terminated), `http` or `https`. */
            protocol: string;
        };
        /** @description A key that was just made. */
        NewKey: components["schemas"]["Key"] & {
            /** @description What to send as the bearer token. It is never shown again. */
            secret: string;
        };
        /** @description A share link that was just made. Revoke its key to end it. */
        NewShare: components["schemas"]["Key"] & {
            /** @description The link is `/console/sandboxes/SANDBOX#code=CODE`. The code is never shown again. */
            code: string;
        };
        /** @description A webhook that was just made. */
        NewWebhook: components["schemas"]["Webhook"] & {
            /** @description No other route gives it back. */
            secret: components["schemas"]["SigningSecret"];
        };
        /** @description What a branch's copies mount: the same volume, or each a copy of its own. One of share, copy. More may be added. */
        OnBranch: "share" | "copy" | (string & {});
        /**
         * @description What happens at the end of `ttl_s`. At first it is `delete`.
         * @enum {string}
         */
        OnTtl: "delete" | "suspend";
        /** @description The data of a `stdout` or `stderr` event. */
        Output: {
            text: string;
        } | {
            base64: string;
        };
        /** @description VMs of one template and size, restored ahead of need. Each serves one sandbox, ever. */
        Pool: {
            /** Format: int32 */
            disk_mib: number;
            /**
             * Format: int32
             * @description The most to keep, if the pool follows demand.
             */
            max_target?: number | null;
            /** Format: int32 */
            memory_mib: number;
            /**
             * Format: int32
             * @description How many wait now.
             */
            ready: number;
            /**
             * Format: int32
             * @description The fewest to keep, across the fleet.
             */
            target: number;
            template: string;
            /** @description Whose template it is. A built-in one is everyone's. */
            tenant?: string | null;
            /** Format: int32 */
            vcpus: number;
            /**
             * Format: int32
             * @description How many demand calls for now, if the pool follows it.
             */
            wanted?: number | null;
        };
        /** @description Opens one port of one sandbox to whoever has it. */
        PortUrl: {
            /** @description It ends sooner if its API key, or the sandbox's tokens, are revoked. */
            expires_at: components["schemas"]["Timestamp"];
            /** @description For programs to send as `Coppice-Port-Token`. */
            token: string;
            /** @description It holds the token, which a browser then keeps as a cookie. */
            url: string;
        };
        /** @description A script for `/bin/sh`, or a program and its arguments. */
        Program: string | string[];
        /** @description What a tenant may hold and do. Null means no limit. */
        Quota: {
            /**
             * Format: int64
             * @description Of the sandboxes that have a worker.
             */
            memory_mib?: number | null;
            /**
             * Format: int32
             * @description Counted by each gateway for itself.
             */
            requests_per_second?: number | null;
            /**
             * Format: int64
             * @description In any state but deleted.
             */
            sandboxes?: number | null;
            /**
             * Format: int64
             * @description Those that users took.
             */
            snapshots?: number | null;
            /**
             * Format: int64
             * @description Of the sandboxes that have a worker.
             */
            vcpus?: number | null;
            /**
             * Format: int64
             * @description The size of its volumes' files, plus 512 bytes for each name. Versions do not count.
             */
            volume_bytes?: number | null;
        };
        /** @description When a template's start command counts as warm. All that is given must hold. */
        Readiness: {
            command?: components["schemas"]["Program"] | null;
            /**
             * Format: int32
             * @description It must take a TCP connection.
             */
            port?: number | null;
            /**
             * Format: int32
             * @description Left out, 120.
             */
            timeout_s?: number | null;
        };
        /** @description Why a sandbox is in its state, or why something failed. */
        Reason: {
            /** @description For programs to match on, such as `shutdown`, `memory_pressure` or `out_of_memory`. */
            code: string;
            message: string;
        };
        /** @description The loss of a sandbox's VM. The work between `saved_at` and the loss is gone. */
        Recovery: {
            at: components["schemas"]["Timestamp"];
            reason: components["schemas"]["Reason"];
            /** @description When the state that it went back to was saved, or the sandbox was made if that was later. */
            saved_at: components["schemas"]["Timestamp"];
        };
        Registry: {
            /** @default null */
            password?: string | null;
            /**
             * @description Speak to it without TLS.
             * @default false
             */
            plain_http?: boolean;
            /** @default null */
            username?: string | null;
        };
        Resources: {
            /** Format: int64 */
            disk_mib: number;
            /** Format: int64 */
            memory_mib: number;
            /** Format: int64 */
            vcpus: number;
        };
        /** @description Continues a paused or suspended sandbox. */
        ResumeSandbox: {
            /** Format: int32 */
            disk_mib?: number | null;
            /** @description Boot its disk afresh. This revives a failed sandbox, and only this lets sizes change. */
            disk_only?: boolean | null;
            /** Format: int32 */
            memory_mib?: number | null;
            /** Format: int32 */
            vcpus?: number | null;
        };
        /** @description A node whose calls every other node refuses, until it joins again with a newer token. */
        Revocation: {
            name: string;
            /** @description The join tokens made until this time are void, with every certificate that came from one. */
            revoked_at: components["schemas"]["Timestamp"];
            /** @description `worker` or `gateway`. */
            role: string;
        };
        /** @description Revokes a node's certificates, and the join tokens that have been made for it so far. */
        RevokeNode: {
            /** @description As in its certificate. */
            name: string;
            /** @description `worker` or `gateway`. */
            role: string;
        };
        /** @description Puts a sandbox back to a snapshot. */
        RollbackSandbox: {
            /** @description A snapshot's id or name. */
            snapshot: string;
        };
        /** @description Puts a volume back to one of its versions. */
        RollbackVolume: {
            /** @description The version's name. */
            version: string;
        };
        /** @description An entry of `allow`, `allow_udp` or `deny`. */
        Rule: string | components["schemas"]["HostRule"];
        /** @description Starts a command. Give `command` or `argv`. */
        RunCommand: {
            /** @description A program and its arguments, run with no shell. */
            argv?: string[] | null;
            /** @description A script for bash, or for sh where there is no bash. */
            command?: string | null;
            /** @description The user's home, if left out. */
            cwd?: string | null;
            /** @description Laid over the sandbox's. */
            env?: {
                [key: string]: string;
            };
            /** @description Whether the sandbox counts as busy while it runs. True, if left out. */
            keep_awake?: boolean | null;
            pty?: components["schemas"]["TerminalSize"] | null;
            /** @description The start of its standard input. */
            stdin?: string | null;
            /** @description Keep standard input open for later writes. */
            stdin_open?: boolean | null;
            /**
             * Format: int32
             * @description Kill it and its children after this many seconds of the sandbox's running time.
             */
            timeout_s?: number | null;
            /** @description A name, a uid, or either with `:group`. Root, if left out. */
            user?: string | null;
            /**
             * Format: int32
             * @description Answer with its output, once it ends or this many seconds pass.
             */
            wait_s?: number | null;
        };
        /** @description A Linux microVM. */
        Sandbox: {
            /** @description No port needs one, as E2B's routes have it by default. Setting `public_ports` ends that. */
            all_ports_public?: boolean;
            auto_resume: boolean;
            checkpoint_error?: components["schemas"]["Reason"] | null;
            /** Format: int32 */
            checkpoint_s?: number | null;
            created_at: components["schemas"]["Timestamp"];
            /** @description The id of the API key that made it. Null if an earlier release did. */
            created_by?: string | null;
            /** Format: int32 */
            disk_mib: number;
            /** @description What every command's environment starts from. */
            env: {
                [key: string]: string;
            };
            expires_at?: components["schemas"]["Timestamp"] | null;
            failover?: boolean;
            /**
             * Format: int32
             * @description Rises when the sandbox's history is replaced, as by a rollback or a disk-only resume.
             */
            generation: number;
            /**
             * Format: int32
             * @description How long its history and its last disk are kept after it is deleted.
             */
            history_s?: number | null;
            history_until?: components["schemas"]["Timestamp"] | null;
            id: string;
            idle_since?: components["schemas"]["Timestamp"] | null;
            /** Format: int32 */
            idle_suspend_s?: number | null;
            labels: {
                [key: string]: string;
            };
            last_checkpoint_at?: components["schemas"]["Timestamp"] | null;
            last_recovery?: components["schemas"]["Recovery"] | null;
            last_undo?: components["schemas"]["Undo"] | null;
            /** Format: int32 */
            memory_mib: number;
            /** @description Unique in its tenant. It works wherever the id does. */
            name?: string | null;
            network?: components["schemas"]["Network"];
            on_ttl: components["schemas"]["OnTtl"];
            /** @description The snapshot that it descends from. */
            parent_snapshot?: string | null;
            /** @description Ports that need no token. */
            public_ports?: number[];
            reason?: components["schemas"]["Reason"] | null;
            /** Format: int32 */
            retain_s?: number | null;
            retained_until?: components["schemas"]["Timestamp"] | null;
            /** @description Its servers see each request to a port as one for `localhost`, as dev servers require. */
            rewrite_host?: boolean;
            state: components["schemas"]["SandboxState"];
            template: string;
            /** @description The version of that template. A built-in one has none. */
            template_build?: string | null;
            /**
             * Format: int32
             * @description How many steps it keeps. Null if it has no timeline.
             */
            timeline?: number | null;
            /** Format: int32 */
            ttl_s?: number | null;
            /** Format: int32 */
            vcpus: number;
            /** @description `firecracker` or `qemu`. */
            vmm?: string | null;
            volumes?: components["schemas"]["MountedVolume"][];
            worker?: string | null;
            /** @description It is placed only on workers that have all these labels. */
            worker_labels?: {
                [key: string]: string;
            };
        };
        /** @description Where a sandbox is in its life. One of starting, running, paused, suspending, suspended, resuming, failed, unreachable, deleted. More may be added. */
        SandboxState: "starting" | "running" | "paused" | "suspending" | "suspended" | "resuming" | "failed" | "unreachable" | "deleted" | (string & {});
        /** @description A secret, without its value. */
        Secret: {
            created_at: components["schemas"]["Timestamp"];
            /** @description The only hosts that it may go to. */
            hosts: string[];
            name: string;
            updated_at: components["schemas"]["Timestamp"];
        };
        /** @description Sends a signal to a command. */
        SendSignal: {
            signal: components["schemas"]["Signal"];
        };
        /** @description Replaces all of a tenant's defaults. One that is null or left out is removed. */
        SetDefaults: {
            auto_resume?: boolean | null;
            /** Format: int32 */
            history_s?: number | null;
            /** Format: int32 */
            idle_suspend_s?: number | null;
            network?: components["schemas"]["Network"] | null;
            on_ttl?: components["schemas"]["OnTtl"] | null;
            /** Format: int32 */
            retain_s?: number | null;
            /** Format: int32 */
            timeline?: number | null;
            /** Format: int32 */
            ttl_s?: number | null;
        };
        /** @description Replaces all of a tenant's maxima. One that is null or left out is lifted. */
        SetMaxima: {
            /** Format: int32 */
            disk_mib?: number | null;
            /** Format: int32 */
            history_s?: number | null;
            /** Format: int32 */
            memory_mib?: number | null;
            /**
             * Format: int32
             * @description A sandbox that would have no `retain_s` gets this one.
             */
            retain_s?: number | null;
            /**
             * Format: int32
             * @description A sandbox that would have no `ttl_s` gets this one.
             */
            ttl_s?: number | null;
            /** Format: int32 */
            vcpus?: number | null;
        };
        /** @description Makes a template's pool of one size, or changes its target. A size left out is the template's. */
        SetPool: {
            /** Format: int32 */
            disk_mib?: number | null;
            /**
             * Format: int32
             * @description Lets the pool grow with demand from `target` up to this. Left out, it stays at `target`.
             */
            max_target?: number | null;
            /** Format: int32 */
            memory_mib?: number | null;
            /**
             * Format: int32
             * @description Zero removes the pool.
             */
            target: number;
            /** @description Whose template it is, if not yours. */
            tenant?: string | null;
            /** Format: int32 */
            vcpus?: number | null;
        };
        /**
         * @description Makes a tenant, or replaces its quota and `checkpoint_s`. A limit that is null is lifted, and
         *     so is one that is left out, except `volume_bytes`.
         */
        SetQuota: {
            /**
             * Format: int32
             * @description For its new sandboxes that give none. Null means never, and left out the cluster's default.
             */
            checkpoint_s?: number | null;
            /**
             * Format: int64
             * @description Of the sandboxes that have a worker.
             */
            memory_mib?: number | null;
            /**
             * Format: int32
             * @description Counted by each gateway for itself.
             */
            requests_per_second?: number | null;
            /**
             * Format: int64
             * @description In any state but deleted.
             */
            sandboxes?: number | null;
            /**
             * Format: int64
             * @description Those that users took.
             */
            snapshots?: number | null;
            /**
             * Format: int64
             * @description Of the sandboxes that have a worker.
             */
            vcpus?: number | null;
            /**
             * Format: int64
             * @description The size of its volumes' files, plus 512 bytes for each name. Versions do not count.
             */
            volume_bytes?: number | null;
        };
        /** @description Makes a secret, or replaces it. */
        SetSecret: {
            /** @description The only hosts that it may go to: `name`, `*.name`, or `*` for any. */
            hosts: string[];
            /** @description One line. No route ever gives it back. */
            value: string;
        };
        /** @description Makes a tag, or moves it. */
        SetTag: {
            /** @description The id of one of the template's ready builds, or another of its tags. */
            target: string;
        };
        /** @description Exchanges a code for the API key that it stands for. */
        SignIn: {
            /** @description A sign-in code, or a share link's. */
            code: string;
        };
        /** @description Stands for the caller's API key, once and for a short time. */
        SignInCode: {
            code: string;
            expires_at: components["schemas"]["Timestamp"];
        };
        /** @description A Linux signal's number, or its name with or without `SIG`. */
        Signal: number | string;
        /** @description A secret that signs deliveries: `whsec_`, and 24 to 64 bytes in base64. */
        SigningSecret: string;
        /** @description A sandbox's memory, devices and disk at one moment. */
        Snapshot: {
            /**
             * Format: int64
             * @description Memory and disk that changed since the snapshot before.
             */
            changed_bytes: number;
            /** @description Its memory restores only on workers of this class. Null when it holds a disk alone. */
            class?: string | null;
            created_at: components["schemas"]["Timestamp"];
            /** Format: int32 */
            disk_mib: number;
            /** @description Whether the guest flushed its filesystems first. */
            disk_synced: boolean;
            expires_at?: components["schemas"]["Timestamp"] | null;
            id: string;
            kind: components["schemas"]["SnapshotKind"];
            labels: {
                [key: string]: string;
            };
            /** Format: int32 */
            memory_mib: number;
            /** @description Unique in its tenant. It works wherever the id does. */
            name?: string | null;
            /** @description Its nearest ancestor that still exists. */
            parent?: string | null;
            /** @description The id of the sandbox that it was taken of. */
            sandbox: string;
            template: string;
            /** @description The version of that template. A built-in one has none. */
            template_build?: string | null;
            /**
             * Format: int64
             * @description What it added to the store.
             */
            uploaded_bytes: number;
            /** Format: int32 */
            vcpus: number;
        };
        /** @description Why a snapshot was taken, which decides how long it lives. One of user, branch, suspend, checkpoint, step. More may be added. */
        SnapshotKind: "user" | "branch" | "suspend" | "checkpoint" | "step" | (string & {});
        /** @description One command of a sandbox that has a timeline. */
        Step: {
            /** @description When the command ended, or when it started if it still runs. */
            at: components["schemas"]["Timestamp"];
            /** @description The snapshot of the machine before the command. Null until it is saved. */
            before?: string | null;
            /** @description The command's id. */
            command: string;
            /** Format: int32 */
            exit_code?: number | null;
            /**
             * Format: int32
             * @description How many paths other than directories differ between `before` and `snapshot`, up to 10,000.
             *     Null unless the request asked for it and it could be counted.
             */
            files_changed?: number | null;
            /**
             * Format: int64
             * @description Rises in the order in which the commands began, with gaps. A saved step's is never used again.
             */
            number: number;
            reason?: components["schemas"]["ExitReason"] | null;
            /**
             * Format: int32
             * @description The number of the signal that ended the command.
             */
            signal?: number | null;
            /** @description The snapshot of the machine after the command. Null until it is saved. */
            snapshot?: string | null;
            started_at: components["schemas"]["Timestamp"];
            state: components["schemas"]["StepState"];
            /** @description The command line, cut to 1 KiB. */
            text: string;
            /** @description The sandbox as it was just before the last undo that began with this step. */
            undo_snapshot?: string | null;
            /** @description Whether an undo or a rollback went back to before it. Its snapshots are still kept. */
            undone: boolean;
        };
        /** @description Whether a step's snapshots are durable. One of running, saving, saved, unsaved. More may be added. */
        StepState: "running" | "saving" | "saved" | "unsaved" | (string & {});
        /** @description What a tenant has in the store. */
        StoredBytes: {
            measured_at: components["schemas"]["Timestamp"];
            /**
             * Format: int64
             * @description After compression. Data that several snapshots share counts once.
             */
            stored_bytes: number;
            tenant: string;
        };
        /** @description What sandboxes start from. */
        Template: {
            /** @description Whether a version of it is in the store. A built-in one is built by its first create. */
            built: boolean;
            /** @description Every tenant has it, and none can change it. */
            built_in?: boolean;
            /** Format: int32 */
            disk_mib: number;
            /** Format: int32 */
            memory_mib: number;
            name: string;
            /** @description What a build or a first boot is doing now. */
            progress?: string | null;
            /** @description The build that each of its tags leads to. */
            tags?: components["schemas"]["BTreeMap"];
            /**
             * Format: int32
             * @description This and the other two sizes are those of a sandbox that asks for none.
             */
            vcpus: number;
        };
        /** @description An owner of sandboxes, snapshots and secrets. It can neither see nor name another's. */
        Tenant: {
            /**
             * Format: int32
             * @description For its new sandboxes that give none. Null means never, and absent the cluster's default.
             */
            checkpoint_s?: number | null;
            defaults?: components["schemas"]["Defaults"];
            maxima?: components["schemas"]["Maxima"];
            name: string;
            quota: components["schemas"]["Quota"];
            usage: components["schemas"]["Usage"];
        };
        /** @description A terminal's size, in characters. */
        TerminalSize: {
            /** Format: int32 */
            cols: number;
            /** Format: int32 */
            rows: number;
        };
        /**
         * Format: date-time
         * @description A time in RFC 3339, in UTC.
         */
        Timestamp: string;
        /** @description Whether the gateway ends TLS to check each request, or checks only the name in the hello. One of inspect, passthrough. More may be added. */
        TlsMode: "inspect" | "passthrough" | (string & {});
        /** @description An undo that took place. */
        Undo: {
            at: components["schemas"]["Timestamp"];
            /** @description The sandbox as it was just before the undo. A rollback to this reverses the undo. */
            snapshot: string;
            /** Format: int32 */
            steps: number;
        };
        /** @description Puts a sandbox back to how it was before its last commands, memory and processes included. */
        UndoSteps: {
            /**
             * Format: int32
             * @description How many steps to take back, not counting those already undone. One, if left out.
             */
            steps?: number | null;
        };
        /** @description A JSON merge patch: what is left out stays as it is, and null takes a value away. */
        UpdateSandbox: {
            /** @description Whether a request wakes the sandbox when a timer suspended it. At first it does. */
            auto_resume?: boolean | null;
            /**
             * Format: int32
             * @description The longest that a change goes without a checkpoint. Null means none are taken. A
             *     create that leaves it out gets the tenant's default.
             */
            checkpoint_s?: number | null;
            /** @description Applies to the commands that start afterwards. */
            env?: {
                [key: string]: string | null;
            } | null;
            /** @description If its worker falls silent, restore the last checkpoint on another. */
            failover?: boolean | null;
            /**
             * Format: int32
             * @description Keep its history and its last disk for this many seconds after it is deleted. Null
             *     means that a delete drops them.
             */
            history_s?: number | null;
            /**
             * Format: int32
             * @description Suspend after this many idle seconds. Null means never.
             */
            idle_suspend_s?: number | null;
            labels?: {
                [key: string]: string | null;
            } | null;
            name?: string | null;
            on_ttl?: components["schemas"]["OnTtl"] | null;
            /** @description In place of those that it has. */
            public_ports?: number[] | null;
            /**
             * Format: int32
             * @description Delete after this many seconds of suspension. Null means never.
             */
            retain_s?: number | null;
            /** @description Its servers see each request to a port as one for `localhost`, as dev servers require. */
            rewrite_host?: boolean | null;
            /**
             * Format: int32
             * @description Make each command a step, and keep this many steps. Null means no timeline.
             */
            timeline?: number | null;
            /**
             * Format: int32
             * @description Seconds from create, resume or this change until `on_ttl` happens. Null means never.
             */
            ttl_s?: number | null;
        };
        /** @description Replaces each field that is given. The others stay as they are. */
        UpdateWebhook: {
            description?: string | null;
            /** @description A webhook that is enabled again is sent only the events from then on. */
            enabled?: boolean | null;
            events?: string[] | null;
            labels?: {
                [key: string]: string;
            } | null;
            secret?: components["schemas"]["SigningSecret"] | null;
            url?: string | null;
        };
        /** @description What counts against a quota now. */
        Usage: {
            /** Format: int64 */
            memory_mib: number;
            /** Format: int64 */
            sandboxes: number;
            /** Format: int64 */
            snapshots: number;
            /** Format: int64 */
            vcpus: number;
            /** Format: int64 */
            volume_bytes?: number;
        };
        /** @description What one group of a tenant's sandboxes used. */
        UsageItem: {
            /**
             * Format: double
             * @description The CPU time that the VMs took, as their hosts measured it.
             */
            cpu_used_s: number;
            /**
             * Format: int64
             * @description What the guests sent on their network interfaces, with packet headers.
             */
            egress_bytes: number;
            /**
             * @description A day, an hour, a key's id, a template, a sandbox's id, the tenant or a label's value. It is
             *     null for the sandboxes that have no such key or label.
             */
            group?: string | null;
            /**
             * Format: double
             * @description The same for memory.
             */
            memory_mib_s: number;
            tenant: string;
            /**
             * Format: int64
             * @description What their snapshots, checkpoints and steps wrote to the store.
             */
            uploaded_bytes: number;
            /**
             * Format: double
             * @description The vCPUs that were reserved, times the seconds for which they were. It is exact to the
             *     millisecond.
             */
            vcpu_s: number;
        };
        /** @description What was used in a range of time. */
        UsageReport: {
            from: components["schemas"]["Timestamp"];
            /** @description By tenant, and then by group. A group that used nothing is left out. */
            items: components["schemas"]["UsageItem"][];
            /** @description Send it as `cursor` for the next page, with this page's `from` and `to`. Null on the last. */
            next_cursor?: string | null;
            /**
             * @description What each tenant stores now, whatever the range. It is empty until the first round of
             *     collection, and on every page but the first.
             */
            stored: components["schemas"]["StoredBytes"][];
            /** @description The first moment that is left out. */
            to: components["schemas"]["Timestamp"];
        };
        /** @description The result of reading every live snapshot back from the store. */
        Verification: {
            /** @description Empty when all are whole. */
            faults: components["schemas"]["Fault"][];
            /**
             * Format: int64
             * @description How many were read.
             */
            snapshots: number;
        };
        /** @description Files that any number of sandboxes can mount, and that outlive them. */
        Volume: {
            bucket?: components["schemas"]["BucketInfo"] | null;
            /** @description The id of the volume that it was copied from, which may since have been deleted. */
            copied_from?: string | null;
            created_at: components["schemas"]["Timestamp"];
            /** @description The id of the API key that made it. */
            created_by?: string | null;
            /**
             * Format: int64
             * @description How many names it holds.
             */
            entries: number;
            id: string;
            /** @description The id of the sandbox that a branch made it for. */
            made_for?: string | null;
            modified_at: components["schemas"]["Timestamp"];
            /** @description The ids of up to 100 sandboxes that mount it. Only a get has this, and only if there are any. */
            mounted_by?: string[];
            /** @description Unique in its tenant. It works wherever the id does. A branch's copy has none. */
            name?: string | null;
            /**
             * Format: int64
             * @description The size of its files, as of its latest commit. It is 0 for a bucket, as `entries` is.
             */
            size_bytes: number;
        };
        /** @description A prefix of your own S3 bucket, to be used as a volume. */
        VolumeBucket: {
            /** @description The server's URL. By default it is Amazon's for the region. */
            endpoint?: string | null;
            region?: string | null;
            /** @description The name of the secret that holds its keys. Without one, requests are not signed. */
            secret?: string | null;
            /** @description `s3://BUCKET`, or `s3://BUCKET/PREFIX`. */
            url: string;
            /** @description Put the bucket's name in front of the endpoint's host, and not in its path. */
            virtual_hosted?: boolean;
        };
        /** @description Mounts a volume in a new sandbox. */
        VolumeMount: {
            on_branch?: components["schemas"]["OnBranch"] | null;
            /** @description An absolute path in the sandbox. */
            path: string;
            read_only?: boolean | null;
            /** @description Its id or name. `VOLUME@VERSION` pins a version, and makes the mount read-only. */
            volume: string;
        };
        /** @description A volume's content at one moment, which `VOLUME@NAME` refers to. */
        VolumeVersion: {
            created_at: components["schemas"]["Timestamp"];
            /** Format: int64 */
            entries: number;
            name: string;
            /** Format: int64 */
            size_bytes: number;
            /** @description The volume's id. */
            volume: string;
        };
        /** @description A webhook, without its secret. */
        Webhook: {
            created_at: components["schemas"]["Timestamp"];
            /** @description The id of the API key that made it. The webhook outlives that key. */
            created_by?: string | null;
            description: string;
            enabled: boolean;
            /** @description The types of event that it is sent. Empty means all. */
            events: string[];
            format: components["schemas"]["WebhookFormat"];
            id: string;
            labels: {
                [key: string]: string;
            };
            /** @description Why the last attempt to deliver that event failed. */
            last_error?: string | null;
            pending_since?: components["schemas"]["Timestamp"] | null;
            url: string;
        };
        /** @description The form of a webhook's bodies and signatures, and of the names in its `events`. One of standard, e2b. More may be added. */
        WebhookFormat: "standard" | "e2b" | (string & {});
        /** @description A machine that runs sandboxes. */
        Worker: {
            /** @description With its overcommit included. Zero vCPUs means no limit. */
            capacity: components["schemas"]["Resources"];
            /** @description Memory restores only on a worker of the same class. */
            class?: string | null;
            endpoint: string;
            hardware?: components["schemas"]["Hardware"] | null;
            labels: {
                [key: string]: string;
            };
            name: string;
            /**
             * Format: int64
             * @description VMs that wait in warm pools.
             */
            pooled: number;
            /** @description Coppice's version. */
            release: string;
            reserved: components["schemas"]["Resources"];
            /** Format: int64 */
            sandboxes: number;
            state: components["schemas"]["WorkerState"];
            /** @description `firecracker` or `qemu`. */
            vmm?: string | null;
        };
        /** @description A worker, and what a change to it did to its sandboxes, or would do. */
        WorkerChange: {
            sandboxes: components["schemas"]["Fate"][];
            worker: components["schemas"]["Worker"];
        };
        /** @description A sandbox on a worker, of whichever tenant. */
        WorkerSandbox: {
            drain?: components["schemas"]["DrainState"] | null;
            id: string;
            /** Format: int32 */
            memory_mib: number;
            /** @description Null for another tenant's. */
            name?: string | null;
            reason?: components["schemas"]["Reason"] | null;
            state: components["schemas"]["SandboxState"];
            /** @description The worker that it is moving to. */
            target?: string | null;
            tenant: string;
            /** Format: int32 */
            vcpus: number;
        };
        /** @description Whether a worker takes sandboxes. One of ready, cordoned, draining, unreachable, lost. More may be added. */
        WorkerState: "ready" | "cordoned" | "draining" | "unreachable" | "lost" | (string & {});
        ListClusterEventsQuery: {
            /** @description Only this tenant's. */
            tenant?: string;
            /** @description Only from this time on. */
            from?: components["schemas"]["Timestamp"];
            /** @description Only before this time. */
            to?: components["schemas"]["Timestamp"];
            /** @description Only those of any of these types. */
            type?: string[];
            /** @description Only those of the sandbox with this id. */
            sandbox?: string;
            /** @description Only those that have all of these labels. */
            labels?: {
                [key: string]: string;
            };
            /** @description Only this worker's, and its sandboxes'. */
            worker?: string;
            /** @description Reverses the order. */
            newest_first?: boolean;
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ListKeysQuery: {
            /** @description A tenant's name. */
            tenant?: string;
        };
        FollowChangesQuery: {
            /** @description Only those that have all of these labels. */
            labels?: {
                [key: string]: string;
            };
        };
        ListEventsQuery: {
            /** @description Only from this time on. */
            from?: components["schemas"]["Timestamp"];
            /** @description Only before this time. */
            to?: components["schemas"]["Timestamp"];
            /** @description Only those of any of these types. */
            type?: string[];
            /** @description An id, or a live sandbox's name. */
            sandbox?: string;
            /** @description Only those that have all of these labels. */
            labels?: {
                [key: string]: string;
            };
            /** @description Only those on this worker. */
            worker?: string;
            /** @description Reverses the order. */
            newest_first?: boolean;
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ListChildKeysQuery: {
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ListSandboxesQuery: {
            /** @description Only those in this state. */
            state?: string;
            /** @description Only those that have all of these labels. */
            labels?: {
                [key: string]: string;
            };
            /** @description Only those of this template. */
            template?: string;
            /** @description Part of the id, the name, the template's name or a label's `NAME=VALUE`, in either case. */
            search?: string;
            /** @description Reverses the order. */
            newest_first?: boolean;
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        DeleteSandboxesQuery: {
            /** @description Only those in this state. */
            state?: string;
            /** @description Only those that have all of these labels. */
            labels?: {
                [key: string]: string;
            };
        };
        ReadArchiveQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
        };
        WriteArchiveQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path: string;
            /** @description Who owns what is made. */
            user?: string;
        };
        ListCommandsQuery: {
            /** @description Read the history, and wake nothing. */
            history?: boolean;
        };
        GetCommandQuery: {
            /**
             * Format: int32
             * @description Wait up to this long for it to end.
             */
            wait_s?: number;
            /** @description Read the history, and wake nothing. */
            history?: boolean;
        };
        FollowCommandQuery: {
            /** @description Read the history, and wake nothing. */
            history?: boolean;
        };
        WriteStdinQuery: {
            /** @description Close it after these bytes. */
            close?: boolean;
        };
        DiffSandboxQuery: {
            /** @description A snapshot or a sandbox. By default, what the sandbox started from. */
            from?: string;
            /** @description Only this absolute path, and what it holds. */
            path?: string;
            /** @description A pattern for paths to leave out, as in `.gitignore` but without `!`. */
            exclude?: string[];
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ReadFileQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
        };
        WriteFileQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path: string;
            /** @description Who owns what is made. */
            user?: string;
            /** @description Permissions in octal, such as `755`. */
            mode?: string;
        };
        RemoveFileQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
        };
        ListFolderQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
            /**
             * Format: int32
             * @description How many levels: 1 to 32, and 1 if left out.
             */
            depth?: number;
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        StatFileQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
        };
        WatchFolderQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
            /** @description Also watch its subdirectories. */
            recursive?: boolean;
        };
        ListMetricsQuery: {
            /** @description Leave out the samples before this. */
            from?: components["schemas"]["Timestamp"];
            /** @description Leave out the samples after this. */
            to?: components["schemas"]["Timestamp"];
        };
        GetSandboxPatchQuery: {
            /** @description A snapshot or a sandbox. By default, what the sandbox started from. */
            from?: string;
            /** @description The absolute path that names start from. */
            path?: string;
            /** @description A pattern for paths to leave out, as in `.gitignore` but without `!`. */
            exclude?: string[];
        };
        ListSharesQuery: {
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ListStepsQuery: {
            /** @description Count the files that each step changed. A page then holds at most 100. */
            files_changed?: boolean;
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ListSnapshotsQuery: {
            /** @description Only those of this sandbox. */
            sandbox?: string;
            /** @description If left out, every kind but `step`. */
            kind?: string;
            /** @description Only those that have all of these labels. */
            labels?: {
                [key: string]: string;
            };
            /** @description Reverses the order. */
            newest_first?: boolean;
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ReadSnapshotArchiveQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
        };
        DiffSnapshotQuery: {
            /** @description A snapshot or a sandbox. By default, what the sandbox started from. */
            from?: string;
            /** @description Only this absolute path, and what it holds. */
            path?: string;
            /** @description A pattern for paths to leave out, as in `.gitignore` but without `!`. */
            exclude?: string[];
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ReadSnapshotFileQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
        };
        ListSnapshotFolderQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
            /**
             * Format: int32
             * @description How many levels: 1 to 32, and 1 if left out.
             */
            depth?: number;
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        StatSnapshotFileQuery: {
            /** @description A path in the sandbox. A relative one, or `~/…`, starts at the user's home. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /** @description The guest user. Relative paths start in its home directory. */
            user?: string;
        };
        GetSnapshotPatchQuery: {
            /** @description A snapshot or a sandbox. By default, what the sandbox started from. */
            from?: string;
            /** @description The absolute path that names start from. */
            path?: string;
            /** @description A pattern for paths to leave out, as in `.gitignore` but without `!`. */
            exclude?: string[];
        };
        GetUsageQuery: {
            /** @description A date or a time, in UTC. By default, the start of the month. */
            from?: string;
            /** @description The first moment that is left out, at most 400 days after `from`. By default, now. */
            to?: string;
            /** @description `day` (the default), `hour`, `key`, `template`, `sandbox`, `tenant` or `label:NAME`. */
            by?: string;
            /** @description Only this tenant. */
            tenant?: string;
            /**
             * Format: int32
             * @description The most items in a page: 1 to 10,000, which is the default.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ListVolumesQuery: {
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ReadVolumeArchiveQuery: {
            /** @description A path from the volume's root. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
        };
        WriteVolumeArchiveQuery: {
            /** @description A path from the volume's root. */
            path: string;
            /** @description Who owns what is made: `UID` or `UID:GID`. */
            user?: string;
        };
        ReadVolumeFileQuery: {
            /** @description A path from the volume's root. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
        };
        WriteVolumeFileQuery: {
            /** @description A path from the volume's root. */
            path: string;
            /** @description Who owns what is made: `UID` or `UID:GID`. */
            user?: string;
            /** @description Permissions in octal, such as `755`. */
            mode?: string;
        };
        RemoveVolumeFileQuery: {
            /** @description A path from the volume's root. */
            path: string;
        };
        ListVolumeFolderQuery: {
            /** @description A path from the volume's root. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
            /**
             * Format: int32
             * @description How many levels: 1 to 32, and 1 if left out.
             */
            depth?: number;
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        StatVolumeFileQuery: {
            /** @description A path from the volume's root. */
            path?: string;
            /** @description In place of `path`, the `path_base64` of an entry whose path is not UTF-8. */
            path_base64?: string;
        };
        ListVolumeVersionsQuery: {
            /**
             * Format: int32
             * @description The most items on the page: 1 to 1000, and 100 if left out.
             */
            pageSize?: number;
            /** @description The `next_cursor` of the page before. */
            cursor?: string;
        };
        ListDeliveriesQuery: {
            outcome?: components["schemas"]["DeliveryOutcome"];
            /** @description A sandbox's id. */
            sandbox?: string;
        };
    };
    responses: never;
    parameters: never;
    requestBodies: never;
    headers: never;
    pathItems: never;
}
export type AddMember = components['schemas']['AddMember'];
export type Aspect = components['schemas']['Aspect'];
export type BTreeMap = components['schemas']['BTreeMap'];
export type Backup = components['schemas']['Backup'];
export type BasicAuth = components['schemas']['BasicAuth'];
export type Binary = components['schemas']['Binary'];
export type BranchSandbox = components['schemas']['BranchSandbox'];
export type Branches = components['schemas']['Branches'];
export type BucketInfo = components['schemas']['BucketInfo'];
export type Build = components['schemas']['Build'];
export type BuildFile = components['schemas']['BuildFile'];
export type BuildLine = components['schemas']['BuildLine'];
export type BuildLineKind = components['schemas']['BuildLineKind'];
export type BuildSecret = components['schemas']['BuildSecret'];
export type BuildState = components['schemas']['BuildState'];
export type BuildTemplate = components['schemas']['BuildTemplate'];
export type Change = components['schemas']['Change'];
export type ChangeWorker = components['schemas']['ChangeWorker'];
export type ClassUse = components['schemas']['ClassUse'];
export type Cluster = components['schemas']['Cluster'];
export type Collection = components['schemas']['Collection'];
export type Command = components['schemas']['Command'];
export type CommandResult = components['schemas']['CommandResult'];
export type CommandState = components['schemas']['CommandState'];
export type CreateChildKey = components['schemas']['CreateChildKey'];
export type CreateKey = components['schemas']['CreateKey'];
export type CreatePortUrl = components['schemas']['CreatePortUrl'];
export type CreateSandbox = components['schemas']['CreateSandbox'];
export type CreateShare = components['schemas']['CreateShare'];
export type CreateSnapshot = components['schemas']['CreateSnapshot'];
export type CreateVolume = components['schemas']['CreateVolume'];
export type CreateVolumeVersion = components['schemas']['CreateVolumeVersion'];
export type CreateWebhook = components['schemas']['CreateWebhook'];
export type Credential = components['schemas']['Credential'];
export type Defaults = components['schemas']['Defaults'];
export type Delivery = components['schemas']['Delivery'];
export type DeliveryOutcome = components['schemas']['DeliveryOutcome'];
export type DiffChange = components['schemas']['DiffChange'];
export type DiffEntry = components['schemas']['DiffEntry'];
export type DrainState = components['schemas']['DrainState'];
export type Entry = components['schemas']['Entry'];
export type EntryKind = components['schemas']['EntryKind'];
export type ErrorBody = components['schemas']['ErrorBody'];
export type EventType = components['schemas']['EventType'];
export type Exit = components['schemas']['Exit'];
export type ExitReason = components['schemas']['ExitReason'];
export type Fate = components['schemas']['Fate'];
export type FateOutcome = components['schemas']['FateOutcome'];
export type Fault = components['schemas']['Fault'];
export type FileAttributes = components['schemas']['FileAttributes'];
export type FileChange = components['schemas']['FileChange'];
export type FileChangeKind = components['schemas']['FileChangeKind'];
export type Gap = components['schemas']['Gap'];
export type Hardware = components['schemas']['Hardware'];
export type HostRule = components['schemas']['HostRule'];
export type Key = components['schemas']['Key'];
export type KeyScope = components['schemas']['KeyScope'];
export type LifecycleEvent = components['schemas']['LifecycleEvent'];
export type Lineage = components['schemas']['Lineage'];
export type LineageNode = components['schemas']['LineageNode'];
export type LineageNodeType = components['schemas']['LineageNodeType'];
export type MakeFolder = components['schemas']['MakeFolder'];
export type Maxima = components['schemas']['Maxima'];
export type Member = components['schemas']['Member'];
export type MetricSample = components['schemas']['MetricSample'];
export type Metrics = components['schemas']['Metrics'];
export type MountedVolume = components['schemas']['MountedVolume'];
export type MoveFile = components['schemas']['MoveFile'];
export type Network = components['schemas']['Network'];
export type NetworkOutcome = components['schemas']['NetworkOutcome'];
export type NetworkRecord = components['schemas']['NetworkRecord'];
export type NewKey = components['schemas']['NewKey'];
export type NewShare = components['schemas']['NewShare'];
export type NewWebhook = components['schemas']['NewWebhook'];
export type OnBranch = components['schemas']['OnBranch'];
export type OnTtl = components['schemas']['OnTtl'];
export type Output = components['schemas']['Output'];
export type Pool = components['schemas']['Pool'];
export type PortUrl = components['schemas']['PortUrl'];
export type Program = components['schemas']['Program'];
export type Quota = components['schemas']['Quota'];
export type Readiness = components['schemas']['Readiness'];
export type Reason = components['schemas']['Reason'];
export type Recovery = components['schemas']['Recovery'];
export type Registry = components['schemas']['Registry'];
export type Resources = components['schemas']['Resources'];
export type ResumeSandbox = components['schemas']['ResumeSandbox'];
export type Revocation = components['schemas']['Revocation'];
export type RevokeNode = components['schemas']['RevokeNode'];
export type RollbackSandbox = components['schemas']['RollbackSandbox'];
export type RollbackVolume = components['schemas']['RollbackVolume'];
export type Rule = components['schemas']['Rule'];
export type RunCommand = components['schemas']['RunCommand'];
export type Sandbox = components['schemas']['Sandbox'];
export type SandboxState = components['schemas']['SandboxState'];
export type Secret = components['schemas']['Secret'];
export type SendSignal = components['schemas']['SendSignal'];
export type SetDefaults = components['schemas']['SetDefaults'];
export type SetMaxima = components['schemas']['SetMaxima'];
export type SetPool = components['schemas']['SetPool'];
export type SetQuota = components['schemas']['SetQuota'];
export type SetSecret = components['schemas']['SetSecret'];
export type SetTag = components['schemas']['SetTag'];
export type SignIn = components['schemas']['SignIn'];
export type SignInCode = components['schemas']['SignInCode'];
export type Signal = components['schemas']['Signal'];
export type SigningSecret = components['schemas']['SigningSecret'];
export type Snapshot = components['schemas']['Snapshot'];
export type SnapshotKind = components['schemas']['SnapshotKind'];
export type Step = components['schemas']['Step'];
export type StepState = components['schemas']['StepState'];
export type StoredBytes = components['schemas']['StoredBytes'];
export type Template = components['schemas']['Template'];
export type Tenant = components['schemas']['Tenant'];
export type TerminalSize = components['schemas']['TerminalSize'];
export type Timestamp = components['schemas']['Timestamp'];
export type TlsMode = components['schemas']['TlsMode'];
export type Undo = components['schemas']['Undo'];
export type UndoSteps = components['schemas']['UndoSteps'];
export type UpdateSandbox = components['schemas']['UpdateSandbox'];
export type UpdateWebhook = components['schemas']['UpdateWebhook'];
export type Usage = components['schemas']['Usage'];
export type UsageItem = components['schemas']['UsageItem'];
export type UsageReport = components['schemas']['UsageReport'];
export type Verification = components['schemas']['Verification'];
export type Volume = components['schemas']['Volume'];
export type VolumeBucket = components['schemas']['VolumeBucket'];
export type VolumeMount = components['schemas']['VolumeMount'];
export type VolumeVersion = components['schemas']['VolumeVersion'];
export type Webhook = components['schemas']['Webhook'];
export type WebhookFormat = components['schemas']['WebhookFormat'];
export type Worker = components['schemas']['Worker'];
export type WorkerChange = components['schemas']['WorkerChange'];
export type WorkerSandbox = components['schemas']['WorkerSandbox'];
export type WorkerState = components['schemas']['WorkerState'];
export type ListClusterEventsQuery = components['schemas']['ListClusterEventsQuery'];
export type ListKeysQuery = components['schemas']['ListKeysQuery'];
export type FollowChangesQuery = components['schemas']['FollowChangesQuery'];
export type ListEventsQuery = components['schemas']['ListEventsQuery'];
export type ListChildKeysQuery = components['schemas']['ListChildKeysQuery'];
export type ListSandboxesQuery = components['schemas']['ListSandboxesQuery'];
export type DeleteSandboxesQuery = components['schemas']['DeleteSandboxesQuery'];
export type ReadArchiveQuery = components['schemas']['ReadArchiveQuery'];
export type WriteArchiveQuery = components['schemas']['WriteArchiveQuery'];
export type ListCommandsQuery = components['schemas']['ListCommandsQuery'];
export type GetCommandQuery = components['schemas']['GetCommandQuery'];
export type FollowCommandQuery = components['schemas']['FollowCommandQuery'];
export type WriteStdinQuery = components['schemas']['WriteStdinQuery'];
export type DiffSandboxQuery = components['schemas']['DiffSandboxQuery'];
export type ReadFileQuery = components['schemas']['ReadFileQuery'];
export type WriteFileQuery = components['schemas']['WriteFileQuery'];
export type RemoveFileQuery = components['schemas']['RemoveFileQuery'];
export type ListFolderQuery = components['schemas']['ListFolderQuery'];
export type StatFileQuery = components['schemas']['StatFileQuery'];
export type WatchFolderQuery = components['schemas']['WatchFolderQuery'];
export type ListMetricsQuery = components['schemas']['ListMetricsQuery'];
export type GetSandboxPatchQuery = components['schemas']['GetSandboxPatchQuery'];
export type ListSharesQuery = components['schemas']['ListSharesQuery'];
export type ListStepsQuery = components['schemas']['ListStepsQuery'];
export type ListSnapshotsQuery = components['schemas']['ListSnapshotsQuery'];
export type ReadSnapshotArchiveQuery = components['schemas']['ReadSnapshotArchiveQuery'];
export type DiffSnapshotQuery = components['schemas']['DiffSnapshotQuery'];
export type ReadSnapshotFileQuery = components['schemas']['ReadSnapshotFileQuery'];
export type ListSnapshotFolderQuery = components['schemas']['ListSnapshotFolderQuery'];
export type StatSnapshotFileQuery = components['schemas']['StatSnapshotFileQuery'];
export type GetSnapshotPatchQuery = components['schemas']['GetSnapshotPatchQuery'];
export type GetUsageQuery = components['schemas']['GetUsageQuery'];
export type ListVolumesQuery = components['schemas']['ListVolumesQuery'];
export type ReadVolumeArchiveQuery = components['schemas']['ReadVolumeArchiveQuery'];
export type WriteVolumeArchiveQuery = components['schemas']['WriteVolumeArchiveQuery'];
export type ReadVolumeFileQuery = components['schemas']['ReadVolumeFileQuery'];
export type WriteVolumeFileQuery = components['schemas']['WriteVolumeFileQuery'];
export type RemoveVolumeFileQuery = components['schemas']['RemoveVolumeFileQuery'];
export type ListVolumeFolderQuery = components['schemas']['ListVolumeFolderQuery'];
export type StatVolumeFileQuery = components['schemas']['StatVolumeFileQuery'];
export type ListVolumeVersionsQuery = components['schemas']['ListVolumeVersionsQuery'];
export type ListDeliveriesQuery = components['schemas']['ListDeliveriesQuery'];
export type $defs = Record<string, never>;
export type operations = Record<string, never>;
