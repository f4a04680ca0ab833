//! What an `ADD` fetches: a file at a URL, or a git repository. The worker fetches it in a VM.

use std::{io, path::PathBuf};

use percent_encoding::percent_decode_str;
use url::Url;

use crate::{
    Context, Digest, Files, Placement, Result,
    archive::normalize,
    dockerfile::{Copy, CostMeter, boolean},
    error::invalid,
    limits::URL_BYTES,
};

/// The name of a file whose URL has no path, as BuildKit has it.
const UNNAMED: &str = "__unnamed__";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Download {
    /// It may hold a password or a signature, so it is in no message.
    pub url: String,
    /// A file's digest, or the start of a commit's id.
    pub checksum: Option<String>,
    pub kind: DownloadKind,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DownloadKind {
    File { name: String, unpacks: bool },
    Git(Checkout),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Checkout {
    /// A branch, a tag or a commit.
    pub reference: String,
    /// Empty means the whole repository.
    pub subdir: String,
    pub keeps_git_dir: bool,
    pub has_submodules: bool,
}

/// Whether a source of `ADD` is to be fetched, and is no path in the context.
pub fn is_remote(source: &str) -> bool {
    source.contains("://") || source.starts_with("git@")
}

impl Download {
    pub(crate) fn new(source: &str, add: &Copy, checksum: Option<String>) -> Result<Self> {
        if source.starts_with("git@") || source.starts_with("ssh://") {
            return Err(invalid!("a build has no SSH agent; give the repository's https:// URL"));
        } else if source.len() > URL_BYTES {
            return Err(invalid!("the URL is longer than {URL_BYTES} bytes"));
        }
        let mut url =
            Url::parse(source).map_err(|error| invalid!("the URL is malformed: {error}"))?;
        if !matches!(url.scheme(), "http" | "https" | "git") {
            return Err(invalid!("ADD takes http, https and git URLs, not {:.20}", url.scheme()));
        } else if url.scheme() == "git" || url.path().ends_with(".git") {
            return Self::repository(url, add, checksum);
        }
        if let Some(checksum) = &checksum {
            checksum.parse::<Digest>()?;
        }
        let path = decode(url.path());
        let name = path.rsplit('/').find(|part| !part.is_empty());
        let name = name.filter(|name| !matches!(*name, "." | "..") && !name.contains('\0'));
        let (name, unpacks) = (name.unwrap_or(UNNAMED).to_owned(), add.unpacks.unwrap_or(false));
        url.set_fragment(None);
        Ok(Self { url: url.into(), checksum, kind: DownloadKind::File { name, unpacks } })
    }

    /// The URL's fragment is `REFERENCE:SUBDIR`, and its query may hold those and more.
    fn repository(mut url: Url, add: &Copy, mut checksum: Option<String>) -> Result<Self> {
        let fragment = decode(url.fragment().unwrap_or_default());
        let (reference, subdir) = fragment.split_once(':').unwrap_or((&fragment, ""));
        let mut checkout = Checkout {
            reference: reference.into(),
            subdir: subdir.into(),
            keeps_git_dir: add.keeps_git_dir,
            has_submodules: true,
        };
        for (name, value) in url.query_pairs() {
            match &*name {
                "ref" => checkout.reference = value.into(),
                "tag" => checkout.reference = qualified("refs/tags/", &value),
                "branch" => checkout.reference = qualified("refs/heads/", &value),
                "subdir" => checkout.subdir = value.into(),
                "checksum" | "commit" if checksum.as_deref().is_none_or(|it| it == value) => {
                    checksum = Some(value.into());
                }
                "checksum" | "commit" => return Err(invalid!("two different checksums are given")),
                "keep-git-dir" => checkout.keeps_git_dir = boolean(&name, &value)?,
                "submodules" => checkout.has_submodules = boolean(&name, &value)?,
                _ => return Err(invalid!("a repository's URL takes no `{:.40}`", &*name)),
            }
        }
        if checkout.reference.is_empty() {
            checkout.reference = "HEAD".into();
        } else if checkout.reference.len() == 40 && is_hex(&checkout.reference) {
            checksum = checksum.or_else(|| Some(checkout.reference.clone()));
        }
        if checksum.as_deref().is_some_and(|id| id.is_empty() || !is_hex(id)) {
            return Err(invalid!("a repository's checksum is a commit's id, or the start of one"));
        }
        checkout.subdir = normalize(checkout.subdir.as_ref()).display().to_string();
        url.set_fragment(None);
        url.set_query(None);
        Ok(Self { url: url.into(), checksum, kind: DownloadKind::Git(checkout) })
    }

    pub(crate) fn is_repository(&self) -> bool {
        matches!(self.kind, DownloadKind::Git(_))
    }

    /// Checks what was fetched against the checksum, and returns a text that changes whenever that
    /// does. For a repository, `ids` are those of the commit, and of its tag if it has one. Blocks.
    pub fn verify(&self, fetched: &Context, ids: &str) -> Result<String> {
        match (&self.kind, &self.checksum) {
            (DownloadKind::File { name, .. }, checksum) => {
                let (mut content, digest) = fetched.file(name.as_ref())?;
                if let Some(checksum) = checksum {
                    let expected: Digest = checksum.parse()?;
                    let mut hasher = expected.hasher();
                    io::copy(&mut content, &mut hasher)?;
                    expected.verify(hasher)?;
                }
                Ok(digest.to_string())
            }
            (DownloadKind::Git(_), checksum) => {
                let commit = ids.lines().next().filter(|id| id.len() >= 40 && is_hex(id));
                let commit = commit.ok_or_else(|| invalid!("git named no commit"))?;
                match checksum {
                    Some(start) if !ids.lines().any(|id| id.starts_with(start.as_str())) => {
                        Err(invalid!("its commit is {commit:.64}, not {start:.64}"))
                    }
                    _ => Ok(commit.into()),
                }
            }
        }
    }

    /// What to copy from the fetched files, and how.
    pub fn select(&self, fetched: &Context, to: Placement) -> Result<(Files, Placement)> {
        Ok(match &self.kind {
            DownloadKind::File { name, unpacks: true }
                if fetched.is_tar(name.as_ref(), &CostMeter::default())? =>
            {
                (Files::Archive(name.into()), Placement { is_folder: true, ..to })
            }
            DownloadKind::File { name, .. } => (Files::Context(vec![name.into()]), to),
            DownloadKind::Git(_) => (Files::Context(vec![PathBuf::new()]), to),
        })
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn qualified(prefix: &str, name: &str) -> String {
    format!("{prefix}{}", name.strip_prefix(prefix).unwrap_or(name))
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
