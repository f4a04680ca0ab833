//! Keeps the blocks of deleted files out of snapshots, with no help from the VMM.
//!
//! The worker seals the disk's top layer, and only then has the agent list the filesystem's free
//! blocks. An upload lays zeros over those blocks just above the seal:
//!
//! ```text
//! layers after the seal     any block that the guest has used since the listing
//! zeros                     the blocks that were free
//! layers up to the seal
//! the parent's disk
//! ```
//!
//! The guest runs on meanwhile. If it takes a listed block for new data, it writes the block after
//! the seal, and that write hides the zeros. So a listing stays right until the layers are merged
//! or deleted. An agent that lies harms only its own disk.

use std::{io, ops::Range, path::Path, time::Duration};

use anyhow::{Result, ensure};
use coppice_pager::Sealed;
use coppice_proto::agent;
use coppice_storage::{Change, PAGE_SIZE};
use tokio::time::timeout;

use super::{Agent, Liveness};

/// A snapshot goes on without the listing if that takes longer.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct FreeBlocks {
    after: Sealed,
    ranges: Vec<Range<u64>>,
}

impl FreeBlocks {
    /// Lists the free blocks of a running guest. A failure costs only the saving.
    pub async fn list(liveness: &Liveness, agent: &Agent, disk_bytes: u64) -> Option<Self> {
        let list = async {
            let after = liveness.pager.client.seal(&liveness.name).await?;
            let listed = timeout(LIST_TIMEOUT, agent.free_blocks()).await??;
            anyhow::Ok(Self { after, ranges: whole_pages(&listed, disk_bytes)? })
        };
        list.await.inspect_err(|error| tracing::warn!("listing free blocks: {error:#}")).ok()
    }

    /// The changes in `layers` between an earlier seal and a later one, with the zeros in their
    /// place among them.
    pub fn among_changes(
        self,
        layers: &Path,
        since: Option<Sealed>,
        through: Option<Sealed>,
    ) -> io::Result<Vec<Change>> {
        let mut changes = coppice_pager::changes_between(layers, since, Some(self.after))?;
        changes.push(Change::zeros(self.ranges));
        changes.extend(coppice_pager::changes_between(layers, Some(self.after), through)?);
        Ok(changes)
    }
}

/// The pages of the disk that lie wholly inside the listed extents.
fn whole_pages(listed: &agent::FreeBlocks, disk_bytes: u64) -> Result<Vec<Range<u64>>> {
    let agent::FreeBlocks { offsets, lengths } = listed;
    let is_valid = offsets.len() == lengths.len() && offsets.len() <= agent::MAX_FREE_EXTENTS;
    ensure!(is_valid, "the agent's list is malformed or too long");
    let pages = offsets.iter().zip(lengths).map(|(&offset, &length)| {
        let end = offset.saturating_add(length).min(disk_bytes);
        offset.min(end).next_multiple_of(PAGE_SIZE)..end - end % PAGE_SIZE
    });
    Ok(pages.filter(|range| !range.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_pages_within_the_disk_become_zeros() {
        let extents =
            [(0, 4096), (5000, 12_000), (20_481, 4096), (36_864, u64::MAX), (u64::MAX, 1)];
        let (offsets, lengths) = extents.into_iter().unzip();
        let pages = whole_pages(&agent::FreeBlocks { offsets, lengths }, 41_000).unwrap();
        assert_eq!(pages, [0..4096, 8192..16_384, 36_864..40_960]);
    }

    #[test]
    fn a_malformed_or_overlong_list_is_refused() {
        let too_many = agent::MAX_FREE_EXTENTS + 1;
        for (offsets, lengths) in [(vec![0], vec![]), (vec![0; too_many], vec![0; too_many])] {
            assert!(whole_pages(&agent::FreeBlocks { offsets, lengths }, 1 << 30).is_err());
        }
    }
}
