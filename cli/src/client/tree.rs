//! Draws which snapshots and sandboxes descend from which.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{
    Client,
    api::{Sandbox, SandboxFilter, Snapshot, SnapshotFilter, SnapshotKind},
};
use serde::Serialize;

use super::paging::{self, LARGEST_PAGE};
use crate::{
    output::{self, Format},
    units,
};

#[derive(Args)]
pub struct Tree {
    /// Show only the tree that contains this sandbox or snapshot
    id: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Tree {
    pub async fn run(self, client: &Client) -> Result<()> {
        let snapshots = client.snapshots(&SnapshotFilter::default()).await?;
        let sandboxes = client.sandboxes(&SandboxFilter::default()).await?;
        let nodes = snapshots.into_iter().map(Node::from);
        let mut nodes: Vec<_> = nodes.chain(sandboxes.into_iter().map(Node::from)).collect();
        if has_unlisted_parent(&nodes) {
            let filter = SnapshotFilter::default().kind(SnapshotKind::Step);
            let page = async |paging| client.snapshot_page(&filter, paging).await;
            let steps = paging::join(Some(LARGEST_PAGE), page).await?.items;
            skip_steps(&mut nodes, steps.into_iter().map(|step| (step.id, step.parent)));
        }
        let mut rows = layout(&nodes);
        if let Some(id) = &self.id {
            rows = tree_containing(&rows, id)
                .with_context(|| format!("there is no sandbox or snapshot {id}"))?
                .to_vec();
        }
        if self.format.json {
            return output::json(&rows.iter().map(|row| row.node).collect::<Vec<_>>());
        }
        rows.iter().try_for_each(|row| output::line(row.draw()))
    }
}

#[derive(Serialize)]
struct Node {
    id: String,
    name: Option<String>,
    parent: Option<String>,
    #[serde(flatten)]
    detail: Detail,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Detail {
    Snapshot { kind: &'static str, uploaded_bytes: u64 },
    Sandbox { state: &'static str },
}

impl From<Snapshot> for Node {
    fn from(it: Snapshot) -> Self {
        let detail = Detail::Snapshot { kind: it.kind.name(), uploaded_bytes: it.uploaded_bytes };
        Self { id: it.id, name: it.name, parent: it.parent, detail }
    }
}

impl From<Sandbox> for Node {
    fn from(it: Sandbox) -> Self {
        let detail = Detail::Sandbox { state: it.state.name() };
        Self { id: it.id, name: it.name, parent: it.parent_snapshot, detail }
    }
}

fn has_unlisted_parent(nodes: &[Node]) -> bool {
    let listed: HashSet<_> = nodes.iter().map(|node| &node.id).collect();
    nodes.iter().flat_map(|node| &node.parent).any(|parent| !listed.contains(parent))
}

/// Steps would crowd the tree, so what descends from one hangs under its nearest other ancestor.
/// `steps` gives each step's id and parent, oldest first.
fn skip_steps(nodes: &mut [Node], steps: impl Iterator<Item = (String, Option<String>)>) {
    type Ancestors = HashMap<String, Option<String>>;
    let skip = |ancestors: &Ancestors, parent: Option<String>| {
        parent.as_ref().and_then(|id| ancestors.get(id)).cloned().unwrap_or(parent)
    };
    let mut ancestors = Ancestors::new();
    for (id, parent) in steps {
        let ancestor = skip(&ancestors, parent);
        ancestors.insert(id, ancestor);
    }
    for node in nodes {
        node.parent = skip(&ancestors, node.parent.take());
    }
}

#[derive(Clone)]
struct Row<'a> {
    /// The lines to its left, which a root lacks.
    prefix: String,
    node: &'a Node,
}

impl Row<'_> {
    fn draw(&self) -> String {
        let Node { id, name, detail, .. } = self.node;
        let name = name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let detail = match detail {
            Detail::Snapshot { kind, uploaded_bytes } => {
                format!("{kind} snapshot, {}", units::show_bytes(*uploaded_bytes))
            }
            Detail::Sandbox { state } => format!("sandbox, {state}"),
        };
        format!("{}{id}{name}  {detail}", self.prefix)
    }
}

/// Depth first, without recursion, as a chain of snapshots may be long. The child with the most
/// descendants comes last and carries the chain on with no indent, so each indent at least halves
/// what is left to draw.
fn layout(nodes: &[Node]) -> Vec<Row<'_>> {
    let known: HashSet<_> = nodes.iter().map(|node| node.id.as_str()).collect();
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for node in nodes {
        let parent = node.parent.as_deref().filter(|parent| known.contains(parent));
        children.entry(parent).or_default().push(node);
    }
    let descendants = count_descendants(&children);
    let roots = children.remove(&None).unwrap_or_default().into_iter().rev();
    let mut waiting: Vec<_> =
        roots.map(|node| (Row { prefix: String::new(), node }, String::new())).collect();
    let mut rows = Vec::new();
    while let Some((row, indent)) = waiting.pop() {
        let mut below = children.remove(&Some(row.node.id.as_str())).unwrap_or_default();
        below.sort_by_key(|node| descendants.get(node.id.as_str()));
        for (from_end, node) in below.into_iter().rev().enumerate() {
            let (fork, trunk) = match from_end {
                0 if descendants.contains_key(node.id.as_str()) => ("↓ ", ""),
                0 => ("└─ ", "   "),
                _ => ("├─ ", "│  "),
            };
            waiting.push((
                Row { prefix: format!("{indent}{fork}"), node },
                format!("{indent}{trunk}"),
            ));
        }
        rows.push(row);
    }
    rows
}

/// By id, for the nodes that have any.
fn count_descendants<'a>(
    children: &HashMap<Option<&str>, Vec<&'a Node>>,
) -> HashMap<&'a str, usize> {
    let mut parents_first = children.get(&None).cloned().unwrap_or_default();
    let mut next = 0;
    while let Some(&node) = parents_first.get(next) {
        parents_first.extend(children.get(&Some(node.id.as_str())).into_iter().flatten());
        next += 1;
    }
    let mut counts = HashMap::new();
    for node in parents_first.into_iter().rev() {
        let own = counts.get(node.id.as_str()).copied().unwrap_or(0);
        if let Some(parent) = node.parent.as_deref() {
            *counts.entry(parent).or_default() += own + 1;
        }
    }
    counts
}

