//! Whether cost follows change. The store is a MinIO on loopback throughout.

pub mod branch;
pub mod cold;
pub mod resume;
pub mod store;
pub mod suspend;
pub mod upload;

use anyhow::Result;
use coppice_tests::Minio;

/// The bytes that went to the server while `work` ran, with their HTTP headers.
async fn uploaded_by<T>(minio: &Minio, work: impl Future<Output = Result<T>>) -> Result<u64> {
    let before = minio.proxy().traffic().uploaded;
    work.await?;
    Ok(minio.proxy().traffic().uploaded - before)
}
