//! A VM's disk: its own layers over a base image in the store.

use std::{io, sync::Arc};

use bytes::Bytes;
use coppice_storage::PageHints;
use futures::future::try_join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use crate::{
    blocking,
    first_reads::FirstReads,
    layers::{Layers, PAGE, Sealed},
    source::Source,
    stall::{Detached, Stalls},
};

pub struct Disk {
    len: u64,
    base: Mutex<Arc<Source>>,
    layers: Arc<Layers>,
    /// What the guest has read from the base, which it may now hold in its page cache.
    hints: Arc<PageHints>,
    /// A write to part of a page takes this lock exclusively, so that nothing changes the rest of
    /// the page meanwhile.
    writing: RwLock<()>,
    /// Held by a FUSE thread while it uses the layers, so that this disk can hold up only one.
    fuse_thread: Mutex<()>,
    detached: CancellationToken,
    pub stalls: Stalls,
    pub first_reads: FirstReads,
}

impl Disk {
    pub fn new(len: u64, base: Arc<Source>, layers: Layers) -> Arc<Self> {
        Arc::new(Self {
            len,
            base: Mutex::new(base),
            hints: Arc::new(PageHints::beside(layers.dir())),
            layers: Arc::new(layers),
            writing: RwLock::default(),
            fuse_thread: Mutex::default(),
            detached: CancellationToken::new(),
            stalls: Stalls::default(),
            first_reads: FirstReads::default(),
        })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn layers(&self) -> &Layers {
        &self.layers
    }

    pub fn base(&self) -> Arc<Source> {
        self.base.lock().clone()
    }

    pub async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, Detached> {
        self.first_reads.note(offset, len);
        self.stalls.retry_until(self.detached.cancelled(), || self.read_once(offset, len)).await
    }

    /// Reads on the calling thread, unless that needs the store or fails.
    pub fn try_read(&self, offset: u64, len: usize) -> Option<Vec<u8>> {
        self.first_reads.note(offset, len);
        let (_turn, _wait) = (self.admit_fuse_thread()?, self.stalls.enter());
        let mut buffer = vec![0; len];
        let gaps = self.layers.read(offset, &mut buffer).ok()?;
        // The base is taken after the layers, as in `read_once`.
        let base = self.base.lock().clone();
        for gap in gaps {
            let data = base.try_read_blocking(offset + gap.start as u64, gap.len())?;
            self.hints.record(offset + gap.start as u64, &data);
            buffer[gap].copy_from_slice(&data);
        }
        Some(buffer)
    }

    /// Writes on the calling thread, unless the data is not whole pages or the write fails.
    pub fn try_write(&self, offset: u64, data: &[u8]) -> Option<()> {
        if !offset.is_multiple_of(PAGE) || !(data.len() as u64).is_multiple_of(PAGE) {
            return None;
        }
        let (_turn, _wait) = (self.admit_fuse_thread()?, self.stalls.enter());
        let _shared = self.writing.try_read().ok()?;
        self.layers.write(offset, data).ok()
    }

    fn admit_fuse_thread(&self) -> Option<MutexGuard<'_, ()>> {
        self.fuse_thread.try_lock().filter(|_| !self.detached.is_cancelled())
    }

    async fn read_once(&self, offset: u64, len: usize) -> Result<Vec<u8>, String> {
        let read = self.on_layers(move |layers| {
            let mut buffer = vec![0; len];
            layers.read(offset, &mut buffer).map(|gaps| (buffer, gaps))
        });
        let (mut buffer, gaps) = read.await.map_err(|error| self.cause("read", &error))?;
        // Layers first and base second here, and the reverse in `rebase`: so a page that has just
        // left the layers is looked for in the base that holds it.
        let base = self.base.lock().clone();
        let reads = gaps.iter().map(|gap| base.read(offset + gap.start as u64, gap.len()));
        for (data, gap) in try_join_all(reads).await?.iter().zip(&gaps) {
            buffer[gap.clone()].copy_from_slice(data);
            self.hints.record(offset + gap.start as u64, data);
        }
        Ok(buffer)
    }

    pub async fn write(&self, offset: u64, data: Bytes) -> Result<(), Detached> {
        let end = offset + data.len() as u64;
        let before = (offset % PAGE) as usize;
        let after = (end.wrapping_neg() % PAGE) as usize;
        if before == 0 && after == 0 {
            let _shared = self.writing.read().await;
            return self.write_pages(offset, data).await;
        }
        let _exclusive = self.writing.write().await;
        let start = offset - before as u64;
        let (head, tail) = tokio::try_join!(self.read(start, before), self.read(end, after))?;
        self.write_pages(start, [&head[..], &data, &tail].concat().into()).await
    }

    async fn write_pages(&self, offset: u64, pages: Bytes) -> Result<(), Detached> {
        self.retry_on_layers("write", move |layers| layers.write(offset, &pages)).await
    }

    pub async fn flush(&self) -> Result<(), Detached> {
        self.retry_on_layers("flush", Layers::flush).await
    }

    pub async fn seal(&self) -> io::Result<Sealed> {
        let hints = self.hints.clone();
        self.on_layers(move |layers| {
            hints.flush();
            layers.seal()
        })
        .await
    }

    pub async fn rebase(&self, base: Arc<Source>, through: Option<Sealed>) -> io::Result<()> {
        *self.base.lock() = base;
        self.on_layers(move |layers| through.map_or(Ok(()), |sealed| layers.discard(sealed))).await
    }

    pub async fn merge(&self) -> io::Result<()> {
        self.on_layers(Layers::merge).await
    }

    /// Fails all requests from now on, the waiting ones too, and makes finished writes durable.
    pub async fn close(&self) -> io::Result<()> {
        self.detached.cancel();
        self.on_layers(Layers::close).await
    }

    /// Retries `work` until it succeeds, for example after space has been freed on the host's disk.
    async fn retry_on_layers(
        &self,
        step: &str,
        work: impl FnOnce(&Layers) -> io::Result<()> + Clone + Send + 'static,
    ) -> Result<(), Detached> {
        let attempt = move || {
            let work = work.clone();
            async move { self.on_layers(work).await.map_err(|error| self.cause(step, &error)) }
        };
        self.stalls.retry_until(self.detached.cancelled(), attempt).await
    }

    async fn on_layers<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Layers) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let layers = self.layers.clone();
        blocking(move || work(&layers)).await
    }

    fn cause(&self, step: &str, error: &io::Error) -> String {
        format!("cannot {step} the layers in {}: {error}", self.layers.dir().display())
    }
}
