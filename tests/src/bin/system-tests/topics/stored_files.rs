//! The files of a snapshot, or of a sandbox that is not running, are read with no VM.

use std::{collections::BTreeMap, fs, io::Read, path::PathBuf};

use anyhow::{Context, Result};
use coppice_client::{
    Client, Code, Source,
    api::{CreateKey, CreateSnapshot, DiffOptions, Entry, SandboxState, SetQuota, UpdateSandbox},
};
use coppice_tests::{
    host::{self, Process, status_field},
    until,
};
use nix::sys::signal::Signal;

use super::collection::collect_fully;
use crate::{
    fixtures::{MIB, assert_mentions, assert_refused, assert_same, random_bytes},
    test_env::TestEnv,
};

cases! {
    a_stored_disk_shows_what_the_live_one_did.brief(),
    a_read_takes_no_quota_and_is_for_its_tenant_alone,
    a_request_that_may_wake_a_sandbox_still_does,
    a_reader_is_confined_and_is_replaced_if_it_dies.alone(),
    a_disk_is_not_collected_while_it_is_read.alone(),
    a_reader_ends_when_idle_and_with_its_worker.breakable().full(),
}

/// More than the buffers between a worker and a client hold.
const HOLE_MIB: usize = 96;

/// All that the file calls say about `/root/tree`.
#[derive(Debug, PartialEq)]
struct View {
    listing: Vec<Entry>,
    link: Entry,
    file: (Option<u32>, Vec<u8>),
    range: Vec<u8>,
    archive: BTreeMap<PathBuf, Member>,
}

/// An archive member's kind, mode, link and content.
type Member = (u8, u32, Option<PathBuf>, Vec<u8>);

impl View {
    async fn of(api: &Client, source: &Source) -> Result<Self> {
        let mut listing = api.list_folder(source, "/root/tree", 3).await?;
        let mut link = api.stat(source, "tree/link").await?;
        // A failed sandbox's answers carry this warning.
        listing.iter_mut().chain([&mut link]).for_each(|entry| entry.may_be_behind = false);
        let file = api.read_file(source, "~/tree/link").await?;
        let range = api.read_range(source, "/root/tree/sparse", 69_990, Some(100)).await?;
        let (file, range) = ((file.mode(), file.bytes().await?), range.bytes().await?);

        let tar = api.read_archive(source, "/root/tree").await?.bytes().await?;
        let mut archive = BTreeMap::new();
        for member in tar::Archive::new(&tar[..]).entries()? {
            let (mut member, mut content) = (member?, Vec::new());
            member.read_to_end(&mut content)?;
            let (header, target) = (member.header(), member.link_name()?.map(PathBuf::from));
            let details = (header.entry_type().as_byte(), header.mode()?, target, content);
            archive.insert(member.path()?.into(), details);
        }
        Ok(Self { listing, link, file, range, archive })
    }
}

async fn a_stored_disk_shows_what_the_live_one_did(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let script = "mkdir -p ~/tree/a/b && cd ~/tree && seq 300 > 'a/b/naïve name' && : > empty && \
        chmod 640 a/b/* && chown nobody empty && ln -s a/b/* link && \
        truncate -s 70000 sparse && echo end >> sparse && : > /dev/shm/memory && sync";
    guest.sh(script).await?;
    let sandbox = Source::sandbox(guest.id());
    let live = View::of(&api, &sandbox).await?;
    assert_eq!((live.listing.len(), live.file.0, live.range.len()), (6, Some(0o640), 14));

    let snapshot = guest.snapshot().await?.id;
    assert_eq!(View::of(&api, &Source::snapshot(&snapshot)).await?, live);
    api.delete_snapshot(&snapshot).await?;

    guest.suspend().await?;
    assert_eq!(View::of(&api, &sandbox).await?, live);
    assert!(!api.stat(&sandbox, "/root").await?.may_be_behind);
    let refusal = assert_refused(api.read_file(&sandbox, "/dev/shm/memory").await, Code::NotOnDisk);
    assert_mentions(&refusal.message, "/dev/shm/memory");
    assert_refused(api.read_file(&sandbox, "/root/missing").await, Code::NotFound);
    assert_eq!(guest.record().await?.state, SandboxState::Suspended);

    // No snapshot has this file, so it can only come from the failed VM's own disk.
    guest.resume().await?;
    guest.write("/root/last", b"words").await?;
    guest.vm()?.vmm()?.signal(Signal::SIGKILL);
    guest.failure().await?;
    assert_eq!(View::of(&api, &sandbox).await?, live);
    let last = api.read_file(&sandbox, "/root/last").await?;
    assert!(last.may_be_behind());
    assert_eq!(last.bytes().await?, b"words");
    assert_eq!(guest.record().await?.state, SandboxState::Failed);
    Ok(())
}

