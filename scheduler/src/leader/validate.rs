//! The limits on what tenants and workers send. They are checked before an entry is made, never
//! while it is applied, so that changing one cannot change what an old log means.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use coppice_proto::{
    Code, Error, Result, SandboxId, SnapshotId, UploadId,
    cluster::{
        ApiKey, Captured, Class, CreateSnapshotRequest, Heartbeat, Images, Network, Reason,
        SandboxReport, Size, SizeChoice, StepBatch, VolumeCommit, WorkerInfo,
        sandbox_report::Payload,
    },
    limits,
    network::Policy,
};
use prost::Message;

use crate::{
    ledger::Ledger,
    storage::references,
    stored::{OutboundPolicy, Settings, SnapshotOptions},
};

const NAME_BYTES: usize = 63;
const LABEL_KEY_BYTES: usize = 256;
/// The total size of all keys and values.
const LABEL_BYTES: usize = 32 << 10;
const DESCRIPTION_BYTES: usize = 256;
const REASON_CODE_BYTES: usize = 64;
/// Enough for the last lines of a console.
const REASON_BYTES: usize = 8 << 10;
/// The size of a worker's registration or heartbeat, or of the images that it reports.
const WORKER_MESSAGE_BYTES: usize = 4 << 10;
const SAVED_MOUNT_BYTES: usize = 2 << 10;
/// Deleted sandboxes count against no quota, so those that keep their history have this limit.
const KEPT_HISTORIES: usize = 10_000;
const BATCH_SNAPSHOTS: usize = 16;
const BATCH_STEPS: usize = 1024;
const STEP_TEXT_BYTES: usize = 1 << 10;
const COMMAND_ID_BYTES: usize = 64;

pub type Map = BTreeMap<String, String>;

pub fn invalid(message: String) -> Error {
    Code::InvalidRequest.because(message)
}

pub fn within(field: &str, value: u32, range: RangeInclusive<u32>) -> Result<u32> {
    let (min, max) = (range.start(), range.end());
    let refusal = || invalid(format!("{field} is {value}, and must be from {min} to {max}"));
    range.contains(&value).then_some(value).ok_or_else(refusal)
}

/// The chosen size, with `base` for what was left out.
pub fn size(base: Size, choice: Option<SizeChoice>) -> Result<Size> {
    let SizeChoice { vcpus, memory_mib, disk_mib } = choice.unwrap_or_default();
    let size = Size {
        vcpus: within("vcpus", vcpus.unwrap_or(base.vcpus), limits::VCPUS)?,
        memory_mib: within(
            "memory_mib",
            memory_mib.unwrap_or(base.memory_mib),
            limits::MEMORY_MIB,
        )?,
        disk_mib: within("disk_mib", disk_mib.unwrap_or(base.disk_mib), limits::DISK_MIB)?,
    };
    if !size.memory_mib.is_multiple_of(2) {
        return Err(invalid(format!("memory_mib is {}, and must be even", size.memory_mib)));
    }
    Ok(size)
}

/// The chosen size, for something that was saved at the size `saved`.
pub fn resize(saved: Size, choice: Option<SizeChoice>, disk_only: bool) -> Result<Size> {
    let new = size(saved, choice)?;
    let fields = [
        ("vcpus", new.vcpus, saved.vcpus),
        ("memory_mib", new.memory_mib, saved.memory_mib),
        ("disk_mib", new.disk_mib, saved.disk_mib),
    ];
    match fields.into_iter().find(|(_, new, old)| new != old) {
        Some((field, new, old)) if !disk_only => {
            Err(invalid(format!("{field} can change from {old} to {new} only with disk_only")))
        }
        _ if new.disk_mib < saved.disk_mib => Err(invalid(format!(
            "disk_mib is {}, and must be at least {}, since a disk cannot shrink",
            new.disk_mib, saved.disk_mib
        ))),
        _ => Ok(new),
    }
}

pub fn branch_count(count: u32) -> Result<()> {
    within("count", count, limits::BRANCH_COUNT).map(drop)
}

pub fn snapshot_options(request: &CreateSnapshotRequest) -> Result<SnapshotOptions> {
    request.name.as_deref().map_or(Ok(()), name)?;
    labels("labels", &request.labels)?;
    seconds("ttl_s", request.ttl_s)?;
    let CreateSnapshotRequest { name, labels, ttl_s, drop_memory, take_labels, .. } =
        request.clone();
    let [drop_memory, take_labels] = [drop_memory, take_labels].map(|on| on.then_some(true));
    Ok(SnapshotOptions { name, labels, ttl_s, drop_memory, take_labels })
}

/// Checks that one more sandbox may have `history_s`. A delete itself is never refused.
pub fn room_for_history(ledger: &Ledger, tenant: &str, settings: &Settings) -> Result<()> {
    if settings.lifetime.history_s.is_none() || ledger.kept_histories(tenant) < KEPT_HISTORIES {
        return Ok(());
    }
    Err(Code::LimitExceeded.because(format!(
        "tenant {tenant} keeps the history of {KEPT_HISTORIES} deleted sandboxes; wait for some to \
         expire, set their history_s to null, or leave history_s out"
    )))
}

