//! The nodes that the cluster has shut out.
//!
//! A revocation names a node and a time. It covers every join token made for that node until then,
//! and every certificate that descends from one, however often it has been renewed.

use coppice_proto::{
    Code, Result,
    cluster::{Revocation, Revocations},
};
use tokio::sync::watch;

use crate::Node;

/// The revocations that this node has heard of. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct RevocationList(watch::Sender<Vec<Revocation>>);

impl RevocationList {
    pub fn replace(&self, all: &Revocations) {
        self.0.send_replace(all.items.clone());
    }

    pub(crate) fn check(&self, node: &Node) -> Result<()> {
        node.check_unrevoked(&self.0.borrow())
    }

    /// Returns once the node is revoked.
    pub(crate) async fn covers(&self, node: &Node) {
        // The sender is in `self`.
        _ = self.0.subscribe().wait_for(|all| node.check_unrevoked(all).is_err()).await;
    }
}

impl Node {
    pub fn check_unrevoked(&self, revocations: &[Revocation]) -> Result<()> {
        let covers = |it: &Revocation| {
            it.name == self.name
                && it.role == self.role.name()
                && self.admitted_unix_ms <= it.until_unix_ms
        };
        if revocations.iter().any(covers) {
            return Err(Code::Unauthorized.because(format!(
                "{self} was revoked or declared lost; it can join again with a new token"
            )));
        }
        Ok(())
    }
}
