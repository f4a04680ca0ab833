//! A directory's content, a page at a time.

use coppice_proto::agent::{DESCRIPTION_BYTES, LIST_DEPTH, ListRequest, Listing};
use prost::Message;

use super::{BUDGET_BLOCKS, Files, join, walk::Walk};
use crate::Result;

const PAGE_ENTRIES: u32 = 1000;

/// The cursor is the relative path of the page's last entry, as the agent's is.
pub fn page(files: &Files, path: &[u8], request: &ListRequest) -> Result<Listing> {
    let filesystem = files.budgeted();
    let limit = request.limit.clamp(1, PAGE_ENTRIES) as usize;
    let depth = request.depth.clamp(1, LIST_DEPTH) as usize;
    let mut walk = Walk::new(files, files.resolve(path, true)?, depth, limit + 1)?;
    walk.skip_past(&filesystem, &request.after)?;

    let (mut listing, mut bytes, mut last) = (Listing::default(), 0, Vec::new());
    while let Some(found) = walk.next(&filesystem)? {
        let is_full = listing.entries.len() == limit || bytes > DESCRIPTION_BYTES / 2;
        // A page whose entries are costly to find ends early, and leaves the rest to the next.
        let is_costly = !last.is_empty() && filesystem.budget() < BUDGET_BLOCKS / 2;
        if is_full || is_costly {
            listing.next = last.into();
            break;
        }
        last = walk.relative(&found.path).to_vec();
        let entry = files.describe(&filesystem, &join(path, &last), &found);
        let entry = entry.map_err(|error| error.at(&last))?;
        bytes += entry.encoded_len();
        listing.entries.push(entry);
    }
    Ok(listing)
}
