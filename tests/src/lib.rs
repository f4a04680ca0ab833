//! What system tests and benchmarks stand on: a real `coppice dev` or fleet, a real MinIO behind a
//! proxy that can misbehave, and a view of them from the host. It needs root, and no checkout.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `COPPICE_TEST_BINARY` | The `coppice` under test | the one beside this program |
//! | `COPPICE_TEST_RELEASED_BINARY` | A build of the last release, for the upgrade test | none |
//! | `COPPICE_TEST_VMM` | `qemu` or `firecracker` | `qemu` |
//! | `COPPICE_TEST_MINIO` | The MinIO server | `minio` on `PATH` |
//! | `COPPICE_TEST_PATIENCE` | Multiplies every deadline | 1 |
//! | `COPPICE_TEST_SEED_DIR` | A stopped data folder that has the base disk | none |
//! | `COPPICE_TEST_SDKS` | E2B's SDKs, as `xtask/src/sdks.rs` installs them | none |
//! | `COPPICE_TEST_FULL` | `1` adds the slowest tests | |
//! | `COPPICE_TEST_BRIEF` | `1` keeps only a short pass over every driver path | |
//! | `COPPICE_TEST_IN_LAB` | `1` says that this host is itself emulated | |

mod dev;
pub mod fleet;
mod footprint;
mod guest;
pub mod host;
pub mod images;
pub mod island;
mod memory_cgroup;
mod minio;
mod namespace;
mod proxy;
mod server;
mod settings;
mod wait;

pub use self::{
    dev::{Dev, DevOptions},
    footprint::Footprint,
    guest::Guest,
    memory_cgroup::{MemoryCgroup, limit_memory},
    minio::Minio,
    namespace::Namespace,
    proxy::{Proxy, Traffic, Weather},
    server::{Server, coppice},
    settings::Settings,
    wait::{eventually, patient, persist, until, within},
};
