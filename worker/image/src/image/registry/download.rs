//! Downloads a layer, and continues from where a broken connection left off.

use std::{io, path::Path};

use http::{Method, StatusCode, header::CONTENT_RANGE};
use tokio::{
    fs::File,
    io::{AsyncSeekExt, AsyncWriteExt},
};

use super::{
    Registry,
    retry::{Failure, Retries},
    transport::origin_of,
};
use crate::{Error, Result, archive::Slice, digest::Hasher, image::documents::Descriptor};

struct Download<'a> {
    blob: &'a Descriptor,
    file: File,
    hasher: Hasher,
    size: u64,
}

/// Fetches a blob into an unlinked file in `scratch`, and verifies it.
pub async fn download(registry: &Registry, blob: &Descriptor, scratch: &Path) -> Result<Slice> {
    let file = File::from_std(tempfile::tempfile_in(scratch)?);
    let mut download = Download { blob, file, hasher: blob.digest.hasher(), size: 0 };
    let (mut retries, mut furthest) = (Retries::default(), 0);
    while let Err(failure) = download.fetch_rest(registry).await {
        if download.size > furthest {
            furthest = download.size;
            retries.made_progress();
        }
        retries.wait(failure, registry.access()).await?;
    }
    let Download { mut file, hasher, size, .. } = download;
    blob.verify_size(size)?;
    blob.digest.verify(hasher)?;
    file.flush().await?;
    Ok(Slice::whole(file.into_std().await)?)
}

impl Download<'_> {
    async fn fetch_rest(&mut self, registry: &Registry) -> Result<(), Failure> {
        let blob = self.blob;
        let response = registry.send(Method::GET, "blobs", blob.digest.as_str(), self.size).await?;
        let mut response = registry.check_status(response).await?;
        let server = origin_of(&response.url);
        let start = format!("bytes {}-", self.size);
        let range = response.headers.get(CONTENT_RANGE);
        let continues = range.is_some_and(|it| it.as_bytes().starts_with(start.as_bytes()));
        if response.status != StatusCode::PARTIAL_CONTENT {
            // A server that ignores `Range` sends the whole blob.
            self.restart().await?;
        } else if !continues {
            self.restart().await?;
            return Err(Error::Unreachable(format!("{server} sent the wrong range")).into());
        }
        while self.size < blob.size {
            let Some(piece) = response.chunk().await? else {
                let why = format!("{server} sent only {} of its {} bytes", self.size, blob.size);
                return Err(Error::Unreachable(why).into());
            };
            self.size += piece.len() as u64;
            self.hasher.update(&piece);
            self.file.write_all(&piece).await?;
        }
        Ok(())
    }

    async fn restart(&mut self) -> io::Result<()> {
        (self.hasher, self.size) = (self.blob.digest.hasher(), 0);
        self.file.set_len(0).await?;
        self.file.rewind().await.map(drop)
    }
}
