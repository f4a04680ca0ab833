//! One change to a disk, and the key of its result.

use std::{collections::BTreeMap, path::PathBuf};

use super::Source;
use crate::{
    Checkout, Digest, Download, DownloadKind, Location, SymbolicMode, archive::normalize,
    digest::Hasher,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// Names the disk after the step. It covers the parent's key and all that the step reads.
    pub key: Digest,
    /// The disk that the step changes. `Empty` and `Template` have none.
    pub parent: Option<Digest>,
    /// The instruction that asked for the step, if the recipe has instructions.
    pub location: Option<Location>,
    pub title: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// A filesystem that holds nothing.
    Empty,
    /// Another template's disk, as it is.
    Template(Source),
    Layer {
        image: Source,
        index: usize,
    },
    Run(Run),
    Copy {
        files: Files,
        to: Placement,
    },
    /// Removes what cache mounts hold. Until this last step they are hidden on the disk, so that
    /// they pass from one step to the next even if the first is cached.
    RemoveCaches,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub program: Program,
    pub env: BTreeMap<String, String>,
    /// Empty means root.
    pub user: String,
    pub workdir: String,
    pub is_offline: bool,
    /// A mount comes after any mount that it is inside.
    pub mounts: Vec<Mount>,
    /// The variables whose values are secrets.
    pub secret_env: BTreeMap<String, Secret>,
}

/// A directory or a file that one step sees, and that is not in its result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// An absolute path.
    pub target: String,
    pub kind: MountKind,
    pub is_read_only: bool,
    /// The owner and mode of a secret, or of a cache that is new.
    pub owner: String,
    pub mode: u32,
    /// What a bind mount shows, or what a new cache starts with, and where the guest is to keep it.
    pub files: Option<(Files, Placement)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MountKind {
    Bind,
    /// Mounts with the same digest share their directory.
    Cache(Digest),
    /// Zero leaves the size to the kernel.
    Tmpfs {
        bytes: u64,
    },
    Secret(Secret),
}

/// Names a build secret. A plan never sees the value, so no key can depend on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub id: String,
    /// If false, the step runs without a secret that the build lacks.
    pub is_required: bool,
}

