//! Fetches the URLs and git repositories of `ADD`.
//!
//! curl and git run in a VM of the `base` template, under the build's network policy. So a download
//! can reach just what a step could, it gets the policy's credentials, and the image needs neither
//! program.

use std::{collections::BTreeMap, io, sync::Arc};

use anyhow::{Context as _, Result};
use coppice_image::{Budget, Checkout, Context, Download, DownloadKind, Step};
use coppice_proto::{
    agent::{Argv, CopyOutRequest, RunRequest, event, run_request::Program},
    cluster::{Access, BASE_TEMPLATE, assembly_event::InputQuery, assembly_request::DiskJob},
};
use coppice_storage::ImageRef;
use futures::TryStreamExt;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{LeaderStream, describe, sources, step_runner::note_refusals};
use crate::{
    host::Host,
    template::{
        self,
        progress::{CommandOutput, Progress, failure},
    },
    vm::{
        Identity, Vm, VmDir,
        snapshot::{Keys, Snapshot},
    },
};

/// Where the scripts leave what they fetch.
const RESULT: &str = "/download";
/// The scripts print two ids at most.
const PRINTED_BYTES: usize = 256;

pub struct Fetched {
    pub files: Arc<Context>,
    /// It changes whenever the files do.
    pub version: String,
}

pub struct Downloader<'a> {
    host: &'a Arc<Host>,
    dir: VmDir,
    job: &'a DiskJob,
    progress: &'a Progress,
    /// All of a build's downloads share it.
    budget: Budget,
    /// It runs until the first step takes its directory, or the build ends.
    vm: Option<Vm>,
    pub fetched: BTreeMap<Download, Fetched>,
}

impl<'a> Downloader<'a> {
    pub fn new(
        host: &'a Arc<Host>,
        dir: VmDir,
        job: &'a DiskJob,
        progress: &'a Progress,
    ) -> Result<Self> {
        let budget = sources::budget(host, job)?;
        Ok(Self { host, dir, job, progress, budget, vm: None, fetched: BTreeMap::new() })
    }

    /// Fetches the step's download, if it has one that was not fetched yet.
    pub async fn fetch_for(&mut self, step: &Step, leader: &mut LeaderStream) -> Result<()> {
        let Some(download) = step.download().filter(|it| !self.fetched.contains_key(*it)) else {
            return Ok(());
        };
        self.progress.step_at(format!("fetching for {}", step.title), step.location);
        let vm = match self.vm.take() {
            Some(vm) => vm,
            None => self.boot(leader).await.with_context(|| describe(step))?,
        };
        let fetched = vm.liveness().while_alive(self.fetch(&vm, download)).await;
        self.fetched.insert(download.clone(), fetched.with_context(|| describe(step))?);
        self.vm = Some(vm);
        Ok(())
    }

    pub fn into_fetched(self) -> BTreeMap<Download, Fetched> {
        self.fetched
    }

    async fn boot(&self, leader: &mut LeaderStream) -> Result<Vm> {
        let query = InputQuery { templates: vec![BASE_TEMPLATE.into()], ..InputQuery::default() };
        let inputs = leader.request(query).await?;
        let base = inputs.templates.get(BASE_TEMPLATE).context("there is no `base` template")?;
        let size = self.job.size.context("the job names no size")?;
        let disk = ImageRef::from_bytes(&base.disk)?.grown(size.disk_bytes());

        let DiskJob { network, secrets, .. } = self.job.clone();
        let access = Access { network, secrets, revision: 0 };
        let egress = template::egress_attachment(self.host, &self.dir, access);
        let id = Identity { dir: self.dir.clone(), hostname: "build".into(), size };
        let (keys, progress) = (Keys::decode(&self.job.keys)?, self.progress);
        self.host.cache.boot_files(&|step| progress.step(step)).await?;
        Vm::start(self.host, id, &Snapshot { disk, machine: None }, &keys, Some(&egress)).await
    }

    async fn fetch(&self, vm: &Vm, download: &Download) -> Result<Fetched> {
        let (mut output, mut printed) = (CommandOutput::new(self.progress), Vec::<u8>::new());
        let watch = |event: event::Kind| match event {
            event::Kind::Stdout(bytes) => {
                printed.extend_from_slice(&bytes);
                printed.truncate(PRINTED_BYTES);
                None
            }
            event => output.push(event),
        };
        let exit = vm.agent().execute(command(download), watch).await?;
        if let Some(how) = failure(exit) {
            note_refusals(self.host, &self.dir, self.progress).await;
            return Err(output.explain(&format!("the download {how}")));
        }

        let request =
            CopyOutRequest { path: RESULT.into(), user: "root".into(), ..Default::default() };
        let pieces = vm.agent().copy_out(request).await?;
        let tar =
            SyncIoBridge::new(StreamReader::new(pieces.map_err(io::Error::other::<anyhow::Error>)));
        let (download, scratch, budget) =
            (download.clone(), self.host.data_dir.clone(), self.budget.clone());
        let read = move || {
            let files = Context::read_download(tar, &scratch, &budget)?;
            let version = download.verify(&files, &String::from_utf8_lossy(&printed))?;
            anyhow::Ok(Fetched { files: Arc::new(files), version })
        };
        spawn_blocking(read).await?
    }
}

/// All that comes from the Dockerfile is passed in variables, so the shell never parses it.
fn command(download: &Download) -> RunRequest {
    let (script, variables) = match download.kind.clone() {
        DownloadKind::File { name, .. } => (include_str!("download_file.sh"), vec![("NAME", name)]),
        DownloadKind::Git(Checkout { reference, subdir, keeps_git_dir, has_submodules }) => {
            let variables = vec![
                ("REFERENCE", reference),
                ("SUBDIR", subdir),
                ("KEEPS_GIT_DIR", keeps_git_dir.to_string()),
                ("HAS_SUBMODULES", has_submodules.to_string()),
            ];
            (include_str!("download_git.sh"), variables)
        }
    };
    let variables = variables.into_iter().chain([("URL", download.url.clone())]);
    let items = vec!["/bin/sh".into(), "-c".into(), script.into()];
    RunRequest {
        program: Some(Program::Argv(Argv { items })),
        env: variables.map(|(name, value)| (name.to_owned(), value)).collect(),
        user: "root".into(),
        cwd: "/".into(),
        ..RunRequest::default()
    }
}
