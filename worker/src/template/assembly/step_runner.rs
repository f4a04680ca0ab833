//! Runs a build's steps, in one VM at a time. A step that continues from the previous one reuses
//! its VM.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Seek},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use coppice_image::{
    Action, Budget, Digest, Download, Files, Filter, Placement, Program, Run, Step, stream,
};
use coppice_proto::{
    agent::{Argv, CopyOutRequest, RunRequest, UnmountRequest, run_request, upload::Target},
    cluster::{Access, NetworkOutcome, assembly_request::DiskJob},
};
use coppice_storage::{ImageRef, Upload};
use futures::TryStreamExt;
use tokio::{io::AsyncWriteExt, process::Command};

use super::{
    downloads::Fetched,
    mounts::Secrets,
    sources::{self, Sources},
};
use crate::{
    host::Host,
    sys::{oom, programs},
    template::{
        self,
        progress::{CommandOutput, Progress, failure},
    },
    vm::{
        Destination, Identity, Vm, VmDir,
        snapshot::{self, Keys, Snapshot},
    },
};

/// The script is written to a tmpfs, so that it does not end up in the template.
const SCRIPT: &str = "/dev/shm/.coppice-step";
const SHOWN_REFUSALS: usize = 8;

pub struct StepRunner<'a> {
    host: &'a Arc<Host>,
    id: Identity,
    job: &'a DiskJob,
    keys: Keys,
    sources: &'a Sources,
    progress: &'a Progress,
    budget: Budget,
    /// The disks built so far, by the key of the step that made each.
    disks: BTreeMap<Digest, ImageRef>,
    /// The running VM, with the key of its current disk.
    vm: Option<(Digest, Vm)>,
    /// Tars of what one stage reads from another.
    exports: BTreeMap<Export, File>,
    downloads: BTreeMap<Download, Fetched>,
}

/// Files that a step reads from the disk that another step made.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Export {
    disk: Digest,
    pattern: String,
    filter: Filter,
}

impl Export {
    fn of(files: &Files, to: &Placement) -> Option<Self> {
        let Files::Built { step, pattern } = files else { return None };
        Some(Self { disk: step.clone(), pattern: pattern.clone(), filter: to.filter.clone() })
    }

    fn all_of(step: &Step) -> impl Iterator<Item = Self> {
        step.inputs().into_iter().filter_map(|(files, to)| Self::of(files, to))
    }
}

impl<'a> StepRunner<'a> {
    pub fn new(
        host: &'a Arc<Host>,
        dir: VmDir,
        job: &'a DiskJob,
        sources: &'a Sources,
        progress: &'a Progress,
        disks: BTreeMap<Digest, ImageRef>,
        downloads: BTreeMap<Download, Fetched>,
    ) -> Result<Self> {
        let size = job.size.context("the job names no size")?;
        let id = Identity { dir, hostname: "build".into(), size };
        let (keys, budget) = (Keys::decode(&job.keys)?, sources::budget(host, job)?);
        let (vm, exports) = Default::default();
        Ok(Self { host, id, job, keys, sources, progress, budget, disks, vm, exports, downloads })
    }

    pub fn disk(&self, key: &Digest) -> Result<&ImageRef> {
        self.disks.get(key).context("the plan needs a disk that no step made")
    }

    /// Runs `step`, and returns the resulting disk. `all` is every step that the build must run.
    pub async fn run_step(&mut self, step: &Step, all: &[&Step]) -> Result<ImageRef> {
        let disk = match (&step.action, &step.parent) {
            (Action::Template(source), _) => {
                self.sources.templates.get(source).context("it was not looked up")?.clone()
            }
            (_, None) => self.empty_disk().await?,
            (action, Some(parent)) => {
                for export in Vec::from_iter(Export::all_of(step)) {
                    if !self.exports.contains_key(&export) {
                        self.export_all(&export.disk, all).await?;
                    }
                }
                let mut vm = self.vm_on(parent).await?;
                vm.liveness().while_alive(self.perform(&vm, action)).await?;
                let disk = vm.save_disk(&self.snapshot(parent)?, self.upload()?).await?;
                self.vm = Some((step.key.clone(), vm));
                disk
            }
        };
        self.disks.insert(step.key.clone(), disk.clone());
        // Export now, while this VM is still up. A failure is ignored here, since the step that
        // needs the export tries again and reports it.
        if self.vm.as_ref().is_some_and(|(key, _)| *key == step.key) {
            _ = self.export_all(&step.key, all).await;
        }
        Ok(disk)
    }

