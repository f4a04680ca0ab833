//! Coppice's system tests: the real binary and real VMs, driven as a user would drive them.
//!
//! Run it as root. It takes the arguments of any Rust test binary, and the settings that
//! [`coppice_tests`] lists.

#[macro_use]
mod case;
mod browser;
mod building;
mod e2b_sdks;
mod egress;
mod fixtures;
mod fleet_control;
mod fleet_env;
mod search;
mod small_disk;
mod suite;
mod test_env;
mod topics;

use std::{
    process::ExitCode,
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::Result;
use coppice_tests::Settings;
use libtest_mimic::{Arguments, Trial};
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use self::test_env::TestEnvs;

/// More would only make emulated guests wait for each other.
const DEFAULT_THREADS: usize = 2;
/// Tests that take this long are listed at the end, as candidates for the full pass.
const SLOW: Duration = Duration::from_secs(15);

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(DEFAULT_THREADS);
    let settings = Settings::load()?;
    if !arguments.list {
        settings.check_host()?;
    }

    let runtime = Runtime::new()?;
    let envs = TestEnvs::new(runtime.block_on(async { interruption() })?);
    let (note_time, times) = mpsc::channel();
    let mut cases = topics::all();
    // The harness takes one filter, so a list such as `files::,ports::` is applied here.
    if let Some(filters) = arguments.filter.take_if(|filter| filter.contains(',')) {
        cases.retain(|case| filters.split(',').any(|filter| case.name.contains(filter)));
    }
    let trials = case::schedule(cases, settings).into_iter().map(|case| {
        let (envs, runtime, note_time) =
            (envs.clone(), runtime.handle().clone(), note_time.clone());
        Trial::test(case.name.clone(), move || {
            let began = Instant::now();
            let outcome = envs.run(&runtime, &case);
            _ = note_time.send((began.elapsed(), case.name.clone()));
            // The harness would say nothing until the end, which in the lab is an hour away.
            let outcome = outcome.inspect_err(|error| eprintln!("\n{}: {error:?}", case.name));
            outcome.map_err(|error| error.to_string().lines().next().unwrap_or_default().into())
        })
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    list_slow(times.try_iter().collect());
    envs.close(runtime.handle())?;
    Ok(conclusion.exit_code())
}

/// The times include waits for a cluster to start, and for a turn on it.
fn list_slow(mut times: Vec<(Duration, String)>) {
    times.sort();
    for (time, name) in times.iter().rev().take_while(|(time, _)| *time >= SLOW) {
        eprintln!("{:>5} s  {name}", time.as_secs());
    }
}

/// Turns true on Ctrl-C or SIGTERM, which must end the run by way of its cleaning up.
fn interruption() -> Result<watch::Receiver<bool>> {
    let (interrupt, interrupted) = watch::channel(false);
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signals, interrupt) = (signal(kind)?, interrupt.clone());
        tokio::spawn(async move {
            signals.recv().await;
            interrupt.send_replace(true);
        });
    }
    Ok(interrupted)
}
