//! The defaults and ranges that `coppice mcp` shares with a gateway's `/mcp`.

use clap::builder::RangedI64ValueParser;

use crate::units;

pub const MAX_SANDBOXES: u32 = 10;
pub const TTL: &str = "1h";
pub const RETAIN: &str = "1d";

pub fn sandbox_count() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=1000)
}

/// There is no `never`, since what a model forgets must expire.
pub fn seconds(text: &str) -> Result<u32, String> {
    match units::seconds(text)? {
        0 => Err("expected at least a second".into()),
        seconds => Ok(seconds),
    }
}
