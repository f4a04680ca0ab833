//! The build coordinator. It runs each build as one streaming call to a worker, supplies the
//! templates, files and cached steps that the worker asks for, and records each step as it
//! finishes.
//!
//! A build ends with its leader's term. Its finished steps stay in the cache, so a retry is cheap.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    BuildId, Call, Code, Error, Result,
    cluster::{
        self, AssemblyRequest, BuildLine, BuildLog, BuiltDisk, Captured, Images, ReadBuildRequest,
        Readiness, Setup, Size, StartBuildRequest, WorkerInfo,
        assembly_client::AssemblyClient,
        assembly_event::{InputQuery, Kind, StepResult},
        assembly_request::{self, DiskJob, Inputs},
        build::State,
        build_line,
        disk_spec::Source,
    },
    limits,
};
use coppice_storage::ImageRef;
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tokio_util::sync::CancellationToken;

use super::{
    built_in, files,
    log_buffer::LogBuffer,
    prepare::{Preparation, TemplatePreparer, unreachable},
    request,
    version::Version,
};
use crate::{
    leader::{
        context::Context,
        fleet::{Fleet, placement::Requirements},
        proposer::Proposer,
        uploads::RegisteredUpload,
        validate,
    },
    ledger::{Index, Ledger, Row, Usage},
    raft::Replica,
    storage::store_error,
    stored::{
        self, Artifact, Command, EndBuild, Flavor, Log, OutboundPolicy, Settings, Template,
        add_output::Part, artifact,
    },
};

/// These two limits are per tenant.
const MAX_CONCURRENT_BUILDS: usize = 8;
const MAX_STORED_BUILDS: usize = 2000;
const MAX_WAIT: Duration = Duration::from_secs(30);
const ERROR_BYTES: usize = 4 << 10;
/// Storing the log may delay the build's outcome by at most this long.
const STORE_LOG_TIMEOUT: Duration = Duration::from_secs(20);

/// A build as the leader planned it.
struct RunningBuild {
    id: BuildId,
    tenant: String,
    request: StartBuildRequest,
    tags: Vec<String>,
    size: Size,
    outbound: OutboundPolicy,
    worker: WorkerInfo,
    log_buffer: LogBuffer,
    cancel: CancellationToken,
}

/// Fails the builds that the last leader was running, since their tasks ended with it.
pub async fn abandon_builds(replica: &Replica) -> Result<()> {
    for build in replica.read_local(|ledger| ledger.builds.ids(Index::Building)) {
        let why = "the scheduler stopped leading; build again, to go on from the last whole step";
        let error = Some(Code::Unavailable.because(why).into());
        replica.commit(Command::EndBuild(EndBuild { build, error, tags: Vec::new() })).await?;
    }
    Ok(())
}

pub struct BuildCoordinator {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    preparer: Arc<TemplatePreparer>,
    /// The builds under way, by id.
    runs: Mutex<BTreeMap<BuildId, Arc<RunningBuild>>>,
}

