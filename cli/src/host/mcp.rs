//! The settings of `/mcp`, on a gateway and on `coppice dev`.

use axum::Router;
use clap::{ArgAction, builder::PossibleValuesParser};
use coppice_client::api::CreateSandbox;
use coppice_ingress::Origin;
use coppice_mcp::Settings;

use crate::{
    mcp_limits::{MAX_SANDBOXES, RETAIN, TTL, sandbox_count, seconds},
    units,
};

#[derive(Clone, clap::Args)]
pub struct McpOptions {
    /// Whether to serve MCP at /mcp
    #[arg(long, value_name = "BOOL", env = "COPPICE_MCP", default_value_t = true, action = ArgAction::Set)]
    mcp: bool,
    /// Keep this MCP tool from models; may be repeated
    #[arg(long, value_name = "TOOL", env = "COPPICE_MCP_DISABLE_TOOL", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(coppice_mcp::tool_names()))]
    mcp_disable_tool: Vec<String>,
    /// How many sandboxes each key's model may have, suspended ones included
    #[arg(long, value_name = "N", env = "COPPICE_MCP_MAX_SANDBOXES")]
    #[arg(default_value_t = MAX_SANDBOXES, value_parser = sandbox_count())]
    mcp_max_sandboxes: u32,
    /// Suspend a model's sandbox after it has run this long. The model's next call wakes it
    #[arg(long, value_name = "TIME", env = "COPPICE_MCP_TTL")]
    #[arg(default_value = TTL, value_parser = seconds)]
    mcp_ttl: u32,
    /// Delete a model's sandbox after it has been suspended this long
    #[arg(long, value_name = "TIME", env = "COPPICE_MCP_RETAIN")]
    #[arg(default_value = RETAIN, value_parser = seconds)]
    mcp_retain: u32,
    /// A template that models may use; may be repeated, and the first is the default
    /// [default: any, and base unless they choose]
    #[arg(long, value_name = "NAME", env = "COPPICE_MCP_TEMPLATE", value_delimiter = ',')]
    mcp_template: Vec<String>,
    /// The memory of a model's sandbox, such as 2G [default: its template's]
    #[arg(long, value_name = "SIZE", env = "COPPICE_MCP_MEMORY", value_parser = units::mebibytes)]
    mcp_memory: Option<u32>,
}

impl McpOptions {
    /// The routes to serve beside `api`, which they call.
    pub fn routes(self, api: Router, allowed_origins: &[Origin]) -> Router {
        if !self.mcp {
            return Router::new();
        }
        let mut new_sandbox = CreateSandbox::default();
        new_sandbox.memory_mib = self.mcp_memory;
        let settings = Settings {
            new_sandbox,
            templates: self.mcp_template,
            shared_sandboxes: Vec::new(),
            ttl_s: self.mcp_ttl,
            retain_s: self.mcp_retain,
            max_sandboxes: self.mcp_max_sandboxes,
            disabled_tools: self.mcp_disable_tool,
        };
        let origins = allowed_origins.iter().cloned().map(Into::into).collect();
        coppice_mcp::router(api, origins, settings)
    }
}
