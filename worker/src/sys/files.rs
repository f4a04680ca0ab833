//! Writes that a crash cannot leave half done.

use std::{
    io::{self, Write},
    path::Path,
};

use tempfile::NamedTempFile;

/// Creates or replaces the file `name` in `dir`. After a crash it holds all of the old content or
/// all of the new. The new content is certain to be there only once `dir` has been synced, which
/// is left to the caller so that one sync can cover several changes.
pub fn write_atomic(dir: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(dir)?;
    file.write_all(content)?;
    file.as_file().sync_data()?;
    file.persist(dir.join(name))?;
    Ok(())
}
