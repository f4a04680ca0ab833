//! `cp`.

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use clap::Args;
use coppice_client::{Client, Error, Paging, Source, Upload, api::GuestPath};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{
    file::warn_if_behind,
    location::{Location, VOLUME_PREFIX},
    save::save,
    unpack::unpack,
};
use crate::{output, progress};

pub const CHUNK_BYTES: usize = 256 << 10;

#[derive(Args)]
pub struct Transfer {
    /// SANDBOX:PATH, SNAPSHOT:PATH, SANDBOX@STEP:PATH, volume/NAME[@VERSION]:PATH, a local path, or - for stdin
    source: String,
    /// SANDBOX:PATH, volume/NAME:PATH, a local path, or - for stdout
    target: String,
    /// The guest user. Relative paths start in its home directory, and it owns uploaded files.
    /// For a volume, give UID[:GID]
    #[arg(short, long)]
    user: Option<String>,
}

impl Transfer {
    pub async fn run(self, client: &Client) -> Result<()> {
        let remote = |path| Remote { client, path, user: self.user.as_deref() };
        let parse = |name: &str| name.parse::<Location>().map_err(anyhow::Error::msg);
        match (split(&self.source), split(&self.target)) {
            (None, Some((name, path))) => {
                remote(path).upload(&self.source, &parse(name)?.writable()?).await
            }
            (Some((name, path)), None) => {
                let download =
                    async |from: &Source| remote(path).download(from, &self.target).await;
                parse(name)?.read(client, download).await
            }
            _ => bail!(
                "exactly one side must be SANDBOX:PATH or volume/NAME:PATH; write a local a:b as ./a:b"
            ),
        }
    }
}

struct Remote<'a> {
    client: &'a Client,
    path: &'a str,
    user: Option<&'a str>,
}

impl Remote<'_> {
    async fn upload(&self, source: &str, remote: &Source) -> Result<()> {
        let client = self.client;
        if source == "-" {
            let input = Upload::from_reader(tokio::io::stdin());
            return Ok(client.write_file(remote, self.at(self.path), input).await?);
        }
        let unreadable = || format!("cannot read {source}");
        let metadata = fs::metadata(source).with_context(unreadable)?;
        let into_dir =
            (self.path.ends_with('/') && !metadata.is_dir()) || self.is_dir(remote).await?;
        let target = match base_name(source) {
            Some(name) if into_dir => {
                self.at(&format!("{}/{name}", self.path.trim_end_matches('/')))
            }
            _ => self.at(self.path),
        };
        if metadata.is_dir() {
            let tar = with_progress(pack(source.into()), None);
            return Ok(client.write_archive(remote, target, tar).await?);
        }
        let file = tokio::fs::File::open(source).await.with_context(unreadable)?;
        let size = metadata.is_file().then_some(metadata.len());
        let content = with_progress(ReaderStream::with_capacity(file, CHUNK_BYTES), size);
        let target = target.mode(metadata.permissions().mode() & 0o777);
        Ok(client.write_file(remote, target, content).await?)
    }

    async fn download(&self, source: &Source, target: &str) -> Result<()> {
        let into_dir = target != "-" && Path::new(target).is_dir();
        let destination = match base_name(self.path) {
            Some(name) if into_dir => Path::new(target).join(name),
            _ => target.into(),
        };
        let file_error = match self.client.read_file(source, self.at(self.path)).await {
            Ok(file) => {
                warn_if_behind(file.may_be_behind());
                ensure!(into_dir || !target.ends_with('/'), "there is no folder {target}");
                refuse_link(&destination, into_dir && destination != Path::new(target))?;
                return save(file, &destination).await;
            }
            Err(error) if wrong_kind(&error) => error,
            Err(error) => return Err(error.into()),
        };
        let tar = match self.client.read_archive(source, self.at(self.path)).await {
            Err(error) if wrong_kind(&error) => return Err(file_error.into()),
            other => other?,
        };
        warn_if_behind(tar.may_be_behind());
        if target == "-" {
            return save(tar, &destination).await;
        }
        refuse_link(&destination, destination != Path::new(target))?;
        let (root, new_mode) = (destination.clone(), tar.mode().filter(|_| !destination.exists()));
        let bar = progress::transfer("downloading", None);
        let tar = bar.wrap_read(SyncIoBridge::new(tar.into_reader()));
        let skipped = spawn_blocking(move || unpack(tar, &destination)).await??;
        drop(bar);
        if let Some(mode) = new_mode {
            fs::set_permissions(&root, fs::Permissions::from_mode(mode & 0o755))
                .with_context(|| format!("cannot set the mode of {}", root.display()))?;
        }
        if skipped > 0 {
            output::note(format_args!("warning: devices and pipes left out: {skipped}"));
        }
        Ok(())
    }

    /// Only a directory can be listed, or read as an archive. An old agent can do only the second.
    async fn is_dir(&self, remote: &Source) -> Result<bool> {
        let (client, at) = (self.client, self.at(self.path));
        let probe = async {
            if let Source::Volume(_) = remote {
                let one = Paging { limit: Some(1), cursor: None };
                return client.list_folder_page(remote, at, 1, &one).await.map(|_| true);
            }
            Ok(client.read_archive(remote, at).await?.try_next().await.is_ok())
        };
        match probe.await {
            Err(error) if wrong_kind(&error) => Ok(false),
            outcome => Ok(outcome?),
        }
    }

    fn at(&self, path: &str) -> GuestPath {
        let mut at = GuestPath::new(path);
        at.user = self.user.map(Into::into);
        at
    }
}

