//! The TypeScript SDK's streams, while the fleet fails under them.

use anyhow::Result;

use super::T;
use crate::topics::typescript_sdk::suite;

cases! {
    on Fleet:
    a_stream_survives_killed_gateways_and_a_move,
}

async fn a_stream_survives_killed_gateways_and_a_move(t: &T) -> Result<()> {
    suite("fleet")?.run_on_fleet(t).await
}
