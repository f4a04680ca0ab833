//! Reads of a sandbox's history.

use coppice_proto::{
    Code,
    agent::{Command, CommandList, Event, FollowRequest, event::Kind},
    api::ExitReason,
    cluster::{NetworkLog, NetworkRecord, State},
    disks::{OpenRequest, Opened, open_request::Purpose},
    history::{Replay, Sample, Series},
};
use futures::{TryStreamExt, join};

use super::harness::*;

fn running_command() -> Command {
    Command { id: "c1".into(), output_bytes: 6, ..Command::default() }
}

async fn put_in(harness: &Harness, state: State) {
    harness.apply_update(route_update(harness.route(state, 2))).await;
}

async fn expect_route(harness: &Harness, method: &str, state: State) {
    harness.scheduler.expect::<()>(method).await.reply(harness.route(state, 2));
}

async fn expect_open(harness: &Harness) {
    let (endpoint, ticket) = (harness.worker.endpoint.clone(), "ticket".into());
    let opened = Opened { worker: "w1".into(), endpoint, ticket, ..Opened::default() };
    let (_, request) = harness.scheduler.expect::<OpenRequest>("Open").await.reply(opened);
    assert_eq!(request.purpose(), Purpose::History);
}

#[tokio::test]
async fn a_failed_sandboxs_running_commands_are_lost() {
    let harness = Harness::new().await;
    put_in(&harness, State::Failed).await;
    let (commands, _) = join!(harness.client.commands(ID), async {
        expect_route(&harness, "Wake", State::Failed).await;
        expect_route(&harness, "GetSandbox", State::Failed).await;
        let list = CommandList { items: vec![running_command()] };
        harness.worker.expect::<()>("ListCommands").await.reply(list)
    });
    assert_eq!(commands.unwrap()[0].reason, Some(ExitReason::Lost));
}

#[tokio::test]
async fn a_suspended_command_gives_its_output_and_then_says_why_there_is_no_more() {
    let harness = Harness::new().await;
    put_in(&harness, State::Suspended).await;
    let (events, _) = join!(harness.client.events_after(ID, "c1", "1-2"), async {
        expect_route(&harness, "Wake", State::Suspended).await;
        expect_route(&harness, "GetSandbox", State::Suspended).await;
        expect_open(&harness).await;
        let output = vec![Event { position: 6, kind: Some(Kind::Stdout("rest".into())) }];
        let replay = Replay { command: Some(running_command()), output };
        let (call, request) =
            harness.worker.expect::<FollowRequest>("ReplayCommand").await.reply(replay);
        assert_eq!((&*call.ticket, request.position), ("ticket", 2));
    });
    let mut events = events.unwrap();
    assert_eq!(events.try_next().await.unwrap().unwrap().id, "1-6");
    assert_eq!(events.try_next().await.unwrap_err().code(), Some(Code::SandboxSuspended));
}

#[tokio::test]
async fn a_suspended_sandboxs_metrics_are_its_last_sample_and_wake_nothing() {
    let harness = Harness::new().await;
    put_in(&harness, State::Suspended).await;
    let (metrics, _) = join!(harness.client.metrics(ID), async {
        expect_route(&harness, "GetSandbox", State::Suspended).await;
        expect_route(&harness, "GetSandbox", State::Suspended).await;
        expect_open(&harness).await;
        let samples = [1000, 6000].map(|unix_ms| Sample { unix_ms, ..Sample::default() }).into();
        harness.worker.expect::<()>("GetSamples").await.reply(Series { samples })
    });
    assert_eq!(metrics.unwrap().sampled_at.unwrap().unix_ms(), 6000);
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_delete_without_history_s_leaves_no_history() {
    let harness = Harness::new().await;
    put_in(&harness, State::Deleted).await;
    let (commands, ()) = join!(
        harness.client.command_history(ID),
        expect_route(&harness, "GetSandbox", State::Deleted)
    );
    assert_eq!(commands.unwrap_err().code(), Some(Code::NotFound));
}

#[tokio::test]
async fn a_read_waits_for_a_worker_that_has_yet_to_adopt_the_sandbox() {
    let harness = Harness::new().await;
    let (log, _) = join!(harness.client.network_log(ID), async {
        harness.worker.expect::<()>("GetNetworkLog").await.refuse(Code::StaleEpoch, "restarting");
        let log = NetworkLog { records: vec![NetworkRecord::default()] };
        harness.worker.expect::<()>("GetNetworkLog").await.reply(log)
    });
    assert_eq!(log.unwrap().len(), 1);
}

#[tokio::test]
async fn a_suspended_sandbox_with_no_history_is_not_said_to_have_no_commands() {
    let harness = Harness::new().await;
    put_in(&harness, State::Suspended).await;
    let (commands, _) = join!(harness.client.commands(ID), async {
        expect_route(&harness, "Wake", State::Suspended).await;
        expect_route(&harness, "GetSandbox", State::Suspended).await;
        harness.scheduler.expect::<OpenRequest>("Open").await.reply(Opened::default())
    });
    assert_eq!(commands.unwrap_err().code(), Some(Code::SandboxSuspended));
}
