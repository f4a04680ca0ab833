//! Returns the memory that the guest no longer needs to the host, and keeps it out of snapshots.
//!
//! The kernel reports its free pages to the VMM, a few seconds after they are freed. The rest is
//! here: `idle` frees the page cache of an idle guest, and `freed` clears what a snapshot would
//! catch before it is reported. Both only allocate and free memory in the kernel's usual ways, so
//! a mistake in their estimates costs time or space, and never data.

mod freed;
mod idle;
mod unreported;

use std::{io, time::Duration};

pub use freed::clear_freed;
pub use idle::reclaim_when_idle;
use tokio::time::{Instant, sleep};

use crate::commands::Cgroups;

/// The kernel reports at least 256 MiB, or 1/16 of the free memory, every 2 s. A larger guest's
/// sandboxes report what is left, which is cheap since they have never touched it.
const TEMPLATE_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Readies the guest for the snapshot that all the sandboxes of a template will share.
pub async fn prepare_template(cgroups: &Cgroups) -> io::Result<()> {
    cgroups.separate_from_template()?;
    idle::spare_present_cache(cgroups)?;
    let deadline = Instant::now() + TEMPLATE_WAIT;
    while unreported::has_balloon()
        && unreported::bytes()? >= unreported::CAUGHT_UP_BYTES
        && Instant::now() < deadline
    {
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
