//! Finds the sandboxes and snapshots that are related to one.
//!
//! The search is breadth-first, along the links between a snapshot and its parent, a snapshot and
//! the sandbox that it was taken of, and a sandbox and the snapshots that it descends from. Each is
//! indexed both ways, so the cost depends on the family's size and not on the tenant's. The search
//! does not pass through what the caller's key does not reach.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use coppice_proto::{
    Call, Result,
    cluster::{Lineage, LineageNode, LineageRequest, State, Step, lineage_request::Subject},
};

use super::{context::Context, fleet::Fleet, validate::invalid};
use crate::{
    ledger::{Index, Ledger, View},
    stored::{Sandbox, Snapshot},
};

/// The most records that one search reads, since it holds the ledger's lock.
const MAX_RECORDS: usize = 5000;
const STEP_TEXT_BYTES: usize = 120;

pub struct Lineages {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum NodeId {
    Sandbox(String),
    Snapshot(String),
}

/// The records that are still to be read, the nearest first.
#[derive(Default)]
struct Frontier {
    queue: VecDeque<NodeId>,
    seen: HashSet<NodeId>,
    truncated: bool,
}

impl Lineages {
    pub fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>) -> Self {
        Self { cx: cx.clone(), fleet: fleet.clone() }
    }

    pub async fn get(&self, call: &Call, request: &LineageRequest) -> Result<Lineage> {
        let read = |ledger: &Ledger| {
            let view = ledger.view(call)?;
            let subject = match &request.subject {
                Some(Subject::Sandbox(it)) => NodeId::Sandbox(view.sandbox(it)?.id),
                Some(Subject::Snapshot(it)) => NodeId::Snapshot(view.snapshot(it)?.info.id),
                None => return Err(invalid("a lineage needs a sandbox or a snapshot".into())),
            };
            Ok(self.search(ledger, &view, subject))
        };
        self.cx.replica.read(read).await?
    }

    fn search(&self, ledger: &Ledger, view: &View, subject: NodeId) -> Lineage {
        let (mut frontier, mut items) = (Frontier::default(), Vec::new());
        frontier.extend([subject]);
        while let Some(next) = frontier.queue.pop_front() {
            items.extend(match next {
                NodeId::Sandbox(id) => {
                    let row = ledger.sandboxes.get(&id).filter(|row| view.reaches(row));
                    row.map(|row| self.visit_sandbox(ledger, row, &mut frontier))
                }
                NodeId::Snapshot(id) => {
                    let row = ledger.snapshots.get(&id).filter(|row| view.reaches_snapshot(row));
                    row.map(|row| visit_snapshot(ledger, row, &mut frontier))
                }
            });
        }
        Lineage { items, truncated: frontier.truncated }
    }

    fn visit_sandbox(&self, ledger: &Ledger, row: Sandbox, frontier: &mut Frontier) -> LineageNode {
        frontier.extend(row.parent.iter().chain(&row.branched_from).cloned().map(NodeId::Snapshot));
        let taken = Index::TakenOf { tenant: &row.tenant, sandbox: &row.id };
        let taken = ledger.snapshots.keys_from(taken, 0);
        frontier.extend(taken.map(|(_, id)| NodeId::Snapshot(id.into())));

        let is_unreachable =
            row.state() != State::Deleted && self.fleet.presence.check_reachable(&row).is_err();
        LineageNode {
            state: Some(if is_unreachable { State::Unreachable } else { row.state() }.into()),
            sandbox: row.id.clone(),
            id: row.id,
            name: row.settings.name,
            parent: row.parent,
            created_unix_ms: row.created_ms,
            ..LineageNode::default()
        }
    }
}

fn visit_snapshot(ledger: &Ledger, row: Snapshot, frontier: &mut Frontier) -> LineageNode {
    let info = row.info;
    frontier.extend(info.parent.clone().map(NodeId::Snapshot));
    frontier.extend([NodeId::Sandbox(info.sandbox.clone())]);
    let children = Index::Children(&info.id);
    let sandboxes = ledger.sandboxes.keys_from(children, 0);
    frontier.extend(sandboxes.map(|(_, id)| NodeId::Sandbox(id.into())));
    let snapshots = ledger.snapshots.keys_from(children, 0);
    frontier.extend(snapshots.map(|(_, id)| NodeId::Snapshot(id.into())));

    LineageNode {
        step: step_ending_with(ledger, &info.id),
        state: None,
        kind: Some(info.kind),
        id: info.id,
        name: info.name,
        parent: info.parent,
        sandbox: info.sandbox,
        created_unix_ms: info.created_unix_ms,
    }
}

fn step_ending_with(ledger: &Ledger, snapshot: &str) -> Option<Step> {
    let latest_first = ledger.steps.find_down_from(Index::Children(snapshot), u64::MAX);
    let mut step = latest_first.map(|row| row.info).find(|step| step.after() == snapshot)?;
    step.text.truncate(step.text.floor_char_boundary(STEP_TEXT_BYTES));
    Some(step)
}

impl Frontier {
    fn extend(&mut self, ids: impl IntoIterator<Item = NodeId>) {
        for id in ids {
            if self.seen.contains(&id) {
                continue;
            }
            if self.seen.len() == MAX_RECORDS {
                self.truncated = true;
                return;
            }
            self.seen.insert(id.clone());
            self.queue.push_back(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lineage_is_truncated_only_when_a_record_is_left_out() {
        let endless = || (0..).map(|number: u64| NodeId::Sandbox(number.to_string()));
        let mut frontier = Frontier::default();
        frontier.extend(endless().take(MAX_RECORDS).chain(endless().take(1)));
        assert!(!frontier.truncated);
        frontier.extend(endless());
        assert_eq!((frontier.queue.len(), frontier.truncated), (MAX_RECORDS, true));
    }
}
