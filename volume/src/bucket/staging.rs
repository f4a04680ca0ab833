//! Where writes wait until their file is published.
//!
//! It is a private volume of our own kind, with one empty file. Each draft is a handle of that file,
//! and is never published. So drafts have the same bounds on memory as any volume's, overflow into
//! the chunk store under the tenant's key, and are saved with a snapshot.

use std::sync::Arc;

use coppice_proto::volumes::{
    Create, Open, OpenFile, ROOT_INODE, reply::Outcome, request::Operation,
};
use coppice_storage::Tables;
use nix::libc::S_IFREG;
use tokio::sync::OnceCell;

use super::Result;
use crate::{
    Backend, Client, Errno, LocalCoordinator, MemoryPool, Origin, Root, SavedSession, Session,
    TreeBackend, TreeConfig, limits,
};

pub(super) struct Staging {
    pub client: Client,
    /// The inode of the one file. A mount that writes nothing never makes it.
    file: OnceCell<u64>,
}

impl Staging {
    pub async fn open(
        tables: Tables,
        memory: Arc<MemoryPool>,
        saved: &SavedSession,
    ) -> coppice_storage::Result<Self> {
        let coordinator =
            Arc::new(LocalCoordinator::new(Root::empty(), limits::BUCKET_DRAFT_BYTES));
        let config = TreeConfig { tables, coordinator, memory };
        let tree = TreeBackend::open(config, Some((saved, Origin::Continued))).await?;
        let session = Session::new(Arc::new(tree), false, Origin::Continued, None);
        Ok(Self { client: Client::new(session), file: OnceCell::new() })
    }

    pub fn backend(&self) -> &dyn Backend {
        self.client.session().backend()
    }

    pub async fn new_draft(&self) -> Result<OpenFile> {
        let create = Create {
            parent: ROOT_INODE,
            name: "drafts".into(),
            mode: S_IFREG,
            ..Create::default()
        };
        let create = || async { self.client.create(create).await.map(|file| file.inode) };
        // The client's own numbers start again in each process, and a restored draft may have one.
        let (inode, handle) =
            (*self.file.get_or_try_init(create).await?, rand::random_range(1..u64::MAX));
        match self.client.session().call(Operation::Open(Open { inode, handle }), 0).await? {
            Some(Outcome::Attributes(file)) => {
                Ok(OpenFile { handle, inode, version: file.version })
            }
            _ => Err(Errno::EIO),
        }
    }
}