impl Run {
    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let mounted = self.mounts.iter().filter_map(|mount| match &mount.kind {
            MountKind::Secret(secret) => Some(secret),
            _ => None,
        });
        mounted.chain(self.secret_env.values())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Program {
    Argv(Vec<String>),
    /// Begins with `#!`. It is run from a file that does not stay on the disk.
    Script(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Files {
    /// Only the destination is made, if it is missing.
    Nothing,
    /// Files of the context, and the content of its directories.
    Context(Vec<PathBuf>),
    /// The content of a tar in the context.
    Archive(PathBuf),
    Inline {
        name: String,
        text: String,
    },
    /// What a pattern matches on the disk that another step made.
    Built {
        step: Digest,
        pattern: String,
    },
    Download(Download),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// An absolute path.
    pub destination: String,
    /// If false, a single file takes the destination's name, unless a directory has that name.
    pub is_folder: bool,
    /// A name or a uid, or either with `:group`. Empty keeps each file's own.
    pub owner: String,
    pub mode: Option<u32>,
    /// It is applied to each file before the file is sent to the guest.
    pub symbolic_mode: Option<SymbolicMode>,
    pub filter: Filter,
    /// Whether a directory that exists inside the destination takes the copy's owner and mode.
    pub updates_dirs: bool,
}

/// Selects among the content of a directory that is copied, with patterns like those of
/// `.dockerignore`. The directories above a selected file are copied with it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Filter {
    /// If this is empty, everything is included.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

impl Files {
    pub(super) fn built(step: &Digest, source: &str) -> Self {
        let pattern = format!("/{}", normalize(source.as_ref()).display());
        Self::Built { step: step.clone(), pattern }
    }
}

impl Step {
    /// The disks that must exist before it runs.
    pub fn needs(&self) -> impl Iterator<Item = &Digest> {
        let read = self.inputs().into_iter().filter_map(|(files, _)| match files {
            Files::Built { step, .. } => Some(step),
            _ => None,
        });
        self.parent.iter().chain(read)
    }

    pub fn download(&self) -> Option<&Download> {
        match &self.action {
            Action::Copy { files: Files::Download(download), .. } => Some(download),
            _ => None,
        }
    }

    /// The files that must be sent to the guest for it.
    pub fn inputs(&self) -> Vec<(&Files, &Placement)> {
        match &self.action {
            Action::Copy { files, to } => vec![(files, to)],
            Action::Run(run) => {
                let mounted = run.mounts.iter().filter_map(|mount| mount.files.as_ref());
                mounted.map(|(files, to)| (files, to)).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Action {
    /// `content` identifies what the action names but does not hold. Names are left out, so that
    /// two images with the same first layers have the same first keys.
    ///
    /// An option that is not used adds nothing to a key, so that the cache outlives a new option.
    pub(super) fn key(&self, parent: &Digest, content: &str) -> Digest {
        let mut hasher = Hasher::default();
        hasher.field(parent.as_str()).field(content);
        match self {
            Self::Empty => _ = hasher.field("empty"),
            Self::Template(_) => _ = hasher.field("template"),
            Self::Layer { .. } => _ = hasher.field("layer"),
            Self::RemoveCaches => _ = hasher.field("remove caches"),
            Self::Run(run) => hash_run(&mut hasher, run),
            Self::Copy { files, to } => hash_copy(&mut hasher, files, to),
        }
        hasher.finish()
    }
}

fn hash_run(hasher: &mut Hasher, run: &Run) {
    let Run { program, env, user, workdir, is_offline, mounts, secret_env } = run;
    match program {
        Program::Argv(argv) => hasher.field("run").list(argv),
        Program::Script(script) => hasher.field("script").field(script),
    };
    hasher.list(env.iter().flat_map(|(name, value)| [name, value]));
    hasher.field(user).field(workdir).field([u8::from(*is_offline)]);
    for Mount { target, kind, is_read_only, owner, mode, files } in mounts {
        match kind {
            MountKind::Bind => hasher.field("bind"),
            MountKind::Cache(name) => hasher.field("cache").field(name.as_str()),
            MountKind::Tmpfs { bytes } => hasher.field("tmpfs").field(bytes.to_le_bytes()),
            MountKind::Secret(Secret { id, is_required }) => {
                hasher.field("secret").field(id).field([u8::from(*is_required)])
            }
        };
        hasher
            .field(target)
            .field([u8::from(*is_read_only)])
            .field(owner)
            .field(mode.to_le_bytes());
        if let Some((files, to)) = files {
            hash_copy(hasher, files, to);
        }
    }
    for (name, Secret { id, is_required }) in secret_env {
        hasher.field("secret variable").field(name).field(id).field([u8::from(*is_required)]);
    }
}

fn hash_copy(hasher: &mut Hasher, files: &Files, to: &Placement) {
    let Placement { destination, is_folder, owner, mode, symbolic_mode, filter, updates_dirs } = to;
    match files {
        Files::Nothing => hasher.field("folder"),
        Files::Context(_) => hasher.field("copy"),
        Files::Archive(_) => hasher.field("unpack"),
        Files::Inline { name, text } => hasher.field("write").field(name).field(text),
        Files::Built { step, pattern } => hasher.field("take").field(step.as_str()).field(pattern),
        // The URL is left out, since it may be signed anew for each build.
        Files::Download(Download { kind: DownloadKind::File { name, unpacks }, .. }) => {
            hasher.field("download").field(name).field([u8::from(*unpacks)])
        }
        Files::Download(Download { url, kind: DownloadKind::Git(checkout), .. }) => {
            let Checkout { reference, subdir, keeps_git_dir, has_submodules } = checkout;
            let options = [*keeps_git_dir, *has_submodules].map(u8::from);
            hasher.field("clone").field(url).field(reference).field(subdir).field(options)
        }
    };
    hasher.field(destination).field([u8::from(*is_folder)]).field(owner);
    hasher.list(mode.map(u32::to_le_bytes));
    if let Some(mode) = symbolic_mode {
        hasher.field("chmod").field(mode.as_str());
    }
    if *updates_dirs {
        hasher.field("update folders");
    }
    if *filter != Filter::default() {
        hasher.field("filter").list(&filter.include).list(&filter.exclude);
    }
}
