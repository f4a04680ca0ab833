//! `COPY` and `ADD`. Each is one step, unless its sources are of different kinds.

use std::path::{Path, PathBuf};

use super::{Action, Files, Filter, Placement, Planner, recipe::RecipeKind, stage::State};
use crate::{
    Digest, Download, DownloadKind, Result, SymbolicMode,
    archive::normalize,
    dockerfile::{Copy, Expander, Origin},
    download::is_remote,
    error::invalid,
    pattern,
};

/// The sources that one step copies.
struct CopyBatch {
    files: Files,
    /// With `--parents`, the files are a directory, and these patterns select among its content.
    include: Vec<String>,
}

impl From<Files> for CopyBatch {
    fn from(files: Files) -> Self {
        Self { files, include: Vec::new() }
    }
}

impl Planner<'_> {
    pub(super) fn copy(&mut self, state: &mut State, stage: usize, copy: &Copy) -> Result<()> {
        let parts = self.parts(state, stage, copy)?;
        let to = self.placement(state, copy, &parts)?;
        if parts.is_empty() {
            self.note("nothing in the context matches");
        }
        let may_unpack = |part: &CopyBatch| match &part.files {
            Files::Download(it) => matches!(it.kind, DownloadKind::File { unpacks: true, .. }),
            files => matches!(files, Files::Archive(_)),
        };
        if (to.symbolic_mode.is_some() || !copy.exclude.is_empty()) && parts.iter().any(may_unpack)
        {
            self.note("--exclude and a symbolic --chmod do not apply to a tar that is unpacked");
        }
        for CopyBatch { files, include } in parts {
            let mut to = to.clone();
            to.filter.include = include;
            to.updates_dirs = self.updates_dirs(copy, &files);
            let content = self.content(&files, &to.filter)?;
            self.place(state, files, to, content.as_ref().map_or("", |it| it.as_str()))?;
        }
        Ok(())
    }

    /// BuildKit always updates the directories that exist. Here only `--chown` or `--chmod` does,
    /// so that a plain `COPY rootfs/ /` keeps its cache key, and leaves `/tmp` open to all. The
    /// directories of `--parents` lead to the files, and are not what those flags are meant for.
    fn updates_dirs(&self, copy: &Copy, files: &Files) -> bool {
        let may_hold_dirs = match files {
            Files::Context(paths) => paths.iter().any(|path| self.context.is_folder(path)),
            Files::Download(download) => download.is_repository(),
            Files::Built { .. } => true,
            _ => false,
        };
        // A list of steps names an owner for every copy.
        let is_asked = self.recipe.kind == RecipeKind::Dockerfile
            && (copy.chown.is_some() || copy.chmod.is_some());
        may_hold_dirs && is_asked && !copy.keeps_parents
    }

    pub(super) fn place(
        &mut self,
        state: &mut State,
        files: Files,
        to: Placement,
        content: &str,
    ) -> Result<()> {
        let patterns = to.filter.include.iter().chain(&to.filter.exclude);
        let patterns: usize = patterns.map(|pattern| pattern.len() + 1).sum();
        self.cost.spend_retained(to.destination.len() + to.owner.len() + patterns)?;
        state.disk = self.push(Some(&state.disk), Action::Copy { files, to }, content)?;
        Ok(())
    }

    /// A digest of the files, if a step names them but does not hold them.
    pub(super) fn content(&self, files: &Files, filter: &Filter) -> Result<Option<Digest>> {
        let paths = match files {
            Files::Context(paths) => &paths[..],
            Files::Archive(path) => std::slice::from_ref(path),
            Files::Download(download) => return self.version(download).map(Some),
            _ => return Ok(None),
        };
        self.context.digest(paths, filter, &self.cost).map(Some)
    }

    /// A download with no checksum has a stand-in until it has been fetched.
    fn version(&self, download: &Download) -> Result<Digest> {
        let stand_in = format!("{download:?}");
        self.cost.spend_retained(stand_in.len())?;
        let version = download.checksum.as_ref().or(self.recipe.versions.get(download));
        Ok(Digest::of(version.unwrap_or(&stand_in).as_bytes()))
    }

    fn placement(&self, state: &State, copy: &Copy, parts: &[CopyBatch]) -> Result<Placement> {
        let expander = self.expander(state);
        let destination = expander.word(&copy.destination)?;
        let is_folder = matches!(destination.rsplit('/').next(), Some("" | "." | ".."))
            || match parts {
                [CopyBatch { files: Files::Context(paths), .. }] => {
                    paths.len() > 1 || paths.iter().all(|path| self.context.is_folder(path))
                }
                [CopyBatch { files: Files::Inline { .. } | Files::Built { .. }, .. }] => false,
                [CopyBatch { files: Files::Download(download), .. }] => download.is_repository(),
                _ => true,
            };
        let (mode, symbolic_mode) = mode(copy, expander)?;
        let exclude = copy.exclude.iter().map(|pattern| expander.word(pattern));
        Ok(Placement {
            updates_dirs: false,
            destination: state.absolute(&destination),
            is_folder,
            owner: owner(copy, expander)?,
            mode,
            symbolic_mode,
            filter: Filter { include: Vec::new(), exclude: exclude.collect::<Result<_>>()? },
        })
    }

    fn parts(&mut self, state: &State, stage: usize, copy: &Copy) -> Result<Vec<CopyBatch>> {
        let from = match &copy.from {
            Some(name) => Some(self.resolve(&self.recipe.copy_source(stage, name)?)?.0),
            None => None,
        };
        let (expander, mut parts) = (self.expander(state), Vec::<CopyBatch>::new());
        let mut checksum = copy.checksum.as_deref().map(|it| expander.word(it)).transpose()?;
        if checksum.is_some() && copy.sources.len() > 1 {
            return Err(invalid!("--checksum takes one source"));
        }
        for origin in &copy.sources {
            let source = match origin {
                Origin::Path(path) => expander.word(path)?,
                Origin::Heredoc { name, body, is_quoted } => {
                    let text = if *is_quoted { body.clone() } else { expander.body(body)? };
                    if name.contains('/') || name.trim_matches('.').is_empty() {
                        return Err(invalid!("`{name:.80}` cannot be a file's name"));
                    }
                    parts.push(Files::Inline { name: name.clone(), text }.into());
                    continue;
                }
            };
            if is_remote(&source) && !copy.is_add {
                return Err(invalid!("COPY takes only local files; fetch others with ADD"));
            } else if is_remote(&source) {
                parts.push(Files::Download(Download::new(&source, copy, checksum.take())?).into());
            } else if copy.keeps_parents {
                self.add_with_parents(&mut parts, from.as_ref(), &source)?;
            } else if let Some(step) = &from {
                parts.push(Files::built(step, &source).into());
            } else {
                for path in self.context.matches(&source, &self.cost)? {
                    self.add_path(&mut parts, path, copy.unpacks.unwrap_or(copy.is_add))?;
                }
            }
        }
        match checksum {
            Some(_) => Err(invalid!("--checksum is for a URL or a git repository")),
            None => Ok(parts),
        }
    }

    fn add_path(&self, parts: &mut Vec<CopyBatch>, path: PathBuf, unpacks: bool) -> Result<()> {
        if unpacks && self.context.is_tar(&path, &self.cost)? {
            parts.push(Files::Archive(path).into());
        } else if let Some(CopyBatch { files: Files::Context(paths), .. }) = parts.last_mut() {
            paths.push(path);
        } else {
            parts.push(Files::Context(vec![path]).into());
        }
        Ok(())
    }

    /// Keeps the source's directories, or only those after a `/./` if it has one.
    fn add_with_parents(
        &self,
        parts: &mut Vec<CopyBatch>,
        from: Option<&Digest>,
        source: &str,
    ) -> Result<()> {
        let (top, below) = source.split_once("/./").unwrap_or(("", source));
        let files = match from {
            Some(step) => Files::built(step, top),
            None => {
                if !pattern::has_wildcard(source) {
                    self.context.require(&normalize(Path::new(source)))?;
                }
                Files::Context(self.context.matches(top, &self.cost)?)
            }
        };
        // The slash keeps a name that starts with `!` from being read as an exception.
        let pattern = match format!("/{}", normalize(below.as_ref()).display()) {
            pattern if pattern == "/" => "/**".to_owned(),
            pattern => pattern,
        };
        match parts.last_mut() {
            Some(last) if last.files == files => last.include.push(pattern),
            _ => parts.push(CopyBatch { files, include: vec![pattern] }),
        }
        Ok(())
    }
}

/// A uid alone is the gid too.
fn owner(copy: &Copy, expander: Expander) -> Result<String> {
    let owner = expander.word(copy.chown.as_deref().unwrap_or_default())?;
    Ok(if owner.parse::<u32>().is_ok() { format!("{owner}:{owner}") } else { owner })
}

fn mode(copy: &Copy, expander: Expander) -> Result<(Option<u32>, Option<SymbolicMode>)> {
    let Some(written) = &copy.chmod else { return Ok((None, None)) };
    let text = expander.word(written)?;
    match u32::from_str_radix(&text, 8) {
        Ok(mode @ ..=0o7777) if !text.starts_with('+') => Ok((Some(mode), None)),
        _ => Ok((None, Some(text.parse()?))),
    }
}
