//! Boots a template's disk, starts what the template starts, and saves the running machine.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use coppice_proto::{
    agent::{Argv, Defaults, RunRequest, START_COMMAND, run_request::Program},
    cluster::{BuildRequest, Captured, Images, Readiness, Setup, template_name},
};
use tokio::time::{sleep, timeout};

use super::{
    Progress,
    progress::{Transcript, failure},
};
use crate::{
    host::Host,
    vm::{
        ANSWER_LIMIT, Agent, Folder, Identity, Vm,
        snapshot::{Keys, Snapshot},
    },
};

/// Brings what nearly every sandbox runs into the guest's page cache, which all of them share.
const WARM_UP: &str = "cat /dev/null; ls / >/dev/null; python3 -c pass";
/// What the pages fetched ahead at a create are chosen for.
const FIRST_COMMAND: &str = "ls / >/dev/null";
/// What a start command gets if nothing says when it is ready.
const SETTLING: Duration = Duration::from_secs(2);
const BETWEEN_CHECKS: Duration = Duration::from_millis(250);

pub async fn build(
    host: &Arc<Host>,
    folder: Folder,
    request: BuildRequest,
    progress: &Progress,
) -> Result<Captured> {
    let keys = Keys::decode(&request.keys)?;
    let upload = || keys.upload(&host.store, &request.upload);
    let size = request.size.context("the request names no size")?;
    let uplink = super::uplink(host, &folder, request.access.clone().unwrap_or_default());
    let id = Identity { folder, hostname: template_name(&request.template).into(), size };

    host.cache.boot_files(&|step| progress.say(step)).await?;
    progress.say(format!("booting with {} vCPU and {} MiB", size.vcpus, size.memory_mib));
    let cold = Images { disk: request.disk.clone().unwrap_or_default(), machine: None };
    let cold = Snapshot::decode(&cold, size)?;
    let mut vm = Vm::start(host, id.clone(), &cold, &keys, Some(&uplink)).await?;
    vm.vitals().within(ANSWER_LIMIT * 4, vm.agent().exercise(WARM_UP)).await?;
    if let Some(setup) = &request.setup {
        vm.vitals().while_alive(set_up(vm.agent(), setup, progress)).await?;
    }
    progress.say("storing the booted machine");
    let mut built = vm.freeze().await?.upload(&cold, upload()?).await?;
    id.folder.remove(host).await?;

    // This proves the snapshot, and shows which pages a create needs first.
    progress.say("trying a restore");
    let mut warm = Snapshot::decode(&built.images.unwrap_or_default(), size)?;
    let mut vm = Vm::start(host, id, &warm, &keys, None).await?;
    vm.vitals().within(ANSWER_LIMIT * 4, vm.agent().exercise(FIRST_COMMAND)).await?;
    if let Some((machine, pages)) = warm.machine.as_mut().zip(vm.take_working_set().await) {
        let upload = upload()?;
        machine.working_set = Some(upload.write_bytes(&pages).await?);
        upload.finish().await?;
    }
    built.images = Some(warm.encode());
    Ok(built)
}

async fn set_up(agent: &Agent, setup: &Setup, progress: &Progress) -> Result<()> {
    let Setup { env, user, workdir, ready, .. } = setup.clone();
    let start = setup.start_command();
    agent.adopt(Defaults { env, user, workdir, start: start.clone() }).await?;
    if !start.is_empty() {
        progress.say(format!("starting {:.200}", start.join(" ")));
    }
    let check = ready.as_ref().filter(|it| it.port.is_some() || !it.command.is_empty());
    let (mut transcript, mut lack) = (Transcript::new(progress), String::new());
    let running = async {
        if !start.is_empty() {
            agent.launch().await?;
            let exit = agent.follow(START_COMMAND, |event| transcript.take(event)).await?;
            if let Some(how) = failure(exit) {
                return Ok(Some(format!("the start command {how}")));
            }
        }
        // One that ends well may have left a daemon to get ready.
        anyhow::Ok(None)
    };
    let trouble = match check {
        None => timeout(SETTLING, running).await.unwrap_or(Ok(None)),
        Some(check) => {
            let limit = Duration::from_secs(check.timeout_s.into());
            tokio::select! {
                biased;
                ended @ (Ok(Some(_)) | Err(_)) = running => ended,
                waited = timeout(limit, until_ready(agent, check, &mut lack)) => {
                    let late = format!("it was not ready within {} s", check.timeout_s);
                    Ok(waited.err().map(|_| late))
                }
            }
        }
    };
    let trouble = trouble.unwrap_or_else(|error| Some(format!("the start command: {error:#}")));
    match trouble {
        None => {}
        // Many images name a command that only prints its usage.
        Some(trouble) if ready.is_none() => {
            progress.note(format!("{trouble}; going on without it"))
        }
        Some(trouble) if lack.is_empty() => return Err(transcript.explain(&trouble)),
        Some(trouble) => return Err(transcript.explain(&format!("{trouble} ({lack})"))),
    }
    Ok(())
}

/// Keeps in `lack` why the last check failed.
async fn until_ready(agent: &Agent, check: &Readiness, lack: &mut String) {
    while let Err(error) = is_ready(agent, check).await {
        *lack = format!("{error:#}");
        sleep(BETWEEN_CHECKS).await;
    }
}

async fn is_ready(agent: &Agent, Readiness { command, port, .. }: &Readiness) -> Result<()> {
    if let Some(port) = *port {
        agent.knock(port).await?;
    }
    if command.is_empty() {
        return Ok(());
    }
    let program = Some(Program::Argv(Argv { items: command.clone() }));
    let request = RunRequest { program, transient: true, ..RunRequest::default() };
    let unseen = Progress::unseen();
    let mut transcript = Transcript::new(&unseen);
    match failure(agent.execute(request, |event| transcript.take(event)).await?) {
        Some(how) => Err(transcript.explain(&format!("its check {how}"))),
        None => Ok(()),
    }
}
