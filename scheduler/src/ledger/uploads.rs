//! The ledger's side of the bucket: which uploads are open, what is live, and what is condemned.
//!
//! Images enter the ledger only from an upload that is still open, and otherwise only move from row
//! to row. So an object that no root reaches and no open upload owns is dead permanently.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bytes::Bytes;
use coppice_proto::{
    Error,
    cluster::{Images, template_build},
};
use prost::Message;

use super::{Index, Ledger, Transaction, artifacts::expired, pool_key};
use crate::stored::{
    CloseUpload, Compacted, Condemned, Objects, OpenUpload, Operation, Sandbox, Snapshot, Upload,
    VolumeVersion, WarmMachine, close_upload::Product, open_upload::Parent,
};

/// The warm machines kept for each template, not counting those that pools restore.
const WARM_MACHINES: usize = 32;

/// The GC roots: everything that keeps objects alive at one moment.
#[derive(Debug, Default)]
pub struct Roots {
    /// Each set of images, with its snapshot's id or a description of its other holder.
    pub images: Vec<(String, Images)>,
    pub snapshots: u64,
    pub uploads: BTreeSet<String>,
    /// The workers whose mounts may still commit, and until when.
    pub volume_writers: BTreeMap<String, u64>,
}

/// Whether the roots list every sandbox and snapshot that holds the same images, or only the first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holders {
    All,
    /// Most sandboxes hold a template's images or a snapshot's, so this takes far less memory.
    First,
}

impl Sandbox {
    /// The workers on which its mounts may commit, and until when.
    fn volume_writers(&self) -> impl Iterator<Item = (&str, u64)> {
        let placed = self.worker().filter(|_| !self.settings.mounts.is_empty());
        let ended = self.mount_state.as_ref().and_then(|state| state.ended.as_ref());
        let ended = ended.map(|ended| (ended.worker.as_str(), ended.until_ms));
        placed.map(|worker| (worker, u64::MAX)).into_iter().chain(ended)
    }

    /// Its head, its history, its base disk, and every other image that a VM of it may still read.
    pub fn roots(&self) -> Vec<Images> {
        let placed = self.placement().into_iter();
        let read = placed.flat_map(|it| it.previous_head.iter().chain([&it.origin]));
        let template = self.placement().and_then(|it| it.template_root());
        let read = read.chain(&template).chain(self.standby_roots());
        let base = self.base_disk.iter().filter(|disk| **disk != self.head.disk);
        let kept = base.chain(&self.history).map(|it| Images { disk: it.clone(), machine: None });
        kept.chain(read.filter(|it| **it != self.head).chain([&self.head]).cloned()).collect()
    }
}

impl Ledger {
    /// Every tenant's data key, and the platform's.
    pub fn wrapped_keys(&self) -> impl Iterator<Item = Bytes> {
        let platform = self.header.cluster.iter().map(|cluster| cluster.platform_key.clone());
        self.tenants.all().map(|tenant| tenant.data_key).chain(platform)
    }

    /// The returned closure does the expensive part, and needs no lock.
    pub fn roots(&self, holders: Holders) -> impl FnOnce() -> Roots + use<> {
        let (snapshots, sandboxes) = (self.snapshots.iter_frozen(), self.sandboxes.iter_frozen());
        let (templates, warm) = (self.templates.iter_frozen(), self.warm.iter_frozen());
        let (uploads, builds, artifacts) =
            (self.uploads.iter_frozen(), self.builds.iter_frozen(), self.artifacts.iter_frozen());
        let (volumes, versions) = (self.volumes.iter_frozen(), self.volume_versions.iter_frozen());
        move || {
            let mut roots = Roots::default();
            let lone = |holder, disk| (holder, Images { disk, machine: None });
            let mut seen = HashSet::new();
            let mut is_listed = |images: &Images| {
                holders == Holders::All || seen.insert(blake3::hash(&images.encode_to_vec()))
            };
            for Snapshot { info, images, base_disk, .. } in snapshots {
                roots.snapshots += 1;
                let base = base_disk.map(|disk| lone(info.id.clone(), disk));
                let held = [(info.id, images)].into_iter().chain(base);
                roots.images.extend(held.filter(|(_, images)| is_listed(images)));
            }
            for sandbox in sandboxes {
                for (worker, until_ms) in sandbox.volume_writers() {
                    let latest_ms = roots.volume_writers.entry(worker.into()).or_default();
                    *latest_ms = until_ms.max(*latest_ms);
                }
                let capture = sandbox.operation().and_then(Operation::capture);
                roots.uploads.extend(capture.map(|capture| capture.capture_ids.upload.clone()));
                let steps = sandbox.placement().and_then(|it| it.step_upload.clone());
                roots.uploads.extend(steps.filter(|upload| !upload.is_empty()));
                let held = sandbox.roots().into_iter().filter(&mut is_listed);
                roots.images.extend(held.map(|images| (format!("sandbox {}", sandbox.id), images)));
            }
            let heads = volumes.map(|it| lone(format!("volume {}", it.info.id), it.root.tree));
            let versions = versions.map(|VolumeVersion { info, root, .. }| {
                lone(format!("volume {}@{}", info.volume, info.name), root.tree)
            });
            roots.images.extend(heads.chain(versions).filter(|(_, images)| is_listed(images)));
            roots.images.extend(templates.map(|it| lone(format!("template {}", it.name), it.disk)));
            roots
                .images
                .extend(artifacts.map(|it| lone(format!("build cache {}", it.name), it.image)));
            let logs = builds.filter_map(|it| Some(lone(format!("build {}", it.info.id), it.log?)));
            roots.images.extend(logs);
            for warm in warm {
                roots.images.push((format!("template {}", warm.flavor.template), warm.images));
            }
            for upload in uploads {
                let holder = format!("upload {}", upload.id);
                roots
                    .images
                    .extend(upload.extra_pinned.into_values().map(|it| lone(holder.clone(), it)));
                roots.images.push((holder, upload.pinned));
                roots.uploads.insert(upload.id);
            }
            roots
        }
    }
}

