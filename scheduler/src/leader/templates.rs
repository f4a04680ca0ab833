//! Makes what a create from a template lacks: the template's disk, then a warm machine.

use std::{collections::BTreeMap, sync::Arc};

use coppice_mesh::Callee;
use coppice_proto::{
    Code, Error, Result,
    cluster::{
        self, BASE_TEMPLATE, BuildRequest, Captured, Hello, Size, build_event,
        builder_client::BuilderClient,
    },
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;

use super::{Leader, uploads::UPLOAD_TIME, validate};
use crate::{
    ledger::Ledger,
    stored::{Flavor, Template, WarmMachine, close_upload::Product, open_upload::Parent},
};

const PROGRESS_BYTES: usize = 256;

pub fn known(name: &str) -> Result<&'static str> {
    (name == BASE_TEMPLATE).then_some(BASE_TEMPLATE).ok_or_else(|| {
        Code::NotFound.because(format!("there is no template {name:.80}; use {BASE_TEMPLATE}"))
    })
}

impl Flavor {
    pub(super) fn on(worker: &Hello, template: &str, size: Size) -> Self {
        let (class, guest_version) = (worker.class.clone(), worker.guest_version.clone());
        Self { template: template.into(), class: class.unwrap_or_default(), guest_version, size }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Disk,
    Warm,
}

/// The next step toward a flavor, and the worker to take it.
#[derive(Clone)]
pub struct Build {
    stage: Stage,
    flavor: Flavor,
    worker: Hello,
}

impl Build {
    pub fn needed(ledger: &Ledger, flavor: &Flavor, worker: &Hello) -> Option<Self> {
        let stage = if !ledger.templates.contains(&flavor.template) {
            Stage::Disk
        } else if !ledger.warm.contains(&flavor.key()) {
            Stage::Warm
        } else {
            return None;
        };
        Some(Self { stage, flavor: flavor.clone(), worker: worker.clone() })
    }

    /// Builds with one key make the same thing.
    pub fn key(&self) -> String {
        match self.stage {
            Stage::Disk => self.flavor.template.clone(),
            Stage::Warm => self.flavor.key(),
        }
    }

    fn failed(&self, why: impl std::fmt::Display) -> Error {
        let (template, worker) = (&self.flavor.template, &self.worker.name);
        Code::BuildFailed.because(format!("cannot build template {template} on {worker}: {why}"))
    }
}

/// The builds under way, by key.
#[derive(Default)]
pub struct Builds(Mutex<BTreeMap<String, Flight>>);

struct Flight {
    outcome: Shared<BoxFuture<'static, Result<()>>>,
    progress: String,
}

impl Leader {
    pub async fn templates(&self) -> Result<Vec<cluster::Template>> {
        let built = self.replica.read(|ledger| ledger.templates.contains(BASE_TEMPLATE)).await?;
        let progress = self.builds.0.lock().values().next().map(|flight| flight.progress.clone());
        let default_size = Some(Size::DEFAULT);
        Ok(vec![cluster::Template { name: BASE_TEMPLATE.into(), built, progress, default_size }])
    }

    /// Runs a build, or joins the one that is making the same thing.
    pub(super) async fn build(self: &Arc<Self>, build: Build) -> Result<()> {
        let (leader, key) = (self.clone(), build.key());
        let take_off = || {
            let progress = match build.stage {
                Stage::Disk => "building the disk",
                Stage::Warm => "booting it for the first time at this size",
            };
            let outcome = self.detach(async move {
                let outcome = leader.run_build(&build).await;
                leader.builds.0.lock().remove(&build.key());
                outcome
            });
            Flight { outcome: outcome.boxed().shared(), progress: progress.into() }
        };
        let outcome = self.builds.0.lock().entry(key).or_insert_with(take_off).outcome.clone();
        outcome.await
    }

    async fn run_build(self: &Arc<Self>, build: &Build) -> Result<()> {
        let Build { stage, flavor, worker } = build;
        let needed = self.replica.peek(|ledger| Build::needed(ledger, flavor, worker));
        if needed.is_none_or(|needed| needed.stage != *stage) {
            return Ok(());
        }
        let parent = (*stage == Stage::Warm).then(|| Parent::Template(flavor.template.clone()));
        let upload = self.register_upload("", parent).await?;
        let request = BuildRequest {
            template: flavor.template.clone(),
            upload: upload.id.clone(),
            keys: self.replica.peek(|ledger| self.keys_to_send(ledger, None))?,
            disk: (*stage == Stage::Warm).then(|| upload.parent.disk.clone()),
            size: Some(flavor.size),
        };
        let built = tokio::time::timeout(UPLOAD_TIME, self.call_builder(build, request)).await;
        let built = built.map_err(|_| build.failed("it took too long"))??;
        let images = validate::images(&built).map_err(|error| build.failed(error))?;
        let class = images.machine.as_ref().and_then(|machine| machine.class.as_ref());
        let product = match stage {
            Stage::Disk => {
                Product::Template(Template { name: flavor.template.clone(), disk: images.disk })
            }
            Stage::Warm if class == Some(&flavor.class) => {
                Product::Warm(WarmMachine { flavor: flavor.clone(), images, used_ms: 0 })
            }
            Stage::Warm => return Err(build.failed("it saved no machine of its own class")),
        };
        upload.close(product).await
    }

    async fn call_builder(&self, build: &Build, request: BuildRequest) -> Result<Captured> {
        let Hello { name, endpoint, .. } = &build.worker;
        let link = self.config.dialer.link(endpoint, Callee::Worker(name))?;
        let events = BuilderClient::new(link).build_template(request).await;
        let events = events.map_err(|status| match Error::from(status) {
            Error { code: Code::Unavailable, message } => {
                Code::WorkerUnreachable.because(format!("cannot build on worker {name}: {message}"))
            }
            refusal => refusal,
        });
        let mut events = events?.into_inner();
        while let Some(event) = events.message().await? {
            match event.kind {
                Some(build_event::Kind::Built(built)) => return Ok(built),
                Some(build_event::Kind::Progress(progress)) => {
                    if let Some(flight) = self.builds.0.lock().get_mut(&build.key()) {
                        flight.progress = validate::clip(&progress, PROGRESS_BYTES).into();
                    }
                }
                None => {}
            }
        }
        Err(build.failed("it ended with no result"))
    }
}
