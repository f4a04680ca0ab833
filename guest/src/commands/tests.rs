//! Real processes, without cgroups.

use std::pin::pin;

use coppice_proto::agent::{
    Argv, Event, Exit, TerminalSize, event::Kind, exit::Reason, run_request::Program,
};
use futures::{Stream, StreamExt};

use super::*;

/// A command table with the limits of a small guest, whose logs hold 2 MiB each.
fn commands() -> Arc<Commands> {
    Commands::new(&Budget::new(64 << 20, 1000), None).unwrap()
}

fn shell(script: &str) -> RunRequest {
    RunRequest {
        id: "one".into(),
        program: Some(Program::Shell(script.into())),
        cwd: "/".into(),
        user: format!("{}:{}", nix::unistd::getuid(), nix::unistd::getgid()),
        ..RunRequest::default()
    }
}

fn argv(items: &[&str]) -> RunRequest {
    let items = items.iter().map(|&item| item.into()).collect();
    RunRequest { program: Some(Program::Argv(Argv { items })), ..shell("") }
}

fn key(key: &str, digest: &str) -> Idempotency {
    Idempotency { key: key.into(), digest: digest.into() }
}

fn stdin(data: &[u8], close: bool) -> StdinRequest {
    StdinRequest { id: "one".into(), data: data.to_vec().into(), close }
}

fn signal(signal: i32) -> SignalRequest {
    SignalRequest { id: "one".into(), signal }
}

#[derive(Default)]
struct Outcome {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    gap: u64,
    exit: Exit,
}

async fn collect(events: impl Stream<Item = Event>) -> Outcome {
    let (mut events, mut outcome) = (pin!(events), Outcome::default());
    loop {
        match events.next().await.and_then(|event| event.kind).expect("no `ended` event") {
            Kind::Started(_) => {}
            Kind::Stdout(bytes) => outcome.stdout.extend_from_slice(&bytes),
            Kind::Stderr(bytes) => outcome.stderr.extend_from_slice(&bytes),
            Kind::Gap(bytes) => outcome.gap += bytes,
            Kind::Ended(exit) => return Outcome { exit, ..outcome },
        }
    }
}

async fn finish(command: Arc<Command>) -> Outcome {
    collect(command.events(0).unwrap()).await
}

async fn run(request: RunRequest) -> Outcome {
    finish(commands().run(&request, None).unwrap()).await
}

#[tokio::test]
async fn a_command_gets_its_environment_and_reports_its_exit() {
    let outcome = run(RunRequest {
        env: [("WORD".into(), "oak".into())].into(),
        stdin: "ash".into(),
        cwd: "/usr".into(),
        ..shell("echo $WORD $(cat) $PWD; echo elm >/dev/stderr; exit 3")
    })
    .await;
    assert_eq!((&outcome.stdout[..], &outcome.stderr[..]), (&b"oak ash /usr\n"[..], &b"elm\n"[..]));
    assert_eq!((outcome.exit.reason(), outcome.exit.code), (Reason::Exited, Some(3)));
}

#[tokio::test]
async fn the_login_script_restores_a_commands_path_and_keeps_what_was_added() {
    const OWN: &str = "/opt/a b:/bin";
    for (own, from_profile, expected) in [
        (Some(OWN), "/usr/local/bin:/usr/bin:/bin:/usr/games", OWN),
        (Some(OWN), OWN, OWN),
        (Some(OWN), "/nvm:/usr/bin:/bin", "/nvm:/opt/a b:/bin"),
        (None, "/usr/bin:/usr/games", "/usr/bin:/usr/games"),
    ] {
        let login = crate::image_setup::LOGIN_SCRIPT;
        let script = format!("PATH='{from_profile}'\n{login}\nprintf %s \"$PATH\"");
        let env = own.map(|path| ("PATH".to_owned(), path.to_owned())).into_iter().collect();
        let outcome = run(RunRequest { env, ..argv(&["/bin/sh", "-c", &script]) }).await;
        assert_eq!(String::from_utf8_lossy(&outcome.stdout), expected);
    }
}

#[tokio::test]
async fn the_login_script_restores_a_commands_pager() {
    let login = crate::image_setup::LOGIN_SCRIPT;
    let script = format!("export PAGER=less\n{login}\nprintf %s \"$PAGER\"");
    for (own, expected) in [(Some("cat"), "cat"), (Some(""), ""), (None, "less")] {
        let env = own.map(|pager| ("PAGER".to_owned(), pager.to_owned())).into_iter().collect();
        let outcome = run(RunRequest { env, ..argv(&["/bin/sh", "-c", &script]) }).await;
        assert_eq!(String::from_utf8_lossy(&outcome.stdout), expected);
    }
}

