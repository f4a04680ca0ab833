//! What sandboxes do with volumes: who may commit, and what a branch, a rollback and a restore do.
//!
//! Three rules keep a volume's data safe.
//!
//! - A commit replaces only the revision that it was built on, so it never undoes another.
//! - It must come from the sandbox's current placement. A VM that a failover has replaced may still
//!   run, but can change nothing. The one exception is a placement that a delete or a rollback has
//!   just ended, which may briefly commit what its guest had already closed.
//! - A restored guest is told that it *continues* only if it is the very next placement after a
//!   suspend. Any other's open files are inherited, and cannot overwrite another writer's changes.
//!
//! | | A shared volume | The copy that a branch made for this sandbox |
//! |---|---|---|
//! | Suspend, move, failover | Untouched | Untouched |
//! | Rollback, undo | Untouched | Put back to the snapshot's, unless another sandbox mounts it |
//! | Delete | Untouched | Kept, unless the branch failed |

use coppice_proto::{
    Code, Error, Result, VolumeId,
    cluster::{
        self, Images, Mount, SavedMount, State, VolumeCommit,
        mount::OnBranch,
        volume_commit::{Mount as MountWriter, Writer},
    },
};

use super::{Index, Ledger, Refusal, Transaction};
use crate::stored::{EndedPlacement, Operation, Sandbox, Settings, SuspendPoint, Volume};

/// How long a placement may still commit after a delete or a rollback has ended it.
const FLUSH_MS: u64 = 30_000;

/// What a commit would do now.
pub enum CommitCheck {
    /// It is built on the volume's latest revision.
    Applies(Box<Volume>),
    /// It has taken effect already.
    Repeat,
    Conflict,
}

impl Ledger {
    /// Fails if the writer may not commit. The leader checks a token, which it alone knows.
    pub fn check_commit(&self, commit: &VolumeCommit, now_ms: u64) -> Result<CommitCheck> {
        if let Some(Writer::Mount(mount)) = &commit.writer {
            let sandbox = self.sandboxes.get(&mount.sandbox).unwrap_or_default();
            if sandbox.has_committed(commit, mount) {
                return Ok(CommitCheck::Repeat);
            }
            if !sandbox.may_commit(commit, mount, now_ms) {
                return Err(self.refusal_of(mount));
            }
        }
        let volume =
            self.volumes.get(&commit.volume).ok_or_else(|| volume_is_gone(&commit.volume))?;
        Ok(match volume.revision == commit.base {
            true => CommitCheck::Applies(volume.into()),
            false => CommitCheck::Conflict,
        })
    }

    fn refusal_of(&self, mount: &MountWriter) -> Error {
        let (sandbox, epoch) = (&mount.sandbox, mount.epoch);
        if self.header.collection_held() && self.predates_restore(epoch) {
            return Code::Unavailable.because(format!(
                "a backup was restored, and sandbox {sandbox:.80} is not yet confirmed"
            ));
        }
        Code::StaleEpoch
            .because(format!("epoch {epoch} of sandbox {sandbox:.80} may not commit here"))
    }

    /// The session that a starting sandbox's mount carries on with, if its memory has one.
    pub fn saved_mount(&self, sandbox: &Sandbox, mount: &Mount) -> Option<SavedMount> {
        let placement = sandbox.placement()?;
        let is_starting = sandbox.operation().is_some_and(Operation::is_start);
        let volume = self.volumes.get(&mount.volume).filter(|_| is_starting)?;
        saved_of(&placement.origin, &mount.path, &volume).cloned()
    }

    /// The root that a branch's copy of this mount starts from: the one that the guest saw, or else
    /// the latest.
    fn root_to_copy(&self, images: &Images, mount: &Mount, source: &Volume) -> cluster::VolumeRoot {
        let saved = saved_of(images, &mount.path, source).and_then(|saved| saved.root.clone());
        saved.unwrap_or_else(|| source.root.clone())
    }

    /// A plan is outdated if one of its volumes or versions has been deleted since.
    pub(super) fn check_mounts_exist(&self, settings: &Settings) -> Result<(), Refusal> {
        let exists = |mount: &Mount| {
            let volume = self.volumes.get(&mount.volume);
            volume.is_some_and(|it| self.volume_root(&it, mount.version.as_deref()).is_ok())
        };
        settings.mounts.iter().all(exists).then_some(()).ok_or(Refusal::Outdated)
    }
}

pub fn volume_is_gone(id: &str) -> Error {
    Code::StaleEpoch.because(format!("volume {id:.80} has been deleted"))
}

