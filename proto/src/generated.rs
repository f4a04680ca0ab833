//! The code that is generated from `protos/`. It names other packages' messages by relative paths,
//! so these modules mirror the packages' names. Each package is exported by a module of the crate.

#![allow(clippy::all, clippy::pedantic)]

/// Declares the module `NAME::v1` for each package `coppice.NAME.v1`.
macro_rules! packages {
    ($($name:ident),*) => {$(
        pub mod $name {
            pub mod v1 {
                include!(concat!(env!("OUT_DIR"), "/coppice.", stringify!($name), ".v1.rs"));
            }
        }
    )*};
}

packages!(agent, volumes);
#[cfg(feature = "cluster")]
packages!(cluster, disks, history);
