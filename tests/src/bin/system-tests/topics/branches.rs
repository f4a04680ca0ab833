//! Branches start as copies, and then have lives of their own.

use std::collections::BTreeSet;

use anyhow::Result;
use coppice_client::api::{BranchSandbox, SandboxState};

use crate::{
    fixtures::{Adder, Marks},
    test_env::TestEnv,
};

cases! {
    branches_share_a_past_and_nothing_else.brief(),
    a_branch_leaves_its_source_paused_or_suspended,
    branching_twice_with_one_key_makes_one_set,
}

async fn branches_share_a_past_and_nothing_else(t: &TestEnv) -> Result<()> {
    let source = t.create(&t.small().name("dogwood").env("A", "1").label("kept", "x")).await?;
    let (adder, marks) = (Adder::start(&source, 100).await?, Marks::new(&source).await?);
    let request = BranchSandbox::default().count(3).env("B", "2").label("added", "y");
    let branches = t.api().branch(&source, &request).await?;
    assert_eq!(branches.items.len(), 3);

    let mut family = vec![source];
    for branch in &branches.items {
        assert_eq!((branch.state, &branch.name), (SandboxState::Running, &None));
        assert_eq!(branch.parent_snapshot.as_ref(), Some(&branches.snapshot.id));
        assert!(branch.labels.contains_key("kept") && branch.labels.contains_key("added"));
        family.push(t.guest(&branch.id));
    }
    let (mut draws, mut futures) = (BTreeSet::new(), Vec::new());
    for (guest, number) in family.iter().zip(0..) {
        assert!(draws.insert(guest.read("/proc/sys/kernel/random/uuid").await?));
        let env = if number == 0 { "1" } else { "12" };
        assert_eq!(guest.sh("echo $HOSTNAME $A$B").await?, format!("{} {env}", guest.id()));
        let mut own = marks.clone();
        own.add(guest).await?;
        adder.add(guest, number).await?;
        futures.push((guest, own, 100 + number));
    }
    for (guest, own, total) in futures {
        own.check(guest).await?;
        assert_eq!(adder.total(guest).await?, total);
    }
    Ok(())
}

async fn a_branch_leaves_its_source_paused_or_suspended(t: &TestEnv) -> Result<()> {
    let (api, source) = (t.api(), t.sandbox().await?);
    let adder = Adder::start(&source, 7).await?;
    let branch_leaves_it = async |state| {
        let branches = api.branch(&source, &BranchSandbox::default()).await?;
        assert_eq!(source.record().await?.state, state);
        assert_eq!(adder.total(&t.guest(&branches.items[0].id)).await?, 7);
        anyhow::Ok(())
    };
    api.pause(&source).await?;
    branch_leaves_it(SandboxState::Paused).await?;
    source.suspend().await?;
    branch_leaves_it(SandboxState::Suspended).await
}

async fn branching_twice_with_one_key_makes_one_set(t: &TestEnv) -> Result<()> {
    let (once, source) = (t.api().idempotent("one-branch"), t.sandbox().await?);
    let request = BranchSandbox::default().count(2);
    let (a, b) = tokio::try_join!(once.branch(&source, &request), once.branch(&source, &request))?;
    assert_eq!(a.snapshot.id, b.snapshot.id);
    assert_eq!(t.api().sandboxes(&t.mine()).await?.len(), 3);
    Ok(())
}
