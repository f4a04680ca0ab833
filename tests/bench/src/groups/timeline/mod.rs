//! What it costs to read a stored disk, to compare two, and to make each command a step.

pub mod diff;
pub mod read;
pub mod steps;
