//! Volumes. This file has the calls on their records and versions.
//!
//! ```text
//! mounts    checks the mounts of a new sandbox, and describes them to its worker
//! tickets   has a worker serve one call on a volume's files
//! commits   takes writers' commits, in turns
//! pacing    limits each tenant's commits a second
//! heads     tells workers of commits, and waits until they know
//! backups   keeps each volume's latest root in the bucket, for restores
//! collection  finds what mounts hold, for the garbage collector
//! ```

mod backups;
mod collection;
mod commits;
mod heads;
pub mod mounts;
mod pacing;
mod tickets;

use std::sync::Arc;

use coppice_proto::{
    Call, Code, Result, VolumeId,
    cluster::{
        self, CreateVolumeRequest, CustomerBucket, ListVersionsRequest, ListVolumesRequest,
        VersionPage, VersionRequest, VolumePage, create_volume_request::Source,
    },
    limits,
};
use coppice_telemetry::Scrape;

pub use self::collection::{VolumeCollection, VolumePins};
use self::{backups::VolumeBackups, commits::Commits, heads::HeadPolls, tickets::Tickets};
use super::{
    context::Context,
    fleet::Fleet,
    proposer::{Proposer, other_kind},
    queries::Paging,
    tenant_http,
    validate::invalid,
};
use crate::{
    ledger::{Index, Ledger, View},
    stored::{Command, CreateVolume, VersionName, Volume},
};

const NAME_BYTES: usize = 63;
/// How many of the sandboxes that mount a volume its record lists, and how many an error does.
const MOUNTERS_LISTED: usize = 100;
const MOUNTERS_IN_ERROR: usize = 10;
/// The search for them holds the ledger's lock.
const MAX_MOUNTERS_SCANNED: usize = 1000;

pub struct Volumes {
    cx: Arc<Context>,
    proposer: Arc<Proposer>,
    pub heads: Arc<HeadPolls>,
    pub tickets: Arc<Tickets>,
    pub commits: Commits,
    pub backups: Arc<VolumeBackups>,
    pub collection: Arc<VolumeCollection>,
}

