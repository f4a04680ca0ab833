//! What the reconciler's loops and every sandbox's task share.

use std::{sync::Arc, time::Duration};

use coppice_mesh::Schedulers;
use tokio::sync::Semaphore;

use super::{
    backend::{Fence, HostBackend},
    backoff::Jitter,
    lease::Lease,
    reporter::Reporter,
    standby::StandbyTally,
    usage::UsageReporter,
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
    pub usage: UsageReporter,
    pub jitter: Jitter,
    pub checkpoint_permits: Arc<Semaphore>,
    /// How long a standby VM is kept. Zero turns standby off.
    pub standby_for: Duration,
    pub standbys: StandbyTally,
}

impl Context {
    pub fn new(
        schedulers: Schedulers,
        backend: Arc<dyn HostBackend>,
        fence: Arc<dyn Fence>,
        cpus: u32,
        seed: u64,
        standby_for: Duration,
    ) -> Self {
        let jitter = Jitter::new(seed);
        let checkpoints = (cpus / CPUS_PER_CHECKPOINT).max(2) as usize;
        Self {
            reporter: Reporter::new(schedulers.clone(), jitter.clone()),
            usage: UsageReporter::new(schedulers.clone()),
            lease: Lease::new(fence.clone()),
            checkpoint_permits: Arc::new(Semaphore::new(checkpoints)),
            standby_for,
            standbys: StandbyTally::default(),
            schedulers,
            backend,
            fence,
            jitter,
        }
    }

    pub fn wants_standby(&self) -> bool {
        !self.standby_for.is_zero()
            && !self.lease.is_shutting_down()
            && self.backend.has_room_for_standby()
    }
}