fn wrong_kind(error: &Error) -> bool {
    matches!(error.status(), Some(400 | 404 | 409))
}

/// A link that the user did not name may have been left by an earlier copy out of a sandbox.
fn refuse_link(path: &Path, inside_target: bool) -> Result<()> {
    let shown = path.display();
    ensure!(!(inside_target && path.is_symlink()), "{shown} is a symbolic link; remove it first");
    Ok(())
}

/// The sandbox, snapshot or volume, and the path in it, if the text names one.
fn split(text: &str) -> Option<(&str, &str)> {
    let (location, path) = text.split_once(':')?;
    let (name, home) = location.strip_prefix(VOLUME_PREFIX).map_or((location, "~"), |it| (it, "/"));
    let path = if path.is_empty() { home } else { path };
    (!name.is_empty() && !name.contains('/')).then_some((location, path))
}

/// What a source is called inside a target directory. As with `cp`, `dir/.` means its content
/// alone.
fn base_name(path: &str) -> Option<&str> {
    path.trim_end_matches('/')
        .rsplit('/')
        .next()
        .filter(|name| !matches!(*name, "" | "." | ".." | "~"))
}

/// A directory as a tar. A failure to read it ends the stream in an error, which abandons the
/// upload.
fn pack(dir: PathBuf) -> impl Stream<Item = io::Result<Bytes>> {
    let (reader, writer) = tokio::io::duplex(CHUNK_BYTES);
    let writer = io::BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(writer));
    let packing = spawn_blocking(move || {
        let mut tar = tar::Builder::new(writer);
        tar.follow_symlinks(false);
        tar.sparse(false);
        // The trailing dot follows a link that the user named.
        append_tree(&mut tar, &dir.join(".")).map_err(|error| {
            io::Error::other(format!("cannot read all of {}: {error}", dir.display()))
        })?;
        io::Write::flush(&mut tar.into_inner()?)
    });
    let outcome = stream::once(async { packing.await?.map(|()| Bytes::new()) });
    ReaderStream::with_capacity(reader, CHUNK_BYTES).chain(outcome)
}

/// A tar cannot hold a socket, and a sandbox takes no device or pipe, so those are left out.
fn append_tree(tar: &mut tar::Builder<impl io::Write>, root: &Path) -> io::Result<()> {
    let mut pending = vec![(root.to_owned(), PathBuf::from("."))];
    while let Some((path, name)) = pending.pop() {
        let mut append = || {
            let kind = fs::symlink_metadata(&path)?.file_type();
            if kind.is_dir() {
                for child in fs::read_dir(&path)? {
                    let child = child?;
                    pending.push((child.path(), name.join(child.file_name())));
                }
            } else if !kind.is_file() && !kind.is_symlink() {
                output::note(format_args!("warning: left out {}", name.display()));
                return Ok(());
            }
            tar.append_path_with_name(&path, &name)
        };
        append().map_err(|error| io::Error::other(format!("{}: {error}", name.display())))?;
    }
    Ok(())
}

pub fn with_progress(
    chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    size: Option<u64>,
) -> Upload {
    let bar = progress::transfer("uploading", size);
    Upload::from_stream(chunks.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_names_a_sandbox_unless_a_slash_comes_first() {
        assert_eq!(split("box:/a:b"), Some(("box", "/a:b")));
        assert_eq!(split("box:"), Some(("box", "~")));
        assert_eq!(["./a:b", ":a", "-"].map(split), [None; 3]);
    }

    #[test]
    fn a_volume_is_named_with_its_prefix() {
        assert_eq!(split("volume/data@v1:a:b"), Some(("volume/data@v1", "a:b")));
        assert_eq!(split("volume/data:"), Some(("volume/data", "/")));
        assert_eq!(["./volume/a:b", "volume/a/b:c", "volume/a"].map(split), [None; 3]);
    }

    #[test]
    fn a_source_keeps_its_name_unless_it_means_its_content() {
        assert_eq!(["a/b", "b/", "/b"].map(base_name), [Some("b"); 3]);
        assert_eq!(["a/.", "..", "/", "~"].map(base_name), [None; 4]);
    }

    #[tokio::test]
    async fn a_directory_round_trips_with_its_modes_and_links() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::create_dir(from.path().join("bin")).unwrap();
        let tool = from.path().join("bin/tool");
        fs::write(&tool, "x").unwrap();
        fs::set_permissions(&tool, fs::Permissions::from_mode(0o750)).unwrap();
        std::os::unix::fs::symlink("bin/tool", from.path().join("link")).unwrap();

        let chunks: Vec<Bytes> = pack(from.path().into()).try_collect().await.unwrap();
        unpack(&chunks.concat()[..], to.path()).unwrap();
        let link = to.path().join("link");
        assert_eq!(fs::read_link(&link).unwrap(), Path::new("bin/tool"));
        assert_eq!(fs::metadata(&link).unwrap().permissions().mode() & 0o7777, 0o750);
    }
}
