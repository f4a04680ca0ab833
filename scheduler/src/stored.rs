//! The types of all that the scheduler writes to disk, generated from `protos/`.

use std::io;

#[allow(clippy::all, clippy::pedantic)]
mod generated {
    tonic::include_proto!("coppice.scheduler.v1");
}
pub use generated::{entry::Command, *};

/// The newest format that this build reads, and the version of the clusters that it founds.
pub const FORMAT: u32 = 4;
/// The format of the first release. Only development builds wrote earlier ones.
pub const OLDEST_FORMAT: u32 = 3;

pub fn check_format(found: u32) -> io::Result<()> {
    if (OLDEST_FORMAT..=FORMAT).contains(&found) {
        return Ok(());
    }
    if found < OLDEST_FORMAT {
        return Err(io::Error::other(format!(
            "the data is in format {found}, which no release wrote; this release reads formats \
             {OLDEST_FORMAT} to {FORMAT}, so move the data aside and start afresh"
        )));
    }
    Err(io::Error::other(format!(
        "the data is in format {found}, and this release reads up to {FORMAT}; \
         run the release that wrote it, or a later one"
    )))
}