impl BuildCoordinator {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        proposer: &Arc<Proposer>,
        preparer: &Arc<TemplatePreparer>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            proposer: proposer.clone(),
            preparer: preparer.clone(),
            runs: Mutex::default(),
        }
    }

    pub async fn start_build(
        self: &Arc<Self>,
        call: &Call,
        request: StartBuildRequest,
    ) -> Result<cluster::Build> {
        let planned = Mutex::new(None);
        let plan = |ledger: &Ledger| {
            let job = self.plan_build(ledger, &call.tenant, &request)?;
            let (id, template, size) =
                (job.id.to_string(), request.template.clone(), Some(job.size));
            *planned.lock() = Some(job);
            Ok(Command::BeginBuild(cluster::Build { id, template, size, ..Default::default() }))
        };
        let id = self.proposer.propose_now(call, plan).await?.build.unwrap_or_default();
        let (pinned_tx, held) = oneshot::channel();
        let build = self.cx.replica.read_local(|ledger| {
            let (build, mut runs) = (ledger.build(&call.tenant, &id)?.info, self.runs.lock());
            // A repeated call is answered with the first one's build.
            let is_new = build.state() == State::Building && !runs.contains_key(id.as_str());
            if let Some(job) = planned.into_inner().filter(|job| is_new && job.id.as_str() == id) {
                let job = runs.entry(job.id.clone()).or_insert(Arc::new(job)).clone();
                self.cx.spawn(self.clone().run_build(job, pinned_tx));
            }
            Ok(build)
        });
        // The build has pinned its files, so the caller may now replace them.
        _ = held.await;
        build
    }

    pub async fn cancel_build(&self, call: &Call, id: &BuildId) -> Result<cluster::Build> {
        let find = |ledger: &Ledger| ledger.build(&call.tenant, id.as_str());
        self.cx.replica.read(find).await??;
        for log_buffer in self.cancel(|job| job.id == *id) {
            log_buffer.closed().await;
        }
        Ok(self.cx.replica.read_local(find)?.info)
    }

    fn plan_build(
        &self,
        ledger: &Ledger,
        tenant: &str,
        request: &StartBuildRequest,
    ) -> Result<RunningBuild> {
        let tags = request::check(request)?;
        let mut size = validate::size(Size::DEFAULT, request.size)?;
        if let Some(Source::Template(base)) = source(request) {
            size = Version::find(ledger, tenant, base)?.size(request.size)?;
        }
        files_of(request).iter().try_for_each(|it| files::find(ledger, tenant, it).map(drop))?;
        check_counts(ledger, tenant)?;
        ledger.check_quota(
            tenant,
            Usage::default(),
            Usage { sandboxes: 0, ..Usage::running(size, 1) },
        )?;
        let (runs, mut placer) = (self.runs.lock(), self.fleet.placer(ledger));
        runs.values().for_each(|other| placer.reserve(&other.worker.name, other.size));
        let settings = Settings::default();
        // The release that first read steps is also the first that takes build secrets.
        let has_secrets = request.disk_spec.iter().any(|disk_spec| !disk_spec.secrets.is_empty());
        let requirements = Requirements {
            builds_from_steps: has_secrets || matches!(source(request), Some(Source::Steps(_))),
            ..Requirements::new(size, None, &settings)
        };
        Ok(RunningBuild {
            id: if request.id.is_empty() { BuildId::random() } else { request.id.parse()? },
            tenant: tenant.into(),
            outbound: validate::outbound(
                ledger,
                tenant,
                request.network.clone().unwrap_or_default(),
            )?,
            worker: placer.place(&requirements)?.clone(),
            cancel: CancellationToken::new(),
            request: request.clone(),
            log_buffer: LogBuffer::default(),
            tags,
            size,
        })
    }

    async fn run_build(self: Arc<Self>, job: Arc<RunningBuild>, pinned_tx: oneshot::Sender<()>) {
        let outcome = async {
            let registration = RegisteredUpload::open(&self.cx, &job.tenant, None).await?;
            let key =
                |name| Artifact::new(&job.tenant, artifact::Kind::File, name, Bytes::new()).key();
            registration
                .pin_images(files_of(&job.request).into_iter().map(key).collect(), vec![])
                .await?;
            _ = pinned_tx.send(());
            let limit = job.request.timeout_s;
            let work =
                timeout(Duration::from_secs(limit.into()), self.build_version(&job, &registration));
            let at_step = |what: &str| format!("{what} at {}", job.log_buffer.step());
            let outcome = match job.cancel.run_until_cancelled(work).await {
                Some(Ok(outcome)) => outcome,
                Some(Err(_)) => Err(Code::BuildFailed
                    .because(at_step(&format!("its timeout_s of {limit} ran out")))),
                None => Err(Code::BuildFailed.because(at_step("it was cancelled"))),
            };
            let stored = self.store_log(&registration, &job.id, &job.log_buffer);
            if !matches!(timeout(STORE_LOG_TIMEOUT, stored).await, Ok(Ok(()))) {
                tracing::warn!(build = job.id.as_str(), "its log was not stored");
            }
            outcome
        };
        let error = outcome.await.err().map(|Error { code, message }| {
            code.because(validate::clip(&message, ERROR_BYTES)).into()
        });
        // If this fails, the template is gone or the term is over.
        let end = EndBuild { build: job.id.to_string(), error, tags: job.tags.clone() };
        _ = self.cx.replica.commit(Command::EndBuild(end)).await;
        self.runs.lock().remove(&job.id);
        job.log_buffer.close();
    }

    async fn build_version(
        &self,
        job: &RunningBuild,
        registration: &RegisteredUpload,
    ) -> Result<()> {
        let (built, bases) = self.assemble(job, registration).await?;
        let setup = job.setup(built.setup.unwrap_or_default(), &bases);
        request::setup(&setup)?;
        let template = Template {
            name: format!("{}@{}", job.request.template, job.id),
            disk: built.disk,
            tenant: Some(job.tenant.clone()),
            setup: Some(setup),
            outbound: Some(job.outbound.clone()),
        };
        let flavor = Flavor::on(&job.worker, &template.name, job.size);
        let identical_version =
            self.cx.replica.read_local(|ledger| job.identical_version(ledger, &template));
        registration
            .add_output(Part::Version(stored::Version { template, identical_version }))
            .await?;
        match self.cx.replica.read_local(|ledger| Preparation::needed(ledger, &flavor, &job.worker))
        {
            Some(boot) => self.preparer.prepare_now(&boot, Some(&job.log_buffer)).await,
            None => {
                let same = "nothing has changed, so the last version's running machine is kept";
                job.log_buffer.write(BuildLine::new(build_line::Kind::Note, same));
                Ok(())
            }
        }
    }

    /// Has the worker build the disk. Also returns the setups of the base templates.
    async fn assemble(
        &self,
        job: &RunningBuild,
        registration: &RegisteredUpload,
    ) -> Result<(BuiltDisk, Vec<Setup>)> {
        let RunningBuild { tenant, outbound, worker, .. } = job;
        let disk_job = self.cx.replica.read_local(|ledger| {
            Result::<_>::Ok(DiskJob {
                tenant: tenant.clone(),
                upload: registration.id.to_string(),
                keys: self.cx.keys.keys_to_send(ledger, Some(tenant))?,
                disk_spec: job.request.disk_spec.clone(),
                size: Some(job.size),
                network: Some(outbound.network.clone()),
                secrets: self.cx.keys.secrets_to_send(ledger, tenant, Some(outbound))?,
            })
        })?;
        let (replies, later) = mpsc::channel(1);
        let requests = tokio_stream::once(assembly_request::Kind::Job(disk_job))
            .chain(ReceiverStream::new(later).map(assembly_request::Kind::Inputs))
            .map(|kind| AssemblyRequest { kind: Some(kind) });
        let events = AssemblyClient::new(self.cx.link(worker)?).assemble(requests).await;
        let mut events = events.map_err(|status| unreachable(worker, status))?.into_inner();

        let mut bases = Vec::new();
        while let Some(event) = events.message().await.map_err(|it| unreachable(worker, it))? {
            match event.kind {
                Some(Kind::Line(line)) => job.log_buffer.write(line),
                Some(Kind::InputQuery(query)) => {
                    let inputs = self.pin_inputs(job, registration, query).await?;
                    bases.extend(inputs.templates.values().filter_map(|it| it.setup.clone()));
                    _ = replies.send(inputs).await;
                }
                Some(Kind::StepResult(StepResult { key, disk })) => {
                    request::file_name(&key)?;
                    let artifact =
                        Artifact::new(tenant, artifact::Kind::Step, &key, validate_disk(disk)?);
                    registration.add_output(Part::Artifact(artifact)).await?;
                }
                Some(Kind::Built(built)) => {
                    return Ok((BuiltDisk { disk: validate_disk(built.disk)?, ..built }, bases));
                }
                None => {}
            }
        }
        Err(Code::BuildFailed.because(format!("worker {} ended with no result", worker.name)))
    }

    async fn pin_inputs(
        &self,
        job: &RunningBuild,
        registration: &RegisteredUpload,
        InputQuery { templates, files, steps }: InputQuery,
    ) -> Result<Inputs> {
        let mut versions = Vec::new();
        for reference in &templates {
            versions.push(self.base_disk(job, reference).await?);
        }
        let key = |kind, name: &String| Artifact::new(&job.tenant, kind, name, Bytes::new()).key();
        let names_by_kind = [(artifact::Kind::File, &files), (artifact::Kind::Step, &steps)];
        let keys =
            names_by_kind.iter().flat_map(|(kind, names)| names.iter().map(|it| key(*kind, it)));
        let held = registration.pin_images(keys.collect(), versions.clone()).await?;

        let [files, steps] = names_by_kind.map(|(kind, names)| {
            let pinned = |name: &String| Some((name.clone(), held.get(&key(kind, name))?.clone()));
            names.iter().filter_map(pinned).collect()
        });
        let templates = templates.into_iter().zip(versions).filter_map(|(reference, version)| {
            let setup =
                self.cx.replica.read_local(|ledger| ledger.templates.get(&version))?.setup();
            Some((reference, BuiltDisk { disk: held.get(&version)?.clone(), setup }))
        });
        Ok(Inputs { templates: templates.collect(), files, steps })
    }

    /// Resolves a reference to a version's name, and builds that version's disk if it is missing.
    async fn base_disk(&self, job: &RunningBuild, reference: &str) -> Result<String> {
        let version =
            self.cx.replica.read_local(|ledger| Version::find(ledger, &job.tenant, reference))?;
        version.size(Some(job.size.into()))?;
        let flavor = Flavor::on(&job.worker, &version.name, job.size);
        let needed =
            self.cx.replica.read_local(|ledger| Preparation::needed(ledger, &flavor, &job.worker));
        if let Some(disk) = needed.filter(Preparation::makes_a_disk) {
            self.preparer.prepare(disk, None).await?;
        }
        Ok(version.name)
    }

    pub async fn read_build(&self, call: &Call, request: &ReadBuildRequest) -> Result<BuildLog> {
        let find = |ledger: &Ledger| ledger.build(&call.tenant, &request.build);
        let mut build = self.cx.replica.read(find).await??;
        let Some(from) = request.from.map(|from| from.try_into().unwrap_or(usize::MAX)) else {
            return Ok(BuildLog { build: Some(build.info), lines: Vec::new() });
        };
        let log_buffer = self.log_buffer(&BuildId::from_stored(&build.info.id));
        if let Some(log_buffer) = &log_buffer {
            let wait = Duration::from_millis(request.wait_ms.into()).min(MAX_WAIT);
            _ = timeout(wait, log_buffer.wait_for_lines(from)).await;
        }
        // Read the record before the lines, so that a finished build always comes with its whole
        // log.
        build = self.cx.replica.read_local(find)?;
        let lines = match (log_buffer, &build.log) {
            (Some(log_buffer), _) => log_buffer.lines(from),
            (None, Some(log)) => self.stored_lines(&call.tenant, log).await?.skip(from).collect(),
            (None, None) => Vec::new(),
        };
        Ok(BuildLog { build: Some(build.info), lines })
    }

    async fn store_log(
        &self,
        registration: &RegisteredUpload,
        build: &BuildId,
        log_buffer: &LogBuffer,
    ) -> Result<()> {
        let log = BuildLog { build: None, lines: log_buffer.lines(0) }.encode_to_vec();
        let upload = registration.begin()?;
        let image = upload.write_bytes(&log).await.map_err(store_error)?.to_bytes().into();
        upload.finish().await.map_err(store_error)?;
        registration.add_output(Part::Log(Log { build: build.to_string(), image })).await
    }

    async fn stored_lines(
        &self,
        tenant: &str,
        log: &[u8],
    ) -> Result<impl Iterator<Item = BuildLine> + use<>> {
        let keyring = self.cx.replica.read_local(|ledger| self.cx.keys.keyring(ledger, tenant))?;
        let image =
            self.cx.config.store.image(ImageRef::from_bytes(log).map_err(store_error)?, keyring);
        let log = BuildLog::decode(image.read_all().await.map_err(store_error)?);
        Ok(log.map_err(|error| Code::Internal.because(error.to_string()))?.lines.into_iter())
    }

    /// Cancels the builds that use a deleted secret. Unlike a sandbox, a build's VM gets its
    /// secrets only once, so they cannot be withdrawn.
    pub async fn end_builds_using(&self, tenant: &str, secret: &str) {
        let uses = |owner: &str, policy: &OutboundPolicy| {
            owner == tenant && policy.secrets.iter().any(|name| name == secret)
        };
        self.cx.replica.read_local(|ledger| {
            self.preparer.cancel(|version| {
                let template = ledger.templates.get(version).unwrap_or_default();
                template.outbound.as_ref().is_some_and(|policy| uses(template.tenant(), policy))
            });
        });
        for log_buffer in self.cancel(|job| uses(&job.tenant, &job.outbound)) {
            let why = format!("the secret {secret}, which this build uses, was deleted");
            log_buffer.write(BuildLine::new(build_line::Kind::Note, why));
            log_buffer.closed().await;
        }
    }

    /// Cancels the builds and the preparations of templates that are no longer in the ledger.
    pub fn cancel_deleted(&self) {
        self.cx.replica.read_local(|ledger| {
            self.cancel(|job| !ledger.builds.contains(job.id.as_str()));
            let is_gone = |it: &str| built_in::find(it).is_none() && !ledger.templates.contains(it);
            self.preparer.cancel(is_gone);
        });
    }

    pub fn log_buffer(&self, id: &BuildId) -> Option<LogBuffer> {
        Some(self.runs.lock().get(id)?.log_buffer.clone())
    }

    /// Cancels the matching builds, and returns their logs.
    fn cancel(&self, matches: impl Fn(&RunningBuild) -> bool) -> Vec<LogBuffer> {
        let runs = self.runs.lock();
        let matching = runs.values().filter(|job| matches(job)).inspect(|job| job.cancel.cancel());
        matching.map(|job| job.log_buffer.clone()).collect()
    }
}

