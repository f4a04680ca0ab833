//! The MCP server behind a load balancer.

use anyhow::Result;

use super::T;
use crate::suite::Suite;

cases! {
    on Fleet:
    a_session_outlives_every_gateway.qemu_only().full(),
}

async fn a_session_outlives_every_gateway(t: &T) -> Result<()> {
    Suite::pytest("tests/mcp", &["test_fleet.py"])?.run_on_fleet(t).await
}