pub fn seconds(field: &str, value: Option<u32>) -> Result<()> {
    match value {
        Some(0) => Err(invalid(format!("{field} must be at least 1, or null for never"))),
        _ => Ok(()),
    }
}

pub fn name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
    if !plain || name.len() > NAME_BYTES || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Err(invalid(format!(
            "name must be 1 to {NAME_BYTES} letters, digits, '-', '_' and '.', \
             and begin with a letter or a digit"
        )));
    }
    if SandboxId::could_be(name) || SnapshotId::could_be(name) {
        return Err(invalid(format!("name {name:?} could be taken for an id; choose another")));
    }
    Ok(())
}

pub fn labels(field: &str, labels: &Map) -> Result<()> {
    if labels.len() > limits::LABELS {
        let (count, max) = (labels.len(), limits::LABELS);
        return Err(invalid(format!("{field} has {count} entries, and may have at most {max}")));
    }
    for (key, value) in labels {
        let forbidden = |c: char| c == '=' || c.is_control();
        if !(1..=LABEL_KEY_BYTES).contains(&key.len()) || key.contains(forbidden) {
            return Err(invalid(format!(
                "{field} has the key {:?}; a key is 1 to {LABEL_KEY_BYTES} bytes, \
                 with no '=' or control character",
                clip(key, 40)
            )));
        }
        if value.contains('\0') {
            return Err(invalid(format!("{field}.{key} may not hold a NUL")));
        }
    }
    let bytes: usize = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
    if bytes > LABEL_BYTES {
        return Err(invalid(format!(
            "{field} takes {bytes} bytes, and may take at most {LABEL_BYTES}"
        )));
    }
    Ok(())
}

pub fn env(env: &Map) -> Result<()> {
    let bytes: usize = env.iter().map(|(name, value)| name.len() + value.len()).sum();
    if bytes > limits::ENV_BYTES {
        let max = limits::ENV_BYTES;
        return Err(invalid(format!("env takes {bytes} bytes, and may take at most {max}")));
    }
    for (name, value) in env {
        let shown = clip(name, 40);
        if name.is_empty() || name.contains(['=', '\0']) {
            let message =
                format!("env has the name {shown:?}; a name is not empty, and has no '=' or NUL");
            return Err(invalid(message));
        }
        if value.contains('\0') {
            return Err(invalid(format!("env.{shown} may not hold a NUL")));
        }
    }
    Ok(())
}

pub fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

pub fn worker_info(info: &WorkerInfo) -> Result<()> {
    name(&info.name)?;
    if info.encoded_len() > WORKER_MESSAGE_BYTES {
        return Err(invalid(format!(
            "a worker's registration may be at most {WORKER_MESSAGE_BYTES} bytes"
        )));
    }
    if info.class.is_none() || info.largest.is_none() || info.endpoint.is_empty() {
        return Err(invalid(
            "a worker's registration needs a class, a largest size and an endpoint".into(),
        ));
    }
    Ok(())
}

pub fn heartbeat(heartbeat: &Heartbeat) -> Result<()> {
    name(&heartbeat.name)?;
    if heartbeat.encoded_len() > WORKER_MESSAGE_BYTES {
        return Err(invalid(format!("a heartbeat may be at most {WORKER_MESSAGE_BYTES} bytes")));
    }
    Ok(())
}

pub fn key(key: &ApiKey, now_ms: u64) -> Result<()> {
    if key.digest.len() != blake3::OUT_LEN {
        return Err(invalid(format!("a key's digest is {} bytes", blake3::OUT_LEN)));
    }
    if key.description.len() > DESCRIPTION_BYTES || key.description.contains(char::is_control) {
        return Err(invalid(format!(
            "description may be at most {DESCRIPTION_BYTES} bytes, with no control character"
        )));
    }
    if key.expires_unix_ms.is_some_and(|at| at <= now_ms) {
        return Err(invalid("the key would have expired already; give it longer".into()));
    }
    Ok(())
}

/// Truncates a report's texts. A report with invalid images is turned into a failure, and that
/// error is returned. An invalid batch of steps is dropped whole.
pub fn report(report: &mut SandboxReport) -> Result<()> {
    let bound = |reason: &mut Reason| {
        let code = clip(&reason.code, REASON_CODE_BYTES);
        *reason = Reason::new(code, clip(&reason.message, REASON_BYTES));
    };
    match &mut report.payload {
        Some(Payload::Died(reason)) => bound(reason),
        Some(Payload::Health(health)) => health.problem.iter_mut().for_each(bound),
        Some(Payload::Steps(batch)) => {
            if let Err(error) = step_batch(batch) {
                report.payload = None;
                return Err(error);
            }
        }
        Some(Payload::Finished(finished)) => {
            finished.error.iter_mut().for_each(bound);
            if let Some(Err(error)) = finished.captured.as_ref().map(images) {
                finished.captured = None;
                finished.error = Some(Code::SnapshotFailed.because(&error.message).into());
                return Err(error);
            }
        }
        Some(
            Payload::Idle(_)
            | Payload::Cleared(_)
            | Payload::StandbyEnded(_)
            | Payload::Rebased(_)
            | Payload::Enforced(_)
            | Payload::IdleTime(_)
            | Payload::Confirmed(_)
            | Payload::CheckpointDue(_),
        )
        | None => {}
    }
    Ok(())
}

