//! The identity files in a worker's data directory. Each is written once, and never changes.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::Path,
};

use anyhow::{Context, Result, ensure};

use crate::sys::files::write_atomic;

/// A random id that distinguishes this directory from another used under the same worker name.
pub fn id(data_dir: &Path) -> Result<String> {
    read_or_create(data_dir, "id", &format!("{:032x}", rand::random::<u128>()))
}

/// Fails if the directory was first used with another cluster. A new cluster would know none of
/// this worker's sandboxes, and would have their disks deleted.
pub fn bind_to_cluster(cluster: &str, data_dir: &Path) -> Result<()> {
    let own = read_or_create(data_dir, "cluster", cluster)?;
    ensure!(
        own == cluster,
        "{} belongs to cluster {own}, but the scheduler is of cluster {cluster}; \
         bring back that scheduler's data, or give the worker an empty data directory",
        data_dir.display()
    );
    Ok(())
}

/// Returns the file's content. If the file is missing, durably creates it with `value`.
fn read_or_create(data_dir: &Path, name: &str, value: &str) -> Result<String> {
    let path = data_dir.join(name);
    let write = || {
        write_atomic(data_dir, name, value.as_bytes())?;
        // Sync the ancestors too, since at a first start they are just as new.
        data_dir.ancestors().take(3).try_for_each(|dir| File::open(dir)?.sync_all())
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
        bind_to_cluster("cla", dir.path()).unwrap();
        bind_to_cluster("cla", dir.path()).unwrap();
        let error = bind_to_cluster("clb", dir.path()).unwrap_err().to_string();
        assert!(error.contains("belongs to cluster cla"), "{error}");
    }

    #[test]
    fn each_data_dir_keeps_a_unique_id() {
        let [one, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        assert_eq!(id(one.path()).unwrap(), id(one.path()).unwrap());
        assert_ne!(id(one.path()).unwrap(), id(other.path()).unwrap());
    }
}
