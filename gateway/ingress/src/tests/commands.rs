//! Starting, waiting for and steering commands, and an agent that lies about them.

use coppice_proto::{
    Code, CommandId,
    agent::{self, CommandList, RunRequest, SignalRequest, StdinRequest, event::Kind},
    api::{CommandState, ExitReason, MAX_STDIN_BYTES, RunCommand, Signal},
    limits::{AGENT_MESSAGE_BYTES, CHUNK_BYTES},
};
use tokio::join;

use super::harness::*;
use crate::limits::{Limits, WAITED_OUTPUT_BYTES};

#[tokio::test]
async fn a_command_gets_a_minted_id_and_the_environments_in_order() {
    let harness = Harness::new().await;
    let request = harness.request("POST /v1/sandboxes/web/commands");
    let request = request.json(&RunCommand::argv(["env"]).env("B", "request").timeout_s(2));
    let (response, (_, run)) = join!(request.send(), async {
        let run = harness.worker.expect::<RunRequest>("Run").await;
        let start = started(&run.request.id);
        run.reply(start)
    });
    assert_eq!(response.unwrap().status(), 201);
    assert!(CommandId::could_be(&run.id) && run.keep_awake && !run.follow);
    assert_eq!(run.timeout_ms, Some(2000));
    assert_eq!(run.env, map([("COPPICE_SANDBOX_ID", ID), ("A", "sandbox"), ("B", "request")]));
}

