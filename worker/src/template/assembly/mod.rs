//! Builds the disk of a tenant's template: gathers its sources, plans its steps, and runs those
//! that are not cached. Whatever a step unpacks or runs, it does in a VM.

mod downloads;
mod manifests;
mod mounts;
mod sources;
mod step_runner;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use coppice_image::{Action, Digest, ONBUILD_NEEDS_CONTEXT, Plan, Settings, Step};
use coppice_proto::cluster::{
    AssemblyEvent, AssemblyRequest, BuiltDisk, Setup,
    assembly_event::{InputQuery, Kind, StepResult},
    assembly_request::{self, DiskJob, Inputs},
};
use coppice_storage::ImageRef;
use tonic::Streaming;

use self::{downloads::Downloader, mounts::Secrets, sources::Sources, step_runner::StepRunner};
use super::{Builds, Events, Progress};
use crate::vm::VmDir;

/// How often a base's `ONBUILD` instructions may name further images, whose own may name more.
const LOOKUP_ROUNDS: usize = 4;

/// The two directions of the leader's `Assemble` call.
pub struct LeaderStream {
    pub events: Events<AssemblyEvent>,
    pub requests: Streaming<AssemblyRequest>,
}

impl LeaderStream {
    fn send(events: &Events<AssemblyEvent>, kind: Kind) {
        _ = events.send(Ok(AssemblyEvent { kind: Some(kind) }));
    }

    async fn request(&mut self, query: InputQuery) -> Result<Inputs> {
        Self::send(&self.events, Kind::InputQuery(query));
        match self.requests.message().await? {
            Some(AssemblyRequest { kind: Some(assembly_request::Kind::Inputs(inputs)) }) => {
                Ok(inputs)
            }
            _ => bail!("the scheduler left a request unanswered"),
        }
    }
}

pub async fn run(
    builds: &Builds,
    dir: VmDir,
    job: DiskJob,
    mut leader: LeaderStream,
) -> Result<BuiltDisk> {
    let events = leader.events.clone();
    let secrets = Secrets::of(&job);
    let progress = Progress::new(move |line| LeaderStream::send(&events, Kind::Line(line)));
    if builds.limiter.would_wait(&job.tenant) {
        progress.step("waiting for other builds on this worker");
    }
    let _permit = builds.limiter.acquire(&job.tenant).await?;
    let progress = progress.with_mask(secrets.mask()?);

    let sources = gather(builds, &job, &mut leader, &progress).await?;
    let mut downloader = Downloader::new(&builds.host, dir.clone(), &job, &progress)?;
    let (sources, plan) = plan(sources, &job, &mut downloader, &mut leader).await?;
    plan.notes.iter().for_each(|note| progress.note(note));
    let disks = cached(&plan, &job, &mut leader).await?;
    let remaining = plan.remaining(|key| disks.contains_key(key));
    secrets.check(&remaining)?;
    for step in &remaining {
        downloader.fetch_for(step, &mut leader).await?;
    }
    let needed: BTreeSet<_> = remaining.iter().map(|step| &step.key).collect();

    let fetched = downloader.into_fetched();
    let mut runner = StepRunner::new(&builds.host, dir, &job, &sources, &progress, disks, fetched)?;
    for (index, step) in plan.steps.iter().enumerate() {
        let is_needed = needed.contains(&step.key);
        let (title, mark) = (title(step), if is_needed { "" } else { " (cached)" });
        progress
            .step_at(format!("[{}/{}] {title}{mark}", index + 1, plan.steps.len()), step.location);
        if is_needed {
            let disk = runner.run_step(step, &remaining).await.with_context(|| describe(step))?;
            // A base template's disk is not cached as a step. It is on record already, and must be
            // collectable when that template is deleted.
            if !matches!(step.action, Action::Template(_)) {
                let result = StepResult { key: step.key.to_string(), disk: disk.to_bytes().into() };
                LeaderStream::send(&leader.events, Kind::StepResult(result));
            }
        }
    }
    let disk = runner.disk(&plan.result)?.to_bytes().into();
    let Settings { env, user, workdir, entrypoint, cmd, shell, on_build } = plan.settings;
    let setup = Setup { env, user, workdir, entrypoint, cmd, shell, on_build, ready: None };
    Ok(BuiltDisk { disk, setup: Some(setup) })
}

/// Looks up the build's sources, and again if their `ONBUILD` instructions name others.
async fn gather(
    builds: &Builds,
    job: &DiskJob,
    leader: &mut LeaderStream,
    progress: &Progress,
) -> Result<Sources> {
    let origin = job.disk_spec.as_ref().and_then(|disk_spec| disk_spec.source.as_ref());
    let has_context = origin.is_some_and(|origin| !origin.context().is_empty());
    let mut known = BTreeMap::new();
    for _ in 0..LOOKUP_ROUNDS {
        let mut sources = Sources::gather(builds, job, leader, progress, &known).await?;
        let may_go_on = has_context || sources.recipe.reads_the_context();
        sources.recipe.add_triggers(&sources.bases)?;
        if sources.recipe.reads_the_context() && !may_go_on {
            bail!(ONBUILD_NEEDS_CONTEXT);
        } else if sources.recipe.sources().all(|source| sources.bases.contains_key(source)) {
            return Ok(sources);
        }
        known.append(&mut sources.bases);
    }
    bail!("the bases' ONBUILD instructions name other images more than {LOOKUP_ROUNDS} deep")
}

/// Plans the build. A download with no checksum is fetched first, since a key depends on it.
async fn plan(
    sources: Sources,
    job: &DiskJob,
    downloader: &mut Downloader<'_>,
    leader: &mut LeaderStream,
) -> Result<(Sources, Plan)> {
    let (mut sources, plan) = sources.plan(job.tenant.clone()).await?;
    for step in &plan.steps {
        if step.download().is_some_and(|download| download.checksum.is_none()) {
            downloader.fetch_for(step, leader).await?;
        }
    }
    if downloader.fetched.is_empty() {
        return Ok((sources, plan));
    }
    for (download, fetched) in &downloader.fetched {
        sources.recipe.set_version(download.clone(), fetched.version.clone());
    }
    sources.plan(job.tenant.clone()).await
}

/// Fetches the cached results of steps. Those on a larger disk are left out, since a disk cannot
/// shrink.
async fn cached(
    plan: &Plan,
    job: &DiskJob,
    leader: &mut LeaderStream,
) -> Result<BTreeMap<Digest, ImageRef>> {
    let mut disks = BTreeMap::new();
    if job.disk_spec.as_ref().is_some_and(|disk_spec| disk_spec.no_cache) {
        return Ok(disks);
    }
    let steps = plan.steps.iter().map(|step| step.key.to_string()).collect();
    for (key, disk) in leader.request(InputQuery { steps, ..InputQuery::default() }).await?.steps {
        disks.insert(key.parse()?, ImageRef::from_bytes(&disk)?);
    }
    disks.retain(|_, disk| disk.len() <= job.size.unwrap_or_default().disk_bytes());
    Ok(disks)
}

/// Names a step in an error.
fn describe(step: &Step) -> String {
    let place = step.location.map(|location| format!("{location}, "));
    format!("{}`{}`", place.unwrap_or_default(), title(step))
}

fn title(step: &Step) -> String {
    match step.action {
        Action::Empty => "an empty disk".into(),
        Action::RemoveCaches => "removing the cache mounts".into(),
        Action::Layer { index, .. } => format!("{}, layer {}", step.title, index + 1),
        _ => step.title.clone(),
    }
}
