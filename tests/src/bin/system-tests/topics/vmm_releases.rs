//! A worker moves to a release of Firecracker with another snapshot format.

use std::{
    env, fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use anyhow::{Context, Result};
use coppice_client::{
    Code,
    api::{BranchSandbox, CreateSandbox},
};
use coppice_tests::{Dev, DevOptions};

use crate::{
    evidence::{Adder, refused},
    site::{MEMORY_MIB, Site},
};

cases! {
    a_kept_release_restores_and_branches_what_it_saved.firecracker_only().alone().full(),
}

/// Only one release is at hand, so the newer is one that can say what it is, and start no VM.
const NEWER: &str = r#"#!/bin/sh
if [ "$1" = --version ]; then echo Firecracker v1.99.0; else echo v99.0.0; fi
"#;

async fn a_kept_release_restores_and_branches_what_it_saved(_: &Site) -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    let real = env::split_paths(&path).find(|dir| dir.join("firecracker").exists());
    let (real, dir) = (real.context("Firecracker is not on the PATH")?, tempfile::tempdir()?);
    let [newer, current, older] = ["newer", "current", "older"].map(|name| dir.path().join(name));
    fs::create_dir(&newer)?;
    for program in ["firecracker", "jailer"].map(|name| newer.join(name)) {
        fs::write(&program, NEWER)?;
        fs::set_permissions(program, fs::Permissions::from_mode(0o755))?;
    }
    let install = |releases: [_; 2]| {
        [&current, &older].into_iter().zip(releases).try_for_each(|(link, release)| {
            _ = fs::remove_file(link);
            symlink(release, link)
        })
    };

    install([&real, &real])?;
    let dirs = format!("{},{}", current.display(), older.display());
    let dev = Dev::start(DevOptions::default().seeded().flag("--vmm-dirs", dirs)).await?;
    let guest = dev.create(&CreateSandbox::default().memory_mib(MEMORY_MIB)).await?;
    let adder = Adder::start(&guest, 1).await?;

    dev.kill().await?;
    install([&newer, &newer])?;
    dev.revive().await?;
    refused(dev.api().branch(&guest, &BranchSandbox::default()).await, Code::NoCompatibleWorker);

    dev.kill().await?;
    install([&newer, &real])?;
    dev.revive().await?;
    let copy = dev.guest(&dev.api().branch(&guest, &BranchSandbox::default()).await?.items[0].id);
    copy.suspend().await?;
    copy.resume().await?;
    assert_eq!(adder.total(&copy).await?, 1);
    let mut classes = dev.api().classes().await?;
    // The seed folder brings one of QEMU's.
    classes.retain(|class| class.vmm == "firecracker");
    let is_served = matches!(&classes[..], [it] if it.format != "99.0" && it.workers == ["dev"]);
    assert!(is_served, "{classes:?}");
    dev.close().await
}