async fn a_read_takes_no_quota_and_is_for_its_tenant_alone(t: &TestEnv) -> Result<()> {
    let (stranger, tenant) = (t.api(), format!("reads{:08x}", rand::random::<u32>()));
    let key = stranger.create_key(&CreateKey::default().tenant(&tenant)).await?;
    let owner = Client::new(stranger.url().as_str(), &key.secret)?;
    let id = owner.create_sandbox(&t.small()).await?.id;
    let snapshot = owner.create_snapshot(&id, &CreateSnapshot::default()).await?.id;
    stranger.set_tenant(&tenant, &SetQuota::default().snapshots(1).vcpus(0)).await?;

    owner.write_file(&id, "/root/own", "mine").await?;
    let changes = owner.diff(&id, &DiffOptions::default().path("/root/own")).await?;
    assert_eq!(Vec::from_iter(changes.iter().map(|it| &*it.path)), ["/root/own"]);
    owner.suspend(&id).await?;
    assert_refused(owner.resume(&id).await, Code::QuotaExceeded);
    assert_eq!(owner.read_file(&id, "/root/own").await?.bytes().await?, b"mine");

    for source in [Source::sandbox(&id), Source::snapshot(&snapshot)] {
        owner.stat(&source, "/root").await?;
        assert_refused(stranger.stat(&source, "/root").await, Code::NotFound);
        assert_refused(stranger.diff(&source, &DiffOptions::default()).await, Code::NotFound);
    }
    owner.delete_snapshot(&snapshot).await?;
    owner.delete_sandbox(&id).await?;
    Ok(())
}

async fn a_request_that_may_wake_a_sandbox_still_does(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    guest.write("/dev/shm/memory", b"kept").await?;
    t.api().update_sandbox(&guest, &UpdateSandbox::default().idle_suspend_s(1)).await?;
    guest.wait_for_state(SandboxState::Suspended).await?;
    // Only a VM has this file.
    assert_eq!(guest.read("/dev/shm/memory").await?, b"kept");
    Ok(())
}

fn readers(t: &TestEnv) -> Vec<Process> {
    let root = t.path("worker/empty").display().to_string();
    let is_ours = |process: &Process| process.argument("disk-reader").as_ref() == Some(&root);
    Process::all().into_iter().filter(is_ours).collect()
}

/// Reads a disk that no reader has open, and returns the process that did so.
async fn start_reader(t: &TestEnv, source: &Source) -> Result<Process> {
    let earlier = readers(t);
    t.api().stat(source, "/root").await?;
    readers(t).into_iter().find(|it| !earlier.contains(it)).context("no reader started")
}

/// A snapshot whose sandbox is gone. Its `/root/large` is a hole, and then `tail`.
async fn snapshot_with_large_file(t: &TestEnv, tail: &[u8]) -> Result<String> {
    let guest = t.sandbox().await?;
    guest.write("/root/tail", tail).await?;
    guest.sh(&format!("dd if=/root/tail of=/root/large bs=1M seek={HOLE_MIB}")).await?;
    let snapshot = guest.snapshot().await?;
    t.api().delete_sandbox(&guest).await?;
    Ok(snapshot.id)
}

