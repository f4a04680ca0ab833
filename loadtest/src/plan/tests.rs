use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;
use crate::{
    ramp::{Knee, Limit},
    report::samples,
};

/// 100 a second at the peak.
const GOAL: Goal = Goal {
    per_day: 4_320_000.0,
    peak: 2.0,
    lifetime_s: Some(100.0),
    host_cpus: 16,
    host_memory_mib: 65_536,
    host_disk_mib: None,
    utilisation: 0.5,
    sandbox_cpus: 0.0,
    keep_s: Some(84_600.0),
    commits_per_s: Some(7000.0),
};

fn result<'a>(plan: &'a Plan, what: &str) -> Option<&'a str> {
    plan.lines.iter().find(|line| line.what == what).map(|line| line.result.as_str())
}

#[test]
fn a_plan_agrees_with_the_sums_done_on_paper() {
    let plan = Plan::new(&samples::report(), GOAL).unwrap();
    // 10,000 + 300 run, and 25 + 15 are pooled. Each host offers room for 512.
    assert_eq!((plan.pool, plan.workers, plan.bound_by), (40, 22, "memory in use"));
    let needs = ["processor time", "memory in use", "vCPUs on offer", "memory on offer"]
        .map(|it| result(&plan, it));
    assert_eq!(needs, ["6.25", "20.2", "20.2", "20.2"].map(Some));
    // Three operations of two commits, and a delete.
    assert_eq!(plan.scheduler_headroom, 10.0);
    assert_eq!(plan.bucket_bytes_per_day, 4_320_000.0 * 6.0 * MIB);
    assert_eq!(plan.bucket_bytes, plan.bucket_bytes_per_day);
    assert_eq!(plan.bucket_requests_per_s, 100.0 * (2.0 + 2.0 + 96.0));
}

#[test]
fn bursts_that_coincide_need_room_beyond_the_mean() {
    let mut report = samples::report();
    report.memory.as_mut().unwrap().deviation_mib = 580.0;
    let plan = Plan::new(&report, GOAL).unwrap();
    // 400 × 64 + 3 × 20 × 580 is 60,400 MiB, and a host has 60,416 before its pressure begins.
    assert_eq!((result(&plan, "memory in bursts"), plan.workers), (Some("25.8"), 27));
}

#[test]
fn what_was_not_measured_is_said_and_not_made_up() {
    let mut report = Report { memory: None, ..samples::report() };
    report.stages[0].usage.cpu_s = None;
    let plan = Plan::new(&report, Goal { commits_per_s: None, ..GOAL }).unwrap();
    assert_eq!((result(&plan, "processor time"), plan.workers), (None, 163));
    for words in ["Processor time was not", "Memory was not", "did not show that the schedulers"] {
        assert!(plan.cautions.iter().any(|caution| caution.contains(words)), "{words}");
    }
    report.stages[0].completed = 0;
    assert!(Plan::new(&report, GOAL).is_err());
}

#[test]
fn only_a_knee_that_the_processors_made_sizes_the_fleet() {
    for (resource, expected) in [(Resource::HostCpu, Some("25")), (Resource::Quota, None)] {
        let limit = Some(Limit { resource: Some(resource), evidence: vec![], unseen: vec![] });
        let knee = Some(Knee { held: Some(2.0), missed: Some(3.0), limit });
        let plan = Plan::new(&Report { knee, ..samples::report() }, GOAL).unwrap();
        assert_eq!(result(&plan, "the knee"), expected);
    }
}

#[test]
fn a_knee_is_shared_among_the_processors_that_could_take_the_load() {
    let limit = Limit { resource: Some(Resource::HostCpu), evidence: vec![], unseen: vec![] };
    let knee = Some(Knee { held: Some(2.0), missed: Some(3.0), limit: Some(limit) });
    let mut report = Report { knee, ..samples::report() };
    let fleet = report.setting.fleet.as_mut().unwrap();
    fleet.eligible_cpus = Some(fleet.hosts[0].cpus * u32::try_from(fleet.hosts[0].count).unwrap());
    fleet.hosts[0].count *= 5;
    assert_eq!(result(&Plan::new(&report, GOAL).unwrap(), "the knee"), Some("25"));
}

#[test]
fn the_fleet_carries_the_peak_without_its_spare_and_never_shrinks_as_the_goal_grows() {
    let report = samples::report();
    for seed in 0..500 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let life_s = rng.random_range(1.0..5000.0);
        let goal = Goal {
            per_day: rng.random_range(0.0..25.0_f64).exp2(),
            peak: rng.random_range(1.0..5.0),
            lifetime_s: Some(life_s),
            host_cpus: rng.random_range(1..200),
            host_memory_mib: rng.random_range(1024..1 << 20),
            utilisation: rng.random_range(0.1..1.0),
            sandbox_cpus: rng.random_range(0.0..0.2),
            ..GOAL
        };
        let plan = Plan::new(&report, goal).unwrap();
        let (hosts, rate) = ((plan.workers - 1) as f64, goal.per_day * goal.peak / DAY_S);
        let [cpus, memory] = [goal.host_cpus, goal.host_memory_mib].map(|it| hosts * f64::from(it));
        assert!(
            cpus * goal.utilisation >= rate * (0.5 + life_s * goal.sandbox_cpus),
            "seed {seed}"
        );
        assert!(memory * goal.utilisation >= rate * life_s * 64.0, "seed {seed}");
        assert!(memory * OVERCOMMIT.memory >= rate * life_s * 512.0, "seed {seed}");
        let more = rng.random_range(1.0..3.0);
        for harder in [
            Goal { per_day: goal.per_day * more, ..goal },
            Goal { peak: goal.peak * more, ..goal },
            Goal { lifetime_s: Some(life_s * more), ..goal },
            Goal { host_cpus: goal.host_cpus.div_ceil(2), ..goal },
            Goal { host_disk_mib: Some(100_000), ..goal },
        ] {
            let larger = Plan::new(&report, harder).unwrap();
            assert!(larger.workers >= plan.workers && larger.pool >= plan.pool, "seed {seed}");
        }
    }
}

#[test]
fn a_check_takes_only_the_load_from_the_later_run() {
    let mut later = Report { stages: vec![samples::stage(4.0, 250)], ..samples::report() };
    let usage = &mut later.stages[0].usage;
    (usage.idle_s, usage.vm_s, usage.cpu_s) = (400.0 * 18.0, 400.0 * 25.0, Some(400.0));
    let rows = Vec::from_iter(check(&samples::report(), &later).iter().map(Prediction::cells));
    assert_eq!(rows[0], ["running at once", "80 sandboxes", "100 sandboxes", "-20%"]);
    assert_eq!(rows[1], ["processors kept busy", "2 processors", "4 processors", "-50%"]);
    assert_eq!(rows[3][3], "+0%");
}
