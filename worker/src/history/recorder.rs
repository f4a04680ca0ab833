//! Keeps the history of one placement.
//!
//! New records gather in memory, within the log's limits, and a task appends them to the file a
//! moment later. The file is loaded when it is first needed, which is after the VM has started.

use std::{
    collections::HashSet, convert::Infallible, mem::take, pin::pin, sync::Arc, time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use coppice_mesh::Link;
use coppice_proto::{
    Code, UploadId,
    agent::Exit,
    cluster::{Assignment, Captured},
    history::{Ended, Placed, Sample, record::Kind},
};
use coppice_storage::ImageRef;
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{Notify, OwnedMutexGuard, watch},
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    FAILURES, Shared,
    commands::{self, CommandTracker, LOST},
    file::{self, LogFile, Staged, StoredLog},
    log::{self, Log},
    meter::{self, Meter},
    unix_ms,
};
use crate::{
    placement::PlacementId,
    vm::{Vm, snapshot::Keys},
};

/// Records wait this long, so that a short command's are written together, and after its answer.
const WRITE_DELAY: Duration = Duration::from_millis(50);
/// Writes are spaced to this rate. Output that is printed faster is trimmed in memory instead.
const WRITTEN_BYTES_PER_S: f64 = (1 << 20) as f64;
/// The records in memory are trimmed whenever they have grown by this much.
const TRIM_EVERY_BYTES: usize = 256 << 10;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a capture that is uploaded waits for its history.
const STORE_GRACE: Duration = Duration::from_secs(10);
/// The limit on anything that an operation or a read waits for, but can do without.
const BRIEF: Duration = Duration::from_secs(1);
/// How long a capture waits for the first measurement of its disk.
const VERY_BRIEF: Duration = Duration::from_millis(100);
/// A VM's disk is measured at most this often.
const MEASURE_SPACING: Duration = Duration::from_secs(60);
/// Reads and steps take a sample only if the last is this old.
const SAMPLE_SPACING: Duration = Duration::from_secs(1);

pub struct Recorder {
    pub(super) placement: PlacementId,
    shared: Arc<Shared>,
    assignments: watch::Receiver<Assignment>,
    opened_unix_ms: u64,
    /// The placements of a sandbox share this, so that only one of them writes at a time.
    file: Arc<tokio::sync::Mutex<SharedFile>>,
    pending: Mutex<Pending>,
    /// The sample that the next one's totals go on from. It is absent until the file is loaded.
    last_sample: Mutex<Option<Sample>>,
    vm: watch::Sender<Option<Arc<Attachment>>>,
}

#[derive(Default)]
struct SharedFile {
    /// The epoch of the latest placement to have loaded it.
    epoch: u64,
    file: Option<LogFile>,
}

#[derive(Default)]
struct Pending {
    records: Log,
    untrimmed_bytes: usize,
    has_writer: bool,
}

/// The VM that is being recorded.
pub(super) struct Attachment {
    pub commands: CommandTracker,
    pub detached: CancellationToken,
    /// Notified of each new command, which ends the longer intervals of an idle sandbox.
    pub used: Notify,
    meter: Mutex<Meter>,
    disk: Mutex<MeasuredDisk>,
    /// The hashes of the gateway's records when they were last read. It is locked during a read.
    connections: tokio::sync::Mutex<HashSet<u64>>,
}

/// The last image of a VM's disk that was measured. It is empty if none was.
#[derive(Default)]
struct MeasuredDisk {
    image: Bytes,
    data_bytes: u64,
    is_measuring: bool,
    tried_at: Option<Instant>,
}

impl Recorder {
    pub(super) fn new(
        shared: Arc<Shared>,
        assignments: watch::Receiver<Assignment>,
        earlier: Option<&Self>,
    ) -> Self {
        let placement = PlacementId::of(&assignments.borrow());
        Self {
            placement,
            shared,
            assignments,
            opened_unix_ms: unix_ms(),
            file: earlier.map_or_else(Arc::default, |earlier| earlier.file.clone()),
            pending: Mutex::default(),
            last_sample: Mutex::default(),
            vm: watch::Sender::default(),
        }
    }

