//! A build from its start to its end. It lasts no longer than its leader's term, and the steps that
//! it finished outlast it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    BuildId, Call, Code, Error, Result,
    cluster::{
        self, BuildLine, Hello, Readiness, Setup, Size, StartBuildRequest, blueprint::Source,
        build::State, build_line::Kind,
    },
    limits,
};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{Preparation, Version, files, journal::Journal, request};
use crate::{
    leader::{Leader, access, placement::Need, uploads::Registration, validate},
    ledger::{Index, Ledger, Row, Usage},
    raft::Replica,
    stored::{
        self, Command, EndBuild, Flavor, Outbound, Piece, Settings, Template, deliver::Part, piece,
    },
};

/// These two are for each tenant.
const BUILDS_AT_ONCE: usize = 8;
const BUILDS_ON_RECORD: usize = 2000;
const ERROR_BYTES: usize = 4 << 10;
/// The log is worth no longer a wait for the build's outcome.
const STORING_THE_LOG: Duration = Duration::from_secs(20);

/// The builds under way, by id.
#[derive(Default)]
pub struct Runs(Mutex<BTreeMap<String, Arc<Job>>>);

/// A build as the leader planned it.
pub(super) struct Job {
    pub id: String,
    pub tenant: String,
    pub request: StartBuildRequest,
    pub tags: Vec<String>,
    pub size: Size,
    pub outbound: Outbound,
    pub worker: Hello,
    pub journal: Journal,
    cancel: CancellationToken,
}

impl Runs {
    pub(super) fn journal(&self, id: &str) -> Option<Journal> {
        Some(self.0.lock().get(id)?.journal.clone())
    }

    /// Gives the journals of the builds that it cancelled.
    pub(super) fn cancel(&self, is_meant: impl Fn(&Job) -> bool) -> Vec<Journal> {
        let runs = self.0.lock();
        let meant = runs.values().filter(|job| is_meant(job)).inspect(|job| job.cancel.cancel());
        meant.map(|job| job.journal.clone()).collect()
    }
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

impl Leader {
    pub async fn start_build(
        self: &Arc<Self>,
        call: &Call,
        request: StartBuildRequest,
    ) -> Result<cluster::Build> {
        let planned = Mutex::new(None);
        let plan = |ledger: &Ledger| {
            let job = self.plan_build(ledger, &call.tenant, &request)?;
            let (id, template, size) = (job.id.clone(), request.template.clone(), Some(job.size));
            *planned.lock() = Some(job);
            Ok(Command::BeginBuild(cluster::Build { id, template, size, ..Default::default() }))
        };
        let id = self.at_once(call, plan).await?.build.unwrap_or_default();
        let (holding, held) = oneshot::channel();
        let build = self.replica.peek(|ledger| {
            let (build, mut runs) = (ledger.build(&call.tenant, &id)?.about, self.runs.0.lock());
            // A repeated call is answered with the first one's build.
            let is_new = build.state() == State::Building && !runs.contains_key(&id);
            if let Some(job) = planned.into_inner().filter(|job| is_new && job.id == id) {
                let job = runs.entry(id).or_insert(Arc::new(job)).clone();
                self.background(self.clone().see_through(job, holding));
            }
            Ok(build)
        });
        // From here on the caller may replace the build's files.
        _ = held.await;
        build
    }

    pub async fn cancel_build(&self, call: &Call, id: &str) -> Result<cluster::Build> {
        let find = |ledger: &Ledger| ledger.build(&call.tenant, id);
        self.replica.read(find).await??;
        for journal in self.runs.cancel(|job| job.id == id) {
            journal.closed().await;
        }
        Ok(self.replica.peek(find)?.about)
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
        let (runs, mut placer) = (self.runs.0.lock(), self.placer(ledger));
        runs.values().for_each(|other| placer.reserve(&other.worker.name, other.size));
        Ok(Job {
            id: if request.id.is_empty() { BuildId::random().into() } else { request.id.clone() },
            tenant: tenant.into(),
            outbound: access::outbound(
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
            let registration = self.register_upload(&job.tenant, None).await?;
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
                tracing::warn!(build = job.id, "its log was not stored");
            }
            outcome
        };
        let error = outcome.await.err().map(|Error { code, message }| {
            code.because(validate::clip(&message, ERROR_BYTES)).into()
        });
        // If this fails, the template is gone or the term is over.
        let end = EndBuild { build: job.id.clone(), error, tags: job.tags.clone() };
        _ = self.replica.commit(Command::EndBuild(end)).await;
        self.runs.0.lock().remove(&job.id);
        job.journal.close();
    }

    async fn make(self: &Arc<Self>, job: &Job, registration: &Registration) -> Result<()> {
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
        let twin = self.replica.peek(|ledger| job.twin(ledger, &template));
        registration.deliver(Part::Version(stored::Version { template, twin })).await?;
        match self.replica.peek(|ledger| Preparation::needed(ledger, &flavor, &job.worker)) {
            Some(boot) => self.prepare_now(&boot, Some(&job.journal)).await,
            None => {
                let same = "nothing has changed, so the last version's running machine is kept";
                job.journal.write(BuildLine::new(Kind::Note, same));
                Ok(())
            }
        }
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
