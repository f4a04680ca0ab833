//! Takes a build's steps, in one VM at a time. A step that goes on from the last has the same VM.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Seek},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use coppice_image::{Action, Budget, Digest, Files, Placement, Program, Run, Step, stream};
use coppice_proto::{
    agent::{Argv, RunRequest, run_request, upload::Target},
    cluster::{Access, NetworkOutcome, supply::Order},
};
use coppice_storage::{ImageRef, Upload};
use futures::TryStreamExt;
use tokio::{io::AsyncWriteExt, process::Command};

use super::sources::{self, Sources};
use crate::{
    host::Host,
    sys::{oom, programs},
    template::{
        self,
        progress::{Progress, Transcript, failure},
    },
    vm::{
        Destination, Folder, Identity, Vm,
        snapshot::{self, Keys, Snapshot},
    },
};

/// In memory, so that it does not stay on the disk.
const SCRIPT: &str = "/dev/shm/.coppice-step";
const SHOWN_REFUSALS: usize = 8;

pub struct Workbench<'a> {
    host: &'a Arc<Host>,
    id: Identity,
    order: &'a Order,
    keys: Keys,
    sources: &'a Sources,
    progress: &'a Progress,
    budget: Budget,
    /// By the key of the step that made each.
    disks: BTreeMap<Digest, ImageRef>,
    /// With the key of the disk that it has now.
    vm: Option<(Digest, Vm)>,
    /// Tars of what one stage copies from another, by that one's key and the pattern.
    exports: BTreeMap<(Digest, String), File>,
}

impl<'a> Workbench<'a> {
    pub fn new(
        host: &'a Arc<Host>,
        folder: Folder,
        order: &'a Order,
        sources: &'a Sources,
        progress: &'a Progress,
        disks: BTreeMap<Digest, ImageRef>,
    ) -> Result<Self> {
        let size = order.size.context("the order names no size")?;
        let id = Identity { folder, hostname: "build".into(), size };
        let (keys, budget) = (Keys::decode(&order.keys)?, sources::budget(host, order)?);
        let (vm, exports) = Default::default();
        Ok(Self { host, id, order, keys, sources, progress, budget, disks, vm, exports })
    }

    pub fn disk(&self, key: &Digest) -> Result<&ImageRef> {
        self.disks.get(key).context("the plan needs a disk that no step made")
    }

    /// Gives the disk after `step`, which is one of `all` that the build has to take.
    pub async fn take(&mut self, step: &Step, all: &[&Step]) -> Result<ImageRef> {
        let disk = match (&step.action, &step.parent) {
            (Action::Template(source), _) => {
                self.sources.templates.get(source).context("it was not looked up")?.clone()
            }
            (_, None) => self.empty_disk().await?,
            (action, Some(parent)) => {
                if let Some(wanted) = export_of(step).filter(|it| !self.exports.contains_key(it)) {
                    self.export_all(&wanted.0, all).await?;
                }
                let mut vm = self.vm_on(parent).await?;
                vm.vitals().while_alive(self.perform(&vm, action)).await?;
                let disk = vm.save_disk(&self.snapshot(parent)?, self.upload()?).await?;
                self.vm = Some((step.key.clone(), vm));
                disk
            }
        };
        self.disks.insert(step.key.clone(), disk.clone());
        // While its VM is up. A failure is met again by the step that it belongs to.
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
            Action::Run(run) => self.run(vm, run.clone()).await,
            Action::Empty | Action::Template(_) => Ok(()),
        }
    }

    async fn copy(&self, vm: &Vm, files: Files, to: Placement) -> Result<()> {
        let export = match files.clone() {
            Files::Built { step, pattern } => self.exports.get(&(step, pattern)),
            _ => None,
        };
        let export = export.map(File::try_clone).transpose()?;
        let target = Target { path: to.destination.clone(), user: to.owner.clone(), mode: to.mode };
        let (context, budget) = (self.sources.context.clone(), self.budget.clone());
        let tar = stream(move |out| {
            context.write(&files, &to, &budget, &mut *out)?;
            if let Some(mut export) = export {
                export.rewind()?;
                io::copy(&mut export, out)?;
            }
            Ok(())
        });
        vm.agent().put(Destination::Copy, target, tar).await
    }

    async fn run(&self, vm: &Vm, run: Run) -> Result<()> {
        let Run { program, env, user, workdir, is_offline } = run;
        let Order { network, secrets, .. } = self.order.clone();
        let access = Access { network: network.filter(|_| !is_offline), secrets, revision: 0 };
        vm.plug_in(&template::uplink(self.host, &self.id.folder, access)).await?;
        vm.agent().settle(self.host.gateway.root().await?).await?;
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
        let mut transcript = Transcript::new(self.progress);
        let exit = vm.agent().execute(request, |event| transcript.take(event)).await?;
        let Some(how) = failure(exit) else { return Ok(()) };
        self.note_refusals().await;
        Err(transcript.explain(&format!("it {how}")))
    }

    /// A step that the policy kept from somewhere seldom says so itself.
    async fn note_refusals(&self) {
        let Ok(gateway) = self.host.gateway.get().await else { return };
        let log = gateway.client.log(self.id.folder.name()).await.unwrap_or_default();
        let refused = log.iter().rev().filter(|it| it.outcome() == NetworkOutcome::Refused);
        for record in refused.take(SHOWN_REFUSALS) {
            self.progress.note(format!("{} was refused: {}", record.host, record.detail));
        }
    }

    /// Takes from a disk all that any step copies from it, so that it is booted only once.
    async fn export_all(&mut self, donor: &Digest, all: &[&Step]) -> Result<()> {
        let wanted = all.iter().filter_map(|step| export_of(step)).filter(|it| it.0 == *donor);
        for wanted in wanted.collect::<Vec<_>>() {
            if !self.exports.contains_key(&wanted) {
                let vm = self.vm_on(donor).await?;
                let tar = vm.vitals().while_alive(self.export(&vm, &wanted.1)).await;
                self.vm = Some((donor.clone(), vm));
                self.exports.insert(wanted, tar?);
            }
        }
        Ok(())
    }

    async fn export(&self, vm: &Vm, pattern: &str) -> Result<File> {
        let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(&self.host.data_dir)?);
        let mut pieces = vm.agent().copy_out(pattern).await?;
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
        self.id.folder.remove(self.host).await?;
        let progress = self.progress;
        self.host.cache.boot_files(&|step| progress.say(step)).await?;
        let vm =
            Vm::start(self.host, self.id.clone(), &self.snapshot(disk)?, &self.keys, None).await?;
        vm.vitals().while_alive(vm.agent().settle(String::new())).await?;
        Ok(vm)
    }

    /// The guest grows it to the size of its disk. A block is a page, the unit of a snapshot.
    async fn empty_disk(&self) -> Result<ImageRef> {
        let file = tempfile::tempfile_in(&self.host.data_dir)?;
        let mut mkfs = Command::new(programs::find("mkfs.ext4")?);
        mkfs.args("-q -b 4096 -m 0 -J size=32 -E lazy_itable_init=1,nodiscard".split(' '));
        mkfs.args(["/dev/stdin", "1024M"]).stdin(file.try_clone()?).kill_on_drop(true);
        oom::start_expendable(mkfs.as_std_mut());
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
        self.keys.upload(&self.host.store, &self.order.upload)
    }
}

/// The disk and the pattern, if the step copies from another.
fn export_of(step: &Step) -> Option<(Digest, String)> {
    match &step.action {
        Action::Copy { files: Files::Built { step, pattern }, .. } => {
            Some((step.clone(), pattern.clone()))
        }
        _ => None,
    }
}