async fn a_reader_is_confined_and_is_replaced_if_it_dies(t: &TestEnv) -> Result<()> {
    let source = Source::snapshot(snapshot_with_large_file(t, b"end").await?);
    let reader = start_reader(t, &source).await?;
    let status = |name| status_field(&reader.path("status"), name);
    assert!(status("Uid")?.parse::<u32>()? > 1 << 30 && status("Gid")? == status("Uid")?);
    assert_eq!([status("CapPrm")?, status("CapEff")?], ["0000000000000000"; 2]);
    assert_eq!([status("NoNewPrivs")?, status("Seccomp")?, status("Threads")?], ["1", "2", "1"]);
    assert_eq!(fs::read_dir(reader.path("root"))?.count(), 0);
    assert_ne!(reader.path("ns/net").read_link()?, t.process()?.path("ns/net").read_link()?);
    assert_eq!(fs::read_to_string(reader.path("net/route"))?.lines().skip(1).count(), 0);
    assert_eq!(fs::read_to_string(reader.path("environ"))?, "MIMALLOC_ARENA_RESERVE=32MiB\0");
    let files = host::entries(&reader.path("fd")).into_iter().map(fs::read_link);
    let mut files = files.collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| file.as_os_str() != "/dev/null");
    files.dedup();
    assert!(matches!(&files[..], [it] if it.to_string_lossy().starts_with("socket:")), "{files:?}");
    let limits = fs::read_to_string(reader.path("limits"))?;
    let limit = limits.lines().find_map(|line| line.strip_prefix("Max address space"));
    let limit = limit.and_then(|it| it.split_whitespace().nth(1)?.parse::<u64>().ok());
    assert!(limit.is_some_and(|bytes| bytes < 1 << 30), "{limits}");

    let download = t.api().read_file(&source, "/root/large").await?;
    reader.signal(Signal::SIGKILL);
    assert!(download.bytes().await.is_err(), "a download that was cut short looks whole");
    assert_eq!(t.api().read_file(&source, "/root/tail").await?.bytes().await?, b"end");
    Ok(())
}

async fn a_disk_is_not_collected_while_it_is_read(t: &TestEnv) -> Result<()> {
    let chunks = || host::files_under(&t.path("store/chunks"));
    let (earlier, tail) = (chunks(), random_bytes(MIB));
    let snapshot = snapshot_with_large_file(t, &tail).await?;
    let added = Vec::from_iter(chunks().into_iter().filter(|chunk| !earlier.contains(chunk)));
    let stored = || added.iter().map(|chunk| host::bytes_under(chunk)).sum::<u64>();

    let download = t.api().read_file(Source::snapshot(&snapshot), "/root/large").await?;
    t.api().delete_snapshot(&snapshot).await?;
    collect_fully(t).await?;
    // The worker's caches would hide a lost chunk from the download.
    assert!(stored() >= MIB as u64, "only {} bytes are left", stored());
    assert_same("the file's end", &download.bytes().await?[HOLE_MIB * MIB..], &tail);
    until("the disk to be collected", async || {
        t.api().collect().await?;
        Ok(stored() < MIB as u64)
    })
    .await
}

async fn a_reader_ends_when_idle_and_with_its_worker(t: &TestEnv) -> Result<()> {
    let source = Source::snapshot(snapshot_with_large_file(t, b"end").await?);
    let idle = start_reader(t, &source).await?;
    until("the idle reader to end", async || Ok(!idle.is_alive())).await?;

    // A stopped process cannot notice that its socket has closed.
    let stopped = start_reader(t, &source).await?;
    stopped.signal(Signal::SIGSTOP);
    t.kill().await?;
    until("the reader to die with its worker", async || Ok(!stopped.is_alive())).await
}
