//! A group of schedulers, over mutual TLS and on real logs.

mod group;
mod membership;
mod peers;

use coppice_proto::cluster::members_client::MembersClient;
use futures::future::{join_all, try_join_all};

use self::group::{FOUNDERS, Group, endpoint};
use super::{access::secret, *};
use crate::{
    StartError,
    stored::{Command, Objects},
};

fn voters(list: &MemberList) -> Vec<&str> {
    list.items.iter().filter(|member| member.voter).map(|member| member.name.as_str()).collect()
}

#[tokio::test]
async fn what_was_acknowledged_outlives_its_leader_and_then_everyone() {
    let mut group = Group::found().await;
    group.write("FIRST", "1").await;
    let old = group.leader().await;
    group.kill(&old).await;
    group.write("SECOND", "2").await;
    assert_eq!(group.read().await, ["FIRST", "SECOND"]);

    group.start(&old).await;
    group.converge(&FOUNDERS).await;
    for name in FOUNDERS {
        group.connect(name, false);
    }
    for name in FOUNDERS {
        group.stop(name).await;
    }
    for name in ["b", "c"] {
        group.connect(name, true);
        group.start(name).await;
    }
    assert_eq!(group.read().await, ["FIRST", "SECOND"]);
}

#[tokio::test]
async fn followers_apply_every_entry_of_a_batch() {
    let group = Group::found().await;
    let replica = group.scheduler(&group.leader().await).leader().await.replica.clone();
    let before = group.members().await.committed;
    // Too few for a dump, so the followers can only get them from the log.
    let commands = (0..8).map(|n| Command::Condemn(Objects { names: vec![n.to_string()] }));
    try_join_all(commands.map(|command| replica.commit(command))).await.unwrap();
    assert!(group.members().await.committed < before + 8);
    group.converge(&FOUNDERS).await;
    assert_eq!(replica.read_local(|ledger| ledger.condemned.len()), 8);
}

#[tokio::test]
async fn a_leader_that_stops_hands_over_without_an_election_timeout() {
    let mut group = Group::plan();
    group.never_time_out();
    for name in FOUNDERS {
        group.start(name).await;
    }
    group.add_tenant().await;
    for round in ["ONE", "TWO"] {
        group.converge(&FOUNDERS).await;
        let old = group.leader().await;
        group.stop(&old).await;
        group.write(round, "value").await;
        group.start(&old).await;
    }
    assert_eq!(group.read().await, ["ONE", "TWO"]);
}

#[tokio::test]
async fn a_follower_does_nothing_and_names_the_leader() {
    let group = Group::found().await;
    group.converge(&FOUNDERS).await;
    let mut client = SchedulerClient::new(group.link(&group.followers().await[0]));
    let refusal = client.set_secret(request(secret("KEY", "1"), None)).await.unwrap_err();
    let hint = refusal.metadata().get("coppice-leader").unwrap();
    assert_eq!(hint.to_str().unwrap(), endpoint(&group.leader().await));
    assert_eq!(Error::from(refusal).code, Code::NoLeader);
    assert_eq!(group.read().await, [""; 0]);
}

#[tokio::test]
async fn a_leader_that_is_cut_off_serves_nothing_stale_and_its_term_stays_over() {
    let group = Group::found().await;
    let old = group.leader().await;
    let replica = group.scheduler(&old).leader().await.replica.clone();
    let client = SchedulerClient::new(group.link(&old));
    let mut routes =
        client.clone().watch_routes(WatchRoutesRequest::default()).await.unwrap().into_inner();

    group.connect(&old, false);
    let (mut reader, mut writer) = (client.clone(), client.clone());
    let (read, written, ()) = tokio::join!(
        reader.list_secrets(request(Empty {}, None)),
        writer.set_secret(request(secret("LOST", "1"), None)),
        group.write("KEPT", "2"),
    );
    assert_eq!(Error::from(read.unwrap_err()).code, Code::NoLeader);
    assert_eq!(Error::from(written.unwrap_err()).code, Code::Unavailable);
    while let Ok(update) = routes.message().await {
        assert!(update.is_some(), "the stream ended as if it were whole");
    }
    reader.list_secrets(request(Empty {}, None)).await.unwrap_err();

    group.connect(&old, true);
    group.converge(&FOUNDERS).await;
    assert_eq!(group.read().await, ["KEPT"]);
    replica.read_barrier().await.unwrap_err();
}

