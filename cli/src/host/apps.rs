//! What a gateway serves beside the API. Both are clients of it, with no privilege of their own.

use coppice_ingress::{ExtraRoutes, Origin};

use super::mcp::McpOptions;

/// The console at `/console/`, and the MCP server at `/mcp`.
pub fn routes(mcp: McpOptions, allowed_origins: Vec<Origin>) -> ExtraRoutes {
    Box::new(move |api, port_domain| {
        coppice_console::router(&port_domain.origins()).merge(mcp.routes(api, &allowed_origins))
    })
}
