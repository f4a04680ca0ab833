//! What keeps the ledger and the feed small.

use std::ptr;

use super::*;
use crate::{feed::Feed, stored::Position};

/// Whether a sandbox's row and its parent snapshot's hold one copy of their images.
fn shares_images(ledger: &Ledger, id: &str) -> bool {
    let Sandbox { head, parent, .. } = ledger.sandboxes.get(id).unwrap();
    let [_, own] = ledger.sandboxes.encoded(id).unwrap().parts();
    let [_, parents] = ledger.snapshots.encoded(&parent.unwrap()).unwrap().parts();
    assert_eq!(own, head.encode_to_vec());
    ptr::eq(own, parents)
}

#[test]
fn a_suspended_sandbox_shares_its_images_with_its_snapshot_also_after_a_load() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime::default());
    // The second suspend prunes the first one's snapshot, and so rewrites its own.
    for _ in 0..2 {
        harness.suspend("a").unwrap();
        harness.succeed("a");
        assert!(shares_images(&harness.ledger, "a"));
        let loaded = Ledger::load(harness.ledger.dump()).unwrap();
        assert!(shares_images(&loaded, "a"));
        assert!(loaded == harness.ledger);
        harness.resume("a", None).unwrap();
        harness.succeed("a");
    }
}

#[test]
fn a_sandbox_keeps_its_images_when_its_snapshot_is_deleted() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime::default());
    harness.snapshot("a", Some("kept")).unwrap();
    harness.succeed("a");
    let head = harness.get("a").head;
    assert!(shares_images(&harness.ledger, "a"));
    harness.apply(Command::DeleteSnapshot("kept".into())).unwrap();
    assert_eq!(harness.get("a").head, head);
}

#[test]
fn the_feed_keeps_a_fixed_number_of_events_without_their_environments() {
    let mut harness = Harness::new();
    let mut follower = Ledger::load(harness.ledger.dump()).unwrap();
    let env = [("A".to_owned(), "x".repeat(60_000))].into();
    harness.create("a", Settings { env, ..Settings::default() }).unwrap();
    let (_, mut effects) = follower.apply(harness.log.pop().unwrap());
    let event = effects.transitions.pop().unwrap();
    assert!(event.view.len() < 200);

    let (feed, revision) = (Feed::default(), effects.revision);
    feed.publish(Effects { transitions: vec![event; 32_770], ..effects });
    let after = |nth| {
        let cursor: Position = format!("{revision}-{nth}").parse().unwrap();
        feed.events_after(cursor, &follower, TENANT).map(drop).map_err(|error| error.code)
    };
    assert_eq!([after(1), after(2)], [Err(Code::HistoryChanged), Ok(())]);
}

#[test]
fn a_suspended_sandbox_pays_for_its_base_disk_once_and_for_no_timeline() {
    let bytes = |format| {
        let mut harness = Harness::at_format(format);
        let base = Images { disk: vec![1; 100].into(), ..images("") };
        harness.ledger.warm.put(&WarmMachine { flavor: flavor(SIZE), images: base, used_ms: 0 });
        harness.running("a", Lifetime::default());
        harness.suspend("a").unwrap();
        harness.succeed("a");
        (harness.ledger.event_outbox, harness.ledger.usage_outbox) = Default::default();
        harness.ledger.dump().concat().iter().flat_map(EncodedRow::parts).map(<[u8]>::len).sum()
    };
    let (before, now): (usize, usize) = (bytes(3), bytes(FORMAT));
    assert_eq!(now - before, 103, "a reference of 100 bytes, with its tag and its length");
}
