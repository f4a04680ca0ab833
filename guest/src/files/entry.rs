//! Describes a file or directory. Also makes the changes whose reply is such a description.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
};

use coppice_proto::{
    Code, Result,
    agent::{
        AttributesRequest, Entry, Folder, MoveRequest, PathRequest,
        entry::{Kind, Link},
    },
};
use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, RenameFlags, renameat2},
};

use super::{NewDirs, UNSYNCED, at_path, attributes, invalid_input};
use crate::{
    failure::{cannot, quoted},
    user::AccountNames,
};

pub async fn stat(request: PathRequest) -> Result<Entry> {
    at_path(request, "find", |path, _| describe(path, &AccountNames::read())).await
}

pub async fn create_dir(request: PathRequest) -> Result<Folder> {
    at_path(request, "make the folder", |path, owner| {
        let dirs = NewDirs::up_to(path, owner)?;
        if !path.is_dir() {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, "a file has that name"));
        }
        let made = !dirs.0.is_empty();
        UNSYNCED.add(path);
        dirs.keep();
        Ok(Folder { entry: Some(describe(path, &AccountNames::read())?), made })
    })
    .await
}

pub async fn rename(MoveRequest { source, destination, overwrite }: MoveRequest) -> Result<Entry> {
    if destination.is_empty() {
        return Err(Code::InvalidRequest.because("the destination is empty"));
    }
    let moved = at_path(source.unwrap_or_default(), "move", move |from, owner| {
        from.symlink_metadata()?;
        let to = owner.resolve(&destination);
        let rename = || {
            let dirs = NewDirs::up_to(to.parent().unwrap_or(&to), owner)?;
            let flags =
                if overwrite { RenameFlags::empty() } else { RenameFlags::RENAME_NOREPLACE };
            renameat2(AT_FDCWD, from, AT_FDCWD, &to, flags).map_err(|errno| match errno {
                Errno::EXDEV => invalid_input("that is on another filesystem; use `mv`"),
                Errno::EINVAL if to.starts_with(from) => invalid_input("that is inside it"),
                _ => errno.into(),
            })?;
            // A command may have written what was moved, which must not arrive empty.
            if to.is_dir() {
                UNSYNCED.add_tree(&to);
            }
            UNSYNCED.add(&to);
            UNSYNCED.add_parent_of(from);
            dirs.keep();
            describe(&to, &AccountNames::read())
        };
        Ok(rename().map_err(|error| cannot(&format!("move {} to", quoted(from)), &to, &error)))
    });
    moved.await?
}

pub async fn set_attributes(request: AttributesRequest) -> Result<Entry> {
    at_path(request.file.unwrap_or_default(), "set the attributes of", move |path, _| {
        let file = fs::canonicalize(path)?;
        attributes::write(&file, &request.attributes)?;
        UNSYNCED.add(&file);
        describe(path, &AccountNames::read())
    })
    .await
}

pub fn describe(path: &Path, names: &AccountNames) -> io::Result<Entry> {
    let metadata = path.symlink_metadata()?;
    let mut entry = describe_without_link(path, &metadata, names);
    if metadata.is_symlink() {
        let resolved = fs::canonicalize(path)
            .and_then(|end| Ok(Box::new(describe_without_link(&end, &end.metadata()?, names))));
        let target = fs::read_link(path)?.to_string_lossy().into_owned();
        entry.link = Some(Box::new(Link { target, resolved: resolved.ok() }));
    }
    Ok(entry)
}

fn describe_without_link(path: &Path, metadata: &Metadata, names: &AccountNames) -> Entry {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Folder,
        kind if kind.is_symlink() => Kind::Symlink,
        _ => Kind::Other,
    };
    let modified =
        metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000);
    Entry {
        path: path.to_string_lossy().into_owned(),
        kind: kind.into(),
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        owner: names.user(metadata.uid()),
        group: names.group(metadata.gid()),
        modified_unix_ms: modified.try_into().unwrap_or(0),
        link: None,
        attributes: attributes::read(path),
        ..Entry::default()
    }
}
