//! The leader does the nondeterministic work: it reads the clock, generates ids, chooses workers,
//! waits, and uses the object store. It lasts one term, and the next leader needs none of its
//! state.
//!
//! [`Leader`] only composes components, each of which owns its state and fits in one file. A layer
//! uses only the layers below it.
//!
//! ```text
//! volumes/     records, mounts, tickets, commits, heads
//! workers/     sessions, liveness, rescheduler, drain, reclaim, pools, status
//! calls        sandboxes, snapshots, timeline, disks, access, tenants, child_keys, sign_in,
//!              queries, lineage, watch
//! templates/   catalog, builds, files, prepare          collector, backups, revocations, timers
//! records      events, audit, usage, and the journals that keep them in the bucket
//! proposer     turns a call's plan into a log entry
//! fleet/       which workers are alive, their capacity, and placement
//! context      the replica, the config, the keys, the pins, and the term's tasks
//! ```

mod access;
mod audit;
mod backups;
mod child_keys;
mod collector;
mod context;
mod disks;
mod events;
mod fleet;
mod journal;
mod lineage;
mod pins;
mod proposer;
mod queries;
mod query_limit;
mod revocations;
mod sandboxes;
mod settings;
mod sign_in;
mod snapshots;
mod templates;
mod tenant_http;
mod tenant_settings;
mod tenants;
mod timeline;
mod timers;
mod uploads;
mod usage;
mod validate;
mod volumes;
mod watch;
mod webhooks;
mod workers;

use std::{sync::Arc, time::Duration};

use coppice_proto::{ClusterId, Result, cluster::Empty};
use coppice_telemetry::Scrape;
use tokio_util::sync::CancellationToken;

pub use self::journal::READS_PER_SCAN;
use self::{
    access::AccessControl,
    audit::AuditQueue,
    backups::Backups,
    child_keys::ChildKeys,
    collector::Collector,
    context::Context,
    disks::Disks,
    events::EventLog,
    fleet::Fleet,
    journal::Journal,
    lineage::Lineages,
    proposer::Proposer,
    queries::Queries,
    revocations::RevocationLogger,
    sandboxes::Sandboxes,
    sign_in::SignInCodes,
    snapshots::Snapshots,
    templates::{
        builds::{BuildCoordinator, abandon_builds},
        catalog::TemplateCatalog,
        files::BuildFiles,
        prepare::TemplatePreparer,
    },
    tenant_settings::TenantSettings,
    tenants::Tenants,
    timeline::Timelines,
    usage::UsageMeter,
    volumes::Volumes,
    watch::Watches,
    webhooks::Webhooks,
    workers::{
        drain::Drainer, liveness::LivenessMonitor, pools::PoolManager, reclaim::Reclaimer,
        rescheduler::Rescheduler, sessions::WorkerSessions, status::StatusReporter,
    },
};
use crate::{
    Config, StartError,
    keys::Keys,
    ledger::Ledger,
    raft::Replica,
    stored::{CloseUpload, Cluster, Command, FORMAT, JournalKind},
};

/// How long a single scheduler waits for a store that it has claimed before.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Leader {
    cx: Arc<Context>,
    pub replica: Arc<Replica>,
    /// Cancelled when the term ends.
    pub stop: CancellationToken,
    pub fleet: Arc<Fleet>,

    pub queries: Arc<Queries>,
    pub lineages: Lineages,
    pub sandboxes: Arc<Sandboxes>,
    pub snapshots: Snapshots,
    pub timelines: Timelines,
    pub disks: Disks,
    pub volumes: Volumes,
    pub access: AccessControl,
    pub tenants: Tenants,
    pub child_keys: ChildKeys,
    pub sign_in_codes: SignInCodes,
    pub tenant_settings: TenantSettings,
    pub watches: Arc<Watches>,
    pub webhooks: Arc<Webhooks>,

    pub catalog: TemplateCatalog,
    pub builds: Arc<BuildCoordinator>,
    pub build_files: BuildFiles,

    pub sessions: Arc<WorkerSessions>,
    pub liveness: Arc<LivenessMonitor>,
    pub rescheduler: Arc<Rescheduler>,
    pub drainer: Arc<Drainer>,
    pub reclaimer: Arc<Reclaimer>,
    pub pools: Arc<PoolManager>,
    pub status: StatusReporter,

    pub events: Arc<EventLog>,
    pub audit: AuditQueue,
    pub usage_journal: Arc<Journal>,
    pub usage: Arc<UsageMeter>,

    pub collector: Arc<Collector>,
    pub backups: Arc<Backups>,
    revocations: Arc<RevocationLogger>,
}