    /// Begins to record a VM that has been started or adopted.
    pub fn attach(self: &Arc<Self>, vm: &Vm) {
        let meter = Meter::new(vm.liveness().vmm().clone(), vm.dir().layers());
        self.attach_to(vm.agent().link(), meter);
    }

    pub(super) fn attach_to(self: &Arc<Self>, agent: Link, meter: Meter) {
        let vm = Arc::new(Attachment {
            commands: CommandTracker::new(agent),
            detached: CancellationToken::new(),
            used: Notify::new(),
            meter: Mutex::new(meter),
            disk: Mutex::default(),
            connections: Default::default(),
        });
        if let Some(earlier) = self.vm.send_replace(Some(vm.clone())) {
            earlier.detached.cancel();
        }
        let this = self.clone();
        tokio::spawn(async move { vm.detached.run_until_cancelled(this.monitor(&vm)).await });
    }

    /// Stops recording the VM. The egress gateway must still have its network log.
    pub async fn detach(self: &Arc<Self>) {
        let Some(vm) = self.vm.send_replace(None) else { return };
        vm.detached.cancel();
        self.read_network_log(&vm).await;
        self.flush_briefly().await;
    }

    /// Waits a moment for the last output of the commands that have just ended.
    pub async fn catch_up(&self) {
        if let Some(vm) = self.attachment() {
            vm.commands.catch_up().await;
        }
    }

    /// Waits for a VM, and then for the end of a command that began before it was attached.
    pub async fn wait_for_end(&self, command: &str) -> Exit {
        let mut attachments = self.vm.subscribe();
        loop {
            let vm = attachments.borrow_and_update().clone();
            let ended = async { Some(vm?.commands.wait_for_end(command).await) };
            tokio::select! {
                Some(exit) = ended => return exit,
                _ = attachments.changed() => {}
            }
        }
    }

    /// The history up to now.
    pub async fn read(self: &Arc<Self>) -> Result<Log> {
        let file = self.lock_file().await?;
        let _turn = self.shared.reads.acquire().await?;
        // No record leaves memory while the file is locked, so none is missed or read twice.
        let pending = self.pending.lock().records.clone();
        let mut log = with_file(file, |file| file.read()).await?;
        log.append(pending);
        log.trim();
        Ok(log)
    }

    /// Brings the network log up to now.
    pub async fn update_connections(self: &Arc<Self>) {
        if let Some(vm) = self.attachment() {
            self.read_network_log(&vm).await;
        }
    }

    /// Brings the metrics up to now.
    pub async fn update_samples(self: &Arc<Self>) -> Result<()> {
        drop(self.lock_file().await?);
        if let Some(vm) = self.attachment() {
            _ = timeout(BRIEF, self.measure_disk(&vm)).await;
            self.sample(&vm, SAMPLE_SPACING);
        }
        Ok(())
    }

    /// Stores the history while `capture` uploads, and adds it to the result. If it cannot be
    /// stored, the capture goes on without it.
    pub async fn stored_with(
        self: Arc<Self>,
        id: UploadId,
        capture: impl Future<Output = Result<Captured>>,
    ) -> Result<Captured> {
        let (mut capture, mut store) = (pin!(capture), pin!(self.store(&id)));
        let (mut captured, history) = tokio::select! {
            history = &mut store => (capture.await?, history),
            captured = &mut capture => {
                let (captured, history) = (captured?, timeout(STORE_GRACE, store).await);
                let history = history.inspect_err(|_| self.note_failure("store", &too_slow()));
                (captured, history.ok().flatten())
            }
        };
        captured.history = history.unwrap_or_default();
        Ok(captured)
    }

    /// Stores what is new since the image that the scheduler holds, and returns the new image.
    ///
    /// The last image must have been committed or refused by now, and the assignment must show it.
    /// A sandbox's captures are committed one at a time, so that is always so.
    ///
    /// It goes in a chunk of its own. In a snapshot's chunk, a page of history would keep megabytes
    /// from collection for as long as the sandbox lives.
    pub async fn store(self: &Arc<Self>, id: &UploadId) -> Option<Bytes> {
        self.try_store(id).await.inspect_err(|error| self.note_failure("store", error)).ok()
    }

