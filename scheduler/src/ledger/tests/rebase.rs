use super::*;

impl Harness {
    /// Takes a snapshot of `a` and deletes it, and returns its images.
    fn advance_head(&mut self) -> Images {
        self.snapshot("a", None).unwrap();
        self.succeed("a");
        let Sandbox { head, parent, .. } = self.get("a");
        self.apply(Command::DeleteSnapshot(parent.unwrap())).unwrap();
        head
    }

    /// Reports a rebase of `a`, and returns whether `previous` is still a root.
    fn keeps_after_rebase(&mut self, onto: &Images, previous: &Images) -> bool {
        self.report("a", Payload::Rebased(onto.clone())).unwrap();
        self.ledger.roots(Holders::First)().images.iter().any(|(_, it)| it == previous)
    }
}

#[test]
fn the_previous_head_is_a_root_until_the_worker_has_rebased_onto_the_current_one() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime::default());
    let first = harness.advance_head();
    assert!(!harness.ledger.awaits_rebase(&harness.get("a")), "the origin is kept anyway");
    let (second, third) = (harness.advance_head(), harness.advance_head());
    let before = harness.get("a");
    assert!(harness.ledger.awaits_rebase(&before));
    for late in [&first, &second] {
        assert!(harness.keeps_after_rebase(late, &second));
    }
    assert!(!harness.keeps_after_rebase(&third, &second));

    let after = harness.get("a");
    assert!(!harness.ledger.awaits_rebase(&after));
    assert_eq!((after.version, after.assignment()), (before.version, before.assignment()));
    let payload = Some(Payload::Rebased(third));
    let repeat = SandboxReport { sandbox: "a".into(), epoch: after.epoch, payload };
    assert_eq!(harness.ledger.affected_by(&repeat), Ok(None), "a repeat needs no entry");
}

#[test]
fn a_rebase_has_no_effect_before_format_4() {
    let mut harness = Harness::at_format(3);
    harness.running("a", Lifetime::default());
    let (first, second) = (harness.advance_head(), harness.advance_head());
    assert!(harness.keeps_after_rebase(&second, &first));
}
