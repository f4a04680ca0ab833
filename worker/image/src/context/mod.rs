//! The files that a Dockerfile may copy: packed by the client, and read by the worker.

mod ignore;
mod pack;

use std::{
    io::{Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use self::pack::Tar;
pub use self::{ignore::Ignore, pack::pack};
use crate::{
    Budget, Digest, Error, Files, Placement, Result,
    archive::{Archive, Member, quoted, tidy},
    digest::Hasher,
    dockerfile::Effort,
    error::invalid,
    pattern, unpack,
};

#[derive(Debug)]
pub struct Context(Archive);

impl Context {
    pub const EMPTY: Self = Self(Archive::EMPTY);

    /// Takes in tars, which may be compressed, each with the folder that it goes in. They are kept
    /// in `scratch` until this is dropped. Blocks.
    pub fn read(
        tars: impl IntoIterator<Item = (PathBuf, impl Read)>,
        scratch: &Path,
        budget: &Budget,
    ) -> Result<Self> {
        Archive::read(tars, scratch, budget).map(Self).map_err(|it| it.about("the build context"))
    }

    /// Writes the tar that a guest needs for a step's files. Blocks.
    pub fn write(
        &self,
        files: &Files,
        to: &Placement,
        budget: &Budget,
        mut out: impl Write,
    ) -> Result<()> {
        if to.is_folder {
            out.write_all(pack::top()?.as_bytes())?;
        }
        let mut tar = match files {
            Files::Archive(path) => {
                let Member::File { content, .. } = self.find(path)?.1 else {
                    return Err(invalid!("{} is not a file", quoted(path)));
                };
                let walked = unpack::walk(content.clone(), out, budget, |_| Ok(()));
                return walked.map_err(|error| error.about(quoted(path)));
            }
            // The tar comes from the guest that holds them, and follows.
            Files::Built { .. } => return Ok(()),
            _ => Tar::new(out),
        };
        match files {
            Files::Inline { name, text } => {
                tar.file(name.as_ref(), 0o644, text.len() as u64, text.as_bytes())?;
            }
            Files::Context(paths) => self.visit(paths, |name, member| {
                budget.spend_entry()?;
                Ok(match member {
                    Member::Folder { mode } => tar.folder(name, *mode),
                    Member::Symlink(target) => tar.symlink(name, target),
                    Member::File { mode, content, .. } => {
                        budget.spend_bytes(content.left)?;
                        tar.file(name, *mode, content.left, content.clone())
                    }
                }?)
            })?,
            _ => {}
        }
        Ok(tar.finish()?)
    }

    fn find(&self, path: &Path) -> Result<(PathBuf, &Member)> {
        self.0.find(path).ok_or_else(|| {
            let path = quoted(path);
            Error::NotFound(format!(
                "{path} is not in the build context, or .dockerignore hides it"
            ))
        })
    }

    /// The paths that a source of `COPY` stands for. Only a wildcard may stand for none.
    pub(crate) fn matches(&self, source: &str, effort: &Effort) -> Result<Vec<PathBuf>> {
        let source = tidy(source.as_ref());
        // Such as `app/[id].tsx`, which is a name more often than a pattern.
        if !pattern::is_wild(&source.to_string_lossy()) || self.0.find(&source).is_some() {
            return self.find(&source).map(|_| source.clone()).map(|path| vec![path]);
        }
        let mut paths = vec![PathBuf::new()];
        for part in source.to_string_lossy().split('/') {
            if !pattern::is_wild(part) {
                effort.spend(paths.len() * part.len())?;
                paths.iter_mut().for_each(|path| path.push(part));
                continue;
            }
            let glob = effort.compile(part, true)?;
            for path in std::mem::take(&mut paths) {
                let Some((real, _)) = self.0.find(&path) else { continue };
                for (name, _) in self.0.below(&real) {
                    effort.spend(name.as_os_str().len())?;
                    if name.parent() == Some("".as_ref()) && glob.is_match(name) {
                        effort.keep(path.as_os_str().len() + name.as_os_str().len())?;
                        paths.push(path.join(name));
                    }
                }
            }
        }
        paths.retain(|path| self.0.find(path).is_some());
        Ok(paths)
    }

    pub(crate) fn is_folder(&self, path: &Path) -> bool {
        matches!(self.0.find(path), Some((_, Member::Folder { .. })))
    }

    /// Whether `ADD` unpacks it. As in Docker, the content decides and not the name.
    pub(crate) fn is_tar(&self, path: &Path) -> Result<bool> {
        let Member::File { content, .. } = self.find(path)?.1 else { return Ok(false) };
        let mut plain = unpack::decompress(content.clone()).map_err(|it| it.about(quoted(path)))?;
        let mut header = tar::Header::new_old();
        if plain.read_exact(header.as_mut_bytes()).is_err() {
            return Ok(false);
        }
        let claimed = header.cksum().ok();
        header.set_cksum();
        Ok(claimed == header.cksum().ok())
    }

    /// Changes exactly when what a copy of the paths would make does.
    pub(crate) fn digest(&self, paths: &[PathBuf], effort: &Effort) -> Result<Digest> {
        let mut hasher = Hasher::default();
        self.visit(paths, |name, member| {
            hasher.field(name.as_os_str().as_bytes());
            match member {
                Member::Folder { mode } => hasher.field("folder").field(mode.to_le_bytes()),
                Member::Symlink(to) => hasher.field("symlink").field(to.as_os_str().as_bytes()),
                Member::File { mode, digest, .. } => {
                    hasher.field("file").field(mode.to_le_bytes()).field(digest.as_str())
                }
            };
            effort.spend(name.as_os_str().len() + 100)
        })?;
        Ok(hasher.finish())
    }

    /// Shows a file under its own name, and a folder as its content.
    fn visit(
        &self,
        paths: &[PathBuf],
        mut visit: impl FnMut(&Path, &Member) -> Result<()>,
    ) -> Result<()> {
        paths.iter().try_for_each(|path| match self.find(path)? {
            (real, Member::Folder { .. }) => {
                self.0.below(&real).try_for_each(|(name, member)| visit(name, member))
            }
            (_, file) => visit(path.file_name().unwrap_or_default().as_ref(), file),
        })
    }
}