    async fn try_store(self: &Arc<Self>, id: &UploadId) -> Result<Bytes> {
        drop(self.lock_file().await?);
        let is_step = self.assignments.borrow().operation.is_none();
        if let Some(vm) = self.attachment() {
            let is_unmeasured = self.last_sample.lock().is_some_and(|it| it.disk_used_bytes == 0);
            if is_unmeasured {
                _ = timeout(VERY_BRIEF, self.measure_disk(&vm)).await;
            }
            self.sample(&vm, if is_step { SAMPLE_SPACING } else { Duration::ZERO });
            self.read_network_log(&vm).await;
        }
        self.flush().await?;

        let assignment = self.assignments.borrow().clone();
        let committed = ImageRef::from_bytes(&assignment.history).ok();
        let stage = move |file: &mut LogFile| file.stage(committed.as_ref());
        let Staged { diff, version } = with_file(self.lock_file().await?, stage).await?;
        let Some(diff) = diff else { return Ok(assignment.history) };
        let upload = Keys::decode(&assignment.keys)?.upload(&self.shared.store, id)?;
        let image = upload.write(&diff.parent, diff.changes).await?;
        upload.finish().await?;
        let reference = image.to_bytes().into();
        if let Some(file) = &mut self.lock_file().await?.file {
            file.note_stored(image, version);
        }
        Ok(reference)
    }

    pub(super) fn attachment(&self) -> Option<Arc<Attachment>> {
        self.vm.borrow().clone()
    }

    /// Adds a record. It never waits for the disk.
    pub(super) fn push(self: &Arc<Self>, record: Kind) {
        let mut pending = self.pending.lock();
        pending.untrimmed_bytes += log::cost(&record);
        pending.records.push(record);
        if pending.untrimmed_bytes > TRIM_EVERY_BYTES {
            pending.records.trim();
            pending.untrimmed_bytes = 0;
        }
        if !std::mem::replace(&mut pending.has_writer, true) {
            tokio::spawn(self.clone().write_behind());
        }
    }

    /// Ends all writing to the file, unless a later placement has taken it over.
    pub(super) async fn close(&self) {
        if let Some(vm) = self.vm.send_replace(None) {
            vm.detached.cancel();
        }
        let (mut shared, epoch) = (self.file.lock().await, self.assignments.borrow().epoch);
        if shared.epoch <= epoch {
            *shared = SharedFile { epoch, file: None };
        }
    }

    pub(super) async fn flush_briefly(self: &Arc<Self>) {
        if !self.pending.lock().records.is_empty() {
            _ = timeout(BRIEF, self.flush()).await;
        }
    }

    /// Runs for as long as there are records in memory.
    async fn write_behind(self: Arc<Self>) {
        let mut delay = WRITE_DELAY;
        loop {
            sleep(delay).await;
            {
                let mut pending = self.pending.lock();
                pending.has_writer = !pending.records.is_empty();
                if !pending.has_writer {
                    return;
                }
            }
            delay = match self.flush().await {
                Ok(bytes) => {
                    WRITE_DELAY + Duration::from_secs_f64(bytes as f64 / WRITTEN_BYTES_PER_S)
                }
                Err(error) if error.is::<Superseded>() => return,
                Err(_) => RETRY_INTERVAL,
            };
        }
    }

    /// Returns how many bytes it wrote. If the disk refuses them, they stay in memory.
    async fn flush(self: &Arc<Self>) -> Result<u64> {
        let this = self.clone();
        let write = move |file: &mut LogFile| {
            let mut records = take(&mut this.pending.lock().records);
            records.trim();
            file.append(&records).inspect_err(|error| {
                this.note_failure("write", error);
                let mut pending = this.pending.lock();
                records.append(take(&mut pending.records));
                pending.records = records;
            })
        };
        with_file(self.lock_file().await?, write).await
    }

    /// Locks the file, and loads it if this placement has not yet.
    async fn lock_file(self: &Arc<Self>) -> Result<OwnedMutexGuard<SharedFile>> {
        let shared = self.file.clone().lock_owned().await;
        let epoch = self.assignments.borrow().epoch;
        if shared.epoch < epoch {
            return self.load(shared).await.inspect_err(|error| self.note_failure("load", error));
        }
        ensure!(shared.epoch == epoch && shared.file.is_some(), Superseded);
        Ok(shared)
    }

