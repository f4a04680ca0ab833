//! The build coordinator. It runs each build as one streaming call to a worker, lends the worker the
//! templates, files and cached steps that it asks for, and records each step as it finishes.
//!
//! A build ends with its leader's term. Its finished steps stay in the cache, so a retry is cheap.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    BuildId, Call, Code, Error, Result,
    cluster::{
        self, BuildLine, BuildLog, BuiltDisk, Captured, Hello, Images, ReadBuildRequest, Readiness,
        Setup, Size, StartBuildRequest, Supply,
        assembly_client::AssemblyClient,
        assembly_event::{Kind, StepResult, Wanted},
        blueprint::Source,
        build::State,
        build_line,
        supply::{self, Loan, Order},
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
    journal::Journal,
    prepare::{Preparation, TemplatePreparer, unreachable},
    request,
    version::Version,
};
use crate::{
    leader::{
        context::Context,
        fleet::{Fleet, placement::Need},
        proposer::Proposer,
        uploads::Registration,
        validate,
    },
    ledger::{Index, Ledger, Row, Usage},
    raft::Replica,
    storage::store_error,
    stored::{
        self, Command, EndBuild, Flavor, Log, Outbound, Piece, Settings, Template, deliver::Part,
        piece,
    },
};

/// These two are for each tenant.
const BUILDS_AT_ONCE: usize = 8;
const BUILDS_ON_RECORD: usize = 2000;
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const ERROR_BYTES: usize = 4 << 10;
/// The log is worth no longer a wait for the build's outcome.
const STORING_THE_LOG: Duration = Duration::from_secs(20);

/// A build as the leader planned it.
struct Job {
    id: BuildId,
    tenant: String,
    request: StartBuildRequest,
    tags: Vec<String>,
    size: Size,
    outbound: Outbound,
    worker: Hello,
    journal: Journal,
    cancel: CancellationToken,
}