fn step_batch(batch: &mut StepBatch) -> Result<()> {
    let StepBatch { upload, next_upload, snapshots, steps, .. } = batch;
    let refuse = |why: &str| Err(invalid(format!("the worker's steps are unsound: {why}")));
    if snapshots.len() > BATCH_SNAPSHOTS || steps.len() > BATCH_STEPS {
        return refuse(&format!("over {BATCH_SNAPSHOTS} snapshots or {BATCH_STEPS} steps"));
    }
    if !UploadId::could_be(next_upload) || next_upload == upload {
        return refuse("the next upload needs a new id");
    }
    if upload.is_empty() && !snapshots.is_empty() {
        return refuse("no open upload protected its snapshots");
    }
    let mut ids = BTreeSet::new();
    for snapshot in snapshots.iter() {
        if !SnapshotId::could_be(&snapshot.id) || !ids.insert(&snapshot.id) {
            return refuse("each snapshot needs a new id");
        }
        images(&snapshot.captured.clone().unwrap_or_default())?;
    }
    let rise = steps.is_sorted_by(|earlier, later| earlier.number < later.number);
    if !rise || steps.iter().any(|step| step.number == u64::MAX) {
        return refuse("their numbers must rise");
    }
    let cut = |text: &mut String, bytes| text.truncate(text.floor_char_boundary(bytes));
    for step in steps {
        cut(&mut step.command, COMMAND_ID_BYTES);
        cut(&mut step.text, STEP_TEXT_BYTES);
        step.end.iter_mut().for_each(|end| cut(&mut end.reason, REASON_CODE_BYTES));
    }
    Ok(())
}

/// Validates captured images. One unreadable reference in the ledger would stop every collection.
pub fn images(captured: &Captured) -> Result<Images> {
    let invalid_images = |why: &str| invalid(format!("the worker's images are unsound: {why}"));
    let images = captured.images.clone().unwrap_or_default();
    let whole = |class: &Option<Class>, parts: [&[u8]; 2]| {
        class.is_some() && parts.iter().all(|part| !part.is_empty())
    };
    let machine = images.machine.as_ref();
    let mounts = images.saved_mounts();
    if mounts.len() > limits::MOUNTS || mounts.iter().any(|it| it.encoded_len() > SAVED_MOUNT_BYTES)
    {
        return Err(invalid_images("its saved mounts are too many, or too large"));
    }
    let mount_bytes: usize = mounts.iter().map(Message::encoded_len).sum();
    if images.encoded_len() - mount_bytes + captured.history.len() > WORKER_MESSAGE_BYTES {
        return Err(invalid_images(&format!(
            "their references are over {WORKER_MESSAGE_BYTES} bytes"
        )));
    }
    if images.disk.is_empty() || !machine.is_none_or(|m| whole(&m.class, [&m.memory, &m.devices])) {
        return Err(invalid_images("a part is missing"));
    }
    let history = Images { disk: captured.history.clone(), machine: None };
    references(&images).and(references(&history)).map_err(|it| invalid_images(&it.message))?;
    Ok(images)
}

/// Validates a commit, whose root must be readable for the same reason.
pub fn volume_commit(commit: &VolumeCommit) -> Result<()> {
    let (Some(root), Some(_)) = (&commit.root, &commit.writer) else {
        return Err(invalid("a commit needs a writer and a root".into()));
    };
    if commit.encoded_len() > WORKER_MESSAGE_BYTES {
        return Err(invalid(format!("a commit may be at most {WORKER_MESSAGE_BYTES} bytes")));
    }
    let tree = Images { disk: root.tree.clone(), machine: None };
    references(&tree).map(drop).map_err(|it| invalid(format!("the commit's root is unsound: {it}")))
}

/// Checks a policy, and that each secret in it exists and may go where it is sent.
pub fn outbound(ledger: &Ledger, tenant: &str, network: Network) -> Result<OutboundPolicy> {
    let policy = Policy::parse(&network)?;
    for name in policy.secrets() {
        let secret = ledger.secret(tenant, name).map_err(|missing| {
            let why = missing.message;
            Code::InvalidRequest.because(format!("network.credentials: {why}; set it first"))
        })?;
        policy.check_use_of_secret(name, &secret.info.hosts)?;
    }
    Ok(OutboundPolicy { secrets: policy.secrets().into_iter().map(Into::into).collect(), network })
}
