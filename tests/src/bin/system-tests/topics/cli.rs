//! The client commands of the `coppice` binary.

use std::{
    fs::{self, File, Permissions},
    io::{Read, Write},
    os::unix::fs::{FileExt, PermissionsExt, symlink},
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use coppice_client::api::{BranchSandbox, CreateSnapshot, SandboxFilter, SandboxState};
use coppice_tests::Settings;
use nix::{
    pty::{Winsize, openpty},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;

use crate::{
    fixtures::{assert_mentions, assert_same, random_bytes},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    run_exits_as_its_command_did_and_leaves_no_sandbox.alone(),
    a_sandbox_can_live_its_whole_life_from_the_command_line.alone(),
    exec_passes_on_input_output_and_status,
    cp_copies_folders_with_modes_and_symlinks_both_ways,
    logs_prints_all_that_a_running_command_has_printed,
    dev_needs_neither_a_reader_of_its_log_nor_a_lax_umask,
    shell_gives_a_terminal_of_the_same_size,
    help_completions_and_doctor_answer,
    tree_draws_snapshots_above_their_branches,
    snapshot_export_writes_a_raw_disk_image,
}

/// What a run of the binary exited with, and printed on each stream.
pub async fn outcome(t: &TestEnv, args: &[&str]) -> Result<(i32, String, String)> {
    let output = t.cli(args).output().await?;
    let status = output.status.code().with_context(|| format!("{args:?}: {output:?}"))?;
    Ok((status, String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
}

/// The stdout of a run that must succeed.
pub async fn coppice(t: &TestEnv, args: &[&str]) -> Result<String> {
    let (status, stdout, stderr) = outcome(t, args).await?;
    ensure!(status == 0, "coppice {args:?} exited with {status}:\n{stdout}{stderr}");
    Ok(stdout)
}

async fn run_exits_as_its_command_did_and_leaves_no_sandbox(t: &TestEnv) -> Result<()> {
    let memory = MEMORY_MIB.to_string();
    let ran =
        outcome(t, &["run", "--memory", &memory, "--", "sh", "-c", "echo out; exit 7"]).await?;
    assert_eq!((ran.0, &*ran.1), (7, "out\n"), "{ran:?}");
    let (status, _, stderr) = outcome(t, &["run", "--memory", &memory, "--", "absent"]).await?;
    assert_ne!(status, 0);
    assert_mentions(&stderr, "absent");
    assert_eq!(t.api().sandboxes(&SandboxFilter::default()).await?, []);
    Ok(())
}

async fn a_sandbox_can_live_its_whole_life_from_the_command_line(t: &TestEnv) -> Result<()> {
    let printed = coppice(t, &["create", "--memory", &MEMORY_MIB.to_string()]).await?;
    let guest = t.guest(printed.strip_suffix('\n').context("no line")?);
    assert_mentions(&coppice(t, &["ls"]).await?, &guest);
    let listed: serde_json::Value = serde_json::from_str(&coppice(t, &["ls", "--json"]).await?)?;
    assert_mentions(&listed.to_string(), &guest);
    let steps = [
        ("pause", SandboxState::Paused),
        ("suspend", SandboxState::Suspended),
        ("resume", SandboxState::Running),
        ("rm", SandboxState::Deleted),
    ];
    for (verb, state) in steps {
        coppice(t, &[verb, &guest]).await?;
        assert_eq!(guest.record().await?.state, state);
    }
    guest.wait_released().await
}

async fn exec_passes_on_input_output_and_status(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let script = "echo out; echo err >&2; exit 3";
    let ran = outcome(t, &["exec", &guest, "--", "sh", "-c", script]).await?;
    assert_eq!(ran, (3, "out\n".into(), "err\n".into()));
    assert_eq!(outcome(t, &["exec", &guest, "--", "sh", "-c", "kill -9 $$"]).await?.0, 137);
    let late = outcome(t, &["exec", "--timeout", "1s", &guest, "--", "sleep", "30000"]).await?;
    assert_eq!(late.0, 124, "{late:?}");
    let (status, _, stderr) = outcome(t, &["exec", "absent", "--", "true"]).await?;
    assert_eq!(status, 125);
    assert_mentions(&stderr, "absent");

    let (mut cat, input) = (t.cli(&["exec", &guest, "--", "cat"]), random_bytes(4000));
    let mut cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    cat.stdin.take().context("no stdin")?.write_all(&input).await?;
    assert_same("the echo", &cat.wait_with_output().await?.stdout, &input);
    Ok(())
}

async fn cp_copies_folders_with_modes_and_symlinks_both_ways(t: &TestEnv) -> Result<()> {
    let (guest, scratch, content) = (t.sandbox().await?, TempDir::new()?, random_bytes(100_000));
    let (source, back) = (scratch.path().join("source"), scratch.path().join("back"));
    fs::create_dir_all(source.join("sub/empty"))?;
    fs::write(source.join("sub/run"), &content)?;
    fs::set_permissions(source.join("sub/run"), Permissions::from_mode(0o751))?;
    fs::set_permissions(&source, Permissions::from_mode(0o710))?;
    std::os::unix::net::UnixListener::bind(source.join("sub/socket"))?;
    symlink("sub/run", source.join("link"))?;
    let remote = format!("{}:/root/project", guest.id());

    coppice(t, &["cp", &source.to_string_lossy(), &remote]).await?;
    let seen = guest.sh("cd project; stat -c %a . sub/run; readlink link; ls sub").await?;
    assert_eq!(seen, "710\n751\nsub/run\nempty\nrun");

    coppice(t, &["cp", &remote, &back.to_string_lossy()]).await?;
    assert_same("the file", &fs::read(back.join("sub/run"))?, &content);
    assert_eq!(fs::metadata(back.join("sub/run"))?.permissions().mode() & 0o777, 0o751);
    assert_eq!(back.join("link").read_link()?, Path::new("sub/run"));
    assert!(back.join("sub/empty").is_dir());
    assert_eq!(fs::metadata(&back)?.permissions().mode() & 0o777, 0o710);

    let single = scratch.path().join("single");
    coppice(t, &["cp", &format!("{remote}/sub/run"), &single.to_string_lossy()]).await?;
    assert_same("the single file", &fs::read(&single)?, &content);
    assert_eq!(fs::metadata(single)?.permissions().mode() & 0o777, 0o751);

    guest.sh("install -m 500 /dev/null empty").await?;
    assert_eq!(t.api().read_file(&guest, "empty").await?.mode(), Some(0o500));
    let refusal = guest.write("new/", b"").await.err().context("a folder's path took a file")?;
    assert_mentions(&format!("{refusal:#}"), "ends in `/`");
    Ok(())
}

async fn logs_prints_all_that_a_running_command_has_printed(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let command = guest.start("seq 50000; sleep 30000").await?;
    let expected: String = (1..=50_000).map(|number| number.to_string() + "\n").collect();
    coppice_tests::until("its output", async || {
        Ok(t.api().command(&guest, &command).await?.output_bytes == expected.len() as u64)
    })
    .await?;
    assert_same("the log", coppice(t, &["logs", &guest]).await?.as_bytes(), expected.as_bytes());
    Ok(())
}

async fn dev_needs_neither_a_reader_of_its_log_nor_a_lax_umask(t: &TestEnv) -> Result<()> {
    let scratch = TempDir::new()?;
    let (data, (reader, log)) = (scratch.path().join("data"), std::io::pipe()?);
    drop(reader);
    let mut dev = tokio::process::Command::new("sh");
    dev.args(["-c", "umask 077; exec \"$@\"", "sh"]).arg(t.cli(&[]).as_std().get_program());
    dev.args(["dev", "--listen", "127.0.0.1:0", "--vmm", &Settings::get().vmm, "--data-dir"]);
    let mut dev = dev.arg(&data).stderr(log).kill_on_drop(true).spawn()?;
    coppice_tests::until("its env file", async || Ok(data.join("env").exists())).await?;
    kill(Pid::from_raw(dev.id().context("it has ended")?.try_into()?), Signal::SIGTERM)?;
    assert_eq!(dev.wait().await?.code(), Some(0));
    assert_eq!(fs::metadata(data)?.permissions().mode() & 0o777, 0o711);
    Ok(())
}

async fn shell_gives_a_terminal_of_the_same_size(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let pty = openpty(&Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
    // Unlike the originals, copies are not inherited by what other tests start.
    let (mut keyboard, terminal) = (File::from(pty.master.try_clone()?), pty.slave.try_clone()?);
    drop(pty);
    let mut shell = t
        .cli(&["shell", &guest])
        .stdin(terminal.try_clone()?)
        .stdout(terminal.try_clone()?)
        .stderr(terminal)
        .spawn()?;
    let mut screen = keyboard.try_clone()?;
    let shown = tokio::task::spawn_blocking(move || {
        let mut shown = Vec::new();
        // A terminal ends in an error, once its other side has closed.
        _ = screen.read_to_end(&mut shown);
        String::from_utf8_lossy(&shown).into_owned()
    });

    coppice_tests::until("the shell", async || Ok(!t.api().commands(&guest).await?.is_empty()))
        .await?;
    keyboard.write_all(b"stty size; exit 5\r")?;
    let status = shell.wait().await?;
    assert_mentions(&shown.await?, "31 97");
    assert_eq!(status.code(), Some(5));
    Ok(())
}

async fn help_completions_and_doctor_answer(t: &TestEnv) -> Result<()> {
    assert_mentions(&coppice(t, &["pause", "--help"]).await?, "memory");
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&coppice(t, &["completions", shell]).await?, "rollback");
    }
    let (vmm, data) = (&Settings::get().vmm, t.path(""));
    let doctor = ["doctor", "--json", "--vmm", vmm, "--data-dir", &data.to_string_lossy()];
    let report = t.cli(&doctor).output().await?;
    let checks: Vec<serde_json::Value> = serde_json::from_slice(&report.stdout)?;
    let (passed, lacking): (Vec<_>, Vec<_>) = checks.iter().partition(|check| check["ok"] == true);
    assert!(passed.iter().any(|check| check["check"] == **vmm), "{checks:?}");
    assert_eq!(report.status.success(), lacking.is_empty());
    // A host that runs these tests can lack only what builds a template, as the lab VM does.
    for check in lacking {
        assert_eq!(check["check"], "build tools");
        assert_mentions(&check["remedy"].to_string(), "apt-get install");
    }
    Ok(())
}

async fn tree_draws_snapshots_above_their_branches(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    t.api().create_snapshot(&guest, &CreateSnapshot::default().name("elm")).await?;
    let branch = t.api().branch(&guest, &BranchSandbox::default()).await?.items.remove(0);
    let tree = coppice(t, &["tree"]).await?;
    let below = tree.split_once("elm").with_context(|| format!("no elm in {tree}"))?.1;
    assert_mentions(below, &branch.id);
    Ok(())
}

async fn snapshot_export_writes_a_raw_disk_image(t: &TestEnv) -> Result<()> {
    const BLOCK: u64 = 4096;
    let (guest, scratch, content) = (t.sandbox().await?, TempDir::new()?, random_bytes(4096));
    guest.write("/root/needle", &content).await?;
    // Asks the filesystem where the file's first block is, with the FIBMAP call.
    let locate = "import fcntl, sys; \
        print(int.from_bytes(fcntl.ioctl(open('needle'), 1, bytes(4)), sys.byteorder))";
    let block: u64 = guest.sh(&format!("sync; python3 -Sc \"{locate}\"")).await?.parse()?;
    let (snapshot, path) = (guest.snapshot().await?, scratch.path().join("disk.img"));
    coppice(t, &["snapshot", "export", &snapshot.id, &path.to_string_lossy()]).await?;

    let (image, mut found) = (File::open(path)?, vec![0; content.len()]);
    assert_eq!((image.metadata()?.len(), snapshot.disk_mib), (4096 << 20, 4096));
    image.read_exact_at(&mut found, block * BLOCK)?;
    assert_same("the file's block", &found, &content);
    Ok(())
}
