//! Files of random bytes on the host, and the images made of them.

use std::{fs::File, io::Read, ops::Range, os::unix::fs::FileExt, path::Path, slice, sync::Arc};

use anyhow::Result;
use coppice_storage::{Change, DataKey, ImageRef, Keyring, Store};
use tempfile::NamedTempFile;

use crate::figure::MIB;

/// No part repeats, so it can be neither compressed nor deduplicated.
pub struct RandomFile {
    file: NamedTempFile,
    len: u64,
}

impl RandomFile {
    pub fn new(len: u64) -> Result<Self> {
        let file = NamedTempFile::with_prefix("coppice-noise-")?;
        let (mut random, mut block) = (File::open("/dev/urandom")?, vec![0; MIB.try_into()?]);
        for offset in (0..len).step_by(block.len()) {
            random.read_exact(&mut block)?;
            file.as_file().write_all_at(&block, offset)?;
        }
        file.as_file().set_len(len)?;
        file.as_file().sync_all()?;
        Ok(Self { file, len })
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub async fn store(&self, store: &Store, key: &DataKey) -> Result<ImageRef> {
        let all = 0..self.len;
        self.store_over(&ImageRef::zeros(self.len), slice::from_ref(&all), store, key).await
    }

    /// Stores `parent` with these ranges of the file over it, durably.
    pub async fn store_over(
        &self,
        parent: &ImageRef,
        ranges: &[Range<u64>],
        store: &Store,
        key: &DataKey,
    ) -> Result<ImageRef> {
        let change = Change { file: Some(Arc::new(self.file.reopen()?)), ranges: ranges.to_vec() };
        let upload = store.upload("bench", key.clone(), Keyring::default());
        let image = upload.write(parent, vec![change]).await?;
        upload.finish().await?;
        Ok(image)
    }
}