    async fn perform(&self, vm: &Vm, action: &Action) -> Result<()> {
        match action {
            Action::Layer { image, index } => {
                let image = self.sources.images.get(image).context("it was not looked up")?;
                let layer = image.layer(*index, &self.host.data_dir, &self.budget).await?;
                let root = Target { path: "/".into(), ..Target::default() };
                vm.agent().put(Destination::Layer, root, stream(|out| layer.write(out))).await
            }
            Action::Copy { files, to } => self.copy(vm, files.clone(), to.clone()).await,
            Action::Run(run) => self.run(vm, run).await,
            Action::RemoveCaches => {
                vm.agent().unmount(UnmountRequest { remove_caches: true }).await
            }
            Action::Empty | Action::Template(_) => Ok(()),
        }
    }

    async fn copy(&self, vm: &Vm, files: Files, to: Placement) -> Result<()> {
        let export = Export::of(&files, &to).and_then(|export| self.exports.get(&export));
        let export = export.map(File::try_clone).transpose()?;
        let target = Target { path: to.destination.clone(), user: to.owner.clone(), mode: to.mode };
        let context = match &files {
            Files::Download(it) => {
                self.downloads.get(it).context("it was not fetched")?.files.clone()
            }
            _ => self.sources.context.clone(),
        };
        let destination = if to.updates_dirs { Destination::CopyOver } else { Destination::Copy };
        let budget = self.budget.clone();
        let tar = stream(move |out| {
            let (files, to) = match files {
                Files::Download(download) => download.select(&context, to)?,
                files => (files, to),
            };
            context.write(&files, &to, &budget, &mut *out)?;
            if let Some(mut export) = export {
                export.rewind()?;
                match &to.symbolic_mode {
                    Some(mode) => mode.apply_to_tar(BufReader::new(export), out)?,
                    None => _ = io::copy(&mut export, out)?,
                }
            }
            Ok(())
        });
        vm.agent().put(destination, target, tar).await
    }

    async fn run(&self, vm: &Vm, run: &Run) -> Result<()> {
        let Run { program, user, workdir, is_offline, mounts, .. } = run.clone();
        let DiskJob { network, secrets, .. } = self.job.clone();
        let access = Access { network: network.filter(|_| !is_offline), secrets, revision: 0 };
        vm.connect(&template::egress_attachment(self.host, &self.id.dir, access)).await?;
        vm.agent().prepare_disk(self.host.gateway.root().await?).await?;
        for mount in &mounts {
            if let Some((files, to)) = mount.files.clone() {
                self.copy(vm, files, to).await?;
            }
        }
        let build_secrets = Secrets::of(self.job);
        if !mounts.is_empty() {
            vm.agent().mount(build_secrets.mount_request(run)).await?;
        }
        let env = build_secrets.env(run)?;
        let items = match program {
            Program::Argv(argv) => argv,
            Program::Script(script) => {
                let file = Target { path: SCRIPT.into(), user: user.clone(), mode: Some(0o755) };
                let text = stream(move |out| Ok(out.write_all(script.as_bytes())?));
                vm.agent().put(Destination::File, file, text).await?;
                vec![SCRIPT.into()]
            }
        };
        let program = Some(run_request::Program::Argv(Argv { items }));
        let request = RunRequest { program, env, user, cwd: workdir, ..RunRequest::default() };
        let mut output = CommandOutput::new(self.progress);
        let exit = vm.agent().execute(request, |event| output.push(event)).await?;
        if let Some(how) = failure(exit) {
            note_refusals(self.host, &self.id.dir, self.progress).await;
            return Err(output.explain(&format!("it {how}")));
        }
        if !mounts.is_empty() {
            vm.agent().unmount(UnmountRequest { remove_caches: false }).await?;
        }
        Ok(())
    }

