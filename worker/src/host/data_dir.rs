//! What a worker's data folder says about itself. Each thing is written once, and never changes.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::Path,
};

use anyhow::{Context, Result, ensure};

use crate::sys::files::write_atomic;

/// Tells this folder from another that is used under the same worker's name.
pub fn id(data_dir: &Path) -> Result<String> {
    keep_first(data_dir, "id", &format!("{:032x}", rand::random::<u128>()))
}

/// Another cluster would know none of this worker's sandboxes, and have their disks swept away.
pub fn belong_to(cluster: &str, data_dir: &Path) -> Result<()> {
    let own = keep_first(data_dir, "cluster", cluster)?;
    ensure!(
        own == cluster,
        "{} belongs to cluster {own}, but the scheduler is of cluster {cluster}; \
         bring back that scheduler's data, or give the worker an empty folder",
        data_dir.display()
    );
    Ok(())
}

/// What the file holds, which is `value` if there was none.
fn keep_first(data_dir: &Path, name: &str, value: &str) -> Result<String> {
    let path = data_dir.join(name);
    let write = || {
        write_atomic(data_dir, name, value.as_bytes())?;
        // At a first start the node's folder, which holds this one, is just as new.
        data_dir.ancestors().take(3).try_for_each(|folder| File::open(folder)?.sync_all())
    };
    let kept = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => write().map(|()| value.to_owned()),
        read => read,
    };
    kept.with_context(|| format!("keeping {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_serves_one_cluster_for_ever() {
        let dir = tempfile::tempdir().unwrap();
        belong_to("cla", dir.path()).unwrap();
        belong_to("cla", dir.path()).unwrap();
        let error = belong_to("clb", dir.path()).unwrap_err().to_string();
        assert!(error.contains("belongs to cluster cla"), "{error}");
    }

    #[test]
    fn a_folder_keeps_an_id_of_its_own() {
        let [one, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        assert_eq!(id(one.path()).unwrap(), id(one.path()).unwrap());
        assert_ne!(id(one.path()).unwrap(), id(other.path()).unwrap());
    }
}