/// A path begins with a slash, which ends the epoch.
fn writer_key(MountWriter { epoch, path, .. }: &MountWriter) -> String {
    format!("{epoch}{path}")
}

/// The session that these images hold at this path, if it is of this volume. A branch's copy also
/// takes the session of the volume that it was copied from.
fn saved_of<'a>(images: &'a Images, path: &str, volume: &Volume) -> Option<&'a SavedMount> {
    let cluster::Volume { id, copied_from, made_for, .. } = &volume.info;
    let source = copied_from.as_ref().filter(|_| made_for.is_some());
    let saved = images.saved_mounts().iter().find(|saved| saved.path == path)?;
    (saved.volume == *id || Some(&saved.volume) == source).then_some(saved)
}

impl Sandbox {
    /// Whether its placement follows a suspend directly, so that its guest has not run since.
    pub fn continues_its_mounts(&self) -> bool {
        let suspended = self.mount_state.as_ref().and_then(|state| state.suspended);
        suspended.is_some_and(|it| it.epoch + 1 == self.epoch && it.generation == self.generation)
    }

    /// Whether this worker holds its mounts, or has only just ceased to and may still be closing them.
    pub fn has_mounts_on(&self, worker: &str) -> bool {
        let ended = self.mount_state.as_ref().and_then(|state| state.ended.as_ref());
        [self.worker(), self.last_worker.as_deref(), ended.map(|it| &*it.worker)]
            .contains(&Some(worker))
    }

    /// Call this when a capture has left the guest paused for good.
    pub(super) fn note_suspend_point(&mut self) {
        if !self.settings.mounts.is_empty() {
            let point = SuspendPoint { epoch: self.epoch, generation: self.generation };
            self.mount_state.get_or_insert_default().suspended = Some(point);
        }
    }

    /// Lets the placement that is about to end commit for a little longer, except to `closed`.
    pub(super) fn allow_last_commits(&mut self, now_ms: u64, closed: &[String]) {
        let open = self.settings.mounts.iter().filter(|it| !closed.contains(&it.volume));
        let paths = Vec::from_iter(open.filter(|it| !it.read_only).map(|it| it.path.clone()));
        let worker = self.worker().filter(|_| !self.is_unconfirmed() && !paths.is_empty());
        if let Some(worker) = worker.map(str::to_owned) {
            let (epoch, until_ms) = (self.epoch, now_ms + FLUSH_MS);
            let ended = EndedPlacement { worker, epoch, until_ms, paths };
            self.mount_state.get_or_insert_default().ended = Some(ended);
        }
    }

    /// Remembers a mount's last commit, and forgets those of placements that can commit no more.
    fn note_commit(&mut self, by: &MountWriter, id: u64) {
        let state = self.mount_state.get_or_insert_default();
        let epochs = [Some(self.epoch), state.ended.as_ref().map(|ended| ended.epoch)];
        let epoch_of = |key: &str| key.split_once('/')?.0.parse().ok();
        state.last_commits.retain(|key, _| epochs.contains(&epoch_of(key)));
        state.last_commits.insert(writer_key(by), id);
    }

    fn has_committed(&self, commit: &VolumeCommit, by: &MountWriter) -> bool {
        let last = self.mount_state.as_ref().and_then(|it| it.last_commits.get(&writer_key(by)));
        last == Some(&commit.id) && self.has_mounts_on(&commit.worker) && self.writes(commit, by)
    }

    fn writes(&self, commit: &VolumeCommit, by: &MountWriter) -> bool {
        let writes = |it: &Mount| it.path == by.path && it.volume == commit.volume && !it.read_only;
        self.settings.mounts.iter().any(writes)
    }

    fn may_commit(&self, commit: &VolumeCommit, by: &MountWriter, now_ms: u64) -> bool {
        let is_current = self.epoch == by.epoch
            && self.worker() == Some(&commit.worker)
            && !self.is_unconfirmed();
        let ended = self.mount_state.as_ref().and_then(|state| state.ended.as_ref());
        let is_flushing = ended.is_some_and(|it| {
            (it.epoch, &it.worker) == (by.epoch, &commit.worker)
                && now_ms < it.until_ms
                && it.paths.contains(&by.path)
        });
        (is_current || is_flushing) && self.writes(commit, by)
    }

