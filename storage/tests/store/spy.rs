//! A real object store, with its requests counted, held or failed.

use std::{fmt, sync::Arc};

use futures::stream::BoxStream;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, path::Path,
};
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub gets: u64,
    pub got_bytes: u64,
    pub puts: u64,
    pub put_bytes: u64,
    /// Requests that met a fault.
    pub faults: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Fail(std::io::ErrorKind),
    /// Wait for [`Spy::heal`].
    Hold,
}

#[derive(Debug)]
pub struct Spy {
    inner: Arc<dyn ObjectStore>,
    counts: watch::Sender<Counts>,
    /// A fault, and how many more requests meet it.
    fault: Mutex<Option<(Fault, u64)>>,
    healed: watch::Sender<()>,
}

impl Spy {
    pub fn new(inner: Arc<dyn ObjectStore>) -> Self {
        let (counts, healed) = (watch::Sender::default(), watch::Sender::default());
        Self { inner, counts, fault: Mutex::default(), healed }
    }

    pub fn counts(&self) -> Counts {
        *self.counts.borrow()
    }

    pub async fn wait_for(&self, condition: impl FnMut(&Counts) -> bool) {
        self.counts.subscribe().wait_for(condition).await.unwrap();
    }

    pub fn inject(&self, fault: Fault, requests: u64) {
        *self.fault.lock() = Some((fault, requests));
    }

    pub fn heal(&self) {
        *self.fault.lock() = None;
        self.healed.send_replace(());
    }

    async fn admit(&self) -> Result<()> {
        let fault = match &mut *self.fault.lock() {
            Some((fault, left @ 1..)) => {
                *left -= 1;
                *fault
            }
            _ => return Ok(()),
        };
        let mut healed = self.healed.subscribe();
        self.counts.send_modify(|counts| counts.faults += 1);
        match fault {
            Fault::Fail(kind) => {
                let source = Box::new(std::io::Error::from(kind));
                Err(object_store::Error::Generic { store: "spy", source })
            }
            Fault::Hold => {
                healed.changed().await.unwrap();
                Ok(())
            }
        }
    }
}

impl fmt::Display for Spy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Spy({})", self.inner)
    }
}

#[async_trait::async_trait]
impl ObjectStore for Spy {
    async fn put_opts(
        &self,
        at: &Path,
        payload: PutPayload,
        opts: PutOptions,
    ) -> Result<PutResult> {
        self.admit().await?;
        self.counts.send_modify(|counts| {
            counts.puts += 1;
            counts.put_bytes += payload.content_length() as u64;
        });
        self.inner.put_opts(at, payload, opts).await
    }

    async fn get_opts(&self, at: &Path, opts: GetOptions) -> Result<GetResult> {
        self.admit().await?;
        let got = self.inner.get_opts(at, opts).await?;
        self.counts.send_modify(|counts| {
            counts.gets += 1;
            counts.got_bytes += got.range.end - got.range.start;
        });
        Ok(got)
    }

    async fn put_multipart_opts(
        &self,
        at: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(at, opts).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, opts: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, opts).await
    }
}
