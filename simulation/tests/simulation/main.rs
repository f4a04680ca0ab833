//! Tests that run the `simulate` program.

mod whole_runs;
