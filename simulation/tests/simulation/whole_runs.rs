//! Tests of the simulation itself: a seed repeats exactly, and planted bugs are caught.

use std::{env, process::Command};

/// Whether it passed, and all that it printed.
fn simulate(arguments: &str) -> (bool, String) {
    let optimised = env::var_os("COPPICE_TEST_SIMULATE");
    let mut command = Command::new(optimised.unwrap_or(env!("CARGO_BIN_EXE_simulate").into()));
    let output = command.args(arguments.split(' ')).env("RUST_BACKTRACE", "0").output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// The campaign ends at the first seed that catches it, which is an early one.
fn assert_caught(plant: &str, promise: &str) -> String {
    let (passed, output) = simulate(&format!("--seeds 99 --plant {plant}"));
    assert!(!passed && output.contains(&format!("it broke \"{promise}\"")), "{output}");
    output
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let [(passed, first), (_, second), (_, other)] =
        [7, 7, 8].map(|it| simulate(&format!("--seed {it}")));
    assert!(passed && first.contains("nothing is left"), "{first}");
    assert_eq!(first.lines().zip(second.lines()).find(|(a, b)| a != b), None);
    assert_eq!(first.len(), second.len());
    assert_ne!(first, other);
}

#[test]
fn a_skipped_epoch_check_is_caught_and_its_seed_repeats_it() {
    let output = assert_caught("skipped-epoch-check", "one live copy");
    let verdict = output.lines().find(|line| line.starts_with("BROKEN")).unwrap();
    let (_, arguments) = output.rsplit_once("cargo xtask simulate ").unwrap();
    let (passed, again) = simulate(arguments.trim());
    assert!(!passed && again.contains(verdict), "{again}");
}

#[test]
fn a_fence_that_does_not_kill_is_caught() {
    assert_caught("harmless-fence", "one live copy");
}

#[test]
fn an_acknowledgement_before_the_sync_is_caught() {
    // Raft's own assertions may see the loss before a user does. A lost entry can break other
    // promises too, so the campaign goes on past its first failure.
    let (passed, output) = simulate("--seeds 24 --keep-going --plant early-acknowledgement");
    let verdicts = ["what is acknowledged is durable", "no node panics"];
    let is_caught = verdicts.iter().any(|it| output.contains(&format!("it broke \"{it}\"")));
    assert!(!passed && is_caught, "{output}");
}

#[test]
fn an_ignored_idempotency_key_is_caught() {
    assert_caught("ignored-key", "a key takes effect once");
}

#[test]
fn a_stale_standby_is_caught() {
    assert_caught("stale-standby", "what is acknowledged is durable");
}

#[test]
fn a_directory_that_is_left_is_caught() {
    assert_caught("kept-folder", "nothing leaks");
}

#[test]
fn an_open_file_that_is_collected_is_caught() {
    assert_caught("unpinned-files", "a volume holds what was synced");
}
