//! The Python SDK, while gateways die and sandboxes move.

use anyhow::Result;

use super::T;
use crate::suite::Suite;

cases! {
    on Fleet:
    streams_lose_nothing_to_dead_gateways_and_a_move,
    calls_outlast_an_outage_or_name_it.full(),
}

async fn streams_lose_nothing_to_dead_gateways_and_a_move(t: &T) -> Result<()> {
    Suite::pytest("sdk/python", &["tests/system/test_fleet_streams.py"])?.run_on_fleet(t).await
}

async fn calls_outlast_an_outage_or_name_it(t: &T) -> Result<()> {
    Suite::pytest("sdk/python", &["tests/system/test_fleet_outage.py"])?.run_on_fleet(t).await
}
