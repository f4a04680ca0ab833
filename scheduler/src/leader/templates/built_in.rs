//! The templates that every tenant has. Workers make their disks from Debian's packages.

use coppice_proto::cluster::{
    BASE_TEMPLATE, E2B_BASE_TEMPLATE, INTERPRETER_TEMPLATE, Readiness, Setup, Size,
};

pub struct BuiltIn {
    pub name: &'static str,
    /// The default size of its sandboxes.
    pub size: Size,
    /// The smallest disk that holds its filesystem.
    pub min_disk_mib: u32,
    pub setup: fn() -> Option<Setup>,
}

pub const ALL: &[BuiltIn] = &[
    BuiltIn { name: BASE_TEMPLATE, size: Size::DEFAULT, min_disk_mib: 1024, setup: || None },
    BuiltIn {
        name: INTERPRETER_TEMPLATE,
        size: Size { memory_mib: 1024, ..Size::DEFAULT },
        min_disk_mib: 2048,
        setup: interpreter,
    },
    BuiltIn { name: E2B_BASE_TEMPLATE, size: Size::DEFAULT, min_disk_mib: 2048, setup: || None },
];

pub fn find(name: &str) -> Option<&'static BuiltIn> {
    ALL.iter().find(|template| template.name == name)
}

/// The interpreter listens only once its Jupyter kernel is warm, which takes minutes under
/// emulation.
fn interpreter() -> Option<Setup> {
    let ready = Readiness { port: Some(49999), timeout_s: 900, ..Readiness::default() };
    let cmd = vec!["/usr/local/bin/code-interpreter".into()];
    Some(Setup { cmd, ready: Some(ready), ..Setup::default() })
}
