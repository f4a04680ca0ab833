//! The workers' machines, as their heartbeats describe them.

use std::collections::BTreeMap;

use coppice_client::api::{Hardware, Worker, WorkerState};

use crate::{
    report::{Host, Memory, Sample},
    show::ratio,
};

/// Over a shorter time than this, a share of the CPUs is mostly rounding.
const SHORTEST_MS: u64 = 1000;

/// By boot id: the milliseconds that its CPUs have been busy, and those that have passed.
pub type CpuTimes = BTreeMap<String, (u64, u64)>;

#[derive(Default)]
pub struct Hosts(BTreeMap<String, Machine>);

#[derive(Default)]
struct Machine {
    latest: Hardware,
    is_present: bool,
    /// The reading that the next CPU share is measured from.
    anchor: (u64, u64),
    cpu_share: Option<f64>,
    regression: Regression,
}

/// The sums for a least-squares line of memory against VMs, about their means.
#[derive(Default)]
struct Regression {
    count: u64,
    mean: (f64, f64),
    xx: f64,
    xy: f64,
    yy: f64,
}

impl Hosts {
    /// Returns the hosts' part of a sample.
    pub fn read(&mut self, workers: &[Worker]) -> Sample {
        let mut found = BTreeMap::<&str, (&Hardware, u64)>::new();
        for worker in workers {
            let is_silent = matches!(worker.state, WorkerState::Unreachable | WorkerState::Lost);
            let Some(hardware) = worker.hardware.as_ref().filter(|_| !is_silent) else { continue };
            let (latest, vms) = found.entry(&hardware.boot_id).or_insert((hardware, 0));
            *vms += worker.sandboxes + worker.pooled;
            if times(hardware).1 > times(latest).1 {
                *latest = hardware;
            }
        }
        self.0.values_mut().for_each(|machine| machine.is_present = false);
        for (id, (hardware, vms)) in found {
            self.0.entry(id.into()).or_default().read(hardware, vms);
        }
        let most = |of: fn(&Machine) -> Option<f64>| self.present().filter_map(of).reduce(f64::max);
        Sample {
            cpu_share: most(|it| it.cpu_share),
            memory_share: most(|it| used_share(it.latest.memory_mib, it.latest.free_memory_mib)),
            disk_share: most(|it| used_share(it.latest.disk_mib, it.latest.free_disk_mib)),
            memory_mib: self.present().map(|it| used_mib(&it.latest)).reduce(u64::saturating_add),
            ..Sample::default()
        }
    }

    pub fn clock(&self) -> CpuTimes {
        self.present().map(|it| (it.latest.boot_id.clone(), times(&it.latest))).collect()
    }

    /// The CPU seconds that were used since then, and those that there were. `None` if a host has
    /// come or gone.
    pub fn since(&self, then: &CpuTimes) -> Option<(f64, f64)> {
        let now = Some(self.clock()).filter(|now| now.keys().eq(then.keys()))?;
        let seconds = |now: u64, then: u64| now.saturating_sub(then) as f64 / 1000.0;
        let spans =
            now.values().zip(then.values()).map(|(a, b)| (seconds(a.0, b.0), seconds(a.1, b.1)));
        spans.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).filter(|(_, all_s)| *all_s > 0.0)
    }

    pub fn kinds(&self) -> Vec<Host> {
        let mut kinds = BTreeMap::new();
        for Hardware { cpu_model, cpus, memory_mib, .. } in self.present().map(|it| &it.latest) {
            // Identical machines report slightly different memory, since their firmware reserves
            // some.
            let kind = Host {
                count: 0,
                cpu_model: cpu_model.clone(),
                cpus: *cpus,
                memory_mib: *memory_mib,
            };
            kinds.entry((cpu_model, cpus, memory_mib >> 10)).or_insert(kind).count += 1;
        }
        kinds.into_values().collect()
    }

    /// Fits one slope of memory against VMs for all hosts, each with its own intercept. `None`
    /// unless the slope stands out from the noise.
    pub fn memory(&self) -> Option<Memory> {
        let sum =
            |of: fn(&Regression) -> f64| self.0.values().map(|it| of(&it.regression)).sum::<f64>();
        let (xx, xy, yy) = (sum(|it| it.xx), sum(|it| it.xy), sum(|it| it.yy));
        let readings: u64 = self.0.values().map(|it| it.regression.count).sum();
        let freedom = readings as f64 - self.0.len() as f64 - 1.0;
        let mib = ratio(xy, xx);
        let variance = ratio((yy - mib * xy).max(0.0), freedom);
        let standard_error_mib = ratio(variance, xx).sqrt();
        // The variances of independent VMs add up to their host's.
        let mean_vms = ratio(sum(|it| it.mean.0 * it.count as f64), readings as f64);
        let deviation_mib = ratio(variance, mean_vms).sqrt();
        (freedom >= 2.0 && mib > 2.0 * standard_error_mib).then_some(Memory {
            mib,
            standard_error_mib,
            deviation_mib,
            readings,
        })
    }

    fn present(&self) -> impl Iterator<Item = &Machine> {
        self.0.values().filter(|machine| machine.is_present)
    }
}

