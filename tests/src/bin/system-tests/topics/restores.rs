//! A resumed VM maps its template's memory file if it differs little from it, and otherwise its own.

use std::{fs, os::unix::fs::MetadataExt};

use anyhow::Result;
use coppice_client::api::{BuildState, BuildTemplate, SandboxState};
use coppice_tests::{Guest, eventually, host, until};

use crate::{
    fixtures::{Adder, Marks},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    memory_is_whole_through_resumes_on_the_templates_file_and_on_its_own.brief(),
    a_vm_on_its_templates_file_is_adopted_and_saved_whole.breakable(),
    a_resumed_vm_keeps_its_deleted_templates_memory.alone().full(),
}

/// Writes more to `/ram` than an overlay holds, so that the next resume maps its own file.
pub const OUTGROW_OVERLAY: &str =
    "python3 -c \"open('/ram/large', 'wb').writelines(b'%4096d' % n for n in range(18000))\"";
const CHECK_LARGE: &str = "python3 -c \"f = open('/ram/large', 'rb')
assert all(f.read(4096) == b'%4096d' % n for n in range(18000))\"";

const SCRATCH_DIGEST: &str = "md5sum /dev/shm/scratch";

/// The inode of the memory file that the guest's VMM maps.
fn memory_file(guest: &Guest) -> Result<u64> {
    Ok(fs::metadata(guest.vm()?.vmm()?.path("root/memory"))?.ino())
}

/// Returns the memory file of the new VM.
async fn suspend_and_resume(guest: &Guest) -> Result<u64> {
    guest.suspend().await?;
    guest.wait_released().await?;
    guest.resume().await?;
    memory_file(guest)
}

async fn memory_is_whole_through_resumes_on_the_templates_file_and_on_its_own(
    t: &TestEnv,
) -> Result<()> {
    // This one keeps the template's file in use, and so keeps its inode.
    let (_sibling, guest) = (t.sandbox().await?, t.sandbox().await?);
    let (adder, mut marks) = (Adder::start(&guest, 0).await?, Marks::default());
    let template = memory_file(&guest)?;
    for _ in 0..2 {
        // The second time, this frees pages of the overlay, and the new files may take them.
        guest.sh("rm -f /dev/shm/scratch; yes $RANDOM | head -c 8M > /dev/shm/scratch").await?;
        let digest = guest.sh(SCRATCH_DIGEST).await?;
        marks.add(&guest).await?;
        adder.add(&guest, 1).await?;
        assert_eq!(suspend_and_resume(&guest).await?, template);
        assert_eq!(guest.sh(SCRATCH_DIGEST).await?, digest);
    }
    guest.sh(OUTGROW_OVERLAY).await?;
    marks.add(&guest).await?;
    assert_ne!(suspend_and_resume(&guest).await?, template);
    guest.sh(CHECK_LARGE).await?;
    marks.check(&guest).await?;
    assert_eq!(adder.total(&guest).await?, 2);
    Ok(())
}

async fn a_vm_on_its_templates_file_is_adopted_and_saved_whole(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let (adder, mut marks) = (Adder::start(&guest, 7).await?, Marks::new(&guest).await?);
    let template = memory_file(&guest)?;
    assert_eq!(suspend_and_resume(&guest).await?, template);
    marks.add(&guest).await?;

    let vmm = guest.vm()?.vmm()?;
    t.kill().await?;
    t.ensure_running().await?;
    let serves = async || match guest.run("true").await {
        Err(error) if error.retryable() => Ok(None),
        answer => Ok(Some(answer?)),
    };
    eventually("the sandbox to take commands", serves).await?;
    assert_eq!(guest.vm()?.vmm()?, vmm);
    // The next save includes every page that may have changed.
    fs::write(guest.vm()?.dir.join("saving"), "")?;

    let copy = t.restore(&guest.snapshot().await?).await?;
    assert_ne!(memory_file(&copy)?, template);
    marks.check(&copy).await?;
    assert_eq!(adder.total(&copy).await?, 7);
    Ok(())
}

async fn a_resumed_vm_keeps_its_deleted_templates_memory(t: &TestEnv) -> Result<()> {
    let api = t.api();
    let request = BuildTemplate::default().dockerfile("FROM template://base\nRUN : > /built");
    let request = request.memory_mib(MEMORY_MIB);
    let build = api.wait_for_build(&api.start_build("brief", &request).await?.id).await?;
    assert_eq!((build.state, &build.error), (BuildState::Ready, &None));
    let guest = t.sandbox_of("brief").await?;
    let (template, mut marks) = (memory_file(&guest)?, Marks::new(&guest).await?);
    assert_eq!(suspend_and_resume(&guest).await?, template);

    api.delete_template("brief").await?;
    until("the store to hold only live chunks", async || {
        let live = api.collect().await?.live_objects;
        Ok(host::files_under(&t.path("store/chunks")).len() as u64 == live)
    })
    .await?;
    // This checks every root in the store, whatever the caches hold.
    assert_eq!(api.verify().await?.faults, []);
    let mapped = guest.vm()?.vmm()?.path("root/memory");
    let read = move || std::io::copy(&mut fs::File::open(mapped)?, &mut std::io::sink());
    assert_eq!(tokio::task::spawn_blocking(read).await??, u64::from(MEMORY_MIB) << 20);
    assert_eq!(guest.record().await?.state, SandboxState::Running);

    marks.add(&guest).await?;
    assert_ne!(suspend_and_resume(&guest).await?, template);
    marks.check(&guest).await
}
