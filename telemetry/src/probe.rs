//! Readiness and gauges, collected from each part of a process.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{Scrape, encode_metrics, process};

/// The timeout for one probe. Three fit in the ten seconds that Prometheus allows a scrape.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

#[async_trait]
pub trait Probe: Send + Sync + 'static {
    /// Fails with the reason why it is not ready.
    async fn readiness(&self) -> Result<(), String> {
        Ok(())
    }

    /// Adds this part's gauges. Add those that may block last, since the call is cancelled at a
    /// timeout.
    async fn measure(&self, scrape: &mut Scrape);
}

type Parts = BTreeMap<&'static str, Option<Arc<dyn Probe>>>;

/// The probes of a process. Clones share the same set.
#[derive(Clone, Default)]
pub struct Probes(Arc<Mutex<Parts>>);

impl Probes {
    /// The process is not ready before each of these has been added.
    pub fn awaiting(parts: &[&'static str]) -> Self {
        Self(Arc::new(Mutex::new(parts.iter().map(|part| (*part, None)).collect())))
    }

    pub fn add(&self, part: &'static str, probe: impl Probe) {
        self.0.lock().insert(part, Some(Arc::new(probe)));
    }

    pub async fn readiness(&self) -> Result<(), String> {
        for (part, probe) in self.parts() {
            let probe = probe.ok_or_else(|| format!("the {part} is starting"))?;
            let answer = timeout(PROBE_TIMEOUT, probe.readiness()).await;
            answer.map_err(|_| format!("the {part} does not answer"))??;
        }
        Ok(())
    }

    /// All the metrics of the process, as OpenMetrics text.
    pub(crate) async fn scrape(&self, started: SystemTime) -> String {
        let mut scrape = Scrape::default();
        process::measure(&mut scrape, started);
        for probe in self.parts().into_values().flatten() {
            _ = timeout(PROBE_TIMEOUT, probe.measure(&mut scrape)).await;
        }
        scrape.into_text() + &encode_metrics() + "# EOF\n"
    }

    fn parts(&self) -> Parts {
        self.0.lock().clone()
    }
}

impl std::fmt::Debug for Probes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.lock().keys()).finish()
    }
}