impl RunningBuild {
    /// Applies the request's overrides to the image's setup.
    fn setup(&self, mut setup: Setup, bases: &[Setup]) -> Setup {
        let StartBuildRequest { start, ready, .. } = self.request.clone();
        if let Some(start) = &start {
            (setup.entrypoint, setup.cmd) = (Vec::new(), start.items.clone());
        }
        // A readiness check belongs to its start command, and is inherited with it.
        let same_start = bases.iter().find(|base| base.start_command() == setup.start_command());
        let bare = Readiness { timeout_s: limits::DEFAULT_READY_S, ..Readiness::default() };
        setup.ready = ready.or_else(|| same_start?.ready.clone()).or(start.map(|_| bare));
        setup
    }

    /// Finds an earlier version that differs only in name, so that its warm machines can be reused.
    fn identical_version(&self, ledger: &Ledger, new: &Template) -> Option<String> {
        if self.request.disk_spec.as_ref()?.no_cache {
            return None;
        }
        let earlier = ledger.builds_of(&self.tenant, &self.request.template).ok()?;
        let ready = earlier.iter().rev().filter(|build| build.info.state() == State::Ready);
        ready.map(stored::Build::version_name).find(|name| {
            ledger.warm.any(Index::Children(name))
                && ledger.templates.get(name)
                    == Some(Template { name: name.clone(), ..new.clone() })
        })
    }
}

