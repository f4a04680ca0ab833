//! A store that is down or slow costs time or gives an error, and never a byte.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::Result;
use coppice_client::{
    Code,
    api::{BranchSandbox, CreateSnapshot, SandboxState, SnapshotFilter},
};
use coppice_tests::{Dev, ProxyMode, S3Server, coppice, eventually, host, until};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    process::Command,
};

use crate::{
    fixtures::{
        Adder, DROP_CACHES, MIB, Marks, assert_mentions, assert_refused, assert_same, random_bytes,
    },
    small_disk::SmallDisk,
    test_env::{CACHE_MIB, PREFIX, TestEnv},
};

cases! {
    the_snapshot_after_a_failed_upload_holds_its_changes_too.breakable(),
    a_failed_suspend_leaves_the_sandbox_running.breakable(),
    a_guest_runs_while_its_snapshot_uploads.breakable(),
    a_resume_where_it_was_suspended_fetches_nothing_that_it_had_changed.breakable(),
    a_cold_read_waits_out_a_stalled_store.breakable().full(),
    a_cold_read_waits_out_a_store_that_is_down_for_a_minute.breakable().full(),
    the_chunk_cache_keeps_to_its_limit.breakable().full(),
    doctor_passes_a_bucket_that_is_addressed_by_its_host_name.breakable(),
    a_cold_read_needs_only_a_containers_credentials.breakable().full(),
    a_guest_waits_for_a_missing_or_altered_chunk.alone(),
    a_resume_or_branch_without_its_chunks_fails_and_changes_nothing.alone(),
    a_full_cache_disk_costs_no_byte.alone(),
}

async fn the_snapshot_after_a_failed_upload_holds_its_changes_too(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let mut marks = Marks::new(&guest).await?;
    guest.snapshot().await?;
    marks.add(&guest).await?;

    t.proxy().set(ProxyMode::Refuse);
    assert_refused(
        api.create_snapshot(&guest, &CreateSnapshot::default()).await,
        Code::StoreUnavailable,
    );
    t.proxy().set(ProxyMode::Forward);
    assert_eq!(guest.record().await?.state, SandboxState::Running);
    assert_eq!(api.snapshots(&SnapshotFilter::default().sandbox(guest.id())).await?.len(), 1);

    marks.add(&guest).await?;
    marks.check(&t.restore(&guest.snapshot().await?).await?).await
}

async fn a_failed_suspend_leaves_the_sandbox_running(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let (adder, marks) = (Adder::start(&guest, 1).await?, Marks::new(&guest).await?);
    // The store takes the chunks, and the worker never learns that it did.
    t.proxy().set(ProxyMode::StallWriteResponses);
    assert_refused(t.api().suspend(&guest).await, Code::StoreUnavailable);
    t.proxy().set(ProxyMode::Forward);
    assert_eq!(guest.record().await?.state, SandboxState::Running);
    adder.add(&guest, 1).await?;

    guest.suspend().await?;
    guest.resume().await?;
    marks.check(&guest).await?;
    assert_eq!(adder.total(&guest).await?, 2);
    Ok(())
}

async fn a_guest_runs_while_its_snapshot_uploads(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let marks = Marks::new(&guest).await?;
    t.proxy().set(ProxyMode::StallWriteResponses);
    let before = t.proxy().traffic().uploaded;
    let (snapshot, ()) = tokio::try_join!(guest.snapshot(), async {
        until("the upload", async || Ok(t.proxy().traffic().uploaded > before + (64 << 10)))
            .await?;
        guest.sh(": > /dev/shm/later").await?;
        t.proxy().set(ProxyMode::Forward);
        Ok(())
    })?;
    let copy = t.restore(&snapshot).await?;
    copy.sh("[ ! -e /dev/shm/later ]").await?;
    marks.check(&copy).await
}

async fn a_resume_where_it_was_suspended_fetches_nothing_that_it_had_changed(
    t: &TestEnv,
) -> Result<()> {
    let (guest, content) = (t.sandbox().await?, random_bytes(MIB));
    guest.write("/root/changed", &content).await?;
    guest.write("/root/first", b"1").await?;
    guest.sh(DROP_CACHES).await?;
    guest.suspend().await?;
    guest.resume().await?;
    // The first read may need pages of the template that nothing has touched yet.
    guest.read("/root/first").await?;
    let before = t.proxy().traffic().downloaded;
    assert_same("the file", &guest.read("/root/changed").await?, &content);
    let fetched = t.proxy().traffic().downloaded - before;
    assert!(fetched < content.len() as u64 / 2, "{fetched} bytes came from the bucket");
    Ok(())
}

async fn a_cold_read_waits_out_a_stalled_store(t: &TestEnv) -> Result<()> {
    cold_read_through(t, ProxyMode::Stall, Duration::ZERO).await
}

async fn a_cold_read_waits_out_a_store_that_is_down_for_a_minute(t: &TestEnv) -> Result<()> {
    cold_read_through(t, ProxyMode::Refuse, Duration::from_secs(60)).await
}

