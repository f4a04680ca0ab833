//! What the reconciler's tests share.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use coppice_mesh::{Dialer, Link, Schedulers};
use coppice_proto::cluster::WorkerInfo;

use super::{Fence, HostBackend, PlacementId, Reconciler, ReconcilerConfig};

/// A reconciler whose only scheduler is behind `link`, and whose fence never kills.
pub fn reconciler(backend: Arc<dyn HostBackend>, link: Link, standby_for: Duration) -> Reconciler {
    let dialer = Dialer::new(move |_, _| Ok(link.clone()));
    Reconciler::new(ReconcilerConfig {
        schedulers: Schedulers::new(&dialer, &["scheduler"]).unwrap(),
        info: WorkerInfo::default(),
        backend,
        fence: Arc::new(HarmlessFence),
        seed: 0,
        standby_for,
    })
}

pub fn silent_link() -> Link {
    Link::new(tower::service_fn(|_| std::future::pending()))
}

struct HarmlessFence;

#[async_trait]
impl Fence for HarmlessFence {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    async fn extend(&self, _: Duration) -> Result<()> {
        Ok(())
    }

    async fn register(&self, _: &PlacementId) -> Result<()> {
        Ok(())
    }

    async fn unregister(&self, _: &PlacementId) -> Result<()> {
        Ok(())
    }

    async fn has_killed(&self, _: &PlacementId) -> bool {
        false
    }
}
