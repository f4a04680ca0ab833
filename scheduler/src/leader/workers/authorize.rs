//! Checks that a worker speaks only for itself and for the sandboxes that it hosts.

use coppice_mesh::{Peer, Role};
use coppice_proto::{Code, Epoch, Result};

use crate::{ledger::Ledger, stored::Sandbox};

/// Returns the sandbox if it is still placed at `epoch`. Fails if it is placed on another worker
/// than `peer`.
pub fn placement_of(
    ledger: &Ledger,
    peer: &Peer,
    id: &str,
    epoch: Epoch,
) -> Result<Option<Sandbox>> {
    let sandbox =
        ledger.sandboxes.get(id).filter(|it| Epoch(it.epoch) == epoch && it.placement().is_some());
    sandbox.map(|sandbox| check_host(ledger, peer, &sandbox).map(|()| sandbox)).transpose()
}

pub fn check_host(ledger: &Ledger, peer: &Peer, sandbox: &Sandbox) -> Result<()> {
    check_unrevoked(ledger, peer)?;
    peer.must_be(Role::Worker, sandbox.worker().unwrap_or_default())
}

/// Checks that the worker runs from the data directory that is recorded for its name, if there is
/// one.
pub fn check_registered_dir(
    ledger: &Ledger,
    peer: &Peer,
    worker: &str,
    folder_id: &str,
) -> Result<()> {
    check_unrevoked(ledger, peer)?;
    if ledger.hosts.get(worker).is_none_or(|host| host.worker.info.folder_id == folder_id) {
        return Ok(());
    }
    if *peer != Peer::Local {
        ledger.check_data_dir(worker, folder_id)?;
    }
    let why = format!("worker {worker} has yet to join from this data directory");
    Err(Code::Unavailable.because(why))
}

pub fn check_unrevoked(ledger: &Ledger, peer: &Peer) -> Result<()> {
    let Peer::Node(node) = peer else { return Ok(()) };
    node.check_unrevoked(&ledger.header.revocations)?;
    let lost_ms = ledger.hosts.get(&node.name).and_then(|host| host.worker.lost_ms);
    if lost_ms.is_some_and(|lost_ms| node.admitted_unix_ms <= lost_ms) {
        return Err(Code::Unauthorized.because(format!(
            "{node} was declared lost, which revoked its certificate; join it with a new token"
        )));
    }
    Ok(())
}
