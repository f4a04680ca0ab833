//! A mounted volume through all that can happen to its sandbox.

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client, Code, Source,
    api::{
        BranchSandbox, CreateSnapshot, CreateVolume, OnBranch, RunCommand, SandboxState, SetPool,
        VolumeMount,
    },
};
use coppice_tests::{Guest, ProxyMode, eventually, until, within};
use nix::sys::signal::Signal;

use super::{collection::collect_fully, pools, restarts::serves_again, standby, undo::saved_steps};
use crate::{
    fixtures::{DROP_CACHES, assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    open_files_carry_on_through_a_suspend_and_a_restart.breakable().brief(),
    a_branch_shares_or_copies_and_never_writes_old_data_over_new,
    the_host_enforces_read_only_and_a_snapshot_passes_on_no_mount,
    rollback_and_undo_put_back_only_a_branchs_own_copy.full(),
    open_files_outlive_collection_and_standby.isolated().full(),
    a_pooled_vm_mounts_and_a_delete_commits_what_was_closed.alone().full(),
    real_tools_work_and_another_sandbox_sees_their_results.full(),
    a_sync_waits_out_an_outage_and_a_delete_does_not.breakable().full(),
    a_killed_server_fails_only_the_files_with_unsynced_writes.breakable().full(),
    nonsense_from_a_guest_costs_only_its_own_connection.full(),
}

const STALE: &str = "Stale file handle";

/// A shell in the guest that keeps its descriptors from one line to the next. Its lines are no
/// commands, and so no steps of a timeline.
pub struct Shell(String);

impl Shell {
    pub async fn start(guest: &Guest) -> Result<Self> {
        Ok(Self(guest.start("cd /data && exec bash").await?))
    }

    /// Returns all that the line printed, errors too, trimmed.
    pub async fn run(&self, guest: &Guest, line: &str) -> Result<String> {
        let out = format!("/dev/shm/{:016x}", rand::random::<u64>());
        let input = format!("{{ {line}; }} > {out} 2>&1; : > {out}.done\n");
        guest.api().write_stdin(guest, &self.0, input).await?;
        until(line, async || Ok(guest.read(&format!("{out}.done")).await.is_ok())).await?;
        Ok(String::from_utf8(guest.read(&out).await?)?.trim().to_owned())
    }
}

/// Three files that are open: one is being written, one was replaced through the API, and one has
/// no name left.
pub struct OpenFiles {
    pub shell: Shell,
    volume: String,
    written: String,
}

impl OpenFiles {
    pub async fn new(guest: &Guest, volume: &str) -> Result<Self> {
        let shell = Shell::start(guest).await?;
        let open = "echo old > replaced; echo hidden > unlinked; exec 4< replaced 5< unlinked; \
                    rm unlinked; sync .; exec 3> log; printf a >&3";
        assert_eq!(shell.run(guest, open).await?, "");
        guest.api().write_file(Source::volume(volume), "/replaced", "new").await?;
        Ok(Self { shell, volume: volume.to_owned(), written: "a".into() })
    }

    /// Uses all three, and leaves another write unsynced.
    pub async fn check(&mut self, guest: &Guest) -> Result<()> {
        let line = format!(
            "{DROP_CACHES}; printf b >&3; sync log; cat /proc/self/fd/[45] replaced; printf c >&3"
        );
        assert_eq!(self.shell.run(guest, &line).await?, "old\nhidden\nnew");
        // After a restore that is not a resume, each close publishes the file, as does `>&3`.
        let log = stored(&guest.api(), &self.volume, "/log").await?;
        assert_eq!(log.trim_end_matches('c'), format!("{}b", self.written));
        self.written += "bc";
        Ok(())
    }
}

pub async fn new_volume(api: &Client) -> Result<String> {
    let name = format!("test-{:016x}", rand::random::<u64>());
    Ok(api.create_volume(&CreateVolume::new(name)).await?.id)
}

pub async fn stored(api: &Client, volume: &str, path: &str) -> Result<String> {
    let content = async { api.read_file(Source::volume(volume), path).await?.bytes().await };
    Ok(String::from_utf8(content.await.with_context(|| format!("reading {path}"))?)?)
}

async fn mounting(t: &TestEnv, volume: &str) -> Result<Guest> {
    t.create(&t.small().volume(VolumeMount::new(volume, "/data"))).await
}

async fn branch(t: &TestEnv, parent: &Guest) -> Result<Guest> {
    Ok(t.guest(&t.api().branch(parent, &BranchSandbox::default()).await?.items[0].id))
}

async fn volume_at(guest: &Guest, path: &str) -> Result<String> {
    let mounts = guest.record().await?.volumes;
    Ok(mounts.into_iter().find(|mount| mount.path == path).context("it has no such mount")?.volume)
}

/// Deletes the test's sandboxes, and then these volumes.
async fn clean_up(t: &TestEnv, volumes: &[&str]) -> Result<()> {
    t.delete_all(&t.mine()).await?;
    for volume in volumes {
        t.api().delete_volume(volume).await?;
    }
    Ok(())
}

async fn open_files_carry_on_through_a_suspend_and_a_restart(t: &TestEnv) -> Result<()> {
    let volume = new_volume(&t.api()).await?;
    let guest = mounting(t, &volume).await?;
    let mut files = OpenFiles::new(&guest, &volume).await?;
    files.shell.run(&guest, "printf closed > closed").await?;
    guest.suspend().await?;
    assert_eq!(stored(&t.api(), &volume, "/closed").await?, "closed");
    guest.resume().await?;
    files.check(&guest).await?;

    t.kill().await?;
    t.ensure_running().await?;
    serves_again(&guest).await?;
    files.check(&guest).await?;

    guest.write("/data/uploaded", b"by the API").await?;
    assert_eq!(stored(&t.api(), &volume, "/uploaded").await?, "by the API");
    clean_up(t, &[&volume]).await
}

async fn a_branch_shares_or_copies_and_never_writes_old_data_over_new(t: &TestEnv) -> Result<()> {
    let api = t.api();
    let (shared, source) = (new_volume(&api).await?, new_volume(&api).await?);
    let copied = VolumeMount::new(&source, "/own").on_branch(OnBranch::Copy);
    let request = t.small().volume(VolumeMount::new(&shared, "/data")).volume(copied);
    let parent = t.create(&request).await?;
    let shell = Shell::start(&parent).await?;
    let open = "printf before > /own/closed; exec 3> log 4> /own/log; printf a >&3; printf a >&4";
    shell.run(&parent, open).await?;

    let child = branch(t, &parent).await?;
    let copy = volume_at(&child, "/own").await?;
    let finish = "printf b >&3; printf b >&4; printf after > /own/closed; sync log /own/log";
    assert_eq!(shell.run(&parent, finish).await?, "");
    assert_mentions(&shell.run(&child, "printf c >&3").await?, STALE);
    let finish = "printf c >&4; exec 3>&- 4>&-; printf child > new; sync . /own";
    shell.run(&child, finish).await?;

    for (volume, path, expected) in [
        (&shared, "/log", "ab"),
        (&shared, "/new", "child"),
        (&source, "/log", "ab"),
        (&source, "/closed", "after"),
        (&copy, "/log", "ac"),
        (&copy, "/closed", "before"),
    ] {
        assert_eq!(stored(&api, volume, path).await?, expected, "{path} of {volume}");
    }
    assert_eq!(shell.run(&parent, "cat new").await?, "child");
    clean_up(t, &[&shared, &source, &copy]).await
}

async fn the_host_enforces_read_only_and_a_snapshot_passes_on_no_mount(t: &TestEnv) -> Result<()> {
    let (api, volume) = (t.api(), new_volume(&t.api()).await?);
    api.write_file(Source::volume(&volume), "/file", "first").await?;
    api.create_volume_version(&volume, "v1").await?;
    api.write_file(Source::volume(&volume), "/file", "second").await?;
    let latest = VolumeMount::new(&volume, "/data").read_only(true);
    let pinned = VolumeMount::new(format!("{volume}@v1"), "/pinned").read_only(true);
    let guest = t.create(&t.small().volume(latest).volume(pinned)).await?;
    let write = "for dir in /data /pinned; do mount -i -o remount,rw volume $dir || exit; \
                 { : > $dir/file; rm $dir/file; } 2>&1 | grep -c Read-only; cat $dir/file; done";
    assert_eq!(guest.sh(write).await?, "2\nsecond2\nfirst");

    let (other, snapshot) = (new_volume(&api).await?, guest.snapshot().await?);
    let copy = t.create(&t.copy_of(&snapshot.id).volume(VolumeMount::new(&other, "/data"))).await?;
    let look = "find /data /pinned -mindepth 1; printf own > /data/file; sync /data; \
                grep -c fuse.coppice /proc/mounts";
    assert_eq!(copy.sh(look).await?, "1");
    assert_eq!(stored(&api, &other, "/file").await?, "own");
    assert_eq!(stored(&api, &volume, "/file").await?, "second");
    clean_up(t, &[&volume, &other]).await?;
    Ok(api.delete_snapshot(&snapshot.id).await?)
}

async fn rollback_and_undo_put_back_only_a_branchs_own_copy(t: &TestEnv) -> Result<()> {
    let api = t.api();
    let (shared, source) = (new_volume(&api).await?, new_volume(&api).await?);
    let copied = VolumeMount::new(&source, "/own").on_branch(OnBranch::Copy);
    let request = t.small().timeline(10).volume(VolumeMount::new(&shared, "/data")).volume(copied);
    let parent = t.create(&request).await?;
    let child = branch(t, &parent).await?;
    let copy = volume_at(&child, "/own").await?;
    let set =
        |word| format!("printf {word} | tee /root/word /own/word > /data/word; sync /own /data");
    let words = async |guest: &Guest| {
        let mut words = Vec::new();
        for path in ["/root/word", "/data/word", "/own/word"] {
            words.push(String::from_utf8(guest.read(path).await?)?);
        }
        anyhow::Ok(words)
    };

    for (guest, own) in [(&parent, "new"), (&child, "old")] {
        guest.sh(&set("old")).await?;
        guest.sh(&set("new")).await?;
        saved_steps(guest).await?;
        api.undo(guest, 1).await?;
        assert_eq!(words(guest).await?, ["old", "new", own]);

        guest.sh(&set("old")).await?;
        let shell = Shell::start(guest).await?;
        shell.run(guest, "exec 3>> word; printf ' and unsynced' >&3").await?;
        let snapshot = guest.snapshot().await?;
        shell.run(guest, &format!("exec 3>&-; {}", set("new"))).await?;
        api.rollback(guest, &snapshot.id).await?;
        assert_mentions(&shell.run(guest, "printf more >&3; exec 3>&-").await?, STALE);
        assert_eq!(words(guest).await?, ["old", "new", own]);
    }
    clean_up(t, &[&shared, &source, &copy]).await
}

async fn open_files_outlive_collection_and_standby(t: &TestEnv) -> Result<()> {
    let volume = new_volume(&t.api()).await?;
    let guest = mounting(t, &volume).await?;
    let mut files = OpenFiles::new(&guest, &volume).await?;
    collect_fully(t).await?;
    files.check(&guest).await?;
    guest.suspend().await?;
    collect_fully(t).await?;
    t.stop_and_wipe_worker().await?;

    let test = async {
        guest.resume().await?;
        files.check(&guest).await?;
        let vmm = standby::stand_by(&guest).await?;
        standby::wake(&guest, vmm).await?;
        files.check(&guest).await
    };
    t.ensure_running().await?;
    standby::with_standby(t, test).await?;
    clean_up(t, &[&volume]).await
}

async fn a_pooled_vm_mounts_and_a_delete_commits_what_was_closed(t: &TestEnv) -> Result<()> {
    let (api, volume) = (t.api(), new_volume(&t.api()).await?);
    let blocked = t.small().volume(VolumeMount::new(&volume, "/etc/passwd/data"));
    let refusal = api.create_sandbox(&blocked).await;
    assert_mentions(&assert_refused(refusal, Code::InvalidRequest).message, "/etc/passwd/data");

    let body = async {
        pools::set_pool(t, SetPool::target(1)).await?;
        until("the pool to fill", async || Ok(pools::pool(t).await?.ready == 1)).await?;
        let pooled = pools::pooled_vmms(t);
        let guest = mounting(t, &volume).await?;
        ensure!(pooled.contains(&guest.vm()?.vmm().ok()), "it did not get the pooled VM");
        guest.sh("printf last > /data/result").await?;
        api.delete_sandbox(&guest).await?;
        assert_eq!(stored(&api, &volume, "/result").await?, "last");
        Ok(())
    };
    body.await.and(pools::remove_pool(t).await)?;
    clean_up(t, &[&volume]).await
}

async fn real_tools_work_and_another_sandbox_sees_their_results(t: &TestEnv) -> Result<()> {
    let volume = new_volume(&t.api()).await?;
    let (writer, reader) = tokio::try_join!(mounting(t, &volume), mounting(t, &volume))?;
    writer.write("/root/tools.py", include_bytes!("mounts_tools.py")).await?;
    let work = "set -e; cd /data; git init -q repo; tar -cC /etc apt | tar -xC repo; \
                git -C repo add .; git -C repo -c user.name=a -c user.email=a@b commit -qm first; \
                python3 /root/tools.py; pip install -q --no-index -t site *.whl; \
                cp /bin/echo program; ln -s program link; chown user:user program; sync .";
    writer.sh(work).await?;
    let check = "set -e; cd /data; git -C repo fsck; git -C repo status -s; diff -r /etc/apt repo/apt; \
                 PYTHONPATH=site python3 -c 'import greeting'; ./link ran; stat -c %U program; \
                 tr -d '\\0' < mapped; python3 -c \"import sqlite3; \
                 print(sqlite3.connect('db').execute('select sum(n) from t').fetchone()[0])\"";
    assert_eq!(reader.sh(check).await?, "hello\nran\nuser\nmapped\n4950");

    // The agent serves the mount that it starts this program from.
    let direct = RunCommand::argv(["./program", "direct"]).cwd("/data");
    assert_eq!(t.api().run(&reader, &direct).await?.stdout, "direct\n");
    clean_up(t, &[&volume]).await
}

async fn a_sync_waits_out_an_outage_and_a_delete_does_not(t: &TestEnv) -> Result<()> {
    let (api, volume) = (t.api(), new_volume(&t.api()).await?);
    let (guest, doomed) = tokio::try_join!(mounting(t, &volume), mounting(t, &volume))?;
    // Each guest then has the programs that it needs.
    for guest in [&guest, &doomed] {
        guest.sh("cd /data; printf early > early; sync early").await?;
    }
    let writer = guest.start("read -r; cd /data; printf safe > file; sync file").await?;

    t.proxy().set(ProxyMode::Refuse);
    api.write_stdin(&guest, &writer, "\n").await?;
    let outage = async {
        let shown =
            async || Ok(guest.record().await?.reason.filter(|it| it.code == "store_unavailable"));
        eventually("its record to say why it waits", shown).await?;
        let snapshot = api.create_snapshot(&guest, &CreateSnapshot::default()).await;
        assert_refused(snapshot, Code::StoreUnavailable);
        doomed.sh("cd /data; printf lost > lost").await?;
        within(30, "the delete", api.delete_sandbox(&doomed)).await??;
        doomed.wait_released().await?;
        t.proxy().set(ProxyMode::Forward);
        Ok(())
    };
    let (finished, ()) = tokio::try_join!(guest.finish(&writer), outage)?;
    assert_eq!(finished.exit.exit_code, Some(0));
    assert_eq!(stored(&api, &volume, "/file").await?, "safe");
    assert_eq!(guest.record().await?.state, SandboxState::Running);
    guest.sh("printf later > /data/file; sync /data").await?;
    clean_up(t, &[&volume]).await
}

async fn a_killed_server_fails_only_the_files_with_unsynced_writes(t: &TestEnv) -> Result<()> {
    let volume = new_volume(&t.api()).await?;
    let guest = mounting(t, &volume).await?;
    let shell = Shell::start(&guest).await?;
    let open = "exec 3> synced 4> unsynced; printf a >&3; sync synced; printf a >&4";
    shell.run(&guest, open).await?;

    t.volume_server()?.signal(Signal::SIGKILL);
    assert_mentions(&shell.run(&guest, "printf b >&4; exec 4>&-").await?, STALE);
    // The first sync after the loss may report it.
    shell.run(&guest, "sync .").await?;
    assert_eq!(shell.run(&guest, "printf b >&3; sync synced; cat synced unsynced").await?, "ab");
    assert_eq!(stored(&t.api(), &volume, "/synced").await?, "ab");
    clean_up(t, &[&volume]).await
}

async fn nonsense_from_a_guest_costs_only_its_own_connection(t: &TestEnv) -> Result<()> {
    let volume = new_volume(&t.api()).await?;
    let (hostile, neighbour) = tokio::try_join!(mounting(t, &volume), mounting(t, &volume))?;
    let mut files = OpenFiles::new(&neighbour, &volume).await?;
    let server = t.volume_server()?;

    hostile.write("/root/nonsense.py", include_bytes!("mounts_nonsense.py")).await?;
    assert_eq!(hostile.sh("ls /data > /dev/null; python3 /root/nonsense.py").await?, "sent");
    assert_eq!(hostile.sh("cat /data/replaced").await?, "new");
    files.check(&neighbour).await?;
    assert!(server.is_alive());
    clean_up(t, &[&volume]).await
}
