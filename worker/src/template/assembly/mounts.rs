//! Turns a step's mounts into a request to the guest, and gives them the build's secrets.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use coppice_image::{Action, Mount, MountKind, Run, Secret, Step};
use coppice_proto::{
    Code,
    agent::{MountRequest, StepMount, step_mount::Source},
    cluster::assembly_request::DiskJob,
};

use crate::template::mask::Mask;

/// A build's secrets, by id.
pub struct Secrets(BTreeMap<String, Bytes>);

impl Secrets {
    pub fn of(job: &DiskJob) -> Self {
        let secrets = job.disk_spec.iter().flat_map(|disk_spec| &disk_spec.secrets);
        Self(secrets.map(|(id, secret)| (id.clone(), secret.value.clone())).collect())
    }

    pub fn mask(&self) -> Result<Mask> {
        Mask::new(self.0.values().map(|value| &value[..]))
    }

    /// Fails if one of the steps requires a secret that the build lacks.
    pub fn check(&self, steps: &[&Step]) -> Result<()> {
        for step in steps {
            let Action::Run(run) = &step.action else { continue };
            let is_missing = |it: &&Secret| it.is_required && !self.0.contains_key(&it.id);
            if let Some(Secret { id, .. }) = run.secrets().find(is_missing) {
                let place = step.location.map(|it| format!("{it}: ")).unwrap_or_default();
                let why = format!("{place}the secret `{id:.80}` is required, and was not given");
                bail!(Code::InvalidRequest.because(why));
            }
        }
        Ok(())
    }

    /// The step's variables, with those whose values are secrets.
    pub fn env(&self, run: &Run) -> Result<BTreeMap<String, String>> {
        let mut env = run.env.clone();
        for (name, Secret { id, .. }) in &run.secret_env {
            let Some(value) = self.0.get(id) else { continue };
            let text = str::from_utf8(value).ok().filter(|text| !text.contains('\0'));
            let text = text.with_context(|| {
                format!("the secret `{id:.80}` is not text, so it can only be mounted as a file")
            })?;
            env.insert(name.clone(), text.into());
        }
        Ok(env)
    }

    pub fn mount_request(&self, run: &Run) -> MountRequest {
        let mounts = run.mounts.iter().filter_map(|mount| self.step_mount(mount)).collect();
        MountRequest { mounts, user: run.user.clone() }
    }

    /// Returns `None` for a secret that the build lacks.
    fn step_mount(&self, mount: &Mount) -> Option<StepMount> {
        let Mount { target, kind, is_read_only: read_only, owner, mode, files } = mount.clone();
        let source = match kind {
            MountKind::Bind => None,
            MountKind::Cache(name) => Some(Source::Cache(name.to_string())),
            MountKind::Tmpfs { bytes } => Some(Source::TmpfsBytes(bytes)),
            MountKind::Secret(secret) => Some(Source::Secret(self.0.get(&secret.id)?.clone())),
        };
        let upload = files.map(|(_, to)| to.destination).unwrap_or_default();
        Some(StepMount { target, read_only, upload, source, owner, mode })
    }
}
