//! Holds each call to the reach of its API key. The gateway has checked the key's scope.
//!
//! There are two checks. The leader looks up a client's names through a [`View`], in which what is
//! out of reach does not exist, so no error gives it away. Then each entry is checked again as it is
//! applied, because the key may have been revoked, or the sandbox's labels changed, since the plan.
//! That check refuses a limited key every command that it does not list.

use std::borrow::Cow;

use coppice_proto::{
    Call, Code, Result,
    cluster::{ApiKey, CreateRequest, Grant, Mount, Network, Scope, VolumeCommit, mount::OnBranch},
    network::Policy,
};

use super::{
    Index, Ledger, Transaction,
    query::{no_such_sandbox, no_such_snapshot},
    volumes::no_such_volume,
};
use crate::stored::{
    Command, Sandbox, Settings, Snapshot, SnapshotOptions, VersionName, Volume, create::Source,
};

/// The part of the ledger that one API key reaches.
pub struct View<'a> {
    ledger: &'a Ledger,
    tenant: &'a str,
    pub grant: Grant,
}

impl Ledger {
    /// The key that a call is made with, which the gateway may not yet know has ended.
    pub fn calling_key(&self, id: &str) -> Result<ApiKey> {
        self.key(id)
            .map_err(|_| Code::Unauthorized.because("the API key has expired or been revoked"))
    }

    /// The grant of the key with this id. A call that names no key has a full grant.
    pub fn grant(&self, key: &str) -> Result<Grant> {
        let grant = if key.is_empty() { None } else { self.calling_key(key)?.grant };
        Ok(grant.unwrap_or_else(|| Grant::full().clone()))
    }

    pub fn view<'a>(&'a self, call: &'a Call) -> Result<View<'a>> {
        Ok(View { ledger: self, tenant: &call.tenant, grant: self.grant(&call.key)? })
    }
}

/// The ledger's lookups of the same names, which find only what is within reach.
impl View<'_> {
    pub fn sandbox(&self, id_or_name: &str) -> Result<Sandbox> {
        let sandbox = self.ledger.sandbox(self.tenant, id_or_name)?;
        if self.reaches(&sandbox) { Ok(sandbox) } else { Err(no_such_sandbox(id_or_name)) }
    }

    pub fn live_sandbox(&self, id_or_name: &str) -> Result<Sandbox> {
        self.check_sandbox(id_or_name)?;
        self.ledger.live_sandbox(self.tenant, id_or_name)
    }

    pub fn sandbox_with_history(&self, id_or_name: &str) -> Result<Sandbox> {
        self.check_sandbox(id_or_name)?;
        self.ledger.sandbox_with_history(self.tenant, id_or_name)
    }

    pub fn snapshot(&self, id_or_name: &str) -> Result<Snapshot> {
        let snapshot = self.ledger.snapshot(self.tenant, id_or_name)?;
        if self.reaches_snapshot(&snapshot) {
            return Ok(snapshot);
        }
        Err(no_such_snapshot(id_or_name))
    }

    pub fn reaches(&self, sandbox: &Sandbox) -> bool {
        self.grant.reaches(&sandbox.id, &sandbox.settings.labels)
    }

    /// A key reaches the snapshots of the sandboxes that it reaches. A snapshot's own labels do not
    /// count, since whoever takes it chooses them.
    pub fn reaches_snapshot(&self, snapshot: &Snapshot) -> bool {
        let id = &snapshot.info.sandbox;
        let sandbox = self.grant.is_limited().then(|| self.ledger.sandboxes.get(id)).flatten();
        let labels = sandbox.as_ref().map_or(&snapshot.sandbox_labels, |it| &it.settings.labels);
        self.grant.reaches(id, labels)
    }

    fn check_sandbox(&self, id_or_name: &str) -> Result<()> {
        if self.grant.is_limited() { self.sandbox(id_or_name).map(drop) } else { Ok(()) }
    }
}