impl Volumes {
    pub fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>, proposer: &Arc<Proposer>) -> Self {
        let (heads, tickets) = (Arc::new(HeadPolls::new(cx)), Arc::new(Tickets::new(cx, fleet)));
        let backups = Arc::new(VolumeBackups::new(cx));
        let collection = Arc::new(VolumeCollection::new(cx, fleet, &tickets, &backups));
        let commits = Commits::new(cx, proposer, &heads, &tickets, &backups);
        Self {
            cx: cx.clone(),
            proposer: proposer.clone(),
            heads,
            tickets,
            commits,
            backups,
            collection,
        }
    }

    pub async fn create(
        &self,
        call: &Call,
        request: &CreateVolumeRequest,
    ) -> Result<cluster::Volume> {
        check_name("name", &request.name)?;
        if VolumeId::could_be(&request.name) {
            return Err(invalid(format!("name {:?} could be taken for an id", request.name)));
        }
        if let Some(Source::Bucket(bucket)) = &request.source {
            // A limited key must not learn from the answer how a name resolves.
            self.cx
                .replica
                .read_local(|it| it.grant(&call.key))?
                .require_whole_tenant("make a volume")?;
            tenant_http::check_url(&self.cx, "bucket.endpoint", &bucket.location()?.uri).await?;
        }
        let plan = |ledger: &Ledger| {
            let view = ledger.view(call)?;
            view.grant.require_whole_tenant("make a volume")?;
            check_room(ledger, &call.tenant, 1)?;
            let mut create = CreateVolume::default();
            create.info.id = VolumeId::random().into();
            (create.info.tenant, create.info.name) =
                (call.tenant.clone(), Some(request.name.clone()));
            create.info.created_by = call.key_id();
            match &request.source {
                Some(Source::From(reference)) => {
                    let (source, version) = view.volume_reference(reference)?;
                    source.require_tree("be copied")?;
                    (create.info.copied_from, create.from_version) =
                        (Some(source.info.id), version);
                }
                Some(Source::Bucket(bucket)) => {
                    self.check_bucket(ledger, &call.tenant, bucket)?;
                    create.info.bucket = Some(bucket.clone());
                }
                None => {}
            }
            Ok(Command::CreateVolume(create))
        };
        self.proposer.propose_now(call, plan).await?.volume.ok_or_else(other_kind)
    }

    /// Checks a bucket's settings, and that its secret exists and may go to its endpoint.
    fn check_bucket(&self, ledger: &Ledger, tenant: &str, bucket: &CustomerBucket) -> Result<()> {
        bucket.location()?;
        let Some(name) = &bucket.secret else { return Ok(()) };
        let secret = self.cx.keys.open_secret(ledger, tenant, name)?;
        let missing = || invalid(format!("bucket: there is no secret `{name:.80}`; set it first"));
        bucket.keys(&secret.ok_or_else(missing)?).map(drop)
    }

    pub async fn get(&self, call: &Call, id_or_name: &str) -> Result<cluster::Volume> {
        let read = |ledger: &Ledger| -> Result<_> {
            let view = ledger.view(call)?;
            let volume = view.volume(id_or_name)?.view();
            let mounted_by = mounters(ledger, &view, Index::Mounts(&volume.id), MOUNTERS_LISTED);
            Ok(cluster::Volume { mounted_by, ..volume })
        };
        self.cx.replica.read(read).await?
    }

    pub async fn list(&self, call: &Call, request: &ListVolumesRequest) -> Result<VolumePage> {
        let paging = Paging::new(request.limit, request.cursor.as_deref(), false)?;
        let read = |ledger: &Ledger| -> Result<_> {
            let view = ledger.view(call)?;
            let item = |row: Volume| (row.serial, view.reaches_volume(&row).then(|| row.view()));
            Ok(paging.page(paging.rows(&ledger.volumes, Index::Tenant(&call.tenant)).map(item)))
        };
        let (items, next_cursor) = self.cx.replica.read(read).await??;
        Ok(VolumePage { items, next_cursor })
    }

    pub async fn delete(&self, call: &Call, id_or_name: &str) -> Result<()> {
        let plan = |ledger: &Ledger| {
            let view = ledger.view(call)?;
            let id = view.deletable_volume(id_or_name)?.info.id;
            check_unmounted(ledger, &view, Index::Mounts(&id), &format!("volume {id_or_name}"))?;
            Ok(Command::DeleteVolume(id))
        };
        self.proposer.propose_now(call, plan).await.map(drop)
    }

    pub async fn create_version(
        &self,
        call: &Call,
        request: &VersionRequest,
    ) -> Result<cluster::VolumeVersion> {
        check_name("a version's name", &request.version)?;
        let plan = |ledger: &Ledger| {
            let volume = ledger.view(call)?.writable_volume(&request.volume)?;
            volume.require_tree("have versions")?;
            let (volume, name, max) =
                (volume.info.id, request.version.clone(), limits::VOLUME_VERSIONS);
            if ledger.volume_versions.keys_from(Index::Children(&volume), 0).count() >= max {
                let message = format!("a volume may have {max} versions; delete some first");
                return Err(Code::LimitExceeded.because(message));
            }
            Ok(Command::CreateVersion(VersionName { volume, name }))
        };
        self.proposer.propose_now(call, plan).await?.volume_version.ok_or_else(other_kind)
    }

    pub async fn version(
        &self,
        call: &Call,
        request: &VersionRequest,
    ) -> Result<cluster::VolumeVersion> {
        let read = |ledger: &Ledger| {
            ledger.volume_version(
                &ledger.view(call)?.volume(&request.volume)?.info.id,
                &request.version,
            )
        };
        Ok(self.cx.replica.read(read).await??.info)
    }

    pub async fn list_versions(
        &self,
        call: &Call,
        request: &ListVersionsRequest,
    ) -> Result<VersionPage> {
        let paging = Paging::new(request.limit, request.cursor.as_deref(), false)?;
        let read = |ledger: &Ledger| -> Result<_> {
            let id = ledger.view(call)?.volume(&request.volume)?.info.id;
            let rows = paging.rows(&ledger.volume_versions, Index::Children(&id));
            Ok(paging.page(rows.map(|row| (row.serial, Some(row.info)))))
        };
        let (items, next_cursor) = self.cx.replica.read(read).await??;
        Ok(VersionPage { items, next_cursor })
    }

    pub async fn delete_version(&self, call: &Call, request: &VersionRequest) -> Result<()> {
        let plan = |ledger: &Ledger| {
            let (view, version) = (ledger.view(call)?, request.version.as_str());
            let volume = view.deletable_volume(&request.volume)?.info.id;
            let pins = Index::Pins { volume: &volume, version };
            check_unmounted(ledger, &view, pins, &format!("version {version}"))?;
            let name = ledger.volume_version(&volume, version)?.info.name;
            Ok(Command::DeleteVersion(VersionName { volume, name }))
        };
        self.proposer.propose_now(call, plan).await.map(drop)
    }

    pub async fn restore_version(
        &self,
        call: &Call,
        request: &VersionRequest,
    ) -> Result<cluster::Volume> {
        let plan = |ledger: &Ledger| {
            let volume = ledger.view(call)?.writable_volume(&request.volume)?.info.id;
            let name = ledger.volume_version(&volume, &request.version)?.info.name;
            Ok(Command::RestoreVersion(VersionName { volume, name }))
        };
        let volume = self.proposer.propose_now(call, plan).await?.volume.ok_or_else(other_kind)?;
        self.heads.wait_until_known(&volume.id, None).await;
        Ok(volume)
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        let totals = |ledger: &Ledger| (ledger.volumes.len() as u64, ledger.volumes.total_bytes());
        let (count, bytes) = self.cx.replica.read_local(totals);
        scrape.gauge("coppice_volumes", "Volumes, with the copies that branches made", count);
        scrape.gauge("coppice_volume_bytes", "What volumes count against their quotas", bytes);
    }
}

