use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;
use crate::report::{Cause, Report, Sample, samples};

#[test]
fn the_search_ends_with_the_true_limit_between_what_held_and_what_missed() {
    for seed in 0..500 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (from, limit) = (rng.random_range(0.1..20.0), rng.random_range(-4.0..10.0_f64).exp2());
        let (to, refine) = (from * rng.random_range(1.0..100.0), rng.random_range(0..6));
        let ramp = Ramp { from, to, hold: Duration::from_secs(30), refine };
        let mut tried = Vec::new();
        while let Some(rate) = ramp.next(&tried) {
            assert!(rate <= to && ramp.can_offer(rate) && tried.len() < 14, "seed {seed}");
            tried.push((rate, rate <= limit));
        }
        match bracket(&tried) {
            (Some(held), Some(missed)) if limit >= from => {
                assert!(held <= limit && limit < missed, "seed {seed}");
                assert!(missed - held <= limit / f64::from(1 << refine) * 1.001, "seed {seed}");
            }
            (Some(held), None) => assert!(held == to && to <= limit, "seed {seed}"),
            (_, missed) => assert!(limit < from && missed > Some(limit), "seed {seed}"),
        }
    }
}

fn refused(cause: &str, example: &str) -> Stage {
    let operation = "create".into();
    let errors =
        vec![Cause { cause: cause.into(), operation, count: 100, example: example.into() }];
    Stage { failed: 100, errors, ..samples::stage(4.0, 250) }
}

fn slow(sample: Sample) -> Stage {
    Stage { samples: vec![sample; 8], ..samples::stage(4.0, 3000) }
}

fn limit(report: &Report, bad: Stage) -> Limit {
    let knee = Knee::find(&[samples::stage(2.0, 250), bad], &report.target, &report.setting);
    assert_eq!((knee.held, knee.missed), (Some(2.0), Some(4.0)));
    knee.limit.unwrap()
}

#[test]
fn each_kind_of_evidence_names_its_resource() {
    let calm = Sample { cpu_share: Some(0.3), memory_share: Some(0.2), ..Sample::default() };
    let busy = Sample { cpu_share: Some(0.97), ..calm };
    let mut late = slow(calm);
    late.generator.late_p99_ms = 2000.0;
    let mut blip = slow(calm);
    blip.samples[0] = busy;
    for (stage, expected) in [
        (refused("quota_exceeded", ""), Some(Resource::Quota)),
        (refused("rate_limited", ""), Some(Resource::RequestRate)),
        (refused("no_capacity", "w is short of vCPUs; delete"), Some(Resource::OfferedVcpus)),
        (refused("no_capacity", "w is short of memory or disk; delete"), Some(Resource::Room)),
        (refused("store_unavailable", ""), Some(Resource::Bucket)),
        (refused("shed", ""), Some(Resource::Generator)),
        (Stage { samples: vec![busy], ..refused("shed", "") }, Some(Resource::HostCpu)),
        (Stage { samples: vec![busy], ..refused("timeout", "") }, Some(Resource::HostCpu)),
        (Stage { samples: vec![busy], ..refused("internal", "") }, None),
        (Stage { samples: vec![busy], ..refused("wrong_result", "") }, None),
        (slow(busy), Some(Resource::HostCpu)),
        (slow(Sample { memory_share: Some(0.99), ..calm }), Some(Resource::HostMemory)),
        (slow(Sample { pool_ready: Some(0), ..calm }), Some(Resource::Pool)),
        (late, Some(Resource::Generator)),
        (blip, None),
        (slow(Sample { disk_share: Some(0.99), ..calm }), None),
        (slow(calm), None),
    ] {
        let found = limit(&samples::report(), stage);
        assert_eq!(found.resource, expected, "{:?}", found.evidence);
    }
}

#[test]
fn retries_name_a_resource_only_if_they_are_many_and_say_which() {
    let busy = slow(Sample { cpu_share: Some(0.97), ..Sample::default() });
    for (cause, count, expected) in [
        ("store_unavailable", 1, Resource::HostCpu),
        ("broken_connection", 100, Resource::HostCpu),
        ("store_unavailable", 100, Resource::Bucket),
    ] {
        let retried = vec![Cause { count, ..refused(cause, "").errors.remove(0) }];
        let stage = Stage { retried, arrivals: 1000, ..busy.clone() };
        assert_eq!(limit(&samples::report(), stage).resource, Some(expected), "{count} {cause}");
    }
}

#[test]
fn a_pool_that_was_as_dry_when_the_target_held_is_not_blamed() {
    let Report { target, setting, .. } = samples::report();
    let bad = slow(Sample { pool_ready: Some(0), ..Sample::default() });
    let good = Stage { samples: bad.samples.clone(), ..samples::stage(2.0, 250) };
    assert_eq!(Limit::find(&bad, Some(&good), &target, &setting).resource, None);
}

#[test]
fn without_an_admin_key_nothing_is_blamed_and_the_report_says_what_it_did_not_see() {
    let mut report = samples::report();
    report.setting.fleet = None;
    let found = limit(&report, slow(Sample::default()));
    assert_eq!(found.to_string(), "The evidence does not say what ran out.");
    assert!(found.unseen[0].contains("admin key") && found.evidence[1].contains("slowed most"));
}

#[test]
fn a_stage_that_was_cut_short_counts_for_nothing() {
    let Report { target, setting, .. } = samples::report();
    let stages = [samples::stage(2.0, 250), Stage { cut_short: true, ..samples::stage(4.0, 250) }];
    assert_eq!(
        Knee::find(&stages, &target, &setting),
        Knee { held: Some(2.0), missed: None, limit: None }
    );
}
