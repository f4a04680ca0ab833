//! Unpacks a tar that a hostile guest wrote.
//!
//! Nothing is written outside the target because no symbolic link is ever followed: each step of a
//! path must be a real directory, a directory is never replaced, and a file is always made anew.

use std::{
    cell::Cell,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Read},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Entry, EntryType};

const MAX_ENTRIES: usize = 1_000_000;
const MAX_DEPTH: usize = 256;
/// The tar library holds an entry's long names and attributes in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Returns how many entries were left out for being devices or the like.
pub fn unpack(tar: impl Read, target: &Path) -> Result<u64> {
    let mut tree = Target { root: target, skipped: 0 };
    let mut new_root = !target.is_dir();
    if new_root {
        fs::create_dir(target).with_context(|| format!("cannot make {}", target.display()))?;
    }
    let remaining = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(LimitedReader { inner: tar, remaining: &remaining });
    let mut dirs = Vec::new();
    for (index, entry) in archive.entries()?.enumerate() {
        ensure!(index < MAX_ENTRIES, "the folder has over {MAX_ENTRIES} entries; copy it in parts");
        let mut entry = entry.context("cannot read the sandbox's archive")?;
        remaining.set(u64::MAX);
        let name = entry.path()?.into_owned();
        let failed = || format!("cannot unpack {:.200}", name.display().to_string());
        let path = tree.locate(&name).with_context(failed)?;
        let mode = entry.header().mode().with_context(failed)? & 0o777;
        if !entry.header().entry_type().is_dir() {
            tree.write_entry(&mut entry, &path, mode).with_context(failed)?;
        } else if path == target {
            dirs.extend(std::mem::take(&mut new_root).then_some((path, mode)));
        } else if make_dir(&path).with_context(failed)? {
            dirs.push((path, mode));
        }
        io::copy(&mut entry, &mut io::sink())?;
        remaining.set(MAX_HEADER_BYTES);
    }
    // Reading on shows a download that broke off just where an archive could have ended.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    // Last and deepest first, as a directory's own mode may forbid filling it.
    for (path, mode) in dirs.into_iter().rev() {
        fs::set_permissions(&path, Permissions::from_mode(mode & !0o022))
            .with_context(|| format!("cannot set the mode of {}", path.display()))?;
    }
    Ok(tree.skipped)
}

struct Target<'a> {
    root: &'a Path,
    skipped: u64,
}

impl Target<'_> {
    /// Where an entry belongs. All above that are real directories on return.
    fn locate(&self, name: &Path) -> Result<PathBuf> {
        ensure!(name.components().count() <= MAX_DEPTH, "it is over {MAX_DEPTH} folders deep");
        let mut path = self.root.to_owned();
        for component in name.components() {
            match component {
                Component::CurDir => {}
                Component::Normal(step) => {
                    if path != self.root {
                        make_dir(&path)?;
                    }
                    path.push(step);
                }
                _ => bail!("it leads outside the target"),
            }
        }
        Ok(path)
    }

    fn write_entry(&mut self, entry: &mut Entry<impl Read>, path: &Path, mode: u32) -> Result<()> {
        ensure!(path != self.root, "it would replace the target");
        let link = entry.link_name()?.map(PathBuf::from).context("the link leads nowhere");
        match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                remove_existing(path)?;
                let mut file =
                    File::options().write(true).create_new(true).mode(mode).open(path)?;
                ensure!(io::copy(entry, &mut file)? == entry.size(), "it is cut short");
            }
            EntryType::Symlink => {
                remove_existing(path)?;
                symlink(link?, path)?;
            }
            EntryType::Link => {
                let original = self.locate(&link?)?;
                remove_existing(path)?;
                fs::hard_link(original, path)?;
            }
            _ => self.skipped += 1,
        }
        Ok(())
    }
}

/// Says whether the directory is new.
fn make_dir(path: &Path) -> Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(existing) if existing.is_dir() => Ok(false),
        Ok(_) => bail!("{} is a link or a file, where a folder is needed", path.display()),
        Err(_) => Ok(DirBuilder::new().mode(0o755).create(path).map(|()| true)?),
    }
}

fn remove_existing(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// A reader that fails once it has read more than `remaining` bytes.
struct LimitedReader<'a, R> {
    inner: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.remaining.get().checked_sub(count as u64);
        self.remaining.set(left.ok_or_else(|| io::Error::other("a header is over 1 MiB"))?);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use EntryType::{Char, Directory, GNULongName, Link, Regular, Symlink};

    use super::*;

    /// Each entry is a kind, a name, and the content or the link's target.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for &(kind, name, mut content) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            if matches!(kind, Symlink | Link) {
                header.set_link_name_literal(std::mem::take(&mut content)).unwrap();
            }
            header.set_entry_type(kind);
            header.set_mode(0o6700);
            header.set_size(content.len() as u64);
            header.set_cksum();
            tar.append(&header, content.as_bytes()).unwrap();
        }
        tar.into_inner().unwrap()
    }

    #[test]
    fn nothing_outside_the_target_changes() {
        let outer = tempfile::tempdir().unwrap();
        let victim = outer.path().join("victim");
        fs::write(&victim, "safe").unwrap();
        let cases: [(&[_], bool); 8] = [
            (&[(Regular, "../victim", "x")], false),
            (&[(Regular, victim.to_str().unwrap(), "x")], false),
            (&[(Symlink, "up", ".."), (Regular, "up/victim", "x")], false),
            (&[(Symlink, "up", ".."), (Directory, "up", "")], false),
            (&[(Symlink, "up", ".."), (Link, "a", "up/victim")], false),
            (&[(Link, "a", "../victim")], false),
            (&[(Symlink, ".", "..")], false),
            (&[(Symlink, "a", "../victim"), (Regular, "a", "x")], true),
        ];
        for (index, (entries, allowed)) in cases.into_iter().enumerate() {
            let result = unpack(&archive(entries)[..], &outer.path().join(index.to_string()));
            assert_eq!(result.is_ok(), allowed, "{entries:?}");
            assert_eq!(fs::read_to_string(&victim).unwrap(), "safe");
        }
    }

    #[test]
    fn devices_and_setuid_bits_are_left_out() {
        let target = tempfile::tempdir().unwrap();
        let tar = archive(&[(Char, "null", ""), (Regular, "su", "x")]);
        assert_eq!(unpack(&tar[..], target.path()).unwrap(), 1);
        assert!(!target.path().join("null").exists());
        let mode = fs::metadata(target.path().join("su")).unwrap().permissions().mode();
        assert_eq!(mode & 0o7777, 0o700);
    }

    #[test]
    fn a_huge_header_and_a_cut_file_are_errors() {
        let target = tempfile::tempdir().unwrap();
        let long = "a".repeat(2 << 20);
        let error = unpack(&archive(&[(GNULongName, "n", &long)])[..], target.path()).unwrap_err();
        assert!(format!("{error:#}").contains("over 1 MiB"), "{error:#}");
        assert!(unpack(&archive(&[(Regular, "f", &long)])[..2048], target.path()).is_err());
    }
}
