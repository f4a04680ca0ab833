//! A volume that needs no cluster, for tests and fuzzing.

use std::sync::Arc;

use coppice_storage::{DataKey, Keyring, Store, StoreConfig};
use object_store::memory::InMemory;

use crate::{
    Coordinator, LocalCoordinator, MemoryPool, Origin, Root, SavedSession, Session, TreeBackend,
    TreeConfig,
};

/// A volume whose head is in this process. So are its chunks, unless `store` is replaced.
#[derive(Clone)]
pub struct MemoryVolume {
    pub store: Store,
    pub key: DataKey,
    pub head: Arc<LocalCoordinator>,
    pub memory: Arc<MemoryPool>,
}

impl Default for MemoryVolume {
    fn default() -> Self {
        Self::new()
    }
}

impl MemoryVolume {
    pub fn new() -> Self {
        Self {
            store: Store::with_object_store(Arc::new(InMemory::new()), StoreConfig::new("memory:")),
            key: DataKey::generate(),
            head: Arc::new(LocalCoordinator::new(Root::empty(), 1 << 42)),
            memory: MemoryPool::new(1 << 30),
        }
    }

    /// The session of a new sandbox's read-write mount.
    pub async fn session(&self) -> Arc<Session> {
        self.restore(None, Origin::Restored).await
    }

    pub async fn restore(&self, saved: Option<&SavedSession>, origin: Origin) -> Arc<Session> {
        self.session_with(self.head.clone(), saved, origin).await
    }

    /// Like [`Self::restore`], with a coordinator that stands between the session and the head.
    pub async fn session_with(
        &self,
        coordinator: Arc<dyn Coordinator>,
        saved: Option<&SavedSession>,
        origin: Origin,
    ) -> Arc<Session> {
        let tables = self.store.tables(self.key.clone(), Keyring::default());
        let config = TreeConfig { tables, coordinator, memory: self.memory.clone() };
        let backend = TreeBackend::open(config, saved.map(|saved| (saved, origin))).await;
        Session::new(Arc::new(backend.expect("the saved session opens")), false, origin, saved)
    }
}
