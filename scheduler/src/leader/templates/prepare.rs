//! Prepares what a create from a template is missing: a built-in template's disk, and then a warm
//! machine of the right size and class.

use std::{collections::BTreeMap, sync::Arc};

use coppice_proto::{
    Code, Error, Result,
    cluster::{
        Access, BuildRequest, Captured, Setup, Size, WorkerInfo, build_event, build_line,
        builder_client::BuilderClient,
    },
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{built_in, log_buffer::LogBuffer};
use crate::{
    leader::{
        context::Context,
        uploads::{RegisteredUpload, UPLOAD_TIMEOUT},
        validate,
    },
    ledger::Ledger,
    stored::{Flavor, Template, WarmMachine, close_upload::Product, open_upload::Parent},
};

const PROGRESS_BYTES: usize = 256;
/// This is limited because no quota counts these VMs, and they keep running if their callers
/// disconnect.
const MAX_PREPARATIONS_PER_TENANT: usize = 8;

impl Flavor {
    pub fn on(worker: &WorkerInfo, template: &str, size: Size) -> Self {
        let (class, guest_version) = (worker.class.clone(), worker.guest_version.clone());
        Self { template: template.into(), class: class.unwrap_or_default(), guest_version, size }
    }
}

impl Template {
    /// A built-in template's setup comes from this release, not from the ledger.
    pub fn setup(self) -> Option<Setup> {
        self.setup.or_else(|| (built_in::find(&self.name)?.setup)())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Disk,
    Warm,
}

/// The next step toward a flavor, and the worker to take it.
#[derive(Clone)]
pub struct Preparation {
    stage: Stage,
    flavor: Flavor,
    worker: WorkerInfo,
}

impl Preparation {
    pub fn needed(ledger: &Ledger, flavor: &Flavor, worker: &WorkerInfo) -> Option<Self> {
        let stage = if !ledger.templates.contains(&flavor.template) {
            Stage::Disk
        } else if !ledger.warm.contains(&flavor.key()) {
            Stage::Warm
        } else {
            return None;
        };
        Some(Self { stage, flavor: flavor.clone(), worker: worker.clone() })
    }

    /// Preparations with the same key produce the same thing.
    pub fn key(&self) -> String {
        match self.stage {
            Stage::Disk => self.flavor.template.clone(),
            Stage::Warm => self.flavor.key(),
        }
    }

    pub fn makes_a_disk(&self) -> bool {
        self.stage == Stage::Disk
    }

    fn failed(&self, why: impl std::fmt::Display) -> Error {
        let (template, worker) = (&self.flavor.template, &self.worker.name);
        Code::BuildFailed.because(format!("cannot build template {template} on {worker}: {why}"))
    }
}

struct InFlight {
    outcome: Shared<BoxFuture<'static, Result<()>>>,
    template: String,
    progress: String,
    /// The tenant whose call began it, or `None` for a warm pool.
    tenant: Option<String>,
    cancel: CancellationToken,
}

pub struct TemplatePreparer {
    cx: Arc<Context>,
    /// The preparations under way, by key.
    in_flight: Mutex<BTreeMap<String, InFlight>>,
}

impl TemplatePreparer {
    pub fn new(cx: &Arc<Context>) -> Self {
        Self { cx: cx.clone(), in_flight: Mutex::default() }
    }

    /// Runs a preparation, or joins the one that is making the same thing.
    pub async fn prepare(self: &Arc<Self>, work: Preparation, tenant: Option<&str>) -> Result<()> {
        let outcome = {
            let (mut in_flight, key) = (self.in_flight.lock(), work.key());
            let own =
                in_flight.values().filter(|it| tenant.is_some() && it.tenant.as_deref() == tenant);
            if own.count() >= MAX_PREPARATIONS_PER_TENANT && !in_flight.contains_key(&key) {
                return Err(Code::LimitExceeded.because(format!(
                    "a tenant may have {MAX_PREPARATIONS_PER_TENANT} templates booting at new sizes at \
                     once; try again when one has"
                )));
            }
            in_flight.entry(key).or_insert_with(|| self.start(work, tenant)).outcome.clone()
        };
        outcome.await
    }

    fn start(self: &Arc<Self>, work: Preparation, tenant: Option<&str>) -> InFlight {
        let progress = match work.stage {
            Stage::Disk => "building the disk",
            Stage::Warm => "booting it for the first time at this size",
        };
        let (template, cancel) = (work.flavor.template.clone(), CancellationToken::new());
        let (preparer, token) = (self.clone(), cancel.clone());
        let outcome = self.cx.detach(async move {
            let outcome = token.run_until_cancelled(preparer.prepare_now(&work, None)).await;
            preparer.in_flight.lock().remove(&work.key());
            outcome.unwrap_or_else(|| Err(work.failed("it, or a secret that it uses, was deleted")))
        });
        let (outcome, tenant) = (outcome.boxed().shared(), tenant.map(Into::into));
        InFlight { outcome, template, progress: progress.into(), tenant, cancel }
    }

    /// Runs a preparation in the caller's task, so that dropping the future cancels it.
    pub async fn prepare_now(
        &self,
        work: &Preparation,
        log_buffer: Option<&LogBuffer>,
    ) -> Result<()> {
        let Preparation { stage, flavor, worker } = work;
        let needed =
            self.cx.replica.read_local(|ledger| Preparation::needed(ledger, flavor, worker));
        if needed.is_none_or(|needed| needed.stage != *stage) {
            return Ok(());
        }
        let parent = (*stage == Stage::Warm).then(|| Parent::Template(flavor.template.clone()));
        let upload = RegisteredUpload::open(&self.cx, "", parent).await?;
        let request = BuildRequest {
            upload: upload.id.to_string(),
            disk: (*stage == Stage::Warm).then(|| upload.parent.disk.clone()),
            ..self.cx.replica.read_local(|ledger| self.builder_request(ledger, flavor))?
        };
        let built =
            tokio::time::timeout(UPLOAD_TIMEOUT, self.call_builder(work, request, log_buffer));
        let built = built.await.map_err(|_| work.failed("it took too long"))??;
        let images = validate::images(&built).map_err(|error| work.failed(error))?;
        let class = images.machine.as_ref().and_then(|machine| machine.class.as_ref());
        let product = match stage {
            Stage::Disk => {
                let (name, disk) = (flavor.template.clone(), images.disk);
                Product::Template(Template { name, disk, ..Template::default() })
            }
            Stage::Warm if class == Some(&flavor.class) => {
                Product::Warm(WarmMachine { flavor: flavor.clone(), images, used_ms: 0 })
            }
            Stage::Warm => return Err(work.failed("it saved no machine of its own class")),
        };
        upload.close(product).await
    }

    fn builder_request(&self, ledger: &Ledger, flavor: &Flavor) -> Result<BuildRequest> {
        let template = ledger.templates.get(&flavor.template).unwrap_or_default();
        let outbound = template.outbound.as_ref();
        Ok(BuildRequest {
            template: flavor.template.clone(),
            keys: self.cx.keys.keys_to_send(ledger, template.tenant.as_deref())?,
            size: Some(flavor.size),
            access: Some(Access {
                network: outbound.map(|it| it.network.clone()),
                secrets: self.cx.keys.secrets_to_send(ledger, template.tenant(), outbound)?,
                ..Access::default()
            }),
            setup: template.setup(),
            ..BuildRequest::default()
        })
    }

    async fn call_builder(
        &self,
        work: &Preparation,
        request: BuildRequest,
        log_buffer: Option<&LogBuffer>,
    ) -> Result<Captured> {
        let worker = &work.worker;
        let events = BuilderClient::new(self.cx.link(worker)?).build_template(request).await;
        let mut events = events.map_err(|status| unreachable(worker, status))?.into_inner();
        while let Some(event) = events.message().await? {
            match event.kind {
                Some(build_event::Kind::Built(built)) => return Ok(built),
                Some(build_event::Kind::Line(line)) => {
                    if line.kind() == build_line::Kind::Step {
                        self.report(&work.key(), &line.text);
                    }
                    log_buffer.into_iter().for_each(|log_buffer| log_buffer.write(line.clone()));
                }
                None => {}
            }
        }
        Err(work.failed("it ended with no result"))
    }

    pub fn progress(&self, template: &str) -> Option<String> {
        Some(
            self.in_flight
                .lock()
                .values()
                .find(|entry| entry.template == template)?
                .progress
                .clone(),
        )
    }

    pub fn cancel(&self, matches: impl Fn(&str) -> bool) {
        let in_flight = self.in_flight.lock();
        in_flight.values().filter(|it| matches(&it.template)).for_each(|it| it.cancel.cancel());
    }

    fn report(&self, key: &str, progress: &str) {
        if let Some(entry) = self.in_flight.lock().get_mut(key) {
            entry.progress = validate::clip(progress, PROGRESS_BYTES).into();
        }
    }
}

pub fn unreachable(WorkerInfo { name, .. }: &WorkerInfo, status: Status) -> Error {
    match Error::from(status) {
        Error { code: Code::Unavailable, message } => {
            Code::WorkerUnreachable.because(format!("cannot build on worker {name}: {message}"))
        }
        refusal => refusal,
    }
}