fn source(request: &StartBuildRequest) -> Option<&Source> {
    request.disk_spec.as_ref()?.source.as_ref()
}

/// The build files that a request reads.
fn files_of(request: &StartBuildRequest) -> Vec<&str> {
    match source(request) {
        Some(Source::Archive(archive)) => vec![&archive.file],
        Some(source) => source.context().iter().map(|it| cluster::context_file(it).0).collect(),
        None => Vec::new(),
    }
}

fn check_counts(ledger: &Ledger, tenant: &str) -> Result<()> {
    let running = ledger.builds.find(Index::Building).filter(|build| build.tenant == tenant);
    let refusal = if running.count() >= MAX_CONCURRENT_BUILDS {
        format!(
            "a tenant may have {MAX_CONCURRENT_BUILDS} builds under way; wait for one, or cancel it"
        )
    } else if ledger.builds.keys_from(Index::Tenant(tenant), 0).count() >= MAX_STORED_BUILDS {
        format!("a tenant may have {MAX_STORED_BUILDS} builds on record; delete some templates")
    } else {
        return Ok(());
    };
    Err(Code::LimitExceeded.because(refusal))
}

fn validate_disk(disk: Bytes) -> Result<Bytes> {
    let images = Some(Images { disk, machine: None });
    Ok(validate::images(&Captured { images, ..Captured::default() })?.disk)
}
