//! The templates that every tenant has. Workers make their disks from Debian's packages.

use coppice_proto::cluster::{BASE_TEMPLATE, Setup, Size};

pub struct BuiltIn {
    pub name: &'static str,
    /// Of a sandbox that asks for none.
    pub size: Size,
    /// Its filesystem needs no less.
    pub least_disk_mib: u32,
    pub setup: fn() -> Option<Setup>,
}

pub const ALL: &[BuiltIn] =
    &[BuiltIn { name: BASE_TEMPLATE, size: Size::DEFAULT, least_disk_mib: 1024, setup: || None }];

pub fn find(name: &str) -> Option<&'static BuiltIn> {
    ALL.iter().find(|template| template.name == name)
}