impl Transaction<'_> {
    pub(super) fn open_upload(&mut self, open: OpenUpload) -> Result<(), Error> {
        let pinned = match open.parent {
            Some(Parent::Snapshot(id)) => self.ledger.snapshot(&self.tenant, &id)?.images,
            Some(Parent::Template(name)) => {
                let template = self.ledger.templates.get(&name).unwrap_or_default();
                Images { disk: template.disk, machine: None }
            }
            None => Images::default(),
        };
        let OpenUpload { id, expires_ms, .. } = open;
        self.ledger.uploads.put(&Upload { id, pinned, expires_ms, ..Upload::default() });
        Ok(())
    }

    pub(super) fn close_upload(&mut self, close: CloseUpload) -> Result<(), Error> {
        let upload = self.ledger.uploads.remove(&close.id);
        let Some(product) = close.product else { return Ok(()) };
        let upload = upload.ok_or_else(|| expired(&close.id))?;
        match product {
            Product::Template(template) => _ = self.ledger.templates.put(&template),
            Product::Warm(warm) => self.store_warm_machine(warm),
            Product::Compacted(compacted) => self.swap(&upload.pinned, compacted),
        }
        Ok(())
    }

    fn store_warm_machine(&mut self, warm: WarmMachine) {
        let flavor = &warm.flavor;
        // The version was deleted while it booted.
        if template_build(&flavor.template).is_some()
            && !self.ledger.templates.contains(&flavor.template)
        {
            return;
        }
        let mut others: Vec<_> = self.ledger.warm.find(Index::Children(&flavor.template)).collect();
        others.retain(|other| other.flavor != *flavor);
        others.retain(|other| {
            !self.ledger.pools.contains(&pool_key(&flavor.template, other.flavor.size))
        });
        others.sort_by_key(|other| std::cmp::Reverse(other.used_ms));
        for unused in others.iter().skip(WARM_MACHINES - 1) {
            self.ledger.warm.remove(&unused.flavor.key());
        }
        self.ledger.warm.put(&WarmMachine { used_ms: self.now_ms, ..warm });
    }

    /// Swaps in compacted images. A placed sandbox keeps the old ones, since its unsaved changes
    /// are relative to them.
    fn swap(&mut self, old: &Images, Compacted { snapshot: id, images }: Compacted) {
        let unchanged = self.ledger.snapshots.get(&id).filter(|snapshot| snapshot.images == *old);
        let Some(mut snapshot) = unchanged else { return };
        snapshot.images = images.clone();
        self.ledger.snapshots.put(&snapshot);
        let children: Vec<_> = self.ledger.sandboxes.find(Index::Children(&id)).collect();
        for mut sandbox in children {
            if sandbox.placement().is_none() && sandbox.head == *old {
                (sandbox.head, sandbox.standby) = (images.clone(), None);
                self.save(&mut sandbox);
            }
        }
    }

    pub(super) fn condemn(&mut self, objects: Objects) {
        for object in objects.names {
            if !self.ledger.condemned.contains(&object) {
                self.ledger.condemned.put(&Condemned { object, since_ms: self.now_ms });
            }
        }
    }

    pub(super) fn forget(&mut self, objects: &Objects) {
        for object in &objects.names {
            self.ledger.condemned.remove(object);
        }
    }
}
