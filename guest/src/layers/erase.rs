//! Overwrites the files of a step's mounts before they are deleted. A template is a whole disk, so
//! any sandbox of it could read a file that was only unlinked, from the free blocks.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    unistd::{Whence, lseek, syncfs},
};

use super::found;

/// How long a program that the step left running may take to die. Its file is busy until then.
const EXIT_WAIT: Duration = Duration::from_secs(30);
const ZEROS_BYTES: usize = 1 << 20;

/// Links each file below `top` into `links`, so that a step which deletes one does not free its
/// blocks before they are overwritten.
pub fn hold_files(top: &Path, links: &Path) -> io::Result<()> {
    fs::create_dir_all(links)?;
    for (path, metadata) in regular_files(top)? {
        match fs::hard_link(path, links.join(metadata.ino().to_string())) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            linked => linked?,
        }
    }
    Ok(())
}

/// Fills the files below `top` with zeros, except those that also have a name elsewhere.
pub fn zero_files(top: &Path) -> io::Result<()> {
    let (mut names_seen, zeros) = (HashMap::<u64, u64>::new(), vec![0u8; ZEROS_BYTES]);
    let mut last = None;
    for (path, metadata) in regular_files(top)? {
        let names = names_seen.entry(metadata.ino()).or_default();
        *names += 1;
        if *names == metadata.nlink() {
            let file = open_for_writing(&path)?;
            overwrite(&file, &zeros)?;
            last = Some(file);
        }
    }
    // Unlinking a file would discard the zeros that have not reached the disk yet.
    if let Some(file) = last {
        syncfs(&file)?;
    }
    Ok(())
}

/// Follows no symlink.
fn regular_files(top: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let (mut files, mut pending) = (Vec::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let Some(metadata) = found(fs::symlink_metadata(&path))? else { continue };
        if metadata.is_file() {
            files.push((path, metadata));
        } else if metadata.is_dir() {
            for child in fs::read_dir(&path)? {
                pending.push(child?.path());
            }
        }
    }
    Ok(files)
}

fn open_for_writing(path: &Path) -> io::Result<File> {
    let deadline = Instant::now() + EXIT_WAIT;
    loop {
        let opened = File::options().write(true).open(path);
        let is_busy = matches!(&opened, Err(it) if it.kind() == io::ErrorKind::ExecutableFileBusy);
        if !is_busy || Instant::now() > deadline {
            return opened;
        }
        sleep(Duration::from_millis(20));
    }
}

/// Skips holes, since filling those of a sparse file could fill the disk.
fn overwrite(file: &File, zeros: &[u8]) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(()),
            start => start?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        for at in (start..end).step_by(zeros.len()) {
            let count = usize::try_from(end - at).unwrap_or(usize::MAX).min(zeros.len());
            file.write_all_at(&zeros[..count], at.cast_unsigned())?;
        }
    }
}
