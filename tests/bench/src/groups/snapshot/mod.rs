//! Whether cost follows change. Where the store matters, it is SeaweedFS on loopback, with no
//! syncing.

pub mod branch;
pub mod cold;
pub mod resume;
pub mod store;
pub mod suspend;
pub mod upload;
pub mod working_sets;

use anyhow::Result;
use coppice_tests::S3Server;

/// The bytes that went to the server while `work` ran, with their HTTP headers.
async fn uploaded_by<T>(s3: &S3Server, work: impl Future<Output = Result<T>>) -> Result<u64> {
    let before = s3.proxy().traffic().uploaded;
    work.await?;
    Ok(s3.proxy().traffic().uploaded - before)
}
