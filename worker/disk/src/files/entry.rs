//! Describes a file or directory.

use std::collections::BTreeMap;

use bytes::Bytes;
use coppice_proto::agent::{
    Entry,
    entry::{self, Link},
};

use super::{Files, Resolved, if_present};
use crate::{
    Result,
    ext4::{Attribute, Filesystem, Inode, Kind, Time},
};

/// The limit for one file's attribute names, and again for their values.
const ATTRIBUTE_BYTES: usize = 4096;

impl Files {
    /// Describes what was `found`, under the `path` by which it was asked for.
    pub(super) fn describe(
        &self,
        filesystem: &Filesystem,
        path: &[u8],
        found: &Resolved,
    ) -> Result<Entry> {
        let mut entry = self.describe_without_link(filesystem, path, &found.inode)?;
        if found.inode.kind == Kind::Symlink {
            let target = String::from_utf8_lossy(&filesystem.read_link(&found.inode)?).into_owned();
            let end = if_present(self.resolve_in(filesystem, &found.path, true))?;
            let resolved =
                end.map(|it| self.describe_without_link(filesystem, &it.path, &it.inode));
            let resolved = resolved.transpose()?.map(Box::new);
            entry.link = Some(Box::new(Link { target, resolved }));
        }
        Ok(entry)
    }

    fn describe_without_link(
        &self,
        filesystem: &Filesystem,
        path: &[u8],
        inode: &Inode,
    ) -> Result<Entry> {
        let kind = match inode.kind {
            Kind::File => entry::Kind::File,
            Kind::Directory => entry::Kind::Folder,
            Kind::Symlink => entry::Kind::Symlink,
            _ => entry::Kind::Other,
        };
        let Time { seconds, nanoseconds } = inode.modified;
        let modified = seconds * 1000 + i64::from(nanoseconds / 1_000_000);
        let accounts = self.accounts()?;
        Ok(Entry {
            path: String::from_utf8_lossy(path).into_owned(),
            raw_path: if str::from_utf8(path).is_ok() {
                Bytes::new()
            } else {
                path.to_vec().into()
            },
            kind: kind.into(),
            size: inode.size,
            mode: inode.mode,
            uid: inode.uid,
            gid: inode.gid,
            owner: accounts.user_name(inode.uid),
            group: accounts.group_name(inode.gid),
            modified_unix_ms: modified.try_into().unwrap_or(0),
            link: None,
            attributes: user_attributes(filesystem.attributes(inode)?),
        })
    }
}

/// Those under `user.` that fit the limit, without that prefix.
fn user_attributes(attributes: Vec<Attribute>) -> BTreeMap<String, Bytes> {
    let mut room = (ATTRIBUTE_BYTES, ATTRIBUTE_BYTES);
    let kept = attributes.into_iter().filter_map(|Attribute { name, value }| {
        let key = str::from_utf8(&name).ok()?.strip_prefix("user.")?;
        room = (room.0.checked_sub(name.len())?, room.1.checked_sub(value.len())?);
        Some((key.to_owned(), value))
    });
    kept.collect()
}
