//! Whether the host's memory follows what its sandboxes hold.

pub mod heaps;
mod page_cache;
pub mod resumed;
pub mod returned;

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_tests::{Settings, host::Process};

use crate::sampling::scaled;

/// Waits for as long as a guest may take to return memory that it has freed.
pub async fn settle() {
    tokio::time::sleep(Duration::from_secs(scaled(10, 1))).await;
}

/// The pages of a guest's memory that its VMM shares with no other.
pub fn private_guest_bytes(vmm: Process) -> Result<u64> {
    // Firecracker maps anonymous memory over what the guest frees, and has little of its own.
    if Settings::get().vmm == "firecracker" {
        return vmm.private_bytes();
    }
    // QEMU also holds the code that it has translated, so only the memory file's mappings count.
    let (mut is_guest, mut mappings, mut kib) = (false, 0, 0);
    for line in fs::read_to_string(vmm.path("smaps"))?.lines() {
        let mut words = line.split_whitespace();
        match words.next() {
            Some("Anonymous:") if is_guest => {
                kib += words.next().context("smaps has an empty field")?.parse::<u64>()?;
                mappings += 1;
            }
            Some(word) if !word.ends_with(':') => is_guest = line.ends_with("/memory"),
            _ => {}
        }
    }
    ensure!(mappings > 0, "the VMM maps no file called `memory`");
    Ok(kib << 10)
}
