//! Checks the mounts of a new sandbox, and describes a sandbox's mounts to its worker.

use std::path::Path;

use coppice_proto::{
    Code, Result,
    cluster::{
        AssignedMount, BucketAccess, CustomerBucket, Empty, Mount, assigned_mount::Content,
        mount::OnBranch,
    },
    limits,
};

use super::check_room;
use crate::{
    keys::Keys,
    leader::validate::{clip, invalid},
    ledger::{Ledger, View},
    stored::{Sandbox, Settings},
};

/// The guest's kernel and agent need these as they are.
const RESERVED_PATHS: [&str; 3] = ["/dev", "/proc", "/sys"];

impl Settings {
    /// Resolves the mounts that a create names.
    pub(in crate::leader) fn set_mounts(&mut self, view: &View, asked: &[Mount]) -> Result<()> {
        if asked.len() > limits::MOUNTS {
            let (count, max) = (asked.len(), limits::MOUNTS);
            return Err(invalid(format!("volumes has {count} mounts, and may have at most {max}")));
        }
        for mount in asked {
            let (volume, version) = view.volume_reference(&mount.volume)?;
            if mount.on_branch() == OnBranch::Copy {
                volume.require_tree("be copied on a branch")?;
            }
            let mount = Mount {
                path: checked_path(&mount.path)?,
                read_only: mount.read_only || version.is_some(),
                on_branch: mount.on_branch().into(),
                version,
                volume: volume.info.id,
                name: volume.info.name,
            };
            self.check_next_mount(&mount)?;
            view.check_mount(&mount, mount.read_only)?;
            self.mounts.push(mount);
            self.mount_secrets.extend(volume.info.bucket.and_then(|bucket| bucket.secret));
        }
        Ok(())
    }

    fn check_next_mount(&self, mount: &Mount) -> Result<()> {
        let (path, is_copied) = (&mount.path, |it: &Mount| it.on_branch() == OnBranch::Copy);
        if is_copied(mount) && mount.version.is_some() {
            return Err(invalid(format!(
                "{path} pins a version, so it needs no `on_branch: copy`"
            )));
        }
        for other in &self.mounts {
            if Path::new(path).starts_with(&other.path) || Path::new(&other.path).starts_with(path)
            {
                return Err(invalid(format!("the mounts at {} and {path} overlap", other.path)));
            }
            let follow_one_head = other.volume == mount.volume && other.version == mount.version;
            if follow_one_head && (is_copied(mount) || is_copied(other)) {
                return Err(invalid(format!(
                    "{} and {path} mount one volume, so neither may have `on_branch: copy`",
                    other.path
                )));
            }
        }
        Ok(())
    }
}

/// Returns the path without its trailing slashes.
fn checked_path(path: &str) -> Result<String> {
    let trimmed = path.trim_end_matches('/');
    let is_plain =
        |part: &str| !matches!(part, "" | "." | "..") && !part.contains(char::is_control);
    let is_absolute = trimmed.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_plain));
    if !is_absolute || trimmed.len() > limits::MOUNT_PATH_BYTES {
        return Err(invalid(format!(
            "a mount has the path {:?}; give an absolute one other than `/`, of at most {} bytes, \
             with no `.` or `..`",
            clip(path, 80),
            limits::MOUNT_PATH_BYTES
        )));
    }
    match RESERVED_PATHS.into_iter().find(|it| Path::new(trimmed).starts_with(it)) {
        Some(reserved) => Err(invalid(format!("a volume cannot be mounted in {reserved}"))),
        None => Ok(trimmed.to_owned()),
    }
}

/// Checks that the caller may give `count` copies of a sandbox its mounts.
pub fn check_branch(ledger: &Ledger, view: &View, source: &Sandbox, count: u32) -> Result<()> {
    let (mut copied, mut bytes) = (0, 0_u64);
    for mount in &source.settings.mounts {
        let gone = |_| {
            Code::Conflict.because(format!(
                "what sandbox {} had mounted at {} has been deleted; create from its snapshot instead",
                source.id, mount.path
            ))
        };
        let volume = ledger.volume(&source.tenant, &mount.volume).map_err(gone)?;
        let root = ledger.volume_root(&volume, mount.version.as_deref()).map_err(gone)?;
        view.check_branched_mount(mount)?;
        if mount.on_branch() == OnBranch::Copy {
            (copied, bytes) = (copied + 1, bytes.saturating_add(root.charged_bytes()));
        }
    }
    check_room(ledger, &source.tenant, copied * count as usize)?;
    ledger.check_volume_quota(&source.tenant, bytes.saturating_mul(count.into()))
}

/// A sandbox's mounts, as its worker needs them.
pub fn assign(ledger: &Ledger, keys: &Keys, sandbox: &Sandbox) -> Result<Vec<AssignedMount>> {
    let assign = |mount: &Mount| {
        let content = match (ledger.volumes.get(&mount.volume), &mount.version) {
            (None, _) => None,
            (Some(volume), Some(name)) => {
                ledger.volume_root(&volume, Some(name)).ok().map(Content::Pinned)
            }
            (Some(volume), None) => Some(match volume.info.bucket {
                Some(bucket) => {
                    Content::Bucket(bucket_access(ledger, keys, &sandbox.tenant, bucket)?)
                }
                None => Content::Latest(Empty {}),
            }),
        };
        let saved = ledger.saved_mount(sandbox, mount);
        let is_continued = saved.is_some() && sandbox.continues_its_mounts();
        Ok(AssignedMount { mount: Some(mount.clone()), content, saved, is_continued })
    };
    sandbox.settings.mounts.iter().map(assign).collect()
}

pub(super) fn bucket_access(
    ledger: &Ledger,
    keys: &Keys,
    tenant: &str,
    bucket: CustomerBucket,
) -> Result<BucketAccess> {
    let secret = bucket.secret.as_ref().map(|name| keys.open_secret(ledger, tenant, name));
    Ok(BucketAccess { secret: secret.transpose()?.flatten(), bucket: Some(bucket) })
}
