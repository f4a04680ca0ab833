//! Thin wrappers over Linux: processes, cgroups, namespaces and `/proc`.

pub mod cgroup;
pub mod files;
pub mod info;
pub mod jail;
pub mod network;
pub mod oom;
pub mod page_cache;
pub mod process;
pub mod programs;
pub mod seccomp;
pub mod spawn;
pub mod systemd;
pub mod tracer;
