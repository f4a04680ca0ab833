//! The harness for system tests and benchmarks: a real `coppice dev` or fleet, a real S3 server
//! behind a fault-injecting proxy, and a view of them from the host. It needs root. Only the
//! Python and TypeScript suites need a checkout.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `COPPICE_TEST_BINARY` | The `coppice` under test | the one beside this program |
//! | `COPPICE_TEST_RELEASED_BINARY` | A build of the last release, for the upgrade test | none |
//! | `COPPICE_TEST_IMAGES` | The root filesystems of `xtask/src/test_images.rs` | none |
//! | `COPPICE_TEST_VMM` | `qemu` or `firecracker` | `qemu` |
//! | `COPPICE_TEST_SEAWEEDFS` | The S3 server | `weed` on `PATH` |
//! | `COPPICE_TEST_PATIENCE` | Multiplies every deadline | 1 |
//! | `COPPICE_TEST_SEED_DIR` | A stopped data directory that has the base disk | none |
//! | `COPPICE_TEST_SDKS` | E2B's SDKs, as `xtask/src/e2b_sdks.rs` installs them | none |
//! | `COPPICE_TEST_VITE` | Vite, installed by the same file | none |
//! | `COPPICE_TEST_CHECKOUT` | The checkout, as `xtask/src/projects.rs` prepares it | none |
//! | `COPPICE_TEST_NODE` | The `node` that runs TypeScript suites | none |
//! | `COPPICE_TEST_OUTPUT` | Where suites leave screenshots and traces | nowhere |
//! | `COPPICE_TEST_SUITES` | `1` keeps only the suites, and `0` only the other tests | both |
//! | `COPPICE_TEST_FULL` | `1` adds the slowest tests | |
//! | `COPPICE_TEST_BRIEF` | `1` keeps only a short pass over every driver path | |
//! | `COPPICE_TEST_IN_LAB` | `1` says that this host is itself emulated | |

mod dev;
pub mod fleet;
mod guest;
pub mod host;
mod host_resources;
pub mod images;
pub mod internet;
mod memory_cgroup;
mod namespace;
mod proxy;
mod receiver;
mod s3_server;
mod server;
mod settings;
mod wait;

pub use self::{
    dev::{Dev, DevOptions},
    guest::Guest,
    host_resources::HostResources,
    memory_cgroup::{MemoryCgroup, limit_memory},
    namespace::Namespace,
    proxy::{Proxy, ProxyMode, Traffic},
    receiver::Receiver,
    s3_server::S3Server,
    server::{Server, coppice},
    settings::Settings,
    wait::{eventually, retry_request, scaled_timeout, until, within},
};