    /// Exports all that any step copies from a disk, so that the disk is booted only once.
    async fn export_all(&mut self, source: &Digest, all: &[&Step]) -> Result<()> {
        let exports: Vec<_> = all
            .iter()
            .flat_map(|step| Export::all_of(step))
            .filter(|it| it.disk == *source)
            .collect();
        for export in exports {
            if !self.exports.contains_key(&export) {
                let vm = self.vm_on(source).await?;
                let tar = vm.liveness().while_alive(self.export(&vm, &export)).await;
                self.vm = Some((source.clone(), vm));
                self.exports.insert(export, tar?);
            }
        }
        Ok(())
    }

    async fn export(&self, vm: &Vm, export: &Export) -> Result<File> {
        let Export { pattern: path, filter: Filter { include, exclude }, .. } = export.clone();
        let request = CopyOutRequest { path, user: "root".into(), include, exclude };
        let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(&self.host.data_dir)?);
        let mut pieces = vm.agent().copy_out(request).await?;
        while let Some(piece) = pieces.try_next().await? {
            self.budget.spend_bytes(piece.len() as u64)?;
            file.write_all(&piece).await?;
        }
        file.flush().await?;
        Ok(file.into_std().await)
    }

    async fn vm_on(&mut self, disk: &Digest) -> Result<Vm> {
        if let Some((_, vm)) = self.vm.take().filter(|(key, _)| key == disk) {
            return Ok(vm);
        }
        self.id.dir.remove(self.host).await?;
        let progress = self.progress;
        self.host.cache.boot_files(&|step| progress.step(step)).await?;
        let vm =
            Vm::start(self.host, self.id.clone(), &self.snapshot(disk)?, &self.keys, None).await?;
        vm.liveness().while_alive(vm.agent().prepare_disk(String::new())).await?;
        Ok(vm)
    }

    /// Makes an empty ext4 image, which the guest grows to its disk's size. A block is 4 KiB to
    /// match a page, the unit of a snapshot.
    async fn empty_disk(&self) -> Result<ImageRef> {
        let file = tempfile::tempfile_in(&self.host.data_dir)?;
        let mut mkfs = Command::new(programs::find("mkfs.ext4")?);
        mkfs.args("-q -b 4096 -m 0 -J size=32 -E lazy_itable_init=1,nodiscard".split(' '));
        mkfs.args(["/dev/stdin", "1024M"]).stdin(file.try_clone()?).kill_on_drop(true);
        oom::with_raised_oom_score(mkfs.as_std_mut());
        let made = mkfs.output().await.context("running mkfs.ext4")?;
        ensure!(made.status.success(), "mkfs.ext4: {}", String::from_utf8_lossy(&made.stderr));
        let upload = self.upload()?;
        let disk = snapshot::write_file(&upload, None, file).await?;
        upload.finish().await?;
        Ok(disk)
    }

    fn snapshot(&self, key: &Digest) -> Result<Snapshot> {
        Ok(Snapshot { disk: self.disk(key)?.grown(self.id.size.disk_bytes()), machine: None })
    }

    fn upload(&self) -> Result<Upload> {
        self.keys.upload(&self.host.store, &self.job.upload.parse()?)
    }
}

/// Adds refused connections to the build's log, since a failed step seldom names them itself.
pub async fn note_refusals(host: &Host, dir: &VmDir, progress: &Progress) {
    let Ok(gateway) = host.gateway.get().await else { return };
    let log = gateway.client.log(dir.name()).await.unwrap_or_default();
    let refused = log.iter().rev().filter(|it| it.outcome() == NetworkOutcome::Refused);
    for record in refused.take(SHOWN_REFUSALS) {
        progress.note(format!("{} was refused: {}", record.host, record.detail));
    }
}