    /// Its entries in the indexes of mounts.
    pub(super) fn mount_indexes(&self) -> Vec<Index<'_>> {
        let (mounts, mut listed) = (&self.settings.mounts, Vec::new());
        for Mount { volume, version, .. } in
            mounts.iter().filter(|_| self.state() != State::Deleted)
        {
            listed.push(Index::Mounts(volume));
            listed.extend(version.iter().map(|version| Index::Pins { volume, version }));
        }
        listed.extend(self.worker().filter(|_| !mounts.is_empty()).map(Index::MountsOn));
        listed
    }
}

impl Transaction<'_> {
    /// Anything but a commit that applies is planned again, and the leader then answers it.
    pub(super) fn commit_volume(&mut self, commit: VolumeCommit) -> Result<(), Refusal> {
        let CommitCheck::Applies(mut volume) = self.ledger.check_commit(&commit, self.now_ms)?
        else {
            return Err(Refusal::Outdated);
        };
        volume.root = commit.root.unwrap_or_default();
        self.put_volume(&mut volume);
        if let Some(Writer::Mount(mount)) = commit.writer
            && let Some(mut sandbox) = self.ledger.sandboxes.get(&mount.sandbox)
        {
            sandbox.note_commit(&mount, commit.id);
            // A new version would have every gateway sent a route, and the worker an assignment.
            self.ledger.put_sandbox(&sandbox);
            self.count_upload(&mount.sandbox, commit.uploaded_bytes);
        } else {
            self.count_tenant_upload(&volume.info.tenant, commit.uploaded_bytes);
        }
        Ok(())
    }

    /// Gives a branch's new sandbox its own volume for each mount that has `on_branch: copy`.
    pub(super) fn copy_volumes(&mut self, sandbox: &mut Sandbox) {
        let Sandbox { id: sandbox, head, settings, .. } = sandbox;
        for mount in settings.mounts.iter_mut().filter(|it| it.on_branch() == OnBranch::Copy) {
            let Some(source) = self.ledger.volumes.get(&mount.volume) else { continue };
            let root = self.ledger.root_to_copy(head, mount, &source);
            let seed = blake3::hash(format!("{sandbox}\0{}", mount.path).as_bytes());
            let info = cluster::Volume {
                id: VolumeId::from_digest(seed.as_bytes()).into(),
                tenant: source.info.tenant,
                copied_from: Some(source.info.id.clone()),
                made_for: Some(sandbox.clone()),
                created_by: settings.created_by.clone(),
                ..Default::default()
            };
            let origin = Some(source.origin.unwrap_or(source.info.id));
            let copy = self.add_volume(Volume { info, root, origin, ..Volume::default() });
            (mount.volume, mount.name) = (copy.info.id, None);
        }
    }

    /// Call this before a rollback or an undo replaces a sandbox's placement with these images.
    pub(super) fn roll_back_volumes(&mut self, sandbox: &mut Sandbox, target: &Images) {
        let mut put_back = Vec::new();
        for (mount, mut volume) in self.private_copies(sandbox) {
            let saved = saved_of(target, &mount.path, &volume).and_then(|it| it.root.clone());
            if let Some(root) = saved {
                volume.root = root;
                self.put_volume(&mut volume);
                put_back.push(volume.info.id);
            }
        }
        if let Some(ended) = sandbox.mount_state.as_mut().and_then(|state| state.ended.as_mut()) {
            // An earlier placement that is still flushing must not write over them either.
            let is_put_back = |it: &Mount| put_back.contains(&it.volume);
            let closed = sandbox.settings.mounts.iter().filter(|it| is_put_back(it));
            closed.for_each(|mount| ended.paths.retain(|path| *path != mount.path));
        }
        sandbox.allow_last_commits(self.now_ms, &put_back);
    }

    /// Removes the volumes that a branch made for a sandbox, because the branch has failed.
    pub(super) fn discard_copies(&mut self, sandbox: &Sandbox) {
        // After a restore, the branch may have succeeded in the time since the backup.
        if self.ledger.header.collection_held() {
            return;
        }
        for (_, volume) in self.private_copies(sandbox) {
            self.remove_volume(&volume.info.id);
        }
    }

    /// The volumes that a branch made for this sandbox, and that no other mounts.
    fn private_copies(&self, sandbox: &Sandbox) -> Vec<(Mount, Volume)> {
        let private = |mount: &Mount| {
            let volume = self.ledger.volumes.get(&mount.volume)?;
            let mut mounters = self.ledger.sandboxes.keys_from(Index::Mounts(&mount.volume), 0);
            (volume.info.made_for() == sandbox.id && mounters.all(|(_, id)| id == sandbox.id))
                .then(|| (mount.clone(), volume))
        };
        sandbox.settings.mounts.iter().filter_map(private).collect()
    }
}
