//! What the operator allows a model.

use coppice_client::api::CreateSandbox;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The size, labels, variables, network policy and volumes of each sandbox that the model
    /// creates.
    pub new_sandbox: CreateSandbox,
    /// The templates that it may choose from, the first being the default. Empty allows them all.
    pub templates: Vec<String>,
    /// The ids or names of existing sandboxes that it may use, but not delete.
    pub shared_sandboxes: Vec<String>,
    /// How long a sandbox runs, even if it is busy, before it is suspended.
    pub ttl_s: u32,
    /// How long a sandbox stays suspended before it is deleted.
    pub retain_s: u32,
    /// How many sandboxes of its own it may have, in any state.
    pub max_sandboxes: u32,
    pub disabled_tools: Vec<String>,
}
