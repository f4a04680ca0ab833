//! What the API does, whichever front is asked. [`Services`] has one service for each kind of
//! resource.
//!
//! ```text
//! Sandboxes  Snapshots  Secrets  Templates  Cluster  Tenants  Commands  Files  Watchers  Ports
//! Keys  SignIns  Diffs  Timelines  Histories  Events  Webhooks  Volumes
//!     │
//!     ├─► Disks    has the leader open stored images on a worker, and calls their reader
//!     ├─► Agents   the links to workers; calls a sandbox, waking it and retrying as needed
//!     ├─► Auth     the copy of the API keys; turns a key or a token into a Caller
//!     ├─► Routes   the copy of the routes; says where a sandbox runs
//!     └─► Leader   calls the scheduler that leads, and retries across an election
//! ```
//!
//! Each of those five uses only the ones below it. [`RouteWatch`] keeps the two copies current.
//!
//! A method takes a [`Caller`], which says on whose behalf it acts. It never takes a front's request
//! body: the front translates that into the scheduler's own message, which can say more than either
//! front's JSON.

mod agents;
mod auth;
mod backoff;
mod caller;
pub mod check;
mod cluster;
mod commands;
mod diffs;
mod disks;
mod download;
mod events;
mod files;
mod generations;
mod history;
mod ids;
mod keyring;
mod keys;
mod leader;
mod paging;
mod ports;
mod routes;
mod sandboxes;
mod secrets;
mod sign_in;
mod snapshots;
mod streams;
mod templates;
mod tenant_settings;
mod tenants;
mod timelines;
mod usage;
mod volumes;
mod watch;
mod watchers;
mod webhooks;

use std::sync::Arc;

use coppice_mesh::{Dialer, Schedulers};

use self::{
    agents::Agents, auth::Auth, cluster::Cluster, commands::Commands, diffs::Diffs, disks::Disks,
    files::Files, history::Histories, keys::Keys, leader::Leader, ports::Ports, routes::Routes,
    sandboxes::Sandboxes, secrets::Secrets, sign_in::SignIns, snapshots::Snapshots,
    streams::StreamLimit, templates::Templates, tenant_settings::TenantSettings, tenants::Tenants,
    timelines::Timelines, usage::Usage, volumes::Volumes, watch::RouteWatch, watchers::Watchers,
};
pub use self::{
    agents::{rolled_back, unavailable_reason},
    auth::{Binding, Signer},
    caller::{Caller, Trace},
    check::invalid,
    cluster::WorkerAction,
    commands::{CommandEvent, CommandSpec, CommandStream, EventId, RunningCommand, command_id},
    download::{Download, Range},
    files::{Content, FileSource, FileTarget},
    ids::{Port, SandboxRef, SnapshotRef, VolumeRef},
    paging::Paging,
    ports::{Inbound, Outbound, PortGrant, Tunnel, TunnelEvent},
    routes::Placement,
    sign_in::is_secret,
    snapshots::E2B_NAME_LABEL,
    streams::ByteStream,
    templates::{BuildLog, build_id},
    watchers::WatcherId,
};
use crate::limits::Limits;

pub struct Services {
    pub sandboxes: Sandboxes,
    pub snapshots: Snapshots,
    pub volumes: Volumes,
    pub secrets: Secrets,
    pub webhooks: webhooks::Webhooks,
    pub templates: Templates,
    pub cluster: Cluster,
    pub tenants: Tenants,
    pub usage: Usage,
    pub keys: Keys,
    pub sign_ins: SignIns,
    pub tenant_settings: TenantSettings,
    pub commands: Commands,
    pub files: Files,
    pub diffs: Arc<Diffs>,
    pub timelines: Timelines,
    pub histories: Arc<Histories>,
    pub events: events::Events,
    pub watchers: Watchers,
    pub ports: Ports,

    pub agents: Arc<Agents>,
    pub auth: Arc<Auth>,
    pub routes: Arc<Routes>,
    pub route_watch: RouteWatch,
    pub streams: StreamLimit,
    pub limits: Limits,
}

impl Services {
    pub fn new(schedulers: Schedulers, dialer: Dialer, limits: Limits) -> Self {
        let leader = Leader::new(schedulers);
        let routes = Arc::new(Routes::new(leader.clone()));
        let auth = Arc::new(Auth::new(leader.clone(), routes.clone(), limits));
        let agents = Arc::new(Agents::new(leader.clone(), routes.clone(), dialer.clone(), limits));
        let streams = StreamLimit::new(limits.open_streams);
        let disks = Arc::new(Disks { leader: leader.clone(), agents: agents.clone(), limits });
        let diffs = Arc::new(Diffs { disks: disks.clone(), streams: streams.clone(), limits });
        let histories = Arc::new(Histories {
            routes: routes.clone(),
            agents: agents.clone(),
            disks: disks.clone(),
            limits,
        });
        Self {
            sandboxes: Sandboxes {
                leader: leader.clone(),
                routes: routes.clone(),
                agents: agents.clone(),
                streams: streams.clone(),
            },
            snapshots: Snapshots { leader: leader.clone(), streams: streams.clone() },
            webhooks: webhooks::Webhooks { leader: leader.clone() },
            volumes: Volumes { leader: leader.clone() },
            secrets: Secrets { leader: leader.clone() },
            events: events::Events { leader: leader.clone() },
            templates: Templates { leader: leader.clone(), streams: streams.clone() },
            cluster: Cluster { leader: leader.clone(), routes: routes.clone(), dialer },
            tenants: Tenants { leader: leader.clone() },
            keys: Keys { leader: leader.clone(), auth: auth.clone() },
            sign_ins: SignIns::new(leader.clone(), auth.clone(), limits),
            tenant_settings: TenantSettings { leader: leader.clone() },
            usage: Usage { leader: leader.clone() },
            commands: Commands {
                histories: histories.clone(),
                routes: routes.clone(),
                agents: agents.clone(),
                streams: streams.clone(),
                limits,
            },
            files: Files {
                leader: leader.clone(),
                routes: routes.clone(),
                agents: agents.clone(),
                disks: disks.clone(),
                streams: streams.clone(),
                limits,
            },
            timelines: Timelines {
                leader: leader.clone(),
                routes: routes.clone(),
                agents: agents.clone(),
                diffs: diffs.clone(),
                streams: streams.clone(),
                limits,
            },
            diffs,
            histories,
            watchers: Watchers {
                routes: routes.clone(),
                agents: agents.clone(),
                streams: streams.clone(),
            },
            ports: Ports {
                routes: routes.clone(),
                auth: auth.clone(),
                agents: agents.clone(),
                streams: streams.clone(),
            },
            route_watch: RouteWatch {
                leader,
                routes: routes.clone(),
                auth: auth.clone(),
                agents: agents.clone(),
            },
            agents,
            auth,
            routes,
            streams,
            limits,
        }
    }
}