#[tokio::test]
async fn a_broken_pipe_ends_a_program_quietly() {
    assert_eq!(run(shell("yes | head -1")).await.stderr, b"");
}

#[tokio::test]
async fn a_follower_gets_all_of_more_than_the_log_holds() {
    let outcome = run(shell("head -c 20000000 /dev/zero")).await;
    assert_eq!((outcome.stdout.len(), outcome.gap), (20_000_000, 0));
}

#[tokio::test]
async fn a_late_reader_gets_a_gap_and_then_the_tail() {
    let command = commands().run(&shell("yes € | head -c 8000000; printf end"), None).unwrap();
    command.ended().await;
    let outcome = finish(command).await;
    assert!(outcome.gap > 0 && str::from_utf8(&outcome.stdout).unwrap().ends_with("€\nend"));
    assert_eq!(outcome.gap + outcome.stdout.len() as u64, 8_000_003);
}

#[tokio::test]
async fn a_split_character_arrives_whole_and_replay_goes_on_from_any_event() {
    let commands = commands();
    let request = shell(r"printf 'a\xe2\x82'; read; printf '\xac\xff\xe2'");
    let command = commands.run(&RunRequest { stdin_open: true, ..request }, None).unwrap();
    let first = pin!(command.clone().events(0).unwrap().skip(1)).next().await.unwrap();
    assert_eq!(first.kind, Some(Kind::Stdout("a".into())));
    commands.write_stdin(&stdin(b"\n", false), None).await.unwrap();
    let rest = collect(command.clone().events(first.position).unwrap()).await;
    assert_eq!(rest.stdout, b"\xe2\x82\xac\xff\xe2");
    assert!(command.events(99).is_err());
}

#[tokio::test]
async fn a_background_child_outlives_its_command_and_can_still_print() {
    let (commands, dir) = (commands(), tempfile::tempdir().unwrap());
    let cwd: String = dir.path().to_str().unwrap().into();
    let script = "mkfifo go done; (cat go; head -c 1000000 /dev/zero; echo $? >done) & echo left";
    let first = commands.run(&RunRequest { cwd: cwd.clone(), ..shell(script) }, None).unwrap();
    assert_eq!(finish(first).await.stdout, b"left\n");
    let second = RunRequest { id: "two".into(), cwd, ..shell("echo >go; cat done") };
    assert_eq!(finish(commands.run(&second, None).unwrap()).await.stdout, b"0\n");
}

#[tokio::test]
async fn a_timeout_and_a_signal_are_told_apart() {
    let exit = run(RunRequest { timeout_ms: Some(1), ..argv(&["sleep", "60"]) }).await.exit;
    assert_eq!((exit.reason(), exit.signal), (Reason::Timeout, Some(libc::SIGKILL)));

    let commands = commands();
    let command = commands.run(&argv(&["sleep", "60"]), None).unwrap();
    assert_eq!(commands.signal(&signal(0), None).unwrap_err().code, Code::InvalidRequest);
    commands.signal(&signal(libc::SIGTERM), None).unwrap();
    let exit = command.ended().await;
    assert_eq!((exit.reason(), exit.signal), (Reason::Signaled, Some(libc::SIGTERM)));
    assert_eq!(commands.signal(&signal(libc::SIGTERM), None).unwrap_err().code, Code::Conflict);
}

#[tokio::test]
async fn what_cannot_start_is_named_and_leaves_no_command() {
    let commands = commands();
    for (request, code, name) in [
        (argv(&["no-such-program"]), Code::ProgramNotFound, "no-such-program"),
        (argv(&["/etc/passwd"]), Code::ProgramNotFound, "/etc/passwd"),
        (argv(&[]), Code::InvalidRequest, "argv"),
        (shell("a\0b"), Code::InvalidRequest, "NUL"),
        (shell(&" ".repeat(1 << 20)), Code::InvalidRequest, "128 KiB"),
        (RunRequest { cwd: "/no/such".into(), ..shell(":") }, Code::InvalidRequest, "/no/such"),
        (RunRequest { user: "no-one".into(), ..shell(":") }, Code::InvalidRequest, "no-one"),
    ] {
        let error = commands.run(&request, None).err().unwrap();
        assert!(error.code == code && error.message.contains(name), "{error:?}");
    }
    assert_eq!(commands.list(), []);
}

