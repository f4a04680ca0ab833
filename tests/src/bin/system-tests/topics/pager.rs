//! Guests survive the death of either of the pager's processes, and its upgrade.

use anyhow::Result;
use coppice_tests::{Guest, eventually, host::Process, retry_request, scaled_timeout};
use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::sleep;

use crate::{
    fixtures::{Adder, Marks},
    test_env::TestEnv,
};

cases! {
    guests_read_what_they_wrote_through_kills_of_the_pager.breakable().brief(),
    guests_read_what_they_wrote_through_many_kills_of_the_pager.breakable().full(),
    a_restarted_worker_replaces_the_pagers_server_under_a_running_guest.breakable(),
    a_pager_that_loses_both_processes_fails_its_sandboxes_and_keeps_their_disks.breakable(),
}

/// Writes random data past the guest's cache, without a flush, and reads it back the same way. It
/// counts its rounds in `/run/rounds`, until `/run/stop` exists.
const WRITER: &str = "set -e; round=0
    until [ -e /run/stop ]; do
        head -c 64K /dev/urandom > /run/block
        dd if=/run/block of=/root/blocks bs=4K seek=$((round % 64 * 16)) oflag=direct conv=notrunc \
            status=none
        dd if=/root/blocks bs=16K skip=$((round % 64 * 4)) count=4 iflag=direct status=none |
            cmp - /run/block
        echo $((round += 1)) >> /run/rounds
    done
    echo checked";

struct Writer(String);

impl Writer {
    async fn start(guest: &Guest) -> Result<Self> {
        let writer = Self(guest.start(WRITER).await?);
        guest.until("[ -s /run/rounds ]").await.map(|()| writer)
    }

    async fn check(&self, guest: &Guest) -> Result<()> {
        guest.sh("touch /run/stop").await?;
        let finished = guest.finish(&self.0).await?;
        assert_eq!(String::from_utf8(finished.stdout)?, "checked\n");
        Ok(())
    }
}

/// Kills one of the pager's processes, and waits until another has its place.
async fn replace(find: impl Fn() -> Result<Process>) -> Result<()> {
    let victim = eventually("the pager's process", async || Ok(find().ok())).await?;
    victim.signal(Signal::SIGKILL);
    let successor = async || Ok(find().ok().filter(|found| *found != victim));
    eventually("its successor", successor).await.map(drop)
}

/// Does `work` while the pager's server is killed at random moments.
async fn under_kills<T>(
    t: &TestEnv,
    seed: u64,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let kills = async {
        let mut random = StdRng::seed_from_u64(seed);
        loop {
            replace(|| t.pager_server()).await?;
            // Nothing depends on this time. It only leaves the guest some in which to run.
            let pause = scaled_timeout(1).mul_f64(random.random_range(0.05..0.6));
            sleep(pause).await;
        }
    };
    tokio::select! {
        biased;
        failed = kills => failed,
        done = work => done,
    }
}

async fn kill_during_rounds(t: &TestEnv, rounds: u64) -> Result<()> {
    let guest = t.sandbox().await?;
    let (adder, mut marks) = (Adder::start(&guest, 7).await?, Marks::new(&guest).await?);
    let writer = Writer::start(&guest).await?;
    for round in 0..rounds {
        let vmm = guest.vm()?.vmm()?;
        // This needs a server, so the holder is not killed while it is the only process.
        guest.sh("touch /root/served; sync").await?;
        replace(|| t.pager_holder()).await?;
        under_kills(t, round, async {
            marks.add(&guest).await?;
            guest.snapshot().await?;
            assert_eq!(guest.vm()?.vmm()?, vmm);
            guest.suspend().await?;
            guest.resume().await
        })
        .await?;
    }
    writer.check(&guest).await?;
    marks.check(&guest).await?;
    assert_eq!(adder.total(&guest).await?, 7);
    Ok(())
}

async fn guests_read_what_they_wrote_through_kills_of_the_pager(t: &TestEnv) -> Result<()> {
    kill_during_rounds(t, 1).await
}

async fn guests_read_what_they_wrote_through_many_kills_of_the_pager(t: &TestEnv) -> Result<()> {
    kill_during_rounds(t, 12).await
}

async fn a_restarted_worker_replaces_the_pagers_server_under_a_running_guest(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox().await?;
    let (marks, writer) = (Marks::new(&guest).await?, Writer::start(&guest).await?);
    let (vmm, holder) = (guest.vm()?.vmm()?, t.pager_holder()?);

    // The pager needs no worker to recover.
    t.kill().await?;
    replace(|| t.pager_server()).await?;
    let server = t.pager_server()?;
    t.ensure_running().await?;
    retry_request(async || guest.run("true").await).await?;

    assert_ne!(t.pager_server()?, server);
    assert_eq!((guest.vm()?.vmm()?, t.pager_holder()?), (vmm, holder));
    writer.check(&guest).await?;
    marks.check(&guest).await
}

async fn a_pager_that_loses_both_processes_fails_its_sandboxes_and_keeps_their_disks(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox().await?;
    let marks = Marks::new(&guest).await?;
    guest.sh("sync").await?;
    let both = [t.pager_server()?, t.pager_holder()?];
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        both.iter().for_each(|process| process.signal(signal));
    }
    assert_eq!(guest.failure().await?.code, "pager_died");

    guest.resume_disk_only().await?;
    marks.check_disk(&guest).await?;
    t.sandbox().await?.sh("true").await.map(drop)
}
