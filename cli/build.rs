//! Builds the guest's agent as a static binary, for `include_bytes!(env!("COPPICE_AGENT"))`.
//!
//! A nested cargo is the one way to do that which also works under `cargo install`.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const TARGET: &str = "x86_64-unknown-linux-gnu";

/// What the agent is made from, relative to the workspace.
const SOURCES: [&str; 14] = [
    "guest/Cargo.toml",
    "guest/fuse/Cargo.toml",
    "guest/fuse/src",
    "guest/src",
    "proto/protos/agent.proto",
    "proto/protos/volumes.proto",
    "proto/src/agent.rs",
    "proto/src/call.rs",
    "proto/src/error.rs",
    "proto/src/lib.rs",
    "proto/src/limits.rs",
    "proto/src/volumes.rs",
    "vfork/Cargo.toml",
    "vfork/src",
];

/// Prefixes of the variables that describe the outer build, and must not shape the agent.
const OUTER_SETTINGS: [&str; 11] = [
    "CARGO_BUILD_",
    "CARGO_CFG_",
    "CARGO_FEATURE_",
    "CARGO_INCREMENTAL",
    "CARGO_PROFILE_",
    "CARGO_RESOLVER_",
    "CARGO_UNSTABLE_",
    "CLIPPY_",
    "RUSTC_WORKSPACE_WRAPPER",
    "RUSTC_WRAPPER",
    "RUSTFLAGS",
];

fn main() -> Result<(), Box<dyn Error>> {
    let workspace = variable("CARGO_MANIFEST_DIR")?.join("..");
    let out = variable("OUT_DIR")?;
    for source in SOURCES {
        println!("cargo::rerun-if-changed=../{source}");
    }

    // Beside the outer profiles' folders, so that they share one agent and no lock.
    let target_dir = outer_target_dir(&out).unwrap_or(&out).join("guest");
    let mut cargo = Command::new(variable("CARGO")?);
    for (name, _) in env::vars_os() {
        if OUTER_SETTINGS.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    let status = cargo
        .current_dir(&workspace)
        .args(["build", "--locked", "--profile", "guest", "--target", TARGET])
        .args(["--package", "coppice-guest", "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .status()
        .map_err(|error| format!("cannot run cargo to build the guest's agent: {error}"))?;
    if !status.success() {
        return Err("cannot build the guest's agent; cargo's errors are above. \
                    Linking it needs static glibc (libc6-dev, or glibc-static)"
            .into());
    }

    let agent = out.join("coppice-guest");
    fs::copy(target_dir.join(TARGET).join("guest/coppice-guest"), &agent)?;
    println!("cargo::rustc-env=COPPICE_AGENT={}", agent.display());
    Ok(())
}

/// Cargo does not name it, but `OUT_DIR` lies under `<target dir>/<profile>/build`.
fn outer_target_dir(out: &Path) -> Option<&Path> {
    out.ancestors().find(|folder| folder.ends_with("build"))?.parent()?.parent()
}

fn variable(name: &str) -> Result<PathBuf, String> {
    env::var_os(name).map(PathBuf::from).ok_or_else(|| format!("cargo did not set {name}"))
}
