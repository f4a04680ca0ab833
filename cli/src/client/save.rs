//! Writes a download to a local file: whole or not at all, and with holes where it has zeros.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use coppice_client::Download;
use futures::TryStreamExt;

use super::terminal::Interrupts;
use crate::{output, progress};

const BLOCK: usize = 4096;

/// A `path` of `-` is stdout.
pub async fn save(mut download: Download, path: &Path) -> Result<()> {
    if path == Path::new("-") {
        while let Some(chunk) = download.try_next().await? {
            output::write(&chunk)?;
        }
        return Ok(());
    }
    let saved = match fs::metadata(path) {
        Ok(existing) if existing.is_file() => {
            replace(download, &path.canonicalize()?, Some(existing)).await
        }
        // A device or a pipe must be written to, and never replaced.
        Ok(_) => write_in_place(download, path).await,
        Err(_) => replace(download, path, None).await,
    };
    saved.with_context(|| format!("cannot save {}", path.display()))
}

async fn write_in_place(mut download: Download, path: &Path) -> Result<()> {
    let mut file = File::options().write(true).open(path)?;
    while let Some(chunk) = download.try_next().await? {
        file.write_all(&chunk)?;
    }
    Ok(())
}

async fn replace(mut download: Download, path: &Path, old: Option<fs::Metadata>) -> Result<()> {
    let mut interrupts = Interrupts::catch()?;
    let mode = old.map(|old| old.permissions().mode()).or(download.mode());
    let mode = mode.unwrap_or(0o666) & 0o777;
    let temp = tempfile::Builder::new()
        .prefix(".coppice-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(path.parent().unwrap_or(path))?;
    let bar = progress::transfer("downloading", download.size());
    let mut length = 0;
    while let Some(chunk) =
        interrupts.race(download.try_next()).await.map_err(|_| anyhow!("interrupted"))??
    {
        write_sparse(temp.as_file(), length, &chunk)?;
        length += chunk.len() as u64;
        bar.set_position(length);
    }
    temp.as_file().set_len(length)?;
    temp.as_file().sync_all()?;
    temp.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}

/// Skips zeros, judging them by the file's blocks however the chunks happen to fall.
fn write_sparse(file: &File, mut offset: u64, chunk: &[u8]) -> io::Result<()> {
    let into_block = usize::try_from(offset % BLOCK as u64).expect("less than a block");
    let (head, rest) = chunk.split_at(chunk.len().min(BLOCK - into_block));
    for block in [head].into_iter().chain(rest.chunks(BLOCK)) {
        if block != &[0; BLOCK][..block.len()] {
            file.write_all_at(block, offset)?;
        }
        offset += block.len() as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn zeros_become_holes_and_the_rest_is_kept() {
        let mut content = vec![0; 4 << 20];
        (content[5000], content[(4 << 20) - 1]) = (1, 2);
        let file = tempfile::NamedTempFile::new().unwrap();
        for (chunk, offset) in content.chunks(10_000).zip((0..).step_by(10_000)) {
            write_sparse(file.as_file(), offset, chunk).unwrap();
        }
        assert!(fs::read(&file).unwrap() == content);
        assert!(file.as_file().metadata().unwrap().blocks() * 512 < 1 << 20);
    }
}