    async fn load(
        self: &Arc<Self>,
        mut shared: OwnedMutexGuard<SharedFile>,
    ) -> Result<OwnedMutexGuard<SharedFile>> {
        let assignment = self.assignments.borrow().clone();
        let image =
            (!assignment.history.is_empty()).then(|| ImageRef::from_bytes(&assignment.history));
        let image = image.transpose()?;
        // That is so after a resume from standby, and after most rollbacks.
        let is_current = shared.file.as_ref().is_some_and(|file| file.stored() == image.as_ref());
        let (stored, _turn) = match image.filter(|_| !is_current) {
            Some(image) => {
                let turn = timeout(DOWNLOAD_TIMEOUT, self.shared.loads.acquire()).await;
                let turn = turn.map_err(|_| too_slow())??;
                (self.download(image, &assignment).await?, Some(turn))
            }
            None => (None, None),
        };
        let this = self.clone();
        let load = move || {
            let (mut file, log) = match shared.file.take().filter(|_| is_current) {
                Some(file) => file.read().map(|log| (file, log))?,
                None => LogFile::open(this.shared.dir.join(&assignment.sandbox), stored)?,
            };
            file.append(&begin_placement(&log, &assignment, this.opened_unix_ms))?;
            *this.last_sample.lock() = Some(log.samples().pop().unwrap_or_default());
            *shared = SharedFile { epoch: assignment.epoch, file: Some(file) };
            Ok(shared)
        };
        spawn_blocking(load).await?
    }

    /// Returns `None` if the image is damaged. Waiting would not mend it, and would cost all later
    /// records too.
    async fn download(
        &self,
        image: ImageRef,
        assignment: &Assignment,
    ) -> Result<Option<StoredLog>> {
        let opened = self.shared.store.image(image.clone(), Keys::decode(&assignment.keys)?.ring());
        let Ok(downloaded) = timeout(DOWNLOAD_TIMEOUT, file::download(&opened)).await else {
            return Err(too_slow());
        };
        match downloaded {
            Err(error)
                if matches!(error.downcast_ref(), Some(coppice_storage::Error::Damaged { .. })) =>
            {
                self.note_failure("load", &error);
                Ok(None)
            }
            downloaded => Ok(Some((image, downloaded?))),
        }
    }

