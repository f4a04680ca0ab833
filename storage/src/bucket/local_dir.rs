//! What a store in a local directory needs beyond what `object_store` does.
//!
//! That crate writes a chunk to `<name>#<n>` and renames it. If the writer is killed in between,
//! the file stays, and the crate will neither list nor delete it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::CHUNKS;
use crate::{ObjectInfo, ObjectName};

#[derive(Clone)]
pub(crate) struct LocalDir(PathBuf);

impl LocalDir {
    pub fn create(path: &Path) -> io::Result<Self> {
        let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
        fs::create_dir_all(path)?;
        // A synced chunk is still lost in a power cut if a directory above it is.
        for parent in path.ancestors().skip(1).take(missing) {
            fs::File::open(parent)?.sync_all()?;
        }
        Ok(Self(path.to_owned()))
    }

    /// If the directory was moved away, its chunks still exist, so it must not be created again.
    pub async fn is_gone(&self) -> bool {
        !tokio::fs::metadata(&self.0).await.is_ok_and(|metadata| metadata.is_dir())
    }

    /// The chunks that are being written, or were when their writer died. It blocks.
    pub fn unfinished(&self) -> Vec<ObjectInfo> {
        let uploads = entries(&self.0.join(CHUNKS));
        let files = uploads.flat_map(|upload| unfinished_in(&upload.path()));
        let info = |(name, path)| Some(ObjectInfo { name, size: fs::metadata(path).ok()?.len() });
        files.filter_map(info).collect()
    }

    /// Removes what unfinished writes of `names` left. It blocks.
    pub fn delete_unfinished(&self, names: &HashSet<ObjectName>) -> io::Result<()> {
        for upload_id in names.iter().map(ObjectName::upload_id).collect::<HashSet<_>>() {
            let upload = self.0.join(CHUNKS).join(upload_id);
            for (_, path) in unfinished_in(&upload).iter().filter(|(name, _)| names.contains(name))
            {
                match fs::remove_file(path) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ => {}
                }
            }
            // This fails, as it should, while the upload has other chunks.
            let _ = fs::remove_dir(upload);
        }
        Ok(())
    }
}

fn unfinished_in(upload: &Path) -> Vec<(ObjectName, PathBuf)> {
    let unfinished = |file: fs::DirEntry| {
        let name = format!("{}/{}", upload.file_name()?.to_str()?, file.file_name().to_str()?);
        Some((name.split_once('#')?.0.parse().ok()?, file.path()))
    };
    entries(upload).filter_map(unfinished).collect()
}

/// Ignores errors: directories may be deleted during a listing, and the next listing finds whatever
/// this one misses.
fn entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}
