//! Uploaded tars, each kept whole in an unlinked temporary file and read by member.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufWriter, Read},
    ops::Bound,
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use tar::{Entry, EntryType};

use crate::{
    Budget, Digest, Error, Result,
    digest::Hasher,
    error::invalid,
    limits::{NAME_BYTES, SYMLINKS},
    unpack,
};

#[derive(Debug)]
pub struct Archive {
    /// Every parent directory of a member is a member too, except the root.
    members: BTreeMap<PathBuf, Member>,
    name_bytes: usize,
}

#[derive(Clone, Debug)]
pub enum Member {
    Dir { mode: u32 },
    File { mode: u32, content: Slice, digest: Digest },
    Symlink(PathBuf),
}

const IMPLIED: Member = Member::Dir { mode: 0o755 };

impl Archive {
    pub const EMPTY: Self = Self { members: BTreeMap::new(), name_bytes: 0 };

    /// Each tar goes in the directory that comes with it, and is laid over those before it.
    pub fn read(
        tars: impl IntoIterator<Item = (PathBuf, impl Read)>,
        scratch: &Path,
        budget: &Budget,
    ) -> Result<Self> {
        let mut archive = Self::EMPTY;
        for (top, tar) in tars {
            let file = Arc::new(tempfile::tempfile_in(scratch)?);
            let out = BufWriter::with_capacity(64 << 10, &*file);
            unpack::walk(tar, out, budget, |entry| archive.add(&top, entry, &file))?;
        }
        Ok(archive)
    }

    fn add(&mut self, top: &Path, entry: &mut Entry<impl Read>, file: &Arc<File>) -> Result<()> {
        let within = |path: &Path| normalize(&top.join(normalize(path)));
        let path = within(&entry.path()?);
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let mode = entry.header().mode().map_err(unpack::malformed)? & 0o7777;
        self.count(&link)?;
        let member = match entry.header().entry_type() {
            EntryType::Directory => Member::Dir { mode },
            EntryType::Symlink => Member::Symlink(link),
            EntryType::Link => match self.members.get(&within(&link)) {
                Some(file @ Member::File { .. }) => file.clone(),
                _ => return Err(invalid!("{} is a hard link to no file", quoted(&path))),
            },
            EntryType::Regular | EntryType::Continuous => {
                let mut hasher = Hasher::default();
                let left = io::copy(entry, &mut hasher).map_err(unpack::malformed)?;
                if left != entry.size() {
                    return Err(invalid!("it ends in the middle of {}", quoted(&path)));
                }
                let content = Slice { file: file.clone(), offset: entry.raw_file_position(), left };
                Member::File { mode, content, digest: hasher.finish() }
            }
            _ => return Ok(()),
        };
        for dir in path.ancestors().skip(1).filter(|dir| *dir != "") {
            match self.members.get(dir) {
                Some(Member::Dir { .. }) => break,
                Some(_) => return Err(invalid!("{} is not a folder", quoted(dir))),
                None => self.insert(dir.into(), IMPLIED)?,
            }
        }
        if path == Path::new("") { Ok(()) } else { self.insert(path, member) }
    }

    fn insert(&mut self, path: PathBuf, member: Member) -> Result<()> {
        self.count(&path)?;
        self.members.insert(path, member);
        Ok(())
    }

    fn count(&mut self, name: &Path) -> Result<()> {
        self.name_bytes += name.as_os_str().len();
        if self.name_bytes > NAME_BYTES {
            return Err(Error::TooLarge(format!("its names exceed {} MiB", NAME_BYTES >> 20)));
        }
        Ok(())
    }

    /// Finds a member and its resolved path. Symlinks are followed, and cannot lead out of the
    /// archive.
    pub fn find(&self, path: &Path) -> Option<(PathBuf, &Member)> {
        let (mut real, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { break };
            let mut next = parts.as_path().to_owned();
            match part {
                Component::Normal(name) => {
                    real.push(name);
                    if let Member::Symlink(target) = self.members.get(&real)? {
                        links = Some(links + 1).filter(|&links| links <= SYMLINKS)?;
                        real.pop();
                        next = target.join(next);
                    }
                }
                Component::ParentDir => _ = real.pop(),
                Component::RootDir => real.clear(),
                _ => {}
            }
            rest = next;
        }
        let member = self.members.get(&real).unwrap_or(&IMPLIED);
        Some((real, member))
    }

    /// Whether it has a member of exactly this path.
    pub fn contains(&self, path: &Path) -> bool {
        self.members.contains_key(path)
    }

    /// The members below a directory, in order, with paths relative to it.
    pub fn below<'a>(&'a self, dir: &Path) -> impl Iterator<Item = (&'a Path, &'a Member)> {
        let after = self.members.range::<Path, _>((Bound::Excluded(dir), Bound::Unbounded));
        after.map_while(move |(path, member)| Some((path.strip_prefix(dir).ok()?, member)))
    }
}

/// Returns a relative path with no `.` or `..` in it. The root is the empty path.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normalize = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(part) => normalize.push(part),
            Component::ParentDir => _ = normalize.pop(),
            _ => {}
        }
    }
    normalize
}

pub fn quoted(path: &Path) -> String {
    format!("`{:.200}`", path.to_string_lossy())
}

/// A part of a file, which any number of readers can share.
#[derive(Clone, Debug)]
pub struct Slice {
    file: Arc<File>,
    offset: u64,
    pub left: u64,
}

impl Slice {
    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { left: file.metadata()?.len(), offset: 0, file: Arc::new(file) })
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(self.left.try_into().unwrap_or(usize::MAX));
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += count as u64;
        self.left -= count as u64;
        Ok(count)
    }
}