/// Checks that a tenant may have this many more volumes.
fn check_room(ledger: &Ledger, tenant: &str, wanted: usize) -> Result<()> {
    if wanted == 0 || ledger.volumes.usage_of(tenant).count + wanted <= limits::VOLUMES {
        return Ok(());
    }
    Err(Code::LimitExceeded.because(format!(
        "a tenant may have {} volumes, counting the copies that branches made; delete some first",
        limits::VOLUMES
    )))
}

fn check_name(field: &str, name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && (1..=NAME_BYTES).contains(&name.len()) && !name.starts_with('.') {
        return Ok(());
    }
    Err(invalid(format!(
        "{field} must be 1 to {NAME_BYTES} letters, digits, '-', '_' and '.', and not begin with '.'"
    )))
}

/// The first sandboxes in an index that the caller's key reaches.
fn mounters(ledger: &Ledger, view: &View, index: Index, limit: usize) -> Vec<String> {
    let scanned = ledger.sandboxes.find(index).take(MAX_MOUNTERS_SCANNED);
    scanned.filter(|it| view.reaches(it)).take(limit).map(|it| it.id).collect()
}

fn check_unmounted(ledger: &Ledger, view: &View, index: Index, what: &str) -> Result<()> {
    let count = ledger.sandboxes.keys_from(index, 0).count();
    if count == 0 {
        return Ok(());
    }
    let mut named = mounters(ledger, view, index, MOUNTERS_IN_ERROR);
    named.extend((count > named.len()).then(|| format!("{} not listed", count - named.len())));
    Err(Code::Conflict.because(format!(
        "{what} is mounted by these sandboxes, so delete them first: {}",
        named.join(", ")
    )))
}