#[tokio::test]
async fn a_leader_whose_quorum_returns_serves_again() {
    let mut group = Group::found().await;
    let (leader, followers) = (group.leader().await, group.followers().await);
    let first = group.scheduler(&leader).leader().await;
    for name in &followers {
        group.stop(name).await;
    }
    first.stop.cancelled().await;
    group.start(&followers[0]).await;
    group.write("KEY", "value").await;
    assert!(first.replica.is_over());
}

#[tokio::test]
async fn a_follower_that_was_cut_off_returns_without_an_election() {
    let group = Group::found().await;
    let (before, follower) = (group.members().await, group.followers().await.remove(0));
    group.connect(&follower, false);
    group.campaign_of(&follower).await;
    group.connect(&follower, true);
    group.write("KEY", "value").await;
    group.converge(&FOUNDERS).await;
    let after = group.members().await;
    assert_eq!((after.leader, after.term), (before.leader, before.term));
}

#[tokio::test]
async fn a_follower_behind_the_purged_log_is_sent_the_dump() {
    let mut group = Group::found().await;
    let follower = group.followers().await.remove(0);
    group.stop(&follower).await;
    let had = group.members().await.committed;

    // Enough for a dump of several chunks.
    let (names, value) = (Vec::from_iter((0..80).map(|n| format!("KEY_{n}"))), "x".repeat(8000));
    join_all(names.iter().map(|name| group.write(name, &value))).await;
    for name in FOUNDERS.into_iter().filter(|name| *name != follower) {
        until("purge", async || group.member(name).purged().filter(|last| *last > had + 1)).await;
    }
    group.start(&follower).await;
    group.converge(&FOUNDERS).await;

    group.stop(&follower).await;
    group.start(&follower).await;
    group.write("LAST", "value").await;
    group.converge(&FOUNDERS).await;
}

#[tokio::test]
async fn a_group_on_another_clusters_bucket_fails() {
    let mut group = Group::plan();
    group.template.store.claim("another").await.unwrap();
    for name in FOUNDERS {
        group.start(name).await;
    }
    let failures = FOUNDERS.map(|name| Box::pin(group.scheduler(name).failed()));
    let (failure, ..) = futures::future::select_all(failures).await;
    assert!(failure.to_string().contains("belongs to cluster"), "{failure}");
}

#[tokio::test]
async fn bad_settings_and_another_members_directory_are_refused() {
    let mut group = Group::found().await;
    group.converge(&FOUNDERS).await;
    group.stop("c").await;
    let sound = group.config("c");
    let founders = |pairs: &[(&str, &str)]| {
        let founders = pairs.iter().map(|(name, at)| (name.to_string(), at.to_string())).collect();
        Config { founders, ..sound.clone() }
    };
    let cases = [
        (Config { name: "d".into(), ..sound.clone() }, "belongs to scheduler c, not d"),
        (Config { name: "C".into(), ..sound.clone() }, "no node name"),
        (Config { heartbeat: Duration::ZERO, ..sound.clone() }, "at least 1ms"),
        (Config { heartbeat: sound.election_timeout, ..sound.clone() }, "5 heartbeats"),
        (founders(&[("a", "host:1"), ("c", "host:1")]), "both at host:1"),
        (founders(&[("c", "host")]), "no address"),
    ];
    for (config, last_warning) in cases {
        let error: StartError = group.start_with(config).await.unwrap_err();
        assert!(error.to_string().contains(last_warning), "{error}");
    }
}
