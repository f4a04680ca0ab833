//! Runs the sandboxes of one host.
//!
//! ```text
//! schedulers ◄─► reconciler ─► backend ─► vm ─► vmm ─► jail
//!                    ▲                     ├──► pager ─► store
//! ingress ─► service ┴─► guest agent       └──► egress gateway
//! ```
//!
//! The modules are layered. Each imports only from the rows below its own:
//!
//! | Module | Job |
//! |---|---|
//! | `worker` | Assembles the parts, and runs their loops |
//! | `service`, `backend` | Serve the ingress and monitoring; implement the reconciler's traits |
//! | `pool`, `template`, `disks`, `volumes` | The warm pool; template builds; reading stored disks; the volume server |
//! | `history` | Each sandbox's commands, output, network log and metrics |
//! | `vm` | One VM: start, adopt, pause, snapshot and remove |
//! | `host` | What all VMs share: memory, the build cache, the daemons and the store |
//! | `daemon`, `vmm` | Supervise the pager, egress gateway, fence and volume server; drive Firecracker and QEMU |
//! | `sys` | Linux: processes, cgroups, jails and network namespaces |
//! | [`reconciler`] | Makes every decision about a sandbox, and acts only through its own traits |
//! | `error`, `placement`, `limiter`, `tickets` | Error codes, and why a VM ends; a placement's id; fair limits; permissions for one call |
//!
//! The layers from `sys` to `pool` and `template` do not import the reconciler either.

mod backend;
mod daemon;
mod disks;
mod error;
mod history;
mod host;
mod limiter;
mod placement;
mod pool;
pub mod reconciler;
mod service;
mod sys;
mod template;
mod tickets;
mod vm;
mod vmm;
mod volumes;
mod worker;

pub use self::{
    daemon::{fence::serve as serve_fence, supervisor::DaemonCommand},
    disks::{ReaderCommand, serve as serve_disk_reader},
    host::{cache::fill_cache, capacity::Overcommit, preflight, store::size_store},
    sys::{info::cpus, network::NetworkSlot},
    template::registries::RegistrySettings,
    vmm::{DiskLimits, Vmm},
    volumes::{ConfinedVolumeServer, HeadCache, VolumeServerOptions},
    worker::{Config, Stop, Worker},
};
