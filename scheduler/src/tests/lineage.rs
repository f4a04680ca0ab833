//! Finding a sandbox's relatives.

use coppice_proto::cluster::lineage_request::Subject;

use super::{
    child_keys::{AsCaller, call_as, for_sandbox},
    *,
};

fn of_sandbox(sandbox: &str) -> LineageRequest {
    LineageRequest { subject: Some(Subject::Sandbox(sandbox.into())) }
}

fn sorted_ids(lineage: &Lineage) -> Vec<&str> {
    sorted(lineage.items.iter().map(|node| &node.id))
}

fn sorted<'a>(ids: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    let mut ids = Vec::from_iter(ids.into_iter().map(String::as_str));
    ids.sort_unstable();
    ids
}

#[tokio::test]
async fn a_lineage_has_every_relative_that_the_key_reaches_and_nothing_else() {
    let cluster = TestCluster::new().await;
    let root = cluster.create("root").await.id;
    cluster.create("stranger").await;
    cluster.snapshot("stranger").await.unwrap();
    let first = cluster.snapshot("root").await.unwrap().id;
    let branch = BranchRequest { sandbox: "root".into(), count: 2, ..Default::default() };
    let branch = call!(cluster, branch, branch).await.unwrap();
    let fork = branch.snapshot.unwrap().id;
    let [left, right] = [0, 1].map(|at| branch.items[at].sandbox.clone().unwrap().id);
    let leaf = cluster.snapshot(&right).await.unwrap().id;

    let family = sorted([&root, &first, &fork, &left, &right, &leaf]);
    let from_left = call!(cluster, get_lineage, of_sandbox(&left)).await.unwrap();
    assert_eq!((sorted_ids(&from_left), from_left.truncated), (family.clone(), false));
    let subject = &from_left.items[0];
    assert_eq!((&subject.id, subject.parent(), subject.state()), (&left, &*fork, State::Running));
    let request = LineageRequest { subject: Some(Subject::Snapshot(leaf.clone())) };
    assert_eq!(sorted_ids(&call!(cluster, get_lineage, request).await.unwrap()), family);

    let key = cluster.child(&cluster.full_key().await, for_sandbox(&right)).await;
    let reached = call_as!(cluster, key, get_lineage, of_sandbox(&right)).await.unwrap();
    assert_eq!(sorted_ids(&reached), sorted([&right, &leaf]));
    let refused = call_as!(cluster, key, get_lineage, of_sandbox("root")).await.unwrap_err();
    assert_eq!(refused.code, Code::NotFound);
}

#[tokio::test]
async fn a_lineage_names_the_step_that_ended_with_each_snapshot() {
    let cluster = TestCluster::new().await;
    let timeline = LifetimeChange { timeline: seconds(10), ..LifetimeChange::default() };
    let sandbox = cluster.create_with("a", timeline).await;
    cluster.command(&sandbox, 1).await;
    cluster.command(&sandbox, 2).await;
    let lineage = call!(cluster, get_lineage, of_sandbox("a")).await.unwrap();
    let steps = lineage.items.iter().filter_map(|node| Some((&node.id, node.step.as_ref()?)));
    let steps = Vec::from_iter(steps);
    assert_eq!((lineage.items.len(), steps.len()), (5, 2));
    assert!(steps.iter().all(|(id, step)| step.after() == *id));
}
