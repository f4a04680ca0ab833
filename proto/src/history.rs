//! A sandbox's history: its stored records, and the service that reads them.

pub use crate::generated::history::v1::*;
