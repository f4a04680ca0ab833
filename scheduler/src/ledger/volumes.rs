//! Volumes and their versions. A row holds only a root, so a copy, a version and a put-back each cost
//! one entry whatever the volume's size. `mounts` has what sandboxes do with volumes.
//!
//! A volume's `revision` is the ledger's at its last change. It therefore only rises, also across a
//! restore from a backup, and a commit that was built on an earlier one can never take effect.

use std::{collections::BTreeMap, ops::Deref};

use coppice_proto::{
    Code, Error, Result,
    cluster::{self, VolumeHead, VolumeRoot},
};
use prost::DecodeError;

use super::{ApplyResult, EncodedRow, Index, Ledger, Outcome, Refusal, Row, Table, Transaction};
use crate::stored::{Answer, CreateVolume, VersionName, Volume, VolumeVersion};

/// What a tenant's volumes count against its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VolumeUsage {
    pub count: usize,
    /// A worker reports each root's size, so the sum has room for the largest that any could claim.
    bytes: u128,
}

impl VolumeUsage {
    pub fn bytes(self) -> u64 {
        self.bytes.try_into().unwrap_or(u64::MAX)
    }
}

/// The rows of the volumes, with each tenant's totals.
#[derive(Debug, Default, PartialEq)]
pub struct VolumeTable {
    rows: Table<Volume>,
    usage: BTreeMap<String, VolumeUsage>,
}

impl Deref for VolumeTable {
    type Target = Table<Volume>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl VolumeTable {
    pub(super) fn load(rows: Vec<EncodedRow>) -> Result<Self, DecodeError> {
        let mut table = Self::default();
        for row in rows {
            table.put(&row.decode()?);
        }
        Ok(table)
    }

    pub fn usage_of(&self, tenant: &str) -> VolumeUsage {
        self.usage.get(tenant).copied().unwrap_or_default()
    }

    /// The charged bytes of every tenant's volumes.
    pub fn total_bytes(&self) -> u64 {
        self.usage.values().map(|usage| usage.bytes()).fold(0, u64::saturating_add)
    }

    /// Returns the row that was replaced.
    fn put(&mut self, volume: &Volume) -> Option<Volume> {
        let usage = self.usage.entry(volume.info.tenant.clone()).or_default();
        usage.count += 1;
        usage.bytes += u128::from(volume.root.charged_bytes());
        self.rows.put(volume).inspect(|old| self.discount(old))
    }

    fn remove(&mut self, id: &str) -> Option<Volume> {
        self.rows.remove(id).inspect(|old| self.discount(old))
    }

    fn discount(&mut self, volume: &Volume) {
        let Some(usage) = self.usage.get_mut(&volume.info.tenant) else { return };
        usage.count -= 1;
        usage.bytes -= u128::from(volume.root.charged_bytes());
        if usage.count == 0 {
            self.usage.remove(&volume.info.tenant);
        }
    }
}

impl Ledger {
    pub fn volume(&self, tenant: &str, id_or_name: &str) -> Result<Volume> {
        let by_id = self.volumes.get(id_or_name).filter(|volume| volume.info.tenant == tenant);
        by_id
            .or_else(|| self.volumes.find(Index::Name { tenant, name: id_or_name }).next())
            .ok_or_else(|| no_such_volume(id_or_name))
    }

    /// A version of the volume with this id.
    pub fn volume_version(&self, volume: &str, name: &str) -> Result<VolumeVersion> {
        self.volume_versions.get(&version_key(volume, name)).ok_or_else(|| {
            Code::NotFound.because(format!("volume {volume} has no version {name:.80}"))
        })
    }

    /// The root of a volume's version, or of its latest commit.
    pub fn volume_root(&self, volume: &Volume, version: Option<&str>) -> Result<VolumeRoot> {
        match version {
            Some(name) => Ok(self.volume_version(&volume.info.id, name)?.root),
            None => Ok(volume.root.clone()),
        }
    }

    /// A volume's writers enforce the quota as they write, so that no commit has to be refused.
    pub fn volume_head(&self, volume: &Volume) -> VolumeHead {
        let tenant = &volume.info.tenant;
        let others =
            self.volumes.usage_of(tenant).bytes().saturating_sub(volume.root.charged_bytes());
        let limit_bytes =
            self.volume_quota(tenant).map_or(u64::MAX, |it| it.saturating_sub(others));
        VolumeHead { revision: volume.revision, root: Some(volume.root.clone()), limit_bytes }
    }

    /// Checks that a tenant's volumes may grow by this much.
    pub fn check_volume_quota(&self, tenant: &str, growth: u64) -> Result<()> {
        let now = self.volumes.usage_of(tenant).bytes();
        let then = now.saturating_add(growth);
        match self.volume_quota(tenant).filter(|max| growth > 0 && then > *max) {
            Some(max) => Err(Code::QuotaExceeded.because(format!(
                "this would take tenant {tenant} from {now} to {then} volume_bytes, and its quota \
                 is {max}; delete something first, or ask for more"
            ))),
            None => Ok(()),
        }
    }

    fn volume_quota(&self, tenant: &str) -> Option<u64> {
        self.tenants.get(tenant)?.quota?.volume_bytes
    }
}

pub(super) fn no_such_volume(id_or_name: &str) -> Error {
    Code::NotFound.because(format!("there is no volume {id_or_name:.80}"))
}

impl Volume {
    /// What a client sees.
    pub fn view(self) -> cluster::Volume {
        cluster::Volume { bytes: self.root.bytes, entries: self.root.entries, ..self.info }
    }

