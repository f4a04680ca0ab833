//! The state that all the work on one guest connection shares.

use std::sync::Arc;

use coppice_proto::network::{Host, Policy, Scrutiny};

use super::jobs::Jobs;
use crate::{
    refusal::Refusal,
    sandbox::{Account, Checked, Names, Protocol, Route, Sandbox, Tasks},
};

/// One connection from a guest.
#[derive(Clone)]
pub struct Flow {
    pub sandbox: Arc<Sandbox>,
    pub tasks: Tasks,
    pub jobs: Jobs,
    pub account: Arc<Account>,
    /// The address that the guest connected to, or the name that it stands for.
    pub asked: Host,
    pub port: u16,
}

impl Flow {
    /// How the policy treats the address that the guest connected to.
    pub fn scrutiny(&self, policy: &Policy) -> Result<Scrutiny, Refusal> {
        if Names::is_forgotten(&self.asked) {
            return Err(Refusal::Forgotten);
        }
        Ok(policy.decide(&self.asked, self.port)?.scrutiny)
    }

    pub fn route(&self, host: Host, protocol: Protocol, checked: Checked) -> Route {
        Route { host, port: self.port, protocol, checked }
    }
}