/// The whole tree that holds the node with this id or name.
fn tree_containing<'r, 'n>(rows: &'r [Row<'n>], id: &str) -> Option<&'r [Row<'n>]> {
    let named = |row: &Row| row.node.id == id || row.node.name.as_deref() == Some(id);
    rows.chunk_by(|_, next| !next.prefix.is_empty()).find(|tree| tree.iter().any(named))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes() -> [Node; 5] {
        [("sn1", "gone"), ("sn2", "sn1"), ("sb1", "sn2"), ("sb2", "sn1"), ("sb3", "gone")].map(
            |(id, parent)| Node {
                id: id.into(),
                name: (id == "sb1").then(|| "web".into()),
                parent: Some(parent.into()),
                detail: if id.starts_with("sn") {
                    Detail::Snapshot { kind: "user", uploaded_bytes: 2048 }
                } else {
                    Detail::Sandbox { state: "running" }
                },
            },
        )
    }

    #[test]
    fn children_hang_under_their_parents_and_orphans_are_roots() {
        let drawn: Vec<_> = layout(&nodes()).iter().map(Row::draw).collect();
        let expected = [
            "sn1  user snapshot, 2.00 KiB",
            "├─ sb2  sandbox, running",
            "↓ sn2  user snapshot, 2.00 KiB",
            "└─ sb1 (web)  sandbox, running",
            "sb3  sandbox, running",
        ];
        assert_eq!(drawn, expected);
    }

    #[test]
    fn a_chain_does_not_indent_even_if_each_link_has_a_branch() {
        let node = |id: String, parent: String| {
            let detail = Detail::Snapshot { kind: "user", uploaded_bytes: 0 };
            Node { id, name: None, parent: Some(parent), detail }
        };
        let chain = (1..=1000).map(|n| node(format!("sn{n}"), format!("sn{}", n - 1)));
        let forks = (1..=1000).map(|n| node(format!("fork{n}"), format!("sn{n}")));
        let tips = (1..=1000).map(|n| node(format!("tip{n}"), format!("fork{n}")));
        let nodes = Vec::from_iter(chain.chain(forks).chain(tips));
        for (count, widest) in [(1000, 3), (3000, 6)] {
            let rows = layout(&nodes[..count]);
            assert_eq!(rows.len(), count);
            assert_eq!(rows.iter().map(|row| row.prefix.chars().count()).max(), Some(widest));
        }
    }

    #[test]
    fn what_descends_from_steps_hangs_under_their_ancestor() {
        let mut nodes = nodes();
        nodes[2].parent = Some("step2".into());
        let steps = [("step1", "sn2"), ("step2", "step1")];
        skip_steps(&mut nodes, steps.into_iter().map(|(id, up)| (id.into(), Some(up.into()))));
        let parents = nodes.map(|node| node.parent.unwrap());
        assert_eq!(parents, ["gone", "sn1", "sn2", "sn1", "gone"]);
    }

    #[test]
    fn a_family_is_the_whole_tree_around_a_node() {
        let nodes = nodes();
        let rows = layout(&nodes);
        let sizes = ["web", "sb3", "nobody"].map(|id| tree_containing(&rows, id).map(<[_]>::len));
        assert_eq!(sizes, [Some(4), Some(1), None]);
    }
}
