//! Samples the cluster while the load runs, as far as the key allows.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use coppice_client::{
    Client, Code,
    api::{Cluster, Map, Pool, Worker, WorkerState},
};
use tokio::time::{sleep, timeout};

use super::hosts::Hosts;
use crate::{
    report::{Environment, Fleet, Overcommit, Sample, Size},
    show::ratio,
};

const SAMPLE_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_SAMPLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough for several heartbeats.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(12);
const SETTLE_INTERVAL: Duration = Duration::from_millis(250);

pub struct ClusterMonitor {
    client: Client,
    /// The cluster's latest status. It is never set without an admin key.
    cluster: Option<Cluster>,
    /// The size of the pool that serves the run, if one does.
    pooled: Option<Size>,
    pub hosts: Hosts,
}

impl ClusterMonitor {
    pub async fn start(client: &Client) -> Result<Self> {
        let first = timeout(FIRST_SAMPLE_TIMEOUT, client.cluster()).await;
        let cluster = match first.context("the cluster did not answer in 30 s")? {
            Err(error) if error.code() == Some(Code::Forbidden) => None,
            cluster => Some(cluster?),
        };
        Ok(Self { client: client.clone(), cluster, pooled: None, hosts: Hosts::default() })
    }

    /// Fills in what the cluster is made of, and how busy it is without the load.
    pub async fn read_baseline(&mut self, setting: &mut Environment, worker_labels: &Map) {
        let pools = timeout(SAMPLE_TIMEOUT, self.client.pools()).await;
        let pool = pools.into_iter().flatten().flatten().find(|it| serves(it, &setting.sandbox));
        setting.pool = pool.as_ref().map_or(0, |pool| pool.target);
        self.pooled = pool.map(|_| setting.sandbox.clone());

        self.wait_for_fresh_samples().await;
        let clock = self.hosts.clock();
        self.wait_for_fresh_samples().await;
        let idle_cpu_share = self.hosts.since(&clock).map(|(busy_s, all_s)| busy_s / all_s);
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        setting.generator_on_a_worker = boot_id.is_ok_and(|id| clock.contains_key(id.trim()));
        setting.fleet = self.cluster.as_ref().map(|cluster| {
            let ready = || cluster.workers.iter().filter(|it| it.state == WorkerState::Ready);
            let overcommit = ready().find_map(|worker| {
                let (real, offered) = (worker.hardware.as_ref()?, worker.capacity);
                Some(Overcommit {
                    cpu: ratio(offered.vcpus as f64, real.cpus.into()),
                    memory: ratio(offered.memory_mib as f64, real.memory_mib as f64),
                    disk: ratio(offered.disk_mib as f64, real.disk_mib as f64),
                })
            });
            let has_labels = |worker: &&Worker| {
                worker_labels.iter().all(|(key, value)| worker.labels.get(key) == Some(value))
            };
            let eligible = ready().filter(has_labels).filter_map(|it| it.hardware.as_ref());
            let eligible = BTreeMap::from_iter(eligible.map(|it| (&it.boot_id, it.cpus)));
            Fleet {
                eligible_cpus: eligible.into_values().reduce(u32::saturating_add),
                schedulers: cluster.members.len() as u64,
                workers: ready().count() as u64,
                releases: ready().map(|worker| worker.release.clone()).collect(),
                hosts: self.hosts.kinds(),
                overcommit,
                idle_cpu_share,
            }
        });
    }

    /// Waits until each host has been read again, and says whether that happened.
    pub async fn wait_for_fresh_samples(&mut self) -> bool {
        if self.cluster.is_none() {
            return false;
        }
        let waiting = async {
            self.take_sample().await;
            let clock = self.hosts.clock();
            while self.hosts.clock().iter().any(|(host, now)| clock.get(host) == Some(now)) {
                sleep(SETTLE_INTERVAL).await;
                self.take_sample().await;
            }
        };
        timeout(SETTLE_TIMEOUT, waiting).await.is_ok()
    }

    /// A failed sample leaves a gap.
    pub async fn take_sample(&mut self) -> Sample {
        timeout(SAMPLE_TIMEOUT, self.try_sample()).await.ok().flatten().unwrap_or_default()
    }

    async fn try_sample(&mut self) -> Option<Sample> {
        let ready = |pools: &[Pool]| {
            let size = self.pooled.as_ref()?;
            pools.iter().find(|pool| serves(pool, size)).map(|pool| pool.ready)
        };
        if self.cluster.is_none() {
            // Only where there is a pool, since this counts against the tenant's rate.
            self.pooled.as_ref()?;
            let pool_ready = ready(&self.client.pools().await.ok()?);
            return Some(Sample { pool_ready, ..Sample::default() });
        }
        let cluster = self.client.cluster().await.ok().filter(|it| it.problem.is_none())?;
        let (taken, offered) = (cluster.reserved, cluster.capacity);
        let shares = [
            (taken.vcpus, offered.vcpus),
            (taken.memory_mib, offered.memory_mib),
            (taken.disk_mib, offered.disk_mib),
        ];
        let sample = Sample {
            pool_ready: ready(&cluster.pools),
            vms: Some(cluster.workers.iter().map(|it| it.sandboxes + it.pooled).sum()),
            term: cluster.term,
            reserved_shares: Some(
                shares.map(|(taken, offered)| ratio(taken as f64, offered as f64)),
            ),
            ..self.hosts.read(&cluster.workers)
        };
        self.cluster = Some(cluster);
        Some(sample)
    }
}

fn serves(pool: &Pool, size: &Size) -> bool {
    (&pool.template, pool.vcpus, pool.memory_mib, pool.disk_mib)
        == (&size.template, size.vcpus, size.memory_mib, size.disk_mib)
}