    /// Runs for as long as the VM is attached.
    async fn monitor(self: &Arc<Self>, vm: &Arc<Attachment>) -> Infallible {
        vm.meter.lock().start();
        let log = loop {
            match self.read().await {
                Ok(log) => break log,
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        };
        let placed_unix_ms = log.placed().map(|placed| placed.unix_ms);
        let adopted_since = placed_unix_ms.filter(|&since| since != self.opened_unix_ms);
        let take_over = commands::take_over(self, vm, log, adopted_since);
        tokio::join!(take_over, self.sample_regularly(vm)).1
    }

    async fn sample_regularly(self: &Arc<Self>, vm: &Arc<Attachment>) -> Infallible {
        let mut before = self.sample(vm, Duration::ZERO);
        // An earlier process may not have read the log's end, and an adopted VM may stay idle.
        let (mut interval, mut is_log_read) = (meter::INTERVAL, false);
        loop {
            sleep(meter::INTERVAL).await;
            let is_used = timeout(interval - meter::INTERVAL, vm.used.notified()).await.is_ok();
            _ = timeout(BRIEF, self.measure_disk(vm)).await;
            let after = self.sample(vm, SAMPLE_SPACING);
            if !is_log_read || meter::had_traffic(&before, &after) {
                is_log_read = self.read_network_log(vm).await;
            }
            interval = match !is_used && meter::was_idle(&before, &after) {
                true => meter::IDLE_INTERVAL.min(interval * 2),
                false => meter::INTERVAL,
            };
            before = after;
        }
    }

    /// Takes a sample unless the last is younger than `spacing`, and returns the latest.
    fn sample(self: &Arc<Self>, vm: &Attachment, spacing: Duration) -> Sample {
        let mut last_sample = self.last_sample.lock();
        let Some(last) = &mut *last_sample else { return Sample::default() };
        let (stored_bytes, is_current) = {
            let disk = vm.disk.lock();
            ((!disk.image.is_empty()).then_some(disk.data_bytes), disk.image == self.disk_image())
        };
        if Duration::from_millis(unix_ms().abs_diff(last.unix_ms)) >= spacing
            && let Some(mut next) = vm.meter.lock().sample(last, stored_bytes)
        {
            if !is_current {
                // What the newer image took over from the layers has not been counted yet.
                next.disk_used_bytes = next.disk_used_bytes.max(last.disk_used_bytes);
            }
            *last = next;
            self.push(Kind::Sample(next));
        }
        *last
    }

    /// Adds up the data in the disk's image from its manifest, unless that is known or was tried
    /// lately. The work goes on if the caller gives up, so that it need not be done again.
    async fn measure_disk(self: &Arc<Self>, vm: &Arc<Attachment>) {
        {
            let mut disk = vm.disk.lock();
            let is_due = disk.tried_at.is_none_or(|at| at.elapsed() >= MEASURE_SPACING);
            if disk.is_measuring || !is_due || disk.image == self.disk_image() {
                return;
            }
            disk.is_measuring = true;
        }
        let (this, vm) = (self.clone(), vm.clone());
        let measure = async move {
            let measured = vm.detached.run_until_cancelled(this.read_disk_manifest()).await;
            let mut disk = vm.disk.lock();
            (disk.is_measuring, disk.tried_at) = (false, Some(Instant::now()));
            if let Some(Ok(measured)) = measured {
                (disk.image, disk.data_bytes) = measured;
            }
        };
        _ = tokio::spawn(measure).await;
    }

    /// Returns the disk's image, and how many bytes of data it holds.
    async fn read_disk_manifest(&self) -> Result<(Bytes, u64)> {
        let _turn = self.shared.measuring.acquire().await?;
        let (disk, keys) = (self.disk_image(), Keys::decode(&self.assignments.borrow().keys)?);
        let image = self.shared.store.image(ImageRef::from_bytes(&disk)?, keys.ring());
        Ok((disk, image.data_ranges().await?.iter().map(|range| range.end - range.start).sum()))
    }

    fn disk_image(&self) -> Bytes {
        self.assignments.borrow().head.as_ref().map(|head| head.disk.clone()).unwrap_or_default()
    }

    /// Adds the gateway's records that have changed, and returns whether the gateway answered.
    async fn read_network_log(self: &Arc<Self>, vm: &Attachment) -> bool {
        let read = async {
            let mut known = vm.connections.lock().await;
            let records = self.shared.network.of(&self.placement).await?;
            let before = take(&mut *known);
            for record in records {
                let hash = xxh3_64(&record.encode_to_vec());
                if known.insert(hash) && !before.contains(&hash) {
                    self.push(Kind::Connection(record));
                }
            }
            anyhow::Ok(())
        };
        matches!(timeout(BRIEF, read).await, Ok(Ok(())))
    }

    fn note_failure(&self, action: &'static str, error: &anyhow::Error) {
        if !error.is::<Superseded>() {
            FAILURES.add([action], 1);
            let placement = self.placement.as_str();
            tracing::warn!(placement, "cannot {action} the sandbox's history: {error:#}");
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the placement has ended")]
pub struct Superseded;

fn too_slow() -> anyhow::Error {
    Code::StoreUnavailable.because("the store is too slow").into()
}

/// The records with which a placement begins, or none if `log` has them already. In a new generation
/// the sandbox has gone back to a saved state, which ended the commands that were running.
fn begin_placement(log: &Log, assignment: &Assignment, unix_ms: u64) -> Log {
    let (&Assignment { epoch, generation, .. }, mut records) = (assignment, Log::default());
    if log.placed().is_some_and(|placed| placed.epoch == epoch) {
        return records;
    }
    if log.placed().is_some_and(|placed| placed.generation != generation) {
        for command in log.commands().into_iter().filter(|command| command.exit.is_none()) {
            let (command, output_bytes) = (command.id, command.output_bytes);
            records.push(Kind::Ended(Ended { command, exit: Some(LOST), output_bytes }));
        }
    }
    records.push(Kind::Placed(Placed { epoch, generation, unix_ms }));
    records
}

/// Does blocking work on the file. The lock is held to its end, even if the caller gives up.
async fn with_file<T: Send + 'static>(
    mut shared: OwnedMutexGuard<SharedFile>,
    work: impl FnOnce(&mut LogFile) -> Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(move || work(shared.file.as_mut().context(Superseded)?)).await?
}