impl Leader {
    /// Brings the ledger up to date for a new term, and starts the background loops.
    pub async fn start(
        replica: Arc<Replica>,
        config: Arc<Config>,
    ) -> Result<Arc<Self>, StartError> {
        let keys = Keys::new(config.cluster_key.clone());
        let cluster_id = initialize_term(&replica, &config, &keys).await?;
        let leader = Self::new(Arc::new(Context::new(replica, config, cluster_id, keys)));
        let cx = &leader.cx;
        cx.spawn(timers::run(cx.clone(), leader.events.journal.clone()));
        cx.spawn(leader.liveness.clone().monitor_loop());
        cx.spawn(leader.rescheduler.clone().reschedule_loop());
        cx.spawn(leader.pools.clone().reconcile_loop());
        cx.spawn(leader.collector.clone().collect_loop());
        cx.spawn(leader.backups.clone().backup_loop());
        cx.spawn(leader.volumes.backups.clone().record_loop());
        cx.spawn(leader.usage.clone().cut_loop());
        cx.spawn(leader.revocations.clone().log_loop());
        cx.spawn(leader.webhooks.clone().sweep_loop());
        leader.webhooks.resume_senders();
        for journal in leader.journals() {
            cx.spawn(journal.clone().write_loop());
            cx.spawn(journal.clone().expire_loop());
        }
        leader.drainer.resume_drains();
        Ok(Arc::new(leader))
    }

    /// Each component uses only those that are made before it, so there are no cycles.
    fn new(cx: Arc<Context>) -> Self {
        let fleet = Arc::new(Fleet::new(&cx));
        let proposer = Arc::new(Proposer::new(&cx, &fleet));
        let revocations = Arc::new(RevocationLogger::new(&cx));
        let events = Arc::new(EventLog::new(&cx));
        let usage_journal = Arc::new(Journal::new(&cx, JournalKind::Usage));
        let queries = Arc::new(Queries::new(&cx, &fleet));
        let preparer = Arc::new(TemplatePreparer::new(&cx));
        let builds = Arc::new(BuildCoordinator::new(&cx, &fleet, &proposer, &preparer));
        let sandboxes =
            Arc::new(Sandboxes::new(&cx, &fleet, &proposer, &preparer, &queries, &events.journal));
        let pools = Arc::new(PoolManager::new(&cx, &fleet, &proposer, &preparer));
        let reclaimer = Arc::new(Reclaimer::new(&cx));
        let rescheduler = Arc::new(Rescheduler::new(&cx, &fleet, &proposer, &sandboxes));
        let sessions = Arc::new(WorkerSessions::new(&cx, &fleet, &pools, &reclaimer, &rescheduler));
        let volumes = Volumes::new(&cx, &fleet, &proposer);
        let collector = Arc::new(Collector::new(&cx, &volumes.collection));
        Self {
            replica: cx.replica.clone(),
            stop: cx.stop.clone(),
            snapshots: Snapshots::new(&cx, &fleet, &proposer, &sandboxes),
            disks: Disks::new(&cx, &fleet, &proposer, &sandboxes),
            volumes,
            timelines: Timelines::new(&cx, &fleet, &proposer),
            access: AccessControl::new(&cx, &fleet, &proposer, &builds, &revocations),
            tenants: Tenants::new(&cx, &proposer, &revocations),
            tenant_settings: TenantSettings::new(&cx, &proposer),
            child_keys: ChildKeys::new(&cx, &proposer, &revocations),
            sign_in_codes: SignInCodes::default(),
            lineages: Lineages::new(&cx, &fleet),
            watches: Arc::new(Watches::new(&cx)),
            webhooks: Arc::new(Webhooks::new(&cx, &proposer, &events, &revocations)),
            catalog: TemplateCatalog::new(&cx, &proposer, &preparer, &builds),
            build_files: BuildFiles::new(&cx, &proposer),
            liveness: Arc::new(LivenessMonitor::new(&cx, &fleet, &sessions, &revocations)),
            drainer: Arc::new(Drainer::new(&cx, &fleet, &proposer, &sandboxes)),
            status: StatusReporter::new(&cx, &fleet, &pools),
            backups: Arc::new(Backups::new(&cx, &collector)),
            audit: AuditQueue::new(&cx),
            usage: Arc::new(UsageMeter::new(&cx, &usage_journal)),
            cx,
            fleet,
            events,
            usage_journal,
            queries,
            sandboxes,
            builds,
            sessions,
            rescheduler,
            reclaimer,
            pools,
            collector,
            revocations,
        }
    }

