//! One volume that several sandboxes write. Its filesystem, its commits and its workers' cache of
//! heads are the real ones, and a [`Model`] says what they may do.

mod model;
mod mounts;

pub use self::{
    model::Model,
    mounts::{FILES, Mounts, OPEN_FILE_LOST, OPERATION, Operation},
};
