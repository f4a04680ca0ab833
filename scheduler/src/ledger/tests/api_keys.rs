//! Keys as entries apply them: large revocations, and changes that overtake a plan.

use coppice_proto::cluster::{ApiKey, Grant, Scope};

use super::*;
use crate::stored::AddKey;

impl Harness {
    fn apply_as(&mut self, key: &ApiKey, command: Command) -> Option<Code> {
        let (tenant, key, command) = (TENANT.into(), Some(key.id.clone()), Some(command));
        let entry = Entry { now_ms: self.now_ms, tenant, key, command, ..Entry::default() };
        let verdict = self.ledger.apply(entry).0;
        self.answer(&verdict)?.err()
    }

    fn new_digest(&mut self) -> Bytes {
        blake3::hash(self.id("key").as_bytes()).as_bytes().to_vec().into()
    }

    fn root_key(&mut self) -> ApiKey {
        let digest = self.new_digest();
        let add = AddKey { digest: digest.clone(), ..AddKey::default() };
        self.apply(Command::AddKey(add)).unwrap();
        self.ledger.key(&key_id(&digest)).unwrap()
    }

    /// The key lasts for a day.
    fn child_key(&mut self, parent: &ApiKey, grant: Grant) -> ApiKey {
        let key = with_id(ApiKey {
            digest: self.new_digest(),
            grant: Some(grant),
            expires_unix_ms: Some(86_400_000),
            ancestors: parent.ancestors.iter().chain([&parent.id]).cloned().collect(),
            ..parent.clone()
        });
        assert_eq!(self.apply_as(parent, Command::AddChildKey(key.clone())), None);
        key
    }

    fn assert_survives_a_dump(&self) {
        assert!(Ledger::load(self.ledger.dump()).unwrap().keys == self.ledger.keys);
    }
}

fn for_team(team: &str) -> Grant {
    let labels = [("team".to_owned(), team.to_owned())].into();
    Grant { scope: Scope::Manage.into(), labels, ..Grant::default() }
}

#[test]
fn a_large_family_ends_with_one_entry_and_ticks_remove_it() {
    let mut harness = Harness::new();
    let visitor = || Grant { sandbox: Some("web".into()), ..Grant::default() };
    let root = harness.root_key();
    let (backend, kept) =
        (harness.child_key(&root, for_team("a")), harness.child_key(&root, visitor()));
    let mut family = Vec::new();
    for _ in 0..1100 {
        let child = harness.child_key(&backend, visitor());
        family.extend([harness.child_key(&child, visitor()), child]);
    }
    assert_eq!(harness.ledger.keys.short_lived_of(TENANT), 2201);

    assert_eq!(harness.apply_as(&root, Command::RevokeKey(backend.id.clone())), None);
    assert!(family.iter().all(|key| harness.ledger.key(&key.id).is_err()));
    let mut ticks = 0;
    while harness.ledger.keys.is_being_revoked(&backend.id) {
        harness.assert_survives_a_dump();
        assert_eq!(harness.ledger.next_due(), Some(0));
        harness.advance(0);
        ticks += 1;
    }
    assert_eq!((ticks, harness.ledger.keys.len()), (2, 2));
    assert_eq!(harness.ledger.keys.short_lived_of(TENANT), 1);

    harness.advance(86_400);
    assert!(harness.ledger.key(&kept.id).is_err() && harness.ledger.key(&root.id).is_ok());
    harness.assert_survives_a_dump();
}

#[test]
fn an_entry_is_refused_if_its_key_has_lost_its_reach_since_the_plan() {
    let mut harness = Harness::new();
    let root = harness.root_key();
    let (ours, theirs) =
        (harness.child_key(&root, for_team("a")), harness.child_key(&root, for_team("b")));
    harness
        .create("box", Settings { labels: for_team("a").labels, ..Settings::default() })
        .unwrap();
    harness.succeed("box");
    let delete = || Command::Delete("box".into());
    assert_eq!(harness.apply_as(&theirs, delete()), Some(Code::NotFound));
    let unlisted = Command::DeleteTemplate("base".into());
    assert_eq!(harness.apply_as(&ours, unlisted), Some(Code::Forbidden));
    harness.apply(Command::RevokeKey(root.id)).unwrap();
    assert_eq!(harness.apply_as(&ours, delete()), Some(Code::Unauthorized));
    assert_eq!(harness.state("box"), State::Running);
}

#[test]
fn the_same_keys_reach_a_snapshot_once_its_sandbox_is_forgotten() {
    let mut harness = Harness::new();
    let root = harness.root_key();
    let (ours, theirs) =
        (harness.child_key(&root, for_team("a")), harness.child_key(&root, for_team("b")));
    harness
        .create("box", Settings { labels: for_team("a").labels, ..Settings::default() })
        .unwrap();
    harness.succeed("box");
    harness.snapshot("box", Some("golden")).unwrap();
    harness.succeed("box");
    harness.delete("box").unwrap();
    harness.advance(3600);
    assert!(!harness.ledger.sandboxes.contains("box"));

    let delete = || Command::DeleteSnapshot("golden".into());
    assert_eq!(harness.apply_as(&theirs, delete()), Some(Code::NotFound));
    assert_eq!(harness.apply_as(&ours, delete()), None);
}
