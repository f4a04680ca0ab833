//! What a volume must hold, given the writes that were answered. It sees every worker at once, in the
//! order in which things truly happen.

use std::collections::{BTreeMap, BTreeSet};

use coppice_volume::{Commit, Verdict};
use parking_lot::Mutex;

use crate::history::{CoveragePoint, cover, require};

#[derive(Default)]
pub struct Model(Mutex<State>);

#[derive(Default)]
struct State {
    /// Counts the beginnings and ends of operations.
    clock: u64,
    /// The ids of the operations that have begun. The network may deliver one twice.
    begun: BTreeSet<String>,
    /// By id.
    writes: BTreeMap<String, Write>,
    /// The id of the commit that replaced each revision.
    successors: BTreeMap<u64, u64>,
    /// The roots that have been a head, and those whose commits were refused for good.
    heads: BTreeSet<Vec<u8>>,
    refused: BTreeSet<Vec<u8>>,
    /// The latest epoch that a worker has been assigned, by sandbox.
    epochs: BTreeMap<String, u64>,
    /// The commits that were first sent after their sandbox had a later epoch, by id.
    are_fenced: BTreeMap<u64, bool>,
}

struct Write {
    file: String,
    content: Content,
    began: u64,
    synced: Option<u64>,
}

/// A file has two blocks. Each holds the id of the write that made it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Content {
    pub first: String,
    pub second: String,
}

impl Model {
    /// Returns the time, or `None` if this operation has begun before.
    pub fn begin(&self, id: &str) -> Option<u64> {
        let state = &mut *self.0.lock();
        state.clock += 1;
        state.begun.insert(id.into()).then_some(state.clock)
    }

    /// A time that is later than all that has happened so far.
    pub fn now(&self) -> u64 {
        self.0.lock().clock + 1
    }

    /// Call this before a write is published. Its id is in the second block.
    pub fn note_write(&self, file: &str, content: Content, began: u64) {
        let write = Write { file: file.into(), content, began, synced: None };
        self.0.lock().writes.insert(write.content.second.clone(), write);
    }

    pub fn note_synced(&self, id: &str) {
        let state = &mut *self.0.lock();
        state.clock += 1;
        state.writes.get_mut(id).expect("a write is noted first").synced = Some(state.clock);
    }

    /// The files that some write has been synced to.
    pub fn synced_files(&self) -> BTreeSet<String> {
        let state = self.0.lock();
        state.writes.values().filter(|it| it.synced.is_some()).map(|it| it.file.clone()).collect()
    }

    /// A read must find one write's whole content, and no write may have replaced that one before
    /// the read `began`. A file that is missing or empty has the default content.
    pub fn check_read(&self, file: &str, found: &Content, began: u64) {
        let state = self.0.lock();
        let source = state.writes.get(&found.second).filter(|it| it.file == file);
        let is_whole = source.map_or(*found == Content::default(), |it| it.content == *found);
        require!(is_whole, VolumeIntact, "{file} holds {found:?}, which nobody wrote there");

        // A write that was never synced may take effect at any time.
        let settled = source.map_or(0, |it| it.synced.unwrap_or(u64::MAX));
        let replaces = |it: &&Write| {
            it.file == file && it.began > settled && it.synced.is_some_and(|at| at < began)
        };
        let later = state.writes.values().find(replaces).map(|it| &it.content);
        require!(
            later.is_none(),
            VolumeIntact,
            "{file} holds {found:?}, after {later:?} was synced"
        );
    }

    pub fn note_epoch(&self, sandbox: &str, epoch: u64) {
        let state = &mut *self.0.lock();
        let latest = state.epochs.entry(sandbox.into()).or_default();
        *latest = epoch.max(*latest);
    }

    /// Call this each time that a placement sends a commit.
    pub fn note_commit(&self, sandbox: &str, epoch: u64, commit: &Commit) {
        let state = &mut *self.0.lock();
        let is_fenced = state.epochs.get(sandbox).is_some_and(|latest| *latest > epoch);
        state.are_fenced.entry(commit.id).or_insert(is_fenced);
    }

    pub fn check_verdict(&self, commit: &Commit, verdict: &Verdict) {
        let state = &mut *self.0.lock();
        let (Commit { id, base, .. }, root) = (commit, commit.root.tree.to_bytes());
        let (Verdict::Accepted(head) | Verdict::Conflict(head)) = verdict;
        if let Verdict::Accepted(_) = verdict {
            let first = *state.successors.entry(*base).or_insert(*id);
            require!(first == *id, VolumeIntact, "commits {first} and {id} both replaced {base}");
            require!(!state.are_fenced[id], VolumeIntact, "commit {id} came from an old epoch");
            state.heads.insert(root);
        } else {
            cover(CoveragePoint::VolumeConflict);
            state.refused.insert(root);
        }
        state.heads.insert(head.root.tree.to_bytes());
        let is_consistent = state.heads.is_disjoint(&state.refused);
        require!(is_consistent, VolumeIntact, "a commit took effect and was told of a conflict");
    }
}