    fn journals(&self) -> [&Arc<Journal>; 2] {
        [&self.events.journal, &self.usage_journal]
    }

    /// Cancels this term's tasks, and waits for them to end.
    pub async fn shutdown(&self) {
        self.cx.shutdown().await;
    }

    /// See [`Context::detach`].
    pub fn detach<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        self.cx.detach(work)
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        self.collector.measure(scrape);
        self.backups.measure(scrape);
        self.timelines.measure(scrape);
        self.usage.measure(scrape);
        self.audit.measure(scrape);
        scrape.gauges(
            "coppice_journal_backlog_bytes",
            "Events and usage that are not yet in the bucket",
            "journal",
            self.journals().map(|it| (it.kind.name(), it.backlog_bytes() as u64)),
        );
        self.child_keys.measure(scrape);
        self.volumes.measure(scrape);
        self.webhooks.measure(scrape);
        let failing = self.replica.read_local(Ledger::failing_checkpoints);
        scrape.gauge(
            "coppice_checkpoints_failing",
            "Sandboxes with repeated checkpoint failures",
            failing,
        );
    }
}

/// Bootstraps the cluster if it is new, checks the cluster key and the bucket, upgrades the format,
/// and cleans up after the last leader. Returns the cluster's id.
async fn initialize_term(
    replica: &Replica,
    config: &Config,
    keys: &Keys,
) -> Result<ClusterId, StartError> {
    let cluster = loop {
        if let Some(cluster) = replica.read_local(|ledger| ledger.header.cluster.clone()) {
            break cluster;
        }
        let (id, platform_key) = (ClusterId::random().into(), keys.new_data_key());
        let cluster = Cluster { id, version: FORMAT, platform_key, ..Cluster::default() };
        replica.commit(Command::Bootstrap(cluster)).await?;
    };
    if config.cluster_key.unwrap(&cluster.platform_key).is_err() {
        return Err(StartError::WrongClusterKey { dir: config.data_dir.clone() });
    }
    if replica.read_local(|ledger| ledger.header.egress_root.is_none()) {
        replica.commit(Command::InitEgressRoot(keys.new_egress_root()?)).await?;
    }
    // Raising the format is safe: a member accepts this leader's entries only if it can read them.
    if let Some(interval_s) = config.checkpoint_s.filter(|_| cluster.version < 4) {
        replica.commit(Command::EnableCheckpoints(interval_s.get())).await?;
    }
    if cluster.version < FORMAT {
        replica.commit(Command::RaiseFormat(FORMAT)).await?;
    }

    // Each round of collection checks the claim again before it deletes anything. A group's new
    // leader therefore skips the check here, where it would delay every write.
    let claim = config.store.claim(&cluster.id);
    if !cluster.claimed {
        claim.await?;
        replica.commit(Command::ClaimStore(Empty {})).await?;
    } else if replica.endpoints().borrow().len() <= 1 {
        match tokio::time::timeout(CLAIM_TIMEOUT, claim).await {
            Ok(Err(error)) if error.is_transient() => tracing::warn!(%error, "starting anyway"),
            Ok(claimed) => claimed?,
            Err(_) => tracing::warn!("the store does not answer; starting anyway"),
        }
    }

    // The tasks that opened these uploads ended with the last leader.
    for upload in replica.read_local(|ledger| ledger.uploads.iter_frozen()) {
        replica.commit(Command::CloseUpload(CloseUpload { id: upload.id, product: None })).await?;
    }
    abandon_builds(replica).await?;
    Ok(ClusterId::from_stored(&cluster.id))
}
