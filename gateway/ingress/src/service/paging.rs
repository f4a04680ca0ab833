//! Pagination of lists.

use coppice_proto::Result;

use super::check;
use crate::limits;

/// Which page of a list to get.
#[derive(Clone, Debug, Default)]
pub struct Paging {
    pub limit: Option<u32>,
    pub cursor: Option<String>,
}

impl Paging {
    pub fn checked_limit(&self) -> Result<u32> {
        check::within("limit", self.limit.unwrap_or(limits::DEFAULT_PAGE_ITEMS), limits::PAGE_ITEMS)
    }
}
