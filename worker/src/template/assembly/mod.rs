//! Makes a tenant's template's disk: gathers its sources, plans its steps, and takes those whose
//! results are not at hand. Whatever a step unpacks or runs, it does in a VM.

mod sources;
mod workbench;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use coppice_image::{Action, Digest, Plan, Settings, Step};
use coppice_proto::cluster::{
    AssemblyEvent, BuiltDisk, Setup, Supply,
    assembly_event::{Kind, StepResult, Wanted},
    supply::{self, Loan, Order},
};
use coppice_storage::ImageRef;
use tonic::Streaming;

use self::{sources::Sources, workbench::Workbench};
use super::{Builds, Events, Progress};
use crate::vm::Folder;

/// The other end of the call.
pub struct Leader {
    pub events: Events<AssemblyEvent>,
    pub supplies: Streaming<Supply>,
}

impl Leader {
    fn tell(events: &Events<AssemblyEvent>, kind: Kind) {
        _ = events.send(Ok(AssemblyEvent { kind: Some(kind) }));
    }

    async fn borrow(&mut self, wanted: Wanted) -> Result<Loan> {
        Self::tell(&self.events, Kind::Wanted(wanted));
        match self.supplies.message().await? {
            Some(Supply { kind: Some(supply::Kind::Loan(loan)) }) => Ok(loan),
            _ => bail!("the scheduler left a request unanswered"),
        }
    }
}

pub async fn run(
    builds: &Builds,
    folder: Folder,
    order: Order,
    mut leader: Leader,
) -> Result<BuiltDisk> {
    let events = leader.events.clone();
    let progress = Progress::new(move |line| Leader::tell(&events, Kind::Line(line)));
    if builds.turns.would_wait(&order.tenant) {
        progress.say("waiting for other builds on this worker");
    }
    let _turn = builds.turns.take(&order.tenant).await?;

    let sources = Sources::gather(builds, &order, &mut leader, &progress).await?;
    let (sources, plan) = sources.plan(order.tenant.clone()).await?;
    plan.notes.iter().for_each(|note| progress.note(note));
    let disks = cached(&plan, &order, &mut leader).await?;
    let remaining = plan.remaining(|key| disks.contains_key(key));
    let needed: BTreeSet<_> = remaining.iter().map(|step| &step.key).collect();

    let mut workbench = Workbench::new(&builds.host, folder, &order, &sources, &progress, disks)?;
    for (index, step) in plan.steps.iter().enumerate() {
        let is_needed = needed.contains(&step.key);
        let (title, mark) = (title(step), if is_needed { "" } else { " (cached)" });
        progress.begin(format!("[{}/{}] {title}{mark}", index + 1, plan.steps.len()), step.line);
        if is_needed {
            let place = step.line.map(|line| format!("line {line} of the Dockerfile, "));
            let taken = workbench.take(step, &remaining).await;
            let disk = taken.with_context(|| format!("{}`{title}`", place.unwrap_or_default()))?;
            // A template's disk is on record already, and must be free to go with it.
            if !matches!(step.action, Action::Template(_)) {
                let result = StepResult { key: step.key.to_string(), disk: disk.to_bytes().into() };
                Leader::tell(&leader.events, Kind::Stepped(result));
            }
        }
    }
    let disk = workbench.disk(&plan.result)?.to_bytes().into();
    let Settings { env, user, workdir, entrypoint, cmd, shell, .. } = plan.settings;
    let setup = Setup { env, user, workdir, entrypoint, cmd, shell, ready: None };
    Ok(BuiltDisk { disk, setup: Some(setup) })
}

/// The results that earlier builds left, but for those on a larger disk, which cannot shrink.
async fn cached(
    plan: &Plan,
    order: &Order,
    leader: &mut Leader,
) -> Result<BTreeMap<Digest, ImageRef>> {
    let mut disks = BTreeMap::new();
    if order.blueprint.as_ref().is_some_and(|blueprint| blueprint.no_cache) {
        return Ok(disks);
    }
    let steps = plan.steps.iter().map(|step| step.key.to_string()).collect();
    for (key, disk) in leader.borrow(Wanted { steps, ..Wanted::default() }).await?.steps {
        disks.insert(key.parse()?, ImageRef::from_bytes(&disk)?);
    }
    disks.retain(|_, disk| disk.len() <= order.size.unwrap_or_default().disk_bytes());
    Ok(disks)
}

fn title(step: &Step) -> String {
    match step.action {
        Action::Empty => "an empty disk".into(),
        Action::Layer { index, .. } => format!("{}, layer {}", step.title, index + 1),
        _ => step.title.clone(),
    }
}