#[tokio::test]
async fn a_terminal_resizes_and_closes() {
    let commands = commands();
    let request = shell("cat >/dev/null; stty size </dev/tty; echo $TERM");
    let pty = Some(TerminalSize { cols: 80, rows: 24 });
    let command = commands.run(&RunRequest { pty, ..request }, None).unwrap();
    command.resize(TerminalSize { cols: 100, rows: 30 }).unwrap();
    commands.write_stdin(&stdin(b"half", true), None).await.unwrap();
    assert_eq!(finish(command).await.stdout, b"half30 100\r\nxterm-256color\r\n");
}

#[tokio::test]
async fn a_repeated_key_has_one_effect() {
    let commands = commands();
    let request = RunRequest { stdin_open: true, ..argv(&["cat"]) };
    let command = commands.run(&request, Some(&key("run", "a"))).unwrap();
    let repeat = RunRequest { id: "two".into(), ..request };
    assert_eq!(commands.run(&repeat, Some(&key("run", "a"))).unwrap().describe().id, "one");
    let mismatch = commands.run(&repeat, Some(&key("run", "b"))).err().unwrap();
    assert_eq!(mismatch.code, Code::IdempotencyMismatch);
    for _ in 0..2 {
        commands.write_stdin(&stdin(b"once", true), Some(&key("in", "a"))).await.unwrap();
    }
    assert_eq!(finish(command).await.stdout, b"once");

    for filler in 0..ENDED_COMMANDS {
        commands.table.lock().mark_ended(filler.to_string(), false, false);
    }
    assert_eq!(commands.find("one").err().unwrap().code, Code::NotFound);
    assert_eq!(commands.run(&repeat, Some(&key("run", "a"))).err().unwrap().code, Code::Conflict);
}

#[tokio::test]
async fn unread_input_is_bounded_and_freed_when_the_command_ends() {
    let commands = commands();
    let room = commands.shared.input_capacity.available_permits();
    let request = RunRequest { stdin_open: true, ..argv(&["sleep", "60"]) };
    let command = commands.run(&request, None).unwrap();
    commands.write_stdin(&stdin(&vec![0; 1 << 20], false), None).await.unwrap();
    assert_eq!(command.input.try_reserve(b"more").err().unwrap().code, Code::LimitExceeded);
    commands.signal(&signal(libc::SIGKILL), None).unwrap();
    let late = commands.write_stdin(&stdin(b"more", false), None).await.unwrap_err();
    assert_eq!(late.code, Code::Conflict);
    assert_eq!(commands.shared.input_capacity.available_permits(), room);
}

#[tokio::test]
async fn running_commands_are_limited_and_counted_as_activity() {
    let commands = commands();
    let start = |id: usize| {
        let request = RunRequest { id: id.to_string(), keep_awake: id < 2, ..argv(&["true"]) };
        commands.run(&request, None)
    };
    // None can be seen to end before this task next waits.
    let running: Vec<_> = (0..RUNNING_COMMANDS).map(|id| start(id).unwrap()).collect();
    assert_eq!(start(RUNNING_COMMANDS).err().unwrap().code, Code::LimitExceeded);
    assert_eq!(commands.activity().awake, 2);
    for command in running {
        command.ended().await;
    }
    assert!(matches!(commands.activity(), Activity { awake: 0, last_ended: Some(_) }));
}

#[tokio::test]
async fn time_in_which_nothing_ran_does_not_count_toward_a_timeout() {
    let timeout = std::time::Duration::from_millis(1500);
    let mut timer = std::pin::pin!(super::command::running_time(timeout));
    assert!(futures::FutureExt::now_or_never(&mut timer).is_none());
    // To the agent, this is what a pause looks like.
    std::thread::sleep(timeout);
    let resumed = std::time::Instant::now();
    timer.await;
    assert!(resumed.elapsed() >= timeout / 3);
}

#[tokio::test]
async fn a_note_is_listed_only_while_its_command_runs() {
    let commands = commands();
    let request = RunRequest { stdin_open: true, note: "mine".into(), ..argv(&["cat"]) };
    let command = commands.run(&request, None).unwrap();
    let pid = command.describe().pid;
    assert_eq!(commands.running(Some(pid))[0].note, "mine");
    assert_eq!(commands.running(Some(pid + 1)), []);
    commands.write_stdin(&stdin(b"", true), None).await.unwrap();
    command.ended().await;
    assert_eq!(commands.running(None), []);
}
