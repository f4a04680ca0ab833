//! Boots a template's disk, starts what the template starts, and saves the running machine.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use coppice_proto::{
    UploadId,
    agent::{Argv, Defaults, RunRequest, START_COMMAND, run_request::Program},
    cluster::{BuildRequest, Captured, Images, Readiness, Setup, template_name},
};
use tokio::time::{sleep, timeout};

use super::{
    Progress,
    progress::{CommandOutput, failure},
};
use crate::{
    host::Host,
    vm::{
        Agent, Identity, RESPONSE_TIMEOUT, Vm, VmDir,
        snapshot::{Keys, Snapshot},
    },
};

/// This loads what nearly every sandbox runs into the guest's page cache, which all sandboxes of
/// the template share.
const WARM_UP: &str = "cat /dev/null; ls / >/dev/null; python3 -c pass";
/// The pages that this command touches are prefetched at each create.
const FIRST_COMMAND: &str = "ls / >/dev/null";
/// How long a start command runs before the snapshot, if the template has no readiness check.
const START_GRACE_PERIOD: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub async fn build(
    host: &Arc<Host>,
    dir: VmDir,
    request: BuildRequest,
    progress: &Progress,
) -> Result<Captured> {
    let keys = Keys::decode(&request.keys)?;
    let upload_id: UploadId = request.upload.parse()?;
    let upload = || keys.upload(&host.store, &upload_id);
    let size = request.size.context("the request names no size")?;
    let egress = super::egress_attachment(host, &dir, request.access.clone().unwrap_or_default());
    let id = Identity { dir, hostname: template_name(&request.template).into(), size };

    host.cache.boot_files(&|step| progress.step(step)).await?;
    progress.step(format!("booting with {} vCPU and {} MiB", size.vcpus, size.memory_mib));
    let cold = Images { disk: request.disk.clone().unwrap_or_default(), machine: None };
    let cold = Snapshot::decode(&cold, size)?;
    let mut vm = Vm::start(host, id.clone(), &cold, &keys, Some(&egress)).await?;
    vm.liveness().with_timeout(RESPONSE_TIMEOUT * 4, vm.agent().run_warm_up(WARM_UP)).await?;
    if let Some(setup) = &request.setup {
        vm.liveness().while_alive(set_up(vm.agent(), setup, progress)).await?;
    }
    progress.step("storing the booted machine");
    vm.liveness().with_timeout(RESPONSE_TIMEOUT * 4, vm.agent().prepare_template()).await?;
    let mut built = vm.capture().await?.upload(&cold, upload()?).await?;
    id.dir.remove(host).await?;

    // A trial restore tests the snapshot, and shows which pages a create needs first.
    progress.step("trying a restore");
    let mut warm = Snapshot::decode(&built.images.unwrap_or_default(), size)?;
    let mut vm = Vm::start(host, id, &warm, &keys, None).await?;
    vm.liveness().with_timeout(RESPONSE_TIMEOUT * 4, vm.agent().run_warm_up(FIRST_COMMAND)).await?;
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
    agent.set_defaults(Defaults { env, user, workdir, start: start.clone() }).await?;
    if !start.is_empty() {
        progress.step(format!("starting {:.200}", start.join(" ")));
    }
    let check = ready.as_ref().filter(|it| it.port.is_some() || !it.command.is_empty());
    let (mut output, mut last_failure) = (CommandOutput::new(progress), String::new());
    let running = async {
        if !start.is_empty() {
            agent.run_start_command().await?;
            let exit = agent.follow(START_COMMAND, |event| output.push(event)).await?;
            if let Some(how) = failure(exit) {
                return Ok(Some(format!("the start command {how}")));
            }
        }
        // A start command that exits with 0 may have left a daemon that is still starting.
        anyhow::Ok(None)
    };
    let problem = match check {
        None => timeout(START_GRACE_PERIOD, running).await.unwrap_or(Ok(None)),
        Some(check) => {
            let limit = Duration::from_secs(check.timeout_s.into());
            tokio::select! {
                biased;
                ended @ (Ok(Some(_)) | Err(_)) = running => ended,
                waited = timeout(limit, until_ready(agent, check, &mut last_failure)) => {
                    let late = format!("it was not ready within {} s", check.timeout_s);
                    Ok(waited.err().map(|_| late))
                }
            }
        }
    };
    let problem = problem.unwrap_or_else(|error| Some(format!("the start command: {error:#}")));
    match problem {
        None => {}
        // Many images name a command that only prints its usage.
        Some(problem) if ready.is_none() => {
            progress.note(format!("{problem}; going on without it"))
        }
        Some(problem) if last_failure.is_empty() => return Err(output.explain(&problem)),
        Some(problem) => return Err(output.explain(&format!("{problem} ({last_failure})"))),
    }
    Ok(())
}

/// Repeats the check until it passes. `last_failure` holds the latest error.
async fn until_ready(agent: &Agent, check: &Readiness, last_failure: &mut String) {
    while let Err(error) = is_ready(agent, check).await {
        *last_failure = format!("{error:#}");
        sleep(CHECK_INTERVAL).await;
    }
}

async fn is_ready(agent: &Agent, Readiness { command, port, .. }: &Readiness) -> Result<()> {
    if let Some(port) = *port {
        agent.probe_port(port).await?;
    }
    if command.is_empty() {
        return Ok(());
    }
    let program = Some(Program::Argv(Argv { items: command.clone() }));
    let request = RunRequest { program, transient: true, ..RunRequest::default() };
    let silent = Progress::silent();
    let mut output = CommandOutput::new(&silent);
    match failure(agent.execute(request, |event| output.push(event)).await?) {
        Some(how) => Err(output.explain(&format!("its check {how}"))),
        None => Ok(()),
    }
}
