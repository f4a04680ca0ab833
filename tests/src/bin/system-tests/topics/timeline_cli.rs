//! `coppice diff`, `timeline` and `undo`, and reading files without a VM from the command line.

use std::{fs, fs::File, io::Read, os::unix::fs::PermissionsExt, path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use coppice_client::api::{DiffEntry, SandboxState, Step};
use coppice_tests::until;
use nix::{pty::openpty, sys::signal::Signal};
use tempfile::TempDir;
use tokio::process::Command;

use super::cli::{coppice, outcome};
use crate::{
    fixtures::{assert_mentions, assert_same, random_bytes},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    diff_prints_a_safe_summary_and_a_patch_that_git_applies,
    steps_are_listed_read_kept_and_undone,
    sandboxes_start_from_a_step.full(),
    cp_and_file_read_a_sandbox_that_is_suspended_failed_or_deleted.full(),
    run_with_history_leaves_its_disk_and_output_to_examine.full(),
}

/// Runs a line of words that must succeed, and returns its stdout.
async fn run(t: &TestEnv, line: &str) -> Result<String> {
    coppice(t, &Vec::from_iter(line.split(' '))).await
}

/// Runs a line of words that must fail, and returns its stderr.
async fn refusal(t: &TestEnv, line: &str) -> Result<String> {
    let (status, stdout, stderr) = outcome(t, &Vec::from_iter(line.split(' '))).await?;
    ensure!(status == 1, "coppice {line} exited with {status}:\n{stdout}{stderr}");
    Ok(stderr)
}

/// What a line of words shows when its stdout is a terminal. An empty `no_color` means unset.
async fn on_a_terminal(t: &TestEnv, line: &str, no_color: &str) -> Result<String> {
    let pty = openpty(None, None)?;
    // Unlike the originals, copies are not inherited by what other tests start.
    let (mut screen, terminal) = (File::from(pty.master.try_clone()?), pty.slave.try_clone()?);
    drop(pty);
    let mut child = t
        .cli(&Vec::from_iter(line.split(' ')))
        .envs([("TERM", "xterm"), ("NO_COLOR", no_color), ("CLICOLOR", "1")])
        .stdout(terminal)
        .spawn()?;
    let shown = tokio::task::spawn_blocking(move || {
        let mut shown = Vec::new();
        // A terminal ends in an error, once its other side has closed.
        _ = screen.read_to_end(&mut shown);
        shown
    });
    ensure!(child.wait().await?.success(), "coppice {line} failed");
    Ok(String::from_utf8(shown.await?)?.replace("\r\n", "\n"))
}

async fn git(dir: &Path, args: &[&str], input: Stdio) -> Result<()> {
    let mut git = Command::new("git");
    git.args(args).current_dir(dir).stdin(input);
    let output = git.env("GIT_CONFIG_GLOBAL", "/dev/null").output().await?;
    ensure!(output.status.success(), "git {args:?}: {output:?}");
    Ok(())
}

async fn diff_prints_a_safe_summary_and_a_patch_that_git_applies(t: &TestEnv) -> Result<()> {
    let (guest, scratch, binary) = (t.sandbox().await?, TempDir::new()?, random_bytes(3000));
    let (id, project) = (guest.id(), scratch.path().join("project"));
    fs::create_dir(&project)?;
    for name in ["edited", "gone", "script"] {
        fs::write(project.join(name), "one\ntwo\n")?;
        fs::set_permissions(project.join(name), fs::Permissions::from_mode(0o644))?;
    }
    run(t, &format!("cp {} {id}:/work", project.display())).await?;
    let base = guest.snapshot().await?.id;
    guest.write("/work/binary", &binary).await?;
    let edits = r"cd /work; printf 'one\n\033[2J' >edited; rm gone; chmod 755 script
        ln -s edited link; echo x >$'odd\033[2J\377'; echo x >skipped.pyc";
    guest.sh(edits).await?;
    let edited = guest.snapshot().await?.id;

    let diff = format!("diff {edited} --from {base} --path /work -x *.pyc");
    let summary = [
        "added     /work/binary  (2.93 KiB)",
        "modified  /work/edited  (content)",
        "removed   /work/gone  (8 B)",
        "added     /work/link  (link to edited)",
        r"added     /work/odd\u{1b}[2J\xff  (2 B)",
        "modified  /work/script  (mode 644 → 755)",
        "3 added, 2 modified, 1 removed\n",
    ]
    .join("\n");
    assert_eq!(run(t, &diff).await?, summary);
    assert_eq!(on_a_terminal(t, &diff, "1").await?, summary);
    let coloured = on_a_terminal(t, &diff, "").await?;
    assert_mentions(&coloured, "\x1b[31mremoved   /work/gone  (8 B)\x1b[0m\n");
    let shown = on_a_terminal(t, &format!("{diff} --patch"), "").await?;
    assert_mentions(&shown, "\x1b[32m+\\u{1b}[2J\x1b[0m\n");
    assert!(!(coloured + &shown).contains("\x1b[2J"));

    // Without `--from`, the running sandbox is compared with its template, which has no `/work`.
    let json = run(t, &format!("diff {id} --path /work -x *.pyc --json")).await?;
    let entries: Vec<DiffEntry> = serde_json::from_str(&json)?;
    assert_eq!(Vec::from_iter(entries.iter().map(|it| it.change.name())), ["added"; 6], "{json}");

    let patch = scratch.path().join("patch");
    let mut write_patch = t.cli(&Vec::from_iter(diff.split(' ').chain(["--patch"])));
    assert!(write_patch.stdout(File::create(&patch)?).status().await?.success());
    git(&project, &["init", "--quiet"], Stdio::null()).await?;
    git(&project, &["apply"], File::open(patch)?.into()).await?;
    assert_same("the binary file", &fs::read(project.join("binary"))?, &binary);
    assert_eq!(fs::read_to_string(project.join("edited"))?, "one\n\x1b[2J");
    assert_eq!(project.join("link").read_link()?, Path::new("edited"));
    assert_ne!(project.join("script").metadata()?.permissions().mode() & 0o100, 0);
    let mut names = Vec::from_iter(fs::read_dir(&project)?.flatten().map(|it| it.file_name()));
    names.sort();
    let names = Vec::from_iter(names.iter().map(|name| name.as_encoded_bytes()));
    assert_eq!(names, [&b".git"[..], b"binary", b"edited", b"link", b"odd\x1b[2J\xff", b"script"]);

    run(t, &format!("snapshot rm {base} {edited}")).await.map(drop)
}

async fn steps_are_listed_read_kept_and_undone(t: &TestEnv) -> Result<()> {
    let (guest, scratch) = (t.create(&t.small().timeline(10)).await?, TempDir::new()?);
    let id = guest.id();
    guest.sh("mkdir /work; echo good >/work/a").await?;
    guest.run("echo bad >/work/a; : >/work/b; exit 3 # \x1b[2J").await?;

    assert_eq!(run(t, &format!("file cat {id}@last /work/a")).await?, "bad\n");
    assert_eq!(run(t, &format!("file cat {id}@2^ /work/a")).await?, "good\n");
    let diff = run(t, &format!("diff {id}@2 --path /work")).await?;
    assert_mentions(&diff, "1 added, 1 modified, 0 removed");
    assert_mentions(&refusal(t, &format!("file rm {id}@1 /work/a")).await?, "never changes");
    assert_mentions(&refusal(t, &format!("diff {id}@9")).await?, "the timeline has 1 to 2");
    assert_mentions(&refusal(t, &format!("file ls {id}@1 /dev/shm")).await?, "disk");

    run(t, &format!("snapshot {id}@1 --name kept-step")).await?;
    let copy = scratch.path().join("copy");
    run(t, &format!("cp kept-step:/work {}", copy.display())).await?;
    assert_eq!(fs::read_to_string(copy.join("a"))?, "good\n");

    let undone = run(t, &format!("undo {id}")).await?;
    assert_eq!(guest.read("/work/a").await?, b"good\n");
    let table = run(t, &format!("timeline {id}")).await?;
    let rows = Vec::from_iter(table.lines().map(|row| Vec::from_iter(row.split_whitespace())));
    // The columns are STEP, STATE, AGE, TOOK, STATUS, FILES and COMMAND.
    let cells = Vec::from_iter(rows[1..].iter().map(|row| [row[0], row[1], row[4], row[5]]));
    assert_eq!(cells, [["1", "saved", "0", "1"], ["2", "undone", "3", "2"]], "{table}");
    assert_mentions(&table, r"exit 3 # \u{1b}[2J");

    let reverse = undone.split_once("coppice ").context("undo names no way back")?.1;
    run(t, reverse.trim_end()).await?;
    assert_eq!(guest.read("/work/a").await?, b"bad\n");
    run(t, "snapshot rm kept-step").await.map(drop)
}

async fn sandboxes_start_from_a_step(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let id = guest.id();
    assert_mentions(&refusal(t, &format!("branch {id}@1")).await?, "--timeline");
    run(t, &format!("update {id} --timeline 5")).await?;
    for word in ["one", "two"] {
        guest.sh(&format!("echo {word} >/dev/shm/word")).await?;
    }
    let word_in = async |sandbox: &str| t.guest(sandbox.trim_end()).read("/dev/shm/word").await;

    let branch = run(t, &format!("branch {id}@1")).await?;
    assert_eq!(word_in(&branch).await?, b"one\n");
    let created = run(t, &format!("create --snapshot {id}@2")).await?;
    assert_eq!(word_in(&created).await?, b"two\n");
    run(t, &format!("rm {}", created.trim_end())).await?;
    run(t, &format!("rollback {id} {id}@2^")).await?;
    assert_eq!(word_in(id).await?, b"one\n");

    run(t, &format!("update {id} --timeline off")).await?;
    let listed = run(t, &format!("timeline {id} --json")).await?;
    assert_eq!(serde_json::from_str::<Vec<Step>>(&listed)?, []);
    Ok(())
}

async fn cp_and_file_read_a_sandbox_that_is_suspended_failed_or_deleted(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let id = guest.id();
    let read = async || outcome(t, &["cp", &format!("{id}:/root/note"), "-"]).await;
    guest.write("/root/note", b"first").await?;
    guest.suspend().await?;
    assert_eq!(read().await?, (0, "first".into(), String::new()));
    assert_mentions(&run(t, &format!("file ls {id} /root")).await?, "/root/note");
    assert_eq!(guest.record().await?.state, SandboxState::Suspended);

    guest.resume().await?;
    guest.write("/root/note", b"second").await?;
    guest.vm()?.vmm()?.signal(Signal::SIGKILL);
    guest.failure().await?;
    let (status, stdout, stderr) = read().await?;
    assert_eq!((status, &*stdout), (0, "second"), "{stderr}");
    assert_mentions(&stderr, "may lack the guest's last writes");

    run(t, &format!("update {id} --history 1h")).await?;
    run(t, &format!("rm {id}")).await?;
    assert_eq!(run(t, &format!("file cat {id} /root/note")).await?, "second");
    run(t, &format!("update {id} --history off")).await?;
    refusal(t, &format!("file cat {id} /root/note")).await.map(drop)
}

async fn run_with_history_leaves_its_disk_and_output_to_examine(t: &TestEnv) -> Result<()> {
    let flags = format!("run --memory {MEMORY_MIB} --timeline 5 --history 1h -- sh -c");
    let script = "echo report >/root/report; echo printed; exit 4";
    let (status, _, stderr) = outcome(t, &Vec::from_iter(flags.split(' ').chain([script]))).await?;
    assert_eq!(status, 4, "{stderr}");
    let id = stderr.split_once("kept for 1h, as ").context("it names no sandbox")?.1.trim_end();
    assert_eq!(t.guest(id).record().await?.state, SandboxState::Deleted);

    // A delete does not wait long for the last disk to be saved.
    let has_report = async || Ok(outcome(t, &["file", "cat", id, "/root/report"]).await?.0 == 0);
    until("the last disk", has_report).await?;
    assert_mentions(&run(t, &format!("diff {id} --path /root")).await?, "added     /root/report");
    assert_eq!(run(t, &format!("logs {id}")).await?, "printed\n");
    assert_mentions(&run(t, &format!("ps {id} --history")).await?, script);
    assert_mentions(&run(t, &format!("timeline {id}")).await?, script);
    run(t, &format!("update {id} --history off")).await.map(drop)
}