/// Volumes. A limited key reaches those that were granted to it, and the copies of those that branches
/// made for the sandboxes that it reaches.
impl View<'_> {
    pub fn volume(&self, id_or_name: &str) -> Result<Volume> {
        let volume = self.ledger.volume(self.tenant, id_or_name)?;
        if self.reaches_volume(&volume) { Ok(volume) } else { Err(no_such_volume(id_or_name)) }
    }

    /// Looks up `VOLUME` or `VOLUME@VERSION`, and also returns the version's name.
    pub fn volume_reference(&self, reference: &str) -> Result<(Volume, Option<String>)> {
        let Some((volume, version)) = reference.split_once('@') else {
            return Ok((self.volume(reference)?, None));
        };
        let volume = self.volume(volume)?;
        let version = self.ledger.volume_version(&volume.info.id, version)?.info.name;
        Ok((volume, Some(version)))
    }

    pub fn writable_volume(&self, id_or_name: &str) -> Result<Volume> {
        let volume = self.volume(id_or_name)?;
        if self.grant.grants(&volume.info.id, false) || self.owns_copy(&volume) {
            return Ok(volume);
        }
        Err(Code::Forbidden.because(format!("the API key may only read volume {id_or_name}")))
    }

    /// A volume of which the key may delete the whole, or a version.
    pub fn deletable_volume(&self, id_or_name: &str) -> Result<Volume> {
        let volume = self.volume(id_or_name)?;
        if !self.owns_copy(&volume) {
            self.grant.require_whole_tenant("delete a volume or its versions")?;
        }
        Ok(volume)
    }

    pub fn reaches_volume(&self, volume: &Volume) -> bool {
        self.grant.grants(&volume.info.id, true) || self.owns_copy(volume)
    }

    pub fn check_mount(&self, mount: &Mount, read_only: bool) -> Result<()> {
        match read_only {
            _ if !self.grant.is_limited() => Ok(()),
            true => self.volume(&mount.volume).map(drop),
            false => self.writable_volume(&mount.volume).map(drop),
        }
    }

    /// A branch only reads a volume that it copies.
    pub fn check_branched_mount(&self, mount: &Mount) -> Result<()> {
        let only_reads = mount.read_only || mount.on_branch() == OnBranch::Copy;
        self.check_mount(mount, only_reads).or_else(|_| {
            let path = &mount.path;
            self.grant.require_whole_tenant(&format!("pass on {path}, which it was not granted"))
        })
    }

    fn owns_copy(&self, volume: &Volume) -> bool {
        let (Some(origin), Some(id)) = (&volume.origin, &volume.info.made_for) else {
            return false;
        };
        let labels = || self.ledger.sandboxes.get(id).unwrap_or_default().settings.labels;
        self.grant.grants(origin, true) && self.grant.reaches(id, &labels())
    }
}

