//! The steps that a VM's timeline has not committed, kept for the worker's next process.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use coppice_proto::cluster::Step;
use prost::Message;

pub const NAME: &str = "steps";

#[derive(Clone, PartialEq, Message)]
struct StoredSteps {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Step>,
}

/// It is not synced, since a power cut costs only the names of unsaved steps.
pub fn write(dir: &Path, items: Vec<Step>) -> io::Result<()> {
    let draft = dir.join(NAME).with_extension("new");
    fs::write(&draft, StoredSteps { items }.encode_to_vec())?;
    fs::rename(draft, dir.join(NAME))
}

/// Two encoded messages in a row are one, with the items of both.
pub fn append(dir: &Path, step: Step) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(dir.join(NAME))?;
    file.write_all(&StoredSteps { items: vec![step] }.encode_to_vec())
}

pub fn read(dir: &Path) -> Vec<Step> {
    let bytes = fs::read(dir.join(NAME)).unwrap_or_default();
    StoredSteps::decode(&*bytes).unwrap_or_default().items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appended_steps_follow_the_written_ones() {
        let dir = tempfile::tempdir().unwrap();
        let step = |number| Step { number, ..Step::default() };
        append(dir.path(), step(1)).unwrap();
        assert_eq!(read(dir.path()), [step(1)]);
        write(dir.path(), vec![step(2), step(3)]).unwrap();
        append(dir.path(), step(4)).unwrap();
        assert_eq!(read(dir.path()), [2, 3, 4].map(step));
    }
}
