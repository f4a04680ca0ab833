//! What idle VMs cost the pager, and how long they wait when its server is replaced.

use std::{fs::File, os::unix::fs::FileExt, time::Duration};

use anyhow::{Context, Result};
use coppice_storage::{DataKey, Store};
use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep};

use super::{PREFIX, daemon::Daemon};
use crate::{
    figure::{Figure, MIB, Measurement, mib},
    groups::random_file::RandomFile,
    sampling::{millis, percentile, scaled},
    servers::{Servers, store_config},
};

const KILLS: usize = 9;
/// The holder starts servers no faster than this.
const KILL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn hundred_vms(servers: &Servers) -> Result<Measurement> {
    let (s3, vms, rest) = (servers.s3().await?, scaled(100, 8), scaled(45, 1));
    let (plain, key) = (RandomFile::new(vms * 4 * MIB)?, DataKey::generate());
    let image = plain.store(&Store::open(store_config(s3, s3.address(), PREFIX))?, &key).await?;
    let daemon = Daemon::start(s3).await?;
    let memory = |name: &str| -> Result<Figure> {
        Ok(Figure::new(name, "MiB", mib(daemon.server()?.private_bytes()?)))
    };
    let mut figures = vec![memory("server, before")?];

    let (mut disks, mut buffer) = (Vec::new(), vec![0; (2 * MIB).try_into()?]);
    for vm in 0..vms {
        let name = format!("vm-{vm}");
        let files = daemon.attach(&name, Some(image.clone()), image.clone(), &key).await?;
        let disk = File::options().read(true).write(true).open(files.disk)?;
        let memory = File::open(files.memory.context("the pager serves no memory")?)?;
        memory.read_exact_at(&mut buffer, vm * 4 * MIB)?;
        disk.read_exact_at(&mut buffer, (vm * 4 + 2) * MIB)?;
        disk.write_all_at(&buffer, 0)?;
        disks.push(disk);
    }
    figures.push(memory("server, after the work")?);
    sleep(Duration::from_secs(rest)).await;
    figures.push(memory("server, after the rest")?);
    figures.push(Figure::new("holder", "MiB", mib(daemon.holder()?.private_bytes()?)));

    let mut pauses = Vec::new();
    for _ in 0..KILLS {
        sleep(KILL_INTERVAL).await;
        let (server, began) = (daemon.server()?, Instant::now());
        server.signal(Signal::SIGKILL);
        // The first request may still reach the dying server.
        for _ in 0..10 {
            disks[0].read_exact_at(&mut buffer[..4096], 0)?;
        }
        pauses.push(began.elapsed());
    }
    pauses.sort();
    figures.push(Figure::new("pause after a kill, p50", "ms", millis(percentile(&pauses, 50))));
    drop(disks);
    daemon.stop().await?;
    Ok(Measurement {
        method: format!(
            "{vms} attachments each read 2 MiB of memory and 2 MiB of disk from the bucket, write 2 \
             MiB, and then rest for {rest} s. Memory is the process's anonymous resident memory. The \
             pause is from a SIGKILL of the server until ten disk reads have been answered."
        ),
        figures,
    })
}