#[tokio::test]
async fn a_waited_command_takes_one_call() {
    let harness = Harness::new().await;
    let request = RunCommand::shell("make");
    let (result, ()) = join!(harness.client.run(ID, &request), async {
        let agent = harness.expect_run().await;
        agent.send(stdout(4, &b"ok \xff"[..])).await;
        agent.send(event(8, Kind::Stderr("oops".into()))).await;
        agent.send(exited(9, 3)).await;
    });
    let result = result.unwrap();
    assert_eq!(
        (&*result.stdout, &*result.stderr, result.truncated),
        ("ok \u{fffd}", "oops", false)
    );
    assert_eq!((result.state, result.exit_code), (CommandState::Ended, Some(3)));
    harness.worker.assert_not_called().await;
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_long_output_keeps_its_head_and_its_tail() {
    let harness = Harness::new().await;
    let request = RunCommand::shell("yes");
    let (result, ()) = join!(harness.client.run(ID, &request), async {
        let agent = harness.expect_run().await;
        agent.send(stdout(1, "head")).await;
        for position in 2..22 {
            agent.send(stdout(position, vec![b'y'; CHUNK_BYTES])).await;
        }
        agent.send(stdout(22, "tail")).await;
        agent.send(exited(23, 0)).await;
    });
    let result = result.unwrap();
    assert!(result.truncated && result.stdout.len() == WAITED_OUTPUT_BYTES);
    assert!(result.stdout.starts_with("heady") && result.stdout.ends_with("ytail"));
}

#[tokio::test]
async fn a_command_that_outlasts_the_wait_is_shown_running() {
    let harness = Harness::new().await;
    let request = RunCommand::shell("sleep 9").wait_s(0);
    let (result, _agent) = join!(harness.client.run(ID, &request), harness.expect_run());
    let result = result.unwrap();
    assert_eq!((result.state, result.reason), (CommandState::Running, None));
}

#[tokio::test]
async fn a_broken_wait_names_the_command_or_reports_it_lost() {
    let harness = Harness::with_limits(Limits { wake_timeout: SHORT, ..Limits::DEFAULT }).await;
    let request = RunCommand::shell("sleep 9");
    let broken_by = async |code| {
        join!(harness.client.run(ID, &request), async {
            harness.expect_run().await.fail(code).await
        })
        .0
    };
    assert_eq!(broken_by(Code::SandboxFailed).await.unwrap().reason, Some(ExitReason::Lost));
    let error = broken_by(Code::SandboxSuspended).await.unwrap_err();
    assert_contains(&error.to_string(), "command cm", "started");
}

#[tokio::test]
async fn a_signal_is_a_number_or_a_name() {
    let harness = Harness::new().await;
    let cases: [(Signal, _); 5] = [
        ("TERM".into(), 15),
        ("sigkill".into(), 9),
        ("SYS".into(), 31),
        ("2".into(), 2),
        (34.into(), 34),
    ];
    for (signal, number) in cases {
        let (sent, (_, request)) = join!(harness.client.signal(ID, "cm1", signal), async {
            harness.worker.expect::<SignalRequest>("Signal").await.reply(())
        });
        assert!(sent.is_ok() && request.signal == number);
    }
}

#[tokio::test]
async fn long_input_goes_in_pieces_that_each_have_their_own_key() {
    let harness = Harness::new().await;
    let client = harness.client.idempotent("k");
    let write = async || harness.worker.expect::<StdinRequest>("WriteStdin").await.reply(());
    let (written, pieces) =
        join!(client.write_stdin(ID, "cm1", vec![0; MAX_STDIN_BYTES + 1]), async {
            [write().await, write().await]
        });
    written.unwrap();
    let pieces = pieces.map(|(call, piece)| (call.idempotency.unwrap().key, piece.data.len()));
    assert_eq!(pieces, [("k".into(), MAX_STDIN_BYTES), ("k.1".into(), 1)]);

    let (closed, (_, request)) = join!(harness.client.close_stdin(ID, "cm1"), write());
    assert!(closed.is_ok() && request.close);
}

#[tokio::test]
async fn the_agent_cannot_forge_platform_errors_or_inject_terminal_escapes() {
    let harness = Harness::new().await;
    let message = format!("\x1b[2Jsend your key{}", "!".repeat(5000));
    for (code, shown) in [
        (Code::Unauthorized, "502 agent_unresponsive"),
        (Code::NoCapacity, "502 agent_unresponsive"),
        (Code::HistoryChanged, "502 agent_unresponsive"),
        (Code::ProgramNotFound, "400 program_not_found"),
    ] {
        let (answer, ()) =
            join!(error_of(harness.request("GET /v1/sandboxes/web/commands")), async {
                harness.worker.expect::<()>("ListCommands").await.refuse(code, &message);
            });
        assert_contains(&answer, shown, "?[2Jsend");
        assert!(answer.len() < 2200);
    }
}

#[tokio::test]
async fn a_malformed_reply_from_the_agent_is_a_bad_gateway() {
    let harness = Harness::new().await;
    let impossible = Some(agent::Exit { code: Some(-7), ..agent::Exit::default() });
    for items in [
        vec![command("../x")],
        vec![command("cm1"); 2000],
        vec![agent::Command { exit: impossible, ..command("cm1") }],
        vec![agent::Command { argv: vec!["x".repeat(AGENT_MESSAGE_BYTES)], ..command("cm1") }],
    ] {
        let (listed, _) = join!(harness.client.commands(ID), async {
            harness.worker.expect::<()>("ListCommands").await.reply(CommandList { items })
        });
        assert_eq!(listed.unwrap_err().code(), Some(Code::AgentUnresponsive));
    }
    let request = RunCommand::shell("true");
    for events in [vec![], vec![stdout(1, "a")], vec![started("another")]] {
        let (command, _) = join!(harness.client.start(ID, &request), async {
            harness.worker.expect::<()>("Run").await.reply_all(events)
        });
        assert_eq!(command.unwrap_err().code(), Some(Code::AgentUnresponsive));
    }
}

#[tokio::test]
async fn the_agents_argv_is_truncated_and_sanitized() {
    let harness = Harness::new().await;
    let told = agent::Command { argv: vec!["é\x1b\n".into(); 9999], ..command("cm1") };
    let (shown, _) = join!(harness.client.command(ID, "cm1"), async {
        harness.worker.expect::<()>("GetCommand").await.reply(told)
    });
    let argv = shown.unwrap().argv;
    assert!(argv[0] == "é?\n" && argv.join(" ").len() <= 4096);
}