impl Machine {
    fn read(&mut self, hardware: &Hardware, vms: u64) {
        self.is_present = true;
        let (now, before) = (times(hardware), times(&self.latest));
        if now.1 <= before.1 {
            return;
        }
        self.latest = hardware.clone();
        if before.1 == 0 {
            // This reading may be seconds older than the count of VMs.
            self.anchor = now;
            return;
        }
        self.regression.add(vms as f64, used_mib(hardware) as f64);
        let (busy, all) = (now.0.saturating_sub(self.anchor.0), now.1 - self.anchor.1);
        if all >= SHORTEST_MS * u64::from(hardware.cpus) {
            (self.cpu_share, self.anchor) = (Some(ratio(busy as f64, all as f64)), now);
        }
    }
}

impl Regression {
    fn add(&mut self, x: f64, y: f64) {
        self.count += 1;
        let (dx, dy, count) = (x - self.mean.0, y - self.mean.1, self.count as f64);
        self.mean = (self.mean.0 + dx / count, self.mean.1 + dy / count);
        self.xx += dx * (x - self.mean.0);
        self.xy += dx * (y - self.mean.1);
        self.yy += dy * (y - self.mean.1);
    }
}

fn times(hardware: &Hardware) -> (u64, u64) {
    (hardware.cpu_busy_ms, hardware.cpu_busy_ms.saturating_add(hardware.cpu_idle_ms))
}

fn used_mib(hardware: &Hardware) -> u64 {
    hardware.memory_mib.saturating_sub(hardware.free_memory_mib)
}

fn used_share(all: u64, free: u64) -> Option<f64> {
    (all > 0).then(|| all.saturating_sub(free) as f64 / all as f64)
}

#[cfg(test)]
mod tests {
    use coppice_proto::cluster;
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    /// On a host of two CPUs, of which one is busy.
    fn worker(host: &str, second: u64, sandboxes: u64, used_mib: u64) -> Worker {
        let hardware = Some(cluster::Hardware {
            boot_id: host.into(),
            cpus: 2,
            cpu_busy_ms: second * 1000,
            cpu_idle_ms: second * 1000,
            memory_mib: 64_000,
            free_memory_mib: 64_000 - used_mib,
            ..Default::default()
        });
        cluster::WorkerStatus { sandboxes, hardware, ..Default::default() }.into()
    }

    fn slope(seed: u64, each_mib: u64) -> Option<f64> {
        let (mut rng, mut hosts) = (SmallRng::seed_from_u64(seed), Hosts::default());
        for second in 1..100 {
            hosts.read(&[("a", 1000, 0), ("b", 30_000, 50)].map(|(host, at_rest, least)| {
                let vms = least + rng.random_range(0..20);
                worker(host, second, vms, at_rest + vms * each_mib + rng.random_range(0..100))
            }));
        }
        hosts.memory().map(|memory| memory.mib)
    }

    #[test]
    fn the_memory_of_a_vm_is_found_beneath_noise_and_noise_alone_seldom_gives_one() {
        assert!((0..40).all(|seed| (slope(seed, 70).unwrap() - 70.0).abs() < 2.0));
        assert!((0..40).filter_map(|seed| slope(seed, 0)).count() <= 4);
    }

    #[test]
    fn bursts_that_return_their_memory_show_as_a_deviation() {
        let (mut rng, mut hosts) = (SmallRng::seed_from_u64(1), Hosts::default());
        for second in 1..2000 {
            let vms = rng.random_range(10..90);
            let in_a_burst = (0..vms).filter(|_| rng.random_bool(0.1)).count() as u64;
            hosts.read(&[worker("a", second, vms, 500 + vms * 20 + in_a_burst * 300)]);
        }
        // The mean is 20 + 0.1 × 300, and the deviation 300 × √(0.1 × 0.9).
        let Memory { mib, deviation_mib, .. } = hosts.memory().unwrap();
        assert!((mib - 50.0).abs() < 3.0 && (deviation_mib - 90.0).abs() < 6.0);
    }

    #[test]
    fn two_workers_on_one_machine_count_it_once() {
        let mut hosts = Hosts::default();
        hosts.read(&[worker("a", 9, 0, 500), worker("a", 10, 0, 500)]);
        let clock = hosts.clock();
        let sample = hosts.read(&[worker("a", 14, 1, 700), worker("a", 10, 1, 500)]);
        assert_eq!((sample.cpu_share, sample.memory_mib), (Some(0.5), Some(700)));
        assert_eq!((hosts.since(&clock), hosts.kinds().len()), (Some((4.0, 8.0)), 1));
        hosts.read(&[worker("b", 1, 0, 0)]);
        assert_eq!(hosts.since(&clock), None);
    }
}