/// The outage lasts until the sandbox's record shows it, and then `longer` still.
async fn cold_read_through(t: &TestEnv, outage: ProxyMode, longer: Duration) -> Result<()> {
    let (guest, content) = (t.sandbox().await?, random_bytes(3 * MIB));
    guest.write("/root/cold", &content).await?;
    guest.suspend().await?;
    t.stop_and_wipe_worker().await?;
    t.ensure_running().await?;
    // The guest's memory may hold the file's pages, and a restore could fetch them ahead.
    guest.resume_disk_only().await?;
    let reader = guest.start("read -r; cat /root/cold").await?;

    t.proxy().set(outage);
    let reason = async || anyhow::Ok(guest.record().await?.reason.map(|reason| reason.code));
    let read = async {
        t.api().write_stdin(&guest, &reader, "\n").await?;
        guest.finish(&reader).await
    };
    let (read, ()) = tokio::try_join!(read, async {
        let shows = async || Ok(reason().await?.as_deref() == Some("store_unavailable"));
        until("the record to show the stall", shows).await?;
        tokio::time::sleep(longer).await;
        assert_eq!(guest.record().await?.state, SandboxState::Running);
        t.proxy().set(ProxyMode::Forward);
        Ok(())
    })?;
    assert_same("the cold file", &read.stdout, &content);
    until("the reason to go", async || Ok(reason().await?.is_none())).await
}

async fn the_chunk_cache_keeps_to_its_limit(t: &TestEnv) -> Result<()> {
    let (guest, piece) = (t.sandbox().await?, random_bytes(16 * MIB));
    for number in 0..CACHE_MIB / 16 + 3 {
        guest.write(&format!("/root/data/{number}"), &piece).await?;
    }
    guest.sh(DROP_CACHES).await?;
    t.stop_and_wipe_worker().await?;
    t.ensure_running().await?;
    guest.resume().await?;
    for number in 0..CACHE_MIB / 16 + 3 {
        assert_same("a file", &guest.read(&format!("/root/data/{number}")).await?, &piece);
        let cached_mib = host::bytes_under(&t.path("worker/chunks")) >> 20;
        assert!(cached_mib <= CACHE_MIB + CACHE_MIB / 8, "the cache holds {cached_mib} MiB");
    }
    Ok(())
}

async fn doctor_passes_a_bucket_that_is_addressed_by_its_host_name(t: &TestEnv) -> Result<()> {
    let (s3, mut doctor) = (t.s3(), Command::from(coppice()));
    doctor.args(["doctor", "--json", "--store", &format!("s3://{}/{PREFIX}", s3.bucket())]);
    doctor.envs(s3.variables(s3.address())).env("COPPICE_S3_VIRTUAL_HOSTED", "true");
    doctor.env("AWS_ENDPOINT_URL", format!("http://{}", S3Server::DOMAIN));
    // As the proxy, the server gets the requests for a name that no DNS server knows.
    let output = doctor.env("HTTP_PROXY", format!("http://{}", s3.address())).output().await?;
    assert!(output.status.success(), "{output:?}");
    let rows: Vec<Value> = serde_json::from_slice(&output.stdout)?;
    let passed = rows.iter().filter(|row| row["ok"] == true && row["remedy"].is_null());
    let passed = Vec::from_iter(passed.filter_map(|row| row["check"].as_str()));
    assert_eq!(passed, ["store", "conditional writes", "versioning"]);
    Ok(())
}

