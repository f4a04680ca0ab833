//! The files that a Dockerfile may copy: packed by the client, and read by the worker.

mod ignore;
mod pack;
mod selection;

use std::{
    io::{ErrorKind, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

pub use self::{ignore::Ignore, pack::pack};
use self::{pack::Tar, selection::Selection};
use crate::{
    Budget, Digest, Error, Files, Filter, Placement, Result,
    archive::{Archive, Member, Slice, normalize, quoted},
    digest::Hasher,
    dockerfile::CostMeter,
    error::invalid,
    pattern, unpack,
};

/// What planning is charged for decoding the first block of bzip2 or xz.
const SLOW_START_COST: usize = 256 << 10;

#[derive(Debug)]
pub struct Context(Archive);

impl Context {
    pub const EMPTY: Self = Self(Archive::EMPTY);

    /// Reads tars, which may be compressed, each with the directory that it goes in. They are kept
    /// in `scratch` until the context is dropped. This call blocks.
    pub fn read(
        tars: impl IntoIterator<Item = (PathBuf, impl Read)>,
        scratch: &Path,
        budget: &Budget,
    ) -> Result<Self> {
        Archive::read(tars, scratch, budget)
            .map(Self)
            .map_err(|it| it.with_context("the build context"))
    }

    /// As [`Self::read`], for the tar of what an `ADD` has fetched.
    pub fn read_download(tar: impl Read, scratch: &Path, budget: &Budget) -> Result<Self> {
        let archive = Archive::read([(PathBuf::new(), tar)], scratch, budget);
        archive.map(Self).map_err(|it| it.with_context("the download"))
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
                let walked = unpack::walk(self.file(path)?.0, out, budget, |_| Ok(()));
                return walked.map_err(|error| error.with_context(quoted(path)));
            }
            // The guest that holds these files produces their tar, which is sent after this.
            Files::Built { .. } => return Ok(()),
            _ => Tar::new(out),
        };
        let changed = |mode: u32, is_dir: bool| {
            to.symbolic_mode.as_ref().map_or(mode, |change| change.apply(mode, is_dir))
        };
        let cost = CostMeter::default();
        match files {
            Files::Inline { name, text } => {
                tar.file(name.as_ref(), changed(0o644, false), text.len() as u64, text.as_bytes())?;
            }
            Files::Context(paths) => self.visit(paths, &to.filter, &cost, |name, member| {
                budget.spend_entry()?;
                Ok(match member {
                    Member::Dir { mode } => tar.dir(name, changed(*mode, true)),
                    Member::Symlink(target) => tar.symlink(name, target),
                    Member::File { mode, content, .. } => {
                        budget.spend_bytes(content.left)?;
                        tar.file(name, changed(*mode, false), content.left, content.clone())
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

    /// A regular file's content and digest.
    pub(crate) fn file(&self, path: &Path) -> Result<(Slice, &Digest)> {
        match self.find(path)?.1 {
            Member::File { content, digest, .. } => Ok((content.clone(), digest)),
            _ => Err(invalid!("{} is not a file", quoted(path))),
        }
    }

    /// The paths that a source of `COPY` stands for. Only a wildcard may stand for none.
    pub(crate) fn matches(&self, source: &str, cost: &CostMeter) -> Result<Vec<PathBuf>> {
        let source = normalize(source.as_ref());
        // An exact match wins, since a source such as `app/[id].tsx` is more often a name than a
        // pattern.
        if !pattern::has_wildcard(&source.to_string_lossy()) || self.0.find(&source).is_some() {
            return self.find(&source).map(|_| source.clone()).map(|path| vec![path]);
        }
        let mut paths = vec![PathBuf::new()];
        for part in source.to_string_lossy().split('/') {
            if !pattern::has_wildcard(part) {
                cost.spend(paths.len() * part.len())?;
                paths.iter_mut().for_each(|path| path.push(part));
                continue;
            }
            let glob = cost.compile(part)?;
            for path in std::mem::take(&mut paths) {
                let Some((real, _)) = self.0.find(&path) else { continue };
                for (name, _) in self.0.below(&real) {
                    cost.spend(name.as_os_str().len())?;
                    if name.parent() == Some("".as_ref()) && glob.is_match(name) {
                        cost.spend_retained(path.as_os_str().len() + name.as_os_str().len())?;
                        paths.push(path.join(name));
                    }
                }
            }
        }
        paths.retain(|path| self.0.find(path).is_some());
        Ok(paths)
    }

    /// Fails unless the path exists. It may be a symlink that leads nowhere.
    pub(crate) fn require(&self, path: &Path) -> Result<()> {
        let dir = path.parent().and_then(|dir| self.0.find(dir));
        match dir.zip(path.file_name()) {
            Some(((dir, _), name)) if self.0.contains(&dir.join(name)) => Ok(()),
            _ => self.find(path).map(drop),
        }
    }

    pub(crate) fn is_folder(&self, path: &Path) -> bool {
        matches!(self.0.find(path), Some((_, Member::Dir { .. })))
    }

    /// Whether `ADD` unpacks it. As in Docker, the content decides and not the name.
    pub(crate) fn is_tar(&self, path: &Path, cost: &CostMeter) -> Result<bool> {
        let Member::File { content, .. } = self.find(path)?.1 else { return Ok(false) };
        cost.spend(if unpack::is_slow_to_start(content.clone())? { SLOW_START_COST } else { 512 })?;
        let mut plain =
            unpack::decompress(content.clone()).map_err(|it| it.with_context(quoted(path)))?;
        let mut header = tar::Header::new_old();
        match plain.read_exact(header.as_mut_bytes()) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                return Err(unpack::malformed(error).with_context(quoted(path)));
            }
            Err(_) => return Ok(false),
        }
        let claimed = header.cksum().ok();
        header.set_cksum();
        Ok(claimed == header.cksum().ok())
    }

    /// A digest that changes exactly when the result of copying `paths` does.
    pub(crate) fn digest(
        &self,
        paths: &[PathBuf],
        filter: &Filter,
        cost: &CostMeter,
    ) -> Result<Digest> {
        let mut hasher = Hasher::default();
        self.visit(paths, filter, cost, |name, member| {
            hasher.field(name.as_os_str().as_bytes());
            match member {
                Member::Dir { mode } => hasher.field("folder").field(mode.to_le_bytes()),
                Member::Symlink(to) => hasher.field("symlink").field(to.as_os_str().as_bytes()),
                Member::File { mode, digest, .. } => {
                    hasher.field("file").field(mode.to_le_bytes()).field(digest.as_str())
                }
            };
            cost.spend(name.as_os_str().len() + 100)
        })?;
        Ok(hasher.finish())
    }

    /// Visits a file under its own name, and a directory's content without the directory.
    fn visit(
        &self,
        paths: &[PathBuf],
        filter: &Filter,
        cost: &CostMeter,
        mut visit: impl FnMut(&Path, &Member) -> Result<()>,
    ) -> Result<()> {
        let selection = Selection::new(filter, cost)?;
        paths.iter().try_for_each(|path| match self.find(path)? {
            (real, Member::Dir { .. }) => selection.visit(self.0.below(&real), &mut visit),
            (_, file) => visit(path.file_name().unwrap_or_default().as_ref(), file),
        })
    }
}
