//! `coppice doctor`.

use std::process::ExitCode;

use anyhow::Result;
use coppice_storage::{Probe, Retention, Store, StoreConfig};
use coppice_worker::{Vmm, preflight};

use super::{EMULATION_NOTICE, HostArgs, VmmDirs};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostArgs,
    #[command(flatten)]
    releases: VmmDirs,
    /// Check only this object store, for access, conditional writes and versioning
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
    /// A check that passed has a remedy only if its finding is a warning.
    remedy: Option<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(url) = &args.store {
        let store = Store::open(StoreConfig::from_env(url)?)?;
        let probe = tokio::runtime::Runtime::new()?.block_on(store.probe())?;
        return show(&store_rows(url, probe), args.format);
    }
    let vmm = args.host.vmm();
    let (vmm_dirs, data_dir) = (&args.releases.vmm_dirs, args.host.data_dir.join("worker"));
    let row = |check: preflight::Check| Row {
        check: check.name,
        ok: check.finding.is_ok(),
        remedy: check.finding.is_err().then_some(check.remedy),
        finding: check.finding.unwrap_or_else(|fault| fault),
    };
    let mut rows = Vec::from_iter(preflight::check(vmm, vmm_dirs, &data_dir).into_iter().map(row));
    if vmm == Vmm::Firecracker {
        rows.extend(preflight::advise(vmm_dirs, &data_dir).into_iter().map(|advice| Row {
            check: advice.name,
            ok: true,
            finding: advice.finding,
            remedy: advice.remedy.map(Into::into),
        }));
    }
    let status = show(&rows, args.format)?;
    if vmm == Vmm::Qemu {
        if let Err(why) = preflight::kvm() {
            output::note(format_args!("KVM is not usable, since {why}"));
        }
        output::note(EMULATION_NOTICE);
    }
    Ok(status)
}

fn store_rows(url: &str, probe: Probe) -> [Row; 3] {
    let row = |check, ok, finding: &str, remedy: Option<&str>| Row {
        check,
        ok,
        finding: finding.into(),
        remedy: remedy.map(Into::into),
    };
    let conditional_writes = if probe.conditional_writes {
        row("conditional writes", true, "an existing object is not overwritten", None)
    } else {
        let finding = "If-None-Match is not honoured, so two clusters could claim the store";
        row("conditional writes", false, finding, Some("upgrade the S3 service, or use another"))
    };
    let (finding, remedy) = match probe.retention {
        Retention::Freed => ("off, so deleting a chunk frees its space".into(), None),
        Retention::Days(days) => (format!("on, and deleted chunks expire after {days} d"), None),
        Retention::Forever => (
            "on, so the bucket keeps every chunk that collection deletes".into(),
            Some("add a lifecycle rule that expires noncurrent versions, or suspend versioning"),
        ),
        Retention::Unknown(why) => (
            format!("on, and the bucket's lifecycle rules cannot be read: {why}"),
            Some("check that a rule expires noncurrent versions, or every deleted chunk is kept"),
        ),
    };
    [row("store", true, url, None), conditional_writes, row("versioning", true, &finding, remedy)]
}

fn show(rows: &[Row], format: Format) -> Result<ExitCode> {
    format.table(rows, ["CHECK", "STATUS", "FINDING", "REMEDY"], |row| {
        let status = match (row.ok, &row.remedy) {
            (true, None) => "ok",
            (true, Some(_)) => "warning",
            (false, _) => "missing",
        };
        let remedy = row.remedy.clone().unwrap_or_default();
        [row.check.into(), status.into(), row.finding.clone(), remedy]
    })?;
    Ok(if rows.iter().all(|row| row.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
