//! How the parts of a process are asked for their state.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{Sheet, process, tally};

/// Three of these fit in the ten seconds that Prometheus gives a scrape.
const PATIENCE: Duration = Duration::from_secs(3);

#[async_trait]
pub trait Probe: Send + Sync + 'static {
    /// Fails with the reason why it is not ready.
    async fn readiness(&self) -> Result<(), String> {
        Ok(())
    }

    /// Whatever may keep it waiting should come last, as it is cut short.
    async fn measure(&self, sheet: &mut Sheet);
}

type Parts = BTreeMap<&'static str, Option<Arc<dyn Probe>>>;

/// Clones share it.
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
            let answer = timeout(PATIENCE, probe.readiness()).await;
            answer.map_err(|_| format!("the {part} does not answer"))??;
        }
        Ok(())
    }

    /// All the metrics of the process, as OpenMetrics text.
    pub(crate) async fn scrape(&self, started: SystemTime) -> String {
        let mut sheet = Sheet::default();
        process::measure(&mut sheet, started);
        for probe in self.parts().into_values().flatten() {
            _ = timeout(PATIENCE, probe.measure(&mut sheet)).await;
        }
        sheet.into_text() + &tally() + "# EOF\n"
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