/// The rules that keep a limited key from widening its reach.
impl View<'_> {
    /// Gives a new sandbox the key's labels, and refuses what the key may not ask for.
    pub fn confine_create<'r>(&self, request: &'r CreateRequest) -> Result<Cow<'r, CreateRequest>> {
        let mut request = Cow::Borrowed(request);
        if self.grant.is_limited() {
            self.check_may_create()?;
            self.grant.add_labels_to(&mut request.to_mut().labels)?;
            request.network.iter().try_for_each(|network| self.check_policy(network, None))?;
        }
        Ok(request)
    }

    pub fn check_may_create(&self) -> Result<()> {
        match self.grant.sandbox {
            Some(_) => self.grant.require_whole_tenant("make another"),
            None => Ok(()),
        }
    }

    /// Refuses a limited key a policy that names a secret, unless `holder` has that policy already.
    /// It comes before the secret is looked up, so that the key cannot learn which secrets exist.
    pub fn check_policy(&self, network: &Network, holder: Option<&Sandbox>) -> Result<()> {
        if self.grant.is_limited() && !Policy::parse(network)?.secrets().is_empty() {
            return self.check_policy_is_unchanged(network, holder);
        }
        Ok(())
    }

    fn check_policy_is_unchanged(&self, network: &Network, holder: Option<&Sandbox>) -> Result<()> {
        if holder.and_then(Sandbox::network).as_ref() == Some(network) {
            return Ok(());
        }
        self.grant.require_whole_tenant("set a network policy that names a secret")
    }

    fn check_new_sandbox(&self, settings: &Settings) -> Result<()> {
        self.check_may_create()?;
        settings.mounts.iter().try_for_each(|mount| self.check_branched_mount(mount))?;
        self.grant.require_labels(&settings.labels)
    }

    fn check_snapshot_options(&self, options: &SnapshotOptions) -> Result<()> {
        if options.take_labels() {
            self.grant.require_whole_tenant("move a name or labels from other snapshots")?;
        }
        Ok(())
    }

    fn check_command(&self, command: &Command) -> Result<()> {
        match command {
            // The leader has checked these against the keys' grants and ancestors, which are fixed.
            Command::AddChildKey(_) | Command::RevokeKey(_) => return Ok(()),
            // It only lets the key read a disk as it is now.
            Command::Checkpoint(it) => return self.check_sandbox(&it.sandbox),
            _ => self.grant.require_scope(Scope::Use)?,
        }
        if self.grant.is_limited() { self.check_reach(command) } else { Ok(()) }
    }

    fn check_reach(&self, command: &Command) -> Result<()> {
        let sandbox = |id: &str| self.check_sandbox(id);
        let snapshot = |id: &str| self.snapshot(id).map(drop);
        match command {
            Command::Delete(id) | Command::Pause(id) | Command::RevokeTokens(id) => sandbox(id),
            Command::Suspend(it) => sandbox(&it.sandbox),
            Command::Resume(it) => sandbox(&it.sandbox),
            Command::Undo(it) => sandbox(&it.sandbox),
            Command::DeleteSnapshot(id) => snapshot(id),
            Command::Rollback(it) => sandbox(&it.sandbox).and(snapshot(&it.snapshot)),
            Command::Update(it) => {
                sandbox(&it.sandbox).and(self.grant.require_labels(&it.settings.labels))
            }
            Command::TakeSnapshot(it) => {
                sandbox(&it.sandbox).and(self.check_snapshot_options(&it.options))
            }
            Command::KeepSnapshot(it) => {
                snapshot(&it.source).and(self.check_snapshot_options(&it.options))
            }
            Command::Branch(it) => {
                sandbox(&it.sandbox).and(self.check_new_sandbox(&it.copies.settings))
            }
            Command::BranchSnapshot(it) => {
                snapshot(&it.snapshot).and(self.check_new_sandbox(&it.copies.settings))
            }
            Command::Create(it) => {
                if let Some(Source::Snapshot(id) | Source::SnapshotDisk(id)) = &it.source {
                    snapshot(id)?;
                }
                self.check_new_sandbox(&it.settings)
            }
            Command::CreateVersion(VersionName { volume, .. })
            | Command::RestoreVersion(VersionName { volume, .. })
            | Command::CommitVolume(VolumeCommit { volume, .. }) => {
                self.writable_volume(volume).map(drop)
            }
            Command::DeleteVolume(volume) | Command::DeleteVersion(VersionName { volume, .. }) => {
                self.deletable_volume(volume).map(drop)
            }
            Command::SetNetwork(it) if it.outbound.secrets.is_empty() => sandbox(&it.sandbox),
            Command::SetNetwork(it) => {
                let holder = self.sandbox(&it.sandbox)?;
                self.check_policy_is_unchanged(&it.outbound.network, Some(&holder))
            }
            _ => self.grant.require_whole_tenant("change what belongs to the whole tenant"),
        }
    }
}

impl Transaction<'_> {
    /// Checks that an entry's key still exists, and may give this command.
    pub(super) fn authorize(&self, key: Option<&str>, command: &Command) -> Result<()> {
        let Some(key) = key else { return Ok(()) };
        let grant = self.ledger.grant(key)?;
        View { ledger: self.ledger, tenant: &self.tenant, grant }.check_command(command)
    }

    /// Removes a deleted sandbox's row. Its snapshots keep its labels, so that the same keys go on
    /// reaching them.
    pub(super) fn forget_sandbox(&mut self, sandbox: &Sandbox) {
        self.ledger.sandboxes.remove(&sandbox.id);
        if !self.ledger.has_format_4() {
            return;
        }
        let taken = Index::TakenOf { tenant: &sandbox.tenant, sandbox: &sandbox.id };
        for snapshot in Vec::from_iter(self.ledger.snapshots.find(taken)) {
            let sandbox_labels = sandbox.settings.labels.clone();
            self.ledger.snapshots.put(&Snapshot { sandbox_labels, ..snapshot });
        }
    }
}
