//! Build artifacts: uploaded files, and the cached results of steps. Any may be evicted at any
//! time, so a build pins those that it reads.

use bytes::Bytes;
use coppice_proto::{Code, Result};

use super::{Index, Ledger, Row, Transaction};
use crate::stored::{AddOutput, Artifact, PinImages, add_output::Part, artifact::Kind};

const DAY_MS: u64 = 24 * 3_600_000;
/// The limit per tenant and kind. Beyond it, the artifacts that expire first are evicted.
const MAX_ARTIFACTS: usize = 4096;

impl Ledger {
    pub fn artifact(&self, tenant: &str, kind: Kind, name: &str) -> Option<Artifact> {
        self.artifacts.get(&Artifact::new(tenant, kind, name, Bytes::new()).key())
    }
}

impl Transaction<'_> {
    pub(super) fn pin_images(
        &mut self,
        PinImages { upload, artifacts, templates }: PinImages,
    ) -> Result<()> {
        let mut upload = self.ledger.uploads.get(&upload).ok_or_else(|| expired(&upload))?;
        for key in artifacts {
            if let Some(artifact) = self.ledger.artifacts.get(&key) {
                // A build goes on with the file that it began with.
                upload.extra_pinned.entry(key).or_insert_with(|| artifact.image.clone());
                self.renew(artifact);
            }
        }
        let templates = templates.iter().filter_map(|name| self.ledger.templates.get(name));
        upload.extra_pinned.extend(templates.map(|template| (template.name, template.disk)));
        self.ledger.uploads.put(&upload);
        Ok(())
    }

    pub(super) fn add_output(&mut self, AddOutput { upload, part }: AddOutput) -> Result<()> {
        if !self.ledger.uploads.contains(&upload) {
            return Err(expired(&upload));
        }
        match part {
            Some(Part::Artifact(artifact)) => {
                let (artifacts, eviction_queue) =
                    (&self.ledger.artifacts, artifact.eviction_queue());
                if !artifacts.contains(&artifact.key())
                    && artifacts.keys_from(eviction_queue, 0).count() >= MAX_ARTIFACTS
                {
                    let first = artifacts.find(eviction_queue).next().unwrap_or_default();
                    self.ledger.artifacts.remove(&first.key());
                }
                self.renew(artifact);
            }
            Some(Part::Version(version)) => self.add_version(version)?,
            Some(Part::Log(log)) => {
                let mut build = self.running_build(&log.build)?;
                build.log = Some(log.image);
                self.ledger.builds.put(&build);
            }
            None => {}
        }
        Ok(())
    }

    pub(super) fn clear_artifacts(&mut self) {
        for key in self.ledger.artifacts.ids(Index::Tenant(&self.tenant)) {
            self.ledger.artifacts.remove(&key);
        }
    }

    fn renew(&mut self, artifact: Artifact) {
        let days = match artifact.kind() {
            Kind::File => 1,
            Kind::Step => 30,
        };
        self.ledger
            .artifacts
            .put(&Artifact { expires_ms: self.now_ms + days * DAY_MS, ..artifact });
    }
}

pub(super) fn expired(upload: &str) -> coppice_proto::Error {
    Code::Unavailable.because(format!("upload {upload} expired before it ended"))
}

impl Artifact {
    pub fn new(tenant: &str, kind: Kind, name: &str, image: Bytes) -> Self {
        Self { tenant: tenant.into(), kind: kind.into(), name: name.into(), image, expires_ms: 0 }
    }

    /// The eviction queue of this artifact's kind. Files expire long before steps do, so in a
    /// shared queue they would always be evicted first.
    fn eviction_queue(&self) -> Index<'_> {
        Index::Name { tenant: &self.tenant, name: self.kind().as_str_name() }
    }
}

impl Row for Artifact {
    fn key(&self) -> String {
        format!("{}\0{}\0{}", self.tenant, self.kind, self.name)
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let listed = [Index::Tenant(&self.tenant), self.eviction_queue(), Index::Due];
        listed.map(|index| (index, self.expires_ms)).into()
    }
}
