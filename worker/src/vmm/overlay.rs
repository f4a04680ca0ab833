//! Restores a guest on a memory file other than its snapshot's, by writing the pages that differ
//! into the VMM's private memory. The file is its template's, which other VMs have already brought
//! into the page cache and go on sharing.
//!
//! This is safe because the VMM cannot tell it from a restore on the snapshot's own file:
//!
//! - The two images are equal outside the written ranges, whatever their history.
//! - The writing ends before the VMM loads any device, and so before it uses guest memory. That the
//!   VMM has mapped all of the memory, and touched none of it, is checked first.
//! - The guest runs only on a later request. If the worker dies or a step fails, none is made.
//! - Later saves are relative to the snapshot. Firecracker's dirty log starts empty, and a page
//!   that is not private still has the snapshot's content, or is free.

use std::{
    fs::File, ops::Range, os::unix::fs::FileExt, path::PathBuf, pin::pin, sync::Arc, time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use coppice_telemetry::Phase;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::{sync::SetOnce, task::spawn_blocking};

use super::{MemoryMap, page_diff::PageDiff, pagemap::Run};
use crate::sys::{process::Process, tracer::Tracer};

const PIECE_BYTES: usize = 256 << 10;
const WRITERS: usize = 4;
const POLL_INTERVAL: Duration = Duration::from_micros(500);

/// The pages in which a guest's memory differs from the file that its VMM maps.
#[derive(Clone, Debug)]
pub struct Overlay {
    pub memory_bytes: u64,
    /// Whole pages, in order and with no overlap.
    pub ranges: Arc<[Range<u64>]>,
    /// A file with the content of `ranges`, end to end.
    pub content: PathBuf,
    /// Set once that file is complete. It is filled while the VMM starts.
    pub filled: Arc<SetOnce<()>>,
}

/// Part of an overlay: where it goes, and where it is in [`Overlay::content`].
#[derive(Clone, Copy)]
struct Piece {
    target: Run,
    position: u64,
}

impl Overlay {
    /// For a VMM that maps its memory as it starts, and then waits to be told to load its devices.
    /// Returns the digests of the written pages, which the snapshot already holds.
    pub(super) async fn write_once_mapped(&self, vmm: &Process) -> Result<PageDiff> {
        while !is_mapped(vmm, self.memory_bytes)? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Phase::Overlay.of(self.write(vmm)).await
    }

    /// For a VMM whose main thread maps its memory and loads its devices in the one call `load`.
    /// That thread is held between the two.
    pub(super) async fn write_during(
        &self,
        vmm: &Process,
        load: impl Future<Output = Result<()>>,
    ) -> Result<PageDiff> {
        let (process, bytes) = (vmm.clone(), self.memory_bytes);
        let mut tracer = Tracer::stop_after_mmap(vmm, move || is_mapped(&process, bytes)).await?;
        let write = async {
            tracer.stopped().await?;
            Phase::Overlay.of(self.write(vmm)).await
        };
        let mut load = pin!(load);
        let written = tokio::select! {
            biased;
            written = write => written?,
            loaded = &mut load => {
                loaded?;
                bail!("the VMM loaded the snapshot before its memory was written");
            }
        };
        tracer.release().await?;
        load.await.map(|()| written)
    }

    async fn write(&self, vmm: &Process) -> Result<PageDiff> {
        let memory = File::options().write(true).open(vmm.proc("mem"));
        let memory = memory.context("opening the VMM's memory")?;
        let map = MemoryMap::of(vmm)?;
        // The open files stay with the process that had the pid, and this shows it was the VMM.
        ensure!(!vmm.has_exited(), "the VMM exited");
        let pieces = self.pieces(map.mappings())?;
        let touched = spawn_blocking(move || map.touched()).await??;
        ensure!(touched.is_empty(), "the VMM has already used the guest's memory");

        self.filled.wait().await;
        let shared = Arc::new((File::open(&self.content)?, memory, Mutex::default()));
        let writers = pieces.chunks(pieces.len().div_ceil(WRITERS).max(1)).map(|pieces| {
            let (shared, pieces) = (shared.clone(), pieces.to_vec());
            spawn_blocking(move || copy(&pieces, &shared.0, &shared.1, &shared.2))
        });
        let writers = Vec::from_iter(writers);
        try_join_all(writers).await?.into_iter().collect::<Result<()>>()?;
        Ok(std::mem::take(&mut *shared.2.lock()))
    }

    /// Cuts the ranges into pieces that each lie within one mapping.
    fn pieces(&self, mappings: &[Run]) -> Result<Vec<Piece>> {
        let (mut pieces, mut position) = (Vec::new(), 0);
        for Range { start: mut offset, end } in self.ranges.iter().cloned() {
            while offset < end {
                let holds = |run: &&Run| (run.offset..run.offset + run.len).contains(&offset);
                let mapping = mappings.iter().find(holds).context("a page is not mapped")?;
                let len = (end.min(mapping.offset + mapping.len) - offset).min(PIECE_BYTES as u64);
                let address = mapping.address + (offset - mapping.offset);
                pieces.push(Piece { target: Run { address, offset, len }, position });
                (offset, position) = (offset + len, position + len);
            }
        }
        Ok(pieces)
    }
}

fn is_mapped(vmm: &Process, bytes: u64) -> Result<bool> {
    Ok(MemoryMap::of(vmm)?.mapped_bytes() == bytes)
}

fn copy(pieces: &[Piece], content: &File, memory: &File, saved: &Mutex<PageDiff>) -> Result<()> {
    let mut buffer = vec![0; PIECE_BYTES];
    for &Piece { target, position } in pieces {
        let bytes = &mut buffer[..target.len.try_into()?];
        content.read_exact_at(bytes, position).context("reading the pages that differ")?;
        memory.write_all_at(bytes, target.address).context("writing guest memory")?;
        saved.lock().note_saved(target.offset, bytes);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::process::ExitStatusExt, process::Stdio};

    use rand::{Rng, SeedableRng, rngs::StdRng};
    use tempfile::TempDir;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        process::{Child, Command},
    };

    use super::*;
    use crate::vmm::Pages;

    const BYTES: usize = 2 << 20;
    /// The last crosses from one mapping to the next, and takes several pieces.
    const RANGES: [Range<usize>; 3] = [0..4096, 16384..24576, 512 << 10..1536 << 10];

    /// Stands in for a VMM. When asked, it maps its memory in two parts and at once prints it.
    const PROGRAM: &str = "
import mmap, os, sys
def part(n): return mmap.mmap(3, 1 << 20, mmap.MAP_PRIVATE, offset=n << 20)
os.write(1, b'.')
order = os.read(0, 1)
low = part(0)
if order == b't': low[0]
high = part(1)
if order == b'w': os.read(0, 1)
sys.stdout.buffer.write(low[:] + high[:])
sys.stdout.flush()
os.read(0, 1)
";

    struct Fixture {
        dir: TempDir,
        child: Child,
        vmm: Process,
        overlay: Overlay,
        /// What the snapshot's memory holds.
        snapshot: Vec<u8>,
    }

    async fn fixture() -> Fixture {
        let (dir, mut rng) = (TempDir::new().unwrap(), StdRng::seed_from_u64(1));
        let mut snapshot = vec![0; BYTES];
        rng.fill_bytes(&mut snapshot);
        fs::write(dir.path().join("memory"), &snapshot).unwrap();
        snapshot[RANGES[0].clone()].fill(0);
        RANGES[1..].iter().for_each(|range| rng.fill_bytes(&mut snapshot[range.clone()]));
        let content = dir.path().join("content");
        fs::write(&content, RANGES.map(|range| &snapshot[range]).concat()).unwrap();

        // The file of a detached mount is shown as `/memory`, like the one in a jail.
        let script = r#"mount --bind "$1" "$1" && exec 3<> "$1/memory" && umount -l "$1" &&
            exec python3 -c "$2""#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", script, "sh"]).arg(dir.path()).arg(PROGRAM);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        child.stdout.as_mut().unwrap().read_u8().await.expect("this test takes root and python3");

        let vmm = Process::open(child.id().unwrap().cast_signed()).unwrap();
        let ranges = RANGES.map(|range| range.start as u64..range.end as u64).into();
        let filled = Arc::default();
        let overlay = Overlay { memory_bytes: BYTES as u64, ranges, content, filled };
        Fixture { dir, child, vmm, overlay, snapshot }
    }

    async fn ask(child: &mut Child, order: u8) -> Result<()> {
        Ok(child.stdin.as_mut().unwrap().write_u8(order).await?)
    }

    /// Gives an order, and reads the memory that the child then prints.
    async fn load(child: &mut Child, order: u8, seen: &mut [u8]) -> Result<()> {
        ask(child, order).await?;
        child.stdout.as_mut().unwrap().read_exact(seen).await?;
        Ok(())
    }

    async fn assert_killed_before_printing(child: Child) {
        let output = child.wait_with_output().await.unwrap();
        assert_eq!((output.status.signal(), output.stdout.len()), (Some(libc::SIGKILL), 0));
    }

    #[tokio::test]
    async fn a_held_process_sees_the_snapshot_from_its_first_read() {
        let Fixture { dir, mut child, vmm, overlay, snapshot } = fixture().await;
        let (template, mut seen) = (fs::read(dir.path().join("memory")).unwrap(), vec![0; BYTES]);
        overlay.filled.set(()).unwrap();
        let mut saved =
            overlay.write_during(&vmm, load(&mut child, b'-', &mut seen)).await.unwrap();
        assert!(seen == snapshot);
        assert!(fs::read(dir.path().join("memory")).unwrap() == template);

        let map = || MemoryMap::of(&vmm).unwrap();
        let private: u64 = map().written().unwrap().iter().map(|run| run.len).sum();
        assert_eq!(private, RANGES.iter().map(|range| range.len() as u64).sum::<u64>());
        let changes = dir.path().join("changes");
        File::create(&changes).unwrap();
        saved.save(&vmm, map(), &changes, Pages::Changed).await.unwrap();
        assert_eq!(changes.metadata().unwrap().len(), 0, "the written pages are no change");
    }

    #[tokio::test]
    async fn a_process_that_waits_is_written_once_it_has_mapped_all() {
        let Fixture { mut child, vmm, overlay, snapshot, dir: _dir } = fixture().await;
        overlay.filled.set(()).unwrap();
        tokio::try_join!(overlay.write_once_mapped(&vmm), ask(&mut child, b'w')).unwrap();
        let mut seen = vec![0; BYTES];
        load(&mut child, b'-', &mut seen).await.unwrap();
        assert!(seen == snapshot);
    }

    #[tokio::test]
    async fn a_process_that_has_touched_its_memory_is_killed() {
        let Fixture { mut child, vmm, overlay, dir: _dir, .. } = fixture().await;
        overlay.filled.set(()).unwrap();
        let written = overlay.write_during(&vmm, load(&mut child, b't', &mut [0])).await;
        assert!(written.err().unwrap().to_string().contains("already used"));
        assert_killed_before_printing(child).await;
    }

    #[tokio::test]
    async fn content_that_is_cut_short_never_lets_the_process_go_on() {
        let Fixture { mut child, vmm, overlay, dir: _dir, .. } = fixture().await;
        fs::write(&overlay.content, [0; 8192]).unwrap();
        overlay.filled.set(()).unwrap();
        assert!(overlay.write_during(&vmm, load(&mut child, b'-', &mut [0])).await.is_err());
        assert_killed_before_printing(child).await;
    }

    #[tokio::test]
    async fn a_load_that_was_not_held_is_refused() {
        let Fixture { child, vmm, overlay, dir: _dir, .. } = fixture().await;
        let written = overlay.write_during(&vmm, async { Ok(()) }).await;
        assert!(written.err().unwrap().to_string().contains("before its memory was written"));
        assert_killed_before_printing(child).await;
    }

    #[tokio::test]
    async fn a_process_dies_with_its_tracer() {
        let Fixture { mut child, vmm, dir: _dir, .. } = fixture().await;
        let tracer = Tracer::stop_after_mmap(&vmm, || bail!("its thread ends")).await.unwrap();
        ask(&mut child, b'-').await.unwrap();
        assert_killed_before_printing(child).await;
        drop(tracer);
    }
}
