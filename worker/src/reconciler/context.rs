//! What the reconciler's loops and every sandbox's task share.

use std::sync::Arc;

use coppice_mesh::Schedulers;
use tokio::sync::Semaphore;

use super::{
    backend::{Fence, HostBackend},
    backoff::Jitter,
    lease::Lease,
    reporter::Reporter,
};

/// Compressing and encrypting a checkpoint can use a whole CPU, and guests must keep most of the
/// CPUs.
const CPUS_PER_CHECKPOINT: u32 = 4;

pub struct Context {
    pub schedulers: Schedulers,
    pub backend: Arc<dyn HostBackend>,
    pub fence: Arc<dyn Fence>,
    pub lease: Lease,
    pub reporter: Reporter,
    pub jitter: Jitter,
    pub checkpoint_permits: Arc<Semaphore>,
}

impl Context {
    pub fn new(
        schedulers: Schedulers,
        backend: Arc<dyn HostBackend>,
        fence: Arc<dyn Fence>,
        cpus: u32,
        seed: u64,
    ) -> Self {
        let jitter = Jitter::new(seed);
        let checkpoints = (cpus / CPUS_PER_CHECKPOINT).max(2) as usize;
        Self {
            reporter: Reporter::new(schedulers.clone(), jitter.clone()),
            lease: Lease::new(fence.clone()),
            checkpoint_permits: Arc::new(Semaphore::new(checkpoints)),
            schedulers,
            backend,
            fence,
            jitter,
        }
    }
}