async fn a_cold_read_needs_only_a_containers_credentials(t: &TestEnv) -> Result<()> {
    let agent = TcpListener::bind("127.0.0.1:0").await?;
    let options = t.s3().dev_options("container");
    let options = options.env("AWS_ACCESS_KEY_ID", "").env("AWS_SECRET_ACCESS_KEY", "");
    let url = format!("http://{}/", agent.local_addr()?);
    let cold_read = async {
        let dev = Dev::start(options.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", url)).await?;
        let (guest, content) = (dev.create(&t.small()).await?, random_bytes(MIB));
        guest.write("/root/cold", &content).await?;
        guest.suspend().await?;
        dev.stop_and_wipe_worker().await?;
        dev.ensure_running().await?;
        guest.resume_disk_only().await?;
        assert_same("the cold file", &guest.read("/root/cold").await?, &content);
        assert!(!fs::read_to_string(dev.log())?.contains("the pager keeps the bucket credentials"));
        dev.close().await
    };
    tokio::select! {
        read = cold_read => read,
        failed = serve_credentials(&agent, t.s3()) => failed,
    }
}

/// Answers as a container's agent does, until it is dropped.
async fn serve_credentials(listener: &TcpListener, s3: &S3Server) -> Result<()> {
    let (id, secret) = s3.credentials();
    let expiry = "2200-01-01T00:00:00Z";
    let keys = json!({"AccessKeyId": id, "SecretAccessKey": secret, "Expiration": expiry});
    let answer = format!("HTTP/1.0 200 OK\r\n\r\n{keys}");
    loop {
        let (mut stream, _) = listener.accept().await?;
        let mut request = BufReader::new(&mut stream).lines();
        while request.next_line().await?.is_some_and(|line| !line.is_empty()) {}
        stream.write_all(answer.as_bytes()).await?;
    }
}

/// Chunks of the shared store that a test may harm. Dropping this puts them back.
struct ChunkBackups(Vec<(PathBuf, Vec<u8>)>);

impl ChunkBackups {
    /// The chunks that `work` stores. No cache has their pages yet.
    async fn stored_by<T>(t: &TestEnv, work: impl Future<Output = Result<T>>) -> Result<Self> {
        let chunks = || host::files_under(&t.path("store/chunks"));
        let old = chunks();
        work.await?;
        let new = chunks().into_iter().filter(|chunk| !old.contains(chunk));
        new.map(|chunk| Ok((chunk.clone(), fs::read(chunk)?))).collect::<Result<_>>().map(Self)
    }

    fn remove(&self) -> Result<()> {
        self.0.iter().try_for_each(|(chunk, _)| Ok(fs::remove_file(chunk)?))
    }

    /// Flips a bit in every frame of random pages.
    fn alter(&self) -> Result<()> {
        self.0.iter().try_for_each(|(chunk, content)| {
            let mut altered = content.clone();
            altered.iter_mut().step_by(4096).for_each(|byte| *byte ^= 1);
            Ok(fs::write(chunk, altered)?)
        })
    }
}

impl Drop for ChunkBackups {
    fn drop(&mut self) {
        for (chunk, content) in &self.0 {
            _ = fs::write(chunk, content);
        }
    }
}

async fn a_guest_waits_for_a_missing_or_altered_chunk(t: &TestEnv) -> Result<()> {
    type Harm = fn(&ChunkBackups) -> Result<()>;
    let harms: [(Harm, _); 2] =
        [(ChunkBackups::remove, "is missing"), (ChunkBackups::alter, "was altered")];
    for (harm, cause) in harms {
        let (guest, content) = (t.sandbox().await?, random_bytes(MIB));
        guest.write("/root/cold", &content).await?;
        let chunks = ChunkBackups::stored_by(t, guest.snapshot()).await?;
        let layers = guest.vm()?.dir.join("layers");
        until("the file to leave the worker", async || Ok(host::bytes_under(&layers) < 1 << 20))
            .await?;
        guest.sh(DROP_CACHES).await?;
        let reader = guest.start("read -r; cat /root/cold").await?;

        harm(&chunks)?;
        let read = async {
            t.api().write_stdin(&guest, &reader, "\n").await?;
            guest.finish(&reader).await
        };
        let (read, ()) = tokio::try_join!(read, async {
            let reason = eventually("the stall", async || Ok(guest.record().await?.reason)).await?;
            assert_mentions(&reason.message, cause);
            assert_eq!(guest.record().await?.state, SandboxState::Running);
            drop(chunks);
            Ok(())
        })?;
        assert_same("the cold file", &read.stdout, &content);
        until("the reason to go", async || Ok(guest.record().await?.reason.is_none())).await?;
    }
    Ok(())
}

async fn a_resume_or_branch_without_its_chunks_fails_and_changes_nothing(
    t: &TestEnv,
) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let marks = Marks::new(&guest).await?;
    let chunks = ChunkBackups::stored_by(t, guest.suspend()).await?;
    chunks.remove()?;

    assert_mentions(
        &assert_refused(api.resume(&guest).await, Code::StartFailed).message,
        "is missing",
    );
    let record = guest.record().await?;
    assert_eq!(record.state, SandboxState::Suspended);
    assert_mentions(&record.reason.map(|it| it.message).unwrap_or_default(), "is missing");
    assert_refused(api.branch(&guest, &BranchSandbox::default().count(3)).await, Code::StartFailed);
    assert_eq!(api.sandboxes(&t.mine()).await?.len(), 1);
    until("every VM to go", async || Ok(t.vms().is_empty())).await?;

    drop(chunks);
    guest.resume().await?;
    marks.check(&guest).await
}

async fn a_full_cache_disk_costs_no_byte(t: &TestEnv) -> Result<()> {
    let (guest, content) = (t.sandbox().await?, random_bytes(2 * MIB));
    let marks = Marks::new(&guest).await?;
    guest.write("/root/cold", &content).await?;
    guest.suspend().await?;

    let _disk = SmallDisk::mount(t.path("worker/chunks"), "256k")?;
    guest.resume().await?;
    marks.check(&guest).await?;
    assert_same("the cold file", &guest.read("/root/cold").await?, &content);
    assert_mentions(&fs::read_to_string(t.path("worker/pager.log"))?, "No space left on device");
    Ok(())
}
