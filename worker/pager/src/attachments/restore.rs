//! The calls that make a restore quick: they read many scattered pages at once, ahead of the guest.
//!
//! None changes what a file holds. A page that is put in the page cache comes from the file's own
//! image, so it is what a read would have returned.

use std::{
    error::Error as StdError, fs::File, io, ops::Range, os::unix::fs::FileExt, path::Path,
    sync::Arc,
};

use coppice_storage::{Image, ImageRef, Keyring};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::Attachments;
use crate::{Error, Result, blocking, files::Files, layers::PAGE};

const BATCH_BYTES: u64 = 512 << 10;
const BATCHES_AT_ONCE: usize = 8;

/// A thread that stores pages may wait for a read of them, and that read needs a thread too.
static STORING: Semaphore = Semaphore::const_new(32);

type Failure = Box<dyn StdError + Send + Sync>;

impl Attachments {
    /// Writes `ranges` of an image, end to end, into a file that exists.
    pub async fn copy(
        &self,
        image: ImageRef,
        keys: Keyring,
        ranges: &[Range<u64>],
        path: &Path,
    ) -> Result<()> {
        check(ranges, image.len())?;
        let image = self.store.image(image, keys);
        let file = File::options().write(true).open(path).map_err(Error::at("open", path))?;
        let file = Arc::new(file);
        let copy = |(batch, number): (Vec<Range<u64>>, u64)| {
            let (image, file) = (image.clone(), file.clone());
            async move {
                let bytes = image.read_ranges(&batch).await?;
                blocking(move || file.write_all_at(&bytes, number * BATCH_BYTES)).await?;
                Ok::<_, Failure>(())
            }
        };
        let copies = stream::iter(batches(ranges).into_iter().zip(0..)).map(copy);
        let copied: Result<(), Failure> =
            copies.buffer_unordered(BATCHES_AT_ONCE).try_collect().await;
        copied.map_err(|error| Error::Failed(error.to_string()))
    }

    /// Starts to put `memory` in the page cache and `disk` in the chunk cache, first ranges first.
    pub fn prefetch(&self, name: &str, memory: &[Range<u64>], disk: Vec<Range<u64>>) -> Result<()> {
        let attachment = self.get(name)?;
        if let Some(share) = &attachment.memory {
            check(memory, share.image.len())?;
            // This downloads in fewer and larger requests than the pushes, which join it.
            share.source.prefetch(memory.to_vec());
            let (files, inode, batches) = (self.files.clone(), share.inode, batches(memory));
            share.source.in_background(move |image| async move {
                let pushes = stream::iter(batches)
                    .map(move |batch| push(image.clone(), batch, files.clone(), inode));
                let pushed: Result<(), Failure> =
                    pushes.buffer_unordered(BATCHES_AT_ONCE).try_collect().await;
                if let Err(error) = pushed {
                    tracing::debug!(%error, "a prefetch failed; its pages will come on demand");
                }
            });
        }
        attachment.disk.base().prefetch(disk);
        Ok(())
    }

    pub fn first_reads(&self, name: &str) -> Result<Vec<Range<u64>>> {
        Ok(self.get(name)?.disk.first_reads.finish())
    }
}

async fn push(
    image: Image,
    batch: Vec<Range<u64>>,
    files: Arc<Files>,
    inode: u64,
) -> Result<(), Failure> {
    let mut bytes = image.read_ranges(&batch).await?;
    let permit = STORING.acquire().await?;
    let store = move || {
        let _permit = permit;
        batch.iter().try_for_each(|range| {
            let len = usize::try_from(range.end - range.start).map_err(io::Error::other)?;
            files.store(inode, range.start, &bytes.split_to(len))
        })
    };
    Ok(blocking(store).await?)
}

/// A range that was cut short would shift all those after it.
fn check(ranges: &[Range<u64>], len: u64) -> Result<()> {
    let is_valid = |it: &&Range<u64>| {
        it.start <= it.end && it.end <= len && (it.start | it.end).is_multiple_of(PAGE)
    };
    match ranges.iter().find(|range| !is_valid(range)) {
        Some(range) => Err(Error::Invalid(format!("{range:?} is not whole pages of {len} bytes"))),
        None => Ok(()),
    }
}

/// Cuts `ranges` into batches of [`BATCH_BYTES`], the last of them shorter.
fn batches(ranges: &[Range<u64>]) -> Vec<Vec<Range<u64>>> {
    let (mut batches, mut batch, mut room) = (Vec::new(), Vec::new(), BATCH_BYTES);
    for Range { mut start, end } in ranges.iter().cloned() {
        while start < end {
            let len = room.min(end - start);
            batch.push(start..start + len);
            (start, room) = (start + len, room - len);
            if room == 0 {
                batches.push(std::mem::take(&mut batch));
                room = BATCH_BYTES;
            }
        }
    }
    batches.extend((!batch.is_empty()).then_some(batch));
    batches
}