    /// Refuses a customer's bucket. `action` completes the error's sentence.
    pub fn require_tree(&self, action: &str) -> Result<()> {
        match self.info.bucket {
            Some(_) => Err(Code::InvalidRequest.because(format!(
                "volume {} is a customer's bucket, which cannot {action}",
                self.info.name()
            ))),
            None => Ok(()),
        }
    }
}

impl Transaction<'_> {
    pub(super) fn create_volume(&mut self, create: CreateVolume) -> ApplyResult {
        let CreateVolume { info, from_version } = create;
        let (tenant, name) = (&self.tenant, info.name());
        if self.ledger.volumes.any(Index::Name { tenant, name }) {
            let message = format!("the name {name:?} belongs to another volume");
            return Err(Code::NameTaken.because(message).into());
        }
        let source = info.copied_from.as_ref().map(|id| self.ledger.volume(tenant, id));
        let root = match source.transpose()? {
            Some(source) => self.ledger.volume_root(&source, from_version.as_deref())?,
            None => VolumeRoot::default(),
        };
        self.ledger.check_volume_quota(tenant, root.charged_bytes())?;
        let volume = self.add_volume(Volume { info, root, ..Volume::default() });
        answer_with_volume(volume)
    }

    pub(super) fn delete_volume(&mut self, id: &str) -> Result<(), Refusal> {
        self.ledger.volume(&self.tenant, id)?;
        // The leader's plan says who mounts it.
        if self.ledger.sandboxes.any(Index::Mounts(id)) {
            return Err(Refusal::Outdated);
        }
        self.remove_volume(id);
        Ok(())
    }

    pub(super) fn create_version(
        &mut self,
        VersionName { volume, name }: VersionName,
    ) -> ApplyResult {
        let volume = self.ledger.volume(&self.tenant, &volume)?;
        if self.ledger.volume_version(&volume.info.id, &name).is_ok() {
            let message = format!("volume {} has a version {name:?} already", volume.info.id);
            return Err(Code::NameTaken.because(message).into());
        }
        let volume_version = Some(self.put_version(&volume, name).info);
        Ok(Outcome::Done(Answer { volume_version, ..Answer::default() }.into()))
    }

    pub(super) fn delete_version(&mut self, version: &VersionName) -> Result<(), Refusal> {
        let VersionName { volume, name } = version;
        self.ledger.volume(&self.tenant, volume)?;
        let row = self.ledger.volume_version(volume, name)?;
        if self.ledger.sandboxes.any(Index::Pins { volume, version: name }) {
            return Err(Refusal::Outdated);
        }
        self.ledger.volume_versions.remove(&row.key());
        Ok(())
    }

    pub(super) fn restore_version(&mut self, version: &VersionName) -> ApplyResult {
        let mut volume = self.ledger.volume(&self.tenant, &version.volume)?;
        let root = self.ledger.volume_root(&volume, Some(&version.name))?;
        let growth = root.charged_bytes().saturating_sub(volume.root.charged_bytes());
        self.ledger.check_volume_quota(&self.tenant, growth)?;
        volume.root = root;
        self.put_volume(&mut volume);
        answer_with_volume(volume)
    }

    /// Names a volume's present root.
    pub(super) fn put_version(&mut self, volume: &Volume, name: String) -> VolumeVersion {
        let (root, created_unix_ms) = (volume.root.clone(), self.now_ms);
        let info = cluster::VolumeVersion {
            volume: volume.info.id.clone(),
            name,
            bytes: root.bytes,
            entries: root.entries,
            created_unix_ms,
        };
        let (tenant, serial) = (volume.info.tenant.clone(), self.next_serial());
        let version = VolumeVersion { info, tenant, serial, root };
        self.ledger.volume_versions.put(&version);
        version
    }

    pub(super) fn add_volume(&mut self, mut volume: Volume) -> Volume {
        (volume.serial, volume.info.created_unix_ms) = (self.next_serial(), self.now_ms);
        self.put_volume(&mut volume);
        volume
    }

    /// Every write of a volume goes through here, and gives it a new revision.
    pub(super) fn put_volume(&mut self, volume: &mut Volume) {
        (volume.revision, volume.info.updated_unix_ms) = (self.ledger.header.revision, self.now_ms);
        let old = self.ledger.volumes.put(volume);
        self.effects.replaced_roots.extend(old.map(|old| old.root.tree));
        self.effects.changed_volumes.push(volume.info.id.clone());
    }

    /// Removes a volume and its versions.
    pub(super) fn remove_volume(&mut self, id: &str) {
        let old = self.ledger.volumes.remove(id);
        self.effects.replaced_roots.extend(old.map(|old| old.root.tree));
        for version in self.ledger.volume_versions.ids(Index::Children(id)) {
            self.ledger.volume_versions.remove(&version);
        }
        self.effects.changed_volumes.push(id.to_owned());
    }
}

fn answer_with_volume(volume: Volume) -> ApplyResult {
    Ok(Outcome::Done(Answer { volume: Some(volume.view()), ..Answer::default() }.into()))
}

impl Row for Volume {
    fn key(&self) -> String {
        self.info.id.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let tenant = self.info.tenant.as_str();
        let name = self.info.name.iter().map(|name| Index::Name { tenant, name });
        name.chain([Index::Tenant(tenant)]).map(|index| (index, self.serial)).collect()
    }
}

impl Row for VolumeVersion {
    fn key(&self) -> String {
        version_key(&self.info.volume, &self.info.name)
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        vec![(Index::Children(&self.info.volume), self.serial)]
    }
}

fn version_key(volume: &str, name: &str) -> String {
    format!("{volume}\0{name}")
}
