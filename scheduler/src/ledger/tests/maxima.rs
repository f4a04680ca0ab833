//! A tenant's maxima hold for the sandboxes that it already has, and for those under way.

use coppice_proto::cluster::Maxima;

use super::*;
use crate::{ledger::tenant_settings::BATCH_SANDBOXES, stored::Update};

const DAY_S: u32 = 86_400;

impl Harness {
    fn set_maxima(&mut self, maxima: Maxima) {
        self.set_quota(Quota::default());
        self.apply(Command::SetMaxima(maxima)).unwrap();
    }

    fn suspended(&mut self, id: &str, retain_s: Option<u32>) {
        self.running(id, Lifetime { retain_s, ..Lifetime::default() });
        self.suspend(id).unwrap();
        self.succeed(id);
    }
}

fn times(ttl_s: u32, retain_s: u32) -> Maxima {
    Maxima { ttl_s: Some(ttl_s), retain_s: Some(retain_s), ..Maxima::default() }
}

#[test]
fn a_new_maximum_suspends_a_forgotten_sandbox_and_only_its_retention_deletes_it() {
    let mut harness = Harness::new();
    harness.running("forgotten", Lifetime::default());
    harness.running("long", Lifetime { ttl_s: Some(9 * DAY_S), ..Lifetime::default() });
    harness.advance(DAY_S.into());
    harness.running("short", Lifetime { ttl_s: Some(60), ..Lifetime::default() });
    harness.set_maxima(times(60, 600));
    let states = |it: &Harness| ["forgotten", "long", "short"].map(|id| it.state(id));

    harness.advance(59);
    assert_eq!(states(&harness), [State::Running; 3]);
    harness.advance(1);
    assert_eq!(states(&harness), [State::Suspending, State::Suspending, State::Deleted]);
    harness.succeed("forgotten");
    harness.succeed("long");
    harness.advance(599);
    assert_eq!(states(&harness), [State::Suspended, State::Suspended, State::Deleted]);
    harness.advance(1);
    assert_eq!(states(&harness), [State::Deleted; 3]);
}

#[test]
fn a_shorter_retention_counts_from_the_change_and_never_ends_later_than_before() {
    let mut harness = Harness::new();
    let kept = [("ever", None), ("long", Some(9 * DAY_S)), ("ending", Some(DAY_S + 30))];
    kept.into_iter().for_each(|(id, retain_s)| harness.suspended(id, retain_s));
    harness.advance(DAY_S.into());
    let changed_ms = harness.now_ms;
    for _ in 0..2 {
        harness.set_maxima(times(60, 600));
        let left_ms = kept.map(|(id, _)| harness.get(id).retained_until_ms().unwrap() - changed_ms);
        assert_eq!(left_ms, [600_000, 600_000, 30_000]);
        assert_eq!(harness.get("ever").idle_since_ms(), Some(0));
        harness.advance(10);
    }
}

#[test]
fn what_was_planned_before_a_maximum_is_capped_as_it_is_applied() {
    let mut harness = Harness::new();
    harness.running("source", Lifetime::default());
    harness.branch("source", &["copy"]).unwrap();
    harness.set_maxima(Maxima { history_s: Some(5), ..times(60, 600) });
    harness.succeed("source");
    harness.succeed("copy");
    let lifetime = Lifetime { ttl_s: Some(DAY_S), history_s: Some(DAY_S), ..Lifetime::default() };
    harness.running("created", lifetime);
    let (version, settings) = (harness.get("source").version, Settings::default());
    let update = Update { sandbox: "source".into(), version, settings, restart_ttl: true };
    harness.apply(Command::Update(update)).unwrap();

    for (id, history_s) in [("copy", None), ("created", Some(5)), ("source", None)] {
        let Sandbox { settings: Settings { lifetime, .. }, expires_ms, .. } = harness.get(id);
        assert_eq!((lifetime.ttl_s, lifetime.retain_s), (Some(60), Some(600)), "{id}");
        assert_eq!((lifetime.history_s, expires_ms), (history_s, Some(60_000)), "{id}");
    }
}

#[test]
fn ticks_finish_with_a_large_tenant_and_an_update_meanwhile_escapes_nothing() {
    let mut harness = Harness::new();
    (0..2 * BATCH_SANDBOXES).for_each(|index| harness.suspended(&index.to_string(), None));
    harness.running("last", Lifetime::default());
    harness.set_maxima(times(60, 600));
    let unlimited =
        |it: &Harness| it.ledger.sandboxes.all().filter(|it| it.timer().is_none()).count();
    assert_eq!(unlimited(&harness), BATCH_SANDBOXES + 1);

    let Sandbox { id, version, settings, .. } = harness.get("last");
    let update = Update { sandbox: id, version, settings, restart_ttl: false };
    harness.apply(Command::Update(update)).unwrap();
    assert_eq!(harness.get("last").expires_ms, Some(60_000));

    harness.ledger = Ledger::load(harness.ledger.dump()).unwrap();
    for _ in 0..2 {
        assert_eq!(harness.ledger.next_due(), Some(0));
        harness.advance(0);
    }
    assert_eq!((unlimited(&harness), harness.ledger.tenants.next_due()), (0, None));
}

#[test]
fn maxima_that_a_sandbox_is_within_leave_it_alone() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime { ttl_s: Some(60), retain_s: Some(9), ..Lifetime::default() });
    let before = harness.get("a");
    harness.advance(5);
    for maxima in [Maxima::default(), times(60, 600)] {
        harness.set_maxima(maxima);
        assert_eq!(harness.get("a"), before);
    }
}