/// For a new leader, since the tasks that ran them ended with the last.
pub async fn abandon_builds(replica: &Replica) -> Result<()> {
    for build in replica.peek(|ledger| ledger.builds.ids(Index::Building)) {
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
    runs: Mutex<BTreeMap<BuildId, Arc<Job>>>,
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
        let id = self.proposer.at_once(call, plan).await?.build.unwrap_or_default();
        let (holding, held) = oneshot::channel();
        let build = self.cx.replica.peek(|ledger| {
            let (build, mut runs) = (ledger.build(&call.tenant, &id)?.about, self.runs.lock());
            // A repeated call is answered with the first one's build.
            let is_new = build.state() == State::Building && !runs.contains_key(id.as_str());
            if let Some(job) = planned.into_inner().filter(|job| is_new && job.id.as_str() == id) {
                let job = runs.entry(job.id.clone()).or_insert(Arc::new(job)).clone();
                self.cx.spawn(self.clone().see_through(job, holding));
            }
            Ok(build)
        });
        // From here on the caller may replace the build's files.
        _ = held.await;
        build
    }

    pub async fn cancel_build(&self, call: &Call, id: &str) -> Result<cluster::Build> {
        let find = |ledger: &Ledger| ledger.build(&call.tenant, id);
        self.cx.replica.read(find).await??;
        for journal in self.cancel(|job| job.id.as_str() == id) {
            journal.closed().await;
        }
        Ok(self.cx.replica.peek(find)?.about)
    }

    fn plan_build(
        &self,
        ledger: &Ledger,
        tenant: &str,
        request: &StartBuildRequest,
    ) -> Result<Job> {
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
        Ok(Job {
            id: if request.id.is_empty() { BuildId::random() } else { request.id.parse()? },
            tenant: tenant.into(),
            outbound: validate::outbound(
                ledger,
                tenant,
                request.network.clone().unwrap_or_default(),
            )?,
            worker: placer.place(&Need::new(size, None, &Settings::default()))?.clone(),
            cancel: CancellationToken::new(),
            request: request.clone(),
            journal: Journal::default(),
            tags,
            size,
        })
    }

    async fn see_through(self: Arc<Self>, job: Arc<Job>, holding: oneshot::Sender<()>) {
        let outcome = async {
            let registration = Registration::open(&self.cx, &job.tenant, None).await?;
            let key = |name| Piece::new(&job.tenant, piece::Kind::File, name, Bytes::new()).key();
            registration
                .borrow(files_of(&job.request).into_iter().map(key).collect(), vec![])
                .await?;
            _ = holding.send(());
            let limit = job.request.timeout_s;
            let work = timeout(Duration::from_secs(limit.into()), self.make(&job, &registration));
            let at_step = |what: &str| format!("{what} at {}", job.journal.step());
            let outcome = match job.cancel.run_until_cancelled(work).await {
                Some(Ok(outcome)) => outcome,
                Some(Err(_)) => Err(Code::BuildFailed
                    .because(at_step(&format!("its timeout_s of {limit} ran out")))),
                None => Err(Code::BuildFailed.because(at_step("it was cancelled"))),
            };
            let stored = self.store_journal(&registration, &job.id, &job.journal);
            if !matches!(timeout(STORING_THE_LOG, stored).await, Ok(Ok(()))) {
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
        job.journal.close();
    }

    async fn make(&self, job: &Job, registration: &Registration) -> Result<()> {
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
        let twin = self.cx.replica.peek(|ledger| job.twin(ledger, &template));
        registration.deliver(Part::Version(stored::Version { template, twin })).await?;
        match self.cx.replica.peek(|ledger| Preparation::needed(ledger, &flavor, &job.worker)) {
            Some(boot) => self.preparer.prepare_now(&boot, Some(&job.journal)).await,
            None => {
                let same = "nothing has changed, so the last version's running machine is kept";
                job.journal.write(BuildLine::new(build_line::Kind::Note, same));
                Ok(())
            }
        }
    }

    /// Also gives the setups of the templates that it builds on.
    async fn assemble(
        &self,
        job: &Job,
        registration: &Registration,
    ) -> Result<(BuiltDisk, Vec<Setup>)> {
        let Job { tenant, outbound, worker, .. } = job;
        let order = self.cx.replica.peek(|ledger| {
            Result::<_>::Ok(Order {
                tenant: tenant.clone(),
                upload: registration.id.to_string(),
                keys: self.cx.keys.keys_to_send(ledger, Some(tenant))?,
                blueprint: job.request.blueprint.clone(),
                size: Some(job.size),
                network: Some(outbound.network.clone()),
                secrets: self.cx.keys.secrets_to_send(ledger, tenant, Some(outbound))?,
            })
        })?;
        let (loans, later) = mpsc::channel(1);
        let supplies = tokio_stream::once(supply::Kind::Order(order))
            .chain(ReceiverStream::new(later).map(supply::Kind::Loan))
            .map(|kind| Supply { kind: Some(kind) });
        let events = AssemblyClient::new(self.cx.link(worker)?).assemble(supplies).await;
        let mut events = events.map_err(|status| unreachable(worker, status))?.into_inner();

        let mut bases = Vec::new();
        while let Some(event) = events.message().await.map_err(|it| unreachable(worker, it))? {
            match event.kind {
                Some(Kind::Line(line)) => job.journal.write(line),
                Some(Kind::Wanted(wanted)) => {
                    let loan = self.lend(job, registration, wanted).await?;
                    bases.extend(loan.templates.values().filter_map(|it| it.setup.clone()));
                    _ = loans.send(loan).await;
                }
                Some(Kind::Stepped(StepResult { key, disk })) => {
                    request::file_name(&key)?;
                    let piece = Piece::new(tenant, piece::Kind::Step, &key, sound(disk)?);
                    registration.deliver(Part::Piece(piece)).await?;
                }
                Some(Kind::Built(built)) => {
                    return Ok((BuiltDisk { disk: sound(built.disk)?, ..built }, bases));
                }
                None => {}
            }
        }
        Err(Code::BuildFailed.because(format!("worker {} ended with no result", worker.name)))
    }

    async fn lend(
        &self,
        job: &Job,
        registration: &Registration,
        Wanted { templates, files, steps }: Wanted,
    ) -> Result<Loan> {
        let mut versions = Vec::new();
        for reference in &templates {
            versions.push(self.base_disk(job, reference).await?);
        }
        let key = |kind, name: &String| Piece::new(&job.tenant, kind, name, Bytes::new()).key();
        let wanted = [(piece::Kind::File, &files), (piece::Kind::Step, &steps)];
        let keys = wanted.iter().flat_map(|(kind, names)| names.iter().map(|it| key(*kind, it)));
        let held = registration.borrow(keys.collect(), versions.clone()).await?;

        let [files, steps] = wanted.map(|(kind, names)| {
            let lent = |name: &String| Some((name.clone(), held.get(&key(kind, name))?.clone()));
            names.iter().filter_map(lent).collect()
        });
        let templates = templates.into_iter().zip(versions).filter_map(|(reference, version)| {
            let setup = self.cx.replica.peek(|ledger| ledger.templates.get(&version))?.setup();
            Some((reference, BuiltDisk { disk: held.get(&version)?.clone(), setup }))
        });
        Ok(Loan { templates: templates.collect(), files, steps })
    }

    /// The version that a reference stands for, once its disk is in the store.
    async fn base_disk(&self, job: &Job, reference: &str) -> Result<String> {
        let version =
            self.cx.replica.peek(|ledger| Version::find(ledger, &job.tenant, reference))?;
        version.size(Some(job.size.into()))?;
        let flavor = Flavor::on(&job.worker, &version.name, job.size);
        let needed =
            self.cx.replica.peek(|ledger| Preparation::needed(ledger, &flavor, &job.worker));
        if let Some(disk) = needed.filter(Preparation::makes_a_disk) {
            self.preparer.prepare(disk, None).await?;
        }
        Ok(version.name)
    }

    pub async fn read_build(&self, call: &Call, request: &ReadBuildRequest) -> Result<BuildLog> {
        let find = |ledger: &Ledger| ledger.build(&call.tenant, &request.build);
        let mut build = self.cx.replica.read(find).await??;
        let Some(from) = request.from.map(|from| from.try_into().unwrap_or(usize::MAX)) else {
            return Ok(BuildLog { build: Some(build.about), lines: Vec::new() });
        };
        let journal = self.journal(&request.build);
        if let Some(journal) = &journal {
            let wait = Duration::from_millis(request.wait_ms.into()).min(LONGEST_WAIT);
            _ = timeout(wait, journal.has_news(from)).await;
        }
        // The record before the lines, so that one that has ended comes with them all.
        build = self.cx.replica.peek(find)?;
        let lines = match (journal, &build.log) {
            (Some(journal), _) => journal.lines(from),
            (None, Some(log)) => self.stored_lines(&call.tenant, log).await?.skip(from).collect(),
            (None, None) => Vec::new(),
        };
        Ok(BuildLog { build: Some(build.about), lines })
    }

    async fn store_journal(
        &self,
        registration: &Registration,
        build: &BuildId,
        journal: &Journal,
    ) -> Result<()> {
        let log = BuildLog { build: None, lines: journal.lines(0) }.encode_to_vec();
        let upload = registration.begin()?;
        let image = upload.write_bytes(&log).await.map_err(store_error)?.to_bytes().into();
        upload.finish().await.map_err(store_error)?;
        registration.deliver(Part::Log(Log { build: build.to_string(), image })).await
    }

    async fn stored_lines(
        &self,
        tenant: &str,
        log: &[u8],
    ) -> Result<impl Iterator<Item = BuildLine> + use<>> {
        let keyring = self.cx.replica.peek(|ledger| self.cx.keys.keyring(ledger, tenant))?;
        let image =
            self.cx.config.store.image(ImageRef::from_bytes(log).map_err(store_error)?, keyring);
        let log = BuildLog::decode(image.read_all().await.map_err(store_error)?);
        Ok(log.map_err(|error| Code::Internal.because(error.to_string()))?.lines.into_iter())
    }

    /// A build's VM, unlike a sandbox, is given its secrets only once.
    pub async fn end_builds_using(&self, tenant: &str, secret: &str) {
        let uses = |owner: &str, policy: &Outbound| {
            owner == tenant && policy.secrets.iter().any(|name| name == secret)
        };
        self.cx.replica.peek(|ledger| {
            self.preparer.cancel(|version| {
                let template = ledger.templates.get(version).unwrap_or_default();
                template.outbound.as_ref().is_some_and(|policy| uses(template.tenant(), policy))
            });
        });
        for journal in self.cancel(|job| uses(&job.tenant, &job.outbound)) {
            let why = format!("the secret {secret}, which this build uses, was deleted");
            journal.write(BuildLine::new(build_line::Kind::Note, why));
            journal.closed().await;
        }
    }

    /// Cancels the builds and the preparations of templates that are no longer in the ledger.
    pub fn cancel_deleted(&self) {
        self.cx.replica.peek(|ledger| {
            self.cancel(|job| !ledger.builds.contains(job.id.as_str()));
            let is_gone = |it: &str| built_in::find(it).is_none() && !ledger.templates.contains(it);
            self.preparer.cancel(is_gone);
        });
    }

    pub fn journal(&self, id: &str) -> Option<Journal> {
        Some(self.runs.lock().get(id)?.journal.clone())
    }

    /// Gives the journals of the builds that it cancelled.
    fn cancel(&self, is_meant: impl Fn(&Job) -> bool) -> Vec<Journal> {
        let runs = self.runs.lock();
        let meant = runs.values().filter(|job| is_meant(job)).inspect(|job| job.cancel.cancel());
        meant.map(|job| job.journal.clone()).collect()
    }
}

impl Job {
    /// What the image says, with what the request says over it.
    fn setup(&self, mut setup: Setup, bases: &[Setup]) -> Setup {
        let StartBuildRequest { start, ready, .. } = self.request.clone();
        if let Some(start) = &start {
            (setup.entrypoint, setup.cmd) = (Vec::new(), start.items.clone());
        }
        // A check belongs to its start command, and is inherited with it.
        let same_start = bases.iter().find(|base| base.start_command() == setup.start_command());
        let bare = Readiness { timeout_s: limits::DEFAULT_READY_S, ..Readiness::default() };
        setup.ready = ready.or_else(|| same_start?.ready.clone()).or(start.map(|_| bare));
        setup
    }

    /// An earlier version that differs in nothing but its name, and whose machines therefore serve.
    fn twin(&self, ledger: &Ledger, new: &Template) -> Option<String> {
        if self.request.blueprint.as_ref()?.no_cache {
            return None;
        }
        let earlier = ledger.builds_of(&self.tenant, &self.request.template).ok()?;
        let ready = earlier.iter().rev().filter(|build| build.about.state() == State::Ready);
        ready.map(stored::Build::version_name).find(|name| {
            ledger.warm.any(Index::Children(name))
                && ledger.templates.get(name)
                    == Some(Template { name: name.clone(), ..new.clone() })
        })
    }
}

fn source(request: &StartBuildRequest) -> Option<&Source> {
    request.blueprint.as_ref()?.source.as_ref()
}

/// The build files that it reads.
fn files_of(request: &StartBuildRequest) -> Vec<&str> {
    match source(request) {
        Some(Source::Archive(archive)) => vec![&archive.file],
        Some(Source::Dockerfile(file)) => {
            file.context.iter().map(|entry| cluster::context_file(entry).0).collect()
        }
        Some(Source::Image(_) | Source::Template(_)) | None => Vec::new(),
    }
}

fn check_counts(ledger: &Ledger, tenant: &str) -> Result<()> {
    let running = ledger.builds.find(Index::Building).filter(|build| build.tenant == tenant);
    let refusal = if running.count() >= BUILDS_AT_ONCE {
        format!("a tenant may have {BUILDS_AT_ONCE} builds under way; wait for one, or cancel it")
    } else if ledger.builds.keys_from(Index::Tenant(tenant), 0).count() >= BUILDS_ON_RECORD {
        format!("a tenant may have {BUILDS_ON_RECORD} builds on record; delete some templates")
    } else {
        return Ok(());
    };
    Err(Code::LimitExceeded.because(refusal))
}

fn sound(disk: Bytes) -> Result<Bytes> {
    let images = Some(Images { disk, machine: None });
    Ok(validate::images(&Captured { images, ..Captured::default() })?.disk)
}
