//! Limits the reader processes, and keeps each for a while for more calls on the same images.

use std::{collections::VecDeque, convert::Infallible, path::Path, time::Duration};

use coppice_proto::{Code, Result};
use coppice_storage::ImageRef;
use coppice_telemetry::Scrape;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use super::{
    process::{MEMORY_MIB, ReaderCommand, Spawner},
    reader::{self, Reader},
    tickets::Grant,
};
use crate::{
    error::explain,
    limiter::{Permit, TenantLimiter},
};

const IDLE_LIFE: Duration = Duration::from_secs(30);
const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);

/// All that a reader is ever shown: one tenant's one or two images.
type Scope = (String, Vec<ImageRef>);

struct Idle {
    reader: Reader,
    scope: Scope,
    expires: Instant,
}

pub struct ReaderPool {
    spawner: Spawner,
    limiter: TenantLimiter,
    is_short_of_memory: Box<dyn Fn() -> bool + Send + Sync>,
    /// Oldest first.
    idle: Mutex<VecDeque<Idle>>,
    became_idle: Notify,
}

/// A reader that is taken for one call. It is killed unless it is given back.
pub struct Lease {
    pub reader: Reader,
    scope: Scope,
    _permit: Permit,
}

impl ReaderPool {
    pub fn new(
        command: ReaderCommand,
        data_dir: &Path,
        cpus: usize,
        memory_mib: u64,
        is_short_of_memory: impl Fn() -> bool + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            spawner: Spawner::start(command, data_dir.join("empty"))?,
            limiter: TenantLimiter::new(tenant_share(cpus, memory_mib)),
            is_short_of_memory: Box::new(is_short_of_memory),
            idle: Mutex::default(),
            became_idle: Notify::new(),
        })
    }

    pub async fn take(&self, grant: &Grant) -> Result<Lease> {
        let permit = timeout(QUEUE_TIMEOUT, self.limiter.acquire(&grant.tenant)).await;
        let _permit = permit.ok().and_then(Result::ok).ok_or_else(|| {
            Code::LimitExceeded.because("too many disks are being read at once; try again")
        })?;
        let images = grant.images.iter().map(|image| image.reference().clone());
        let scope = (grant.tenant.clone(), images.collect());
        let reader = match self.take_idle(&scope) {
            Some(reader) => reader,
            None => {
                self.make_room()?;
                let failed = |error| explain(Code::Unavailable, "starting a disk's reader", &error);
                let (process, socket) = self.spawner.spawn().await.map_err(failed)?;
                Reader::new(process, socket, &grant.images).await?
            }
        };
        Ok(Lease { reader, scope, _permit })
    }

    fn take_idle(&self, scope: &Scope) -> Option<Reader> {
        let mut idle = self.idle.lock();
        while let Some(index) = idle.iter().rposition(|it| it.scope == *scope) {
            if let Some(found) = idle.remove(index).filter(|it| !it.reader.has_exited()) {
                return Some(found.reader);
            }
        }
        None
    }

    /// Ends idle readers to stay within the limit. While the host is short of memory there is only
    /// one reader, so that reading does not push sandboxes out.
    fn make_room(&self) -> Result<()> {
        let (is_short, mut idle) = ((self.is_short_of_memory)(), self.idle.lock());
        let excess = idle.len().saturating_sub(if is_short { 0 } else { self.limiter.available() });
        idle.drain(..excess);
        if is_short && self.limiter.in_use() > 1 {
            return Err(
                Code::NoCapacity.because("the worker is too short of memory to read a disk")
            );
        }
        Ok(())
    }

    /// The reader must have ended its call.
    pub fn give_back(&self, Lease { reader, scope, _permit }: Lease) {
        self.idle.lock().push_back(Idle { reader, scope, expires: Instant::now() + IDLE_LIFE });
        self.became_idle.notify_one();
    }

    pub async fn expire_loop(&self) -> Infallible {
        loop {
            let next = {
                let mut idle = self.idle.lock();
                idle.retain(|it| it.expires > Instant::now());
                idle.front().map(|it| it.expires)
            };
            match next {
                Some(expires) => sleep_until(expires).await,
                None => self.became_idle.notified().await,
            }
        }
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        reader::init_metrics();
        let (busy, idle) = (self.limiter.in_use() as u64, self.idle.lock().len() as u64);
        let help = "The processes that read stored disks";
        scrape.gauges(
            "coppice_worker_disk_readers",
            help,
            "state",
            [("busy", busy), ("idle", idle)],
        );
    }
}

/// The readers that one tenant may use at once. The host runs twice as many. They mostly wait for
/// the store or for a client, and even at their limit they take at most half of a large host's
/// memory.
fn tenant_share(cpus: usize, memory_mib: u64) -> usize {
    let fit = usize::try_from(memory_mib / 4 / MEMORY_MIB).unwrap_or(usize::MAX);
    fit.min(cpus * 2).clamp(2, 32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_follows_the_host() {
        let hosts = [(1, 1), (2, 8), (64, 16), (8, 64), (192, 1024)];
        assert_eq!(hosts.map(|(cpus, gib)| tenant_share(cpus, gib << 10)), [2, 4, 8, 16, 32]);
    }
}
