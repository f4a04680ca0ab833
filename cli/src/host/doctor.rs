//! `coppice doctor`.

use std::process::ExitCode;

use anyhow::Result;
use coppice_storage::{Store, StoreConfig};
use coppice_worker::{Vmm, preflight};

use super::{EMULATION_NOTICE, HostArgs, VmmDirs};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostArgs,
    #[command(flatten)]
    releases: VmmDirs,
    /// Check only this object store, by writing, listing, reading and deleting
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(serde::Serialize)]
struct Row {
    check: &'static str,
    ok: bool,
    finding: String,
    remedy: Option<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(url) = &args.store {
        let store = Store::open(StoreConfig::from_env(url)?)?;
        tokio::runtime::Runtime::new()?.block_on(store.probe())?;
        return show(
            &[Row { check: "store", ok: true, finding: url.clone(), remedy: None }],
            args.format,
        );
    }
    let vmm = args.host.vmm();
    let checks = preflight::check(vmm, &args.releases.vmm_dirs, &args.host.data_dir.join("worker"));
    let row = |check: preflight::Check| Row {
        check: check.name,
        ok: check.finding.is_ok(),
        remedy: check.finding.is_err().then_some(check.remedy),
        finding: check.finding.unwrap_or_else(|fault| fault),
    };
    let status = show(&Vec::from_iter(checks.into_iter().map(row)), args.format)?;
    if vmm == Vmm::Qemu {
        if let Err(why) = preflight::kvm() {
            output::note(format_args!("KVM is not usable, since {why}"));
        }
        output::note(EMULATION_NOTICE);
    }
    Ok(status)
}

fn show(rows: &[Row], format: Format) -> Result<ExitCode> {
    format.table(rows, ["CHECK", "STATUS", "FINDING", "REMEDY"], |row| {
        let status = if row.ok { "ok" } else { "missing" };
        let remedy = row.remedy.clone().unwrap_or_default();
        [row.check.into(), status.into(), row.finding.clone(), remedy]
    })?;
    Ok(if rows.iter().all(|row| row.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
