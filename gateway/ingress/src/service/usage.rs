//! What tenants have used.

use coppice_proto::{
    Code, Result,
    api::{Timestamp, UsageQuery, UsageReport},
    cluster::UsageRequest,
    limits::USAGE_PAGE_ITEMS,
};

use super::{
    caller::Caller,
    check,
    leader::{Leader, RetryPolicy, call},
    paging::Paging,
};

pub struct Usage {
    pub(super) leader: Leader,
}

impl Usage {
    pub async fn query(
        &self,
        caller: &Caller,
        query: UsageQuery,
        paging: Paging,
    ) -> Result<UsageReport> {
        let tenant = match query.tenant {
            tenant if caller.require_admin().is_ok() => tenant,
            Some(other) if other != caller.tenant() => {
                return Err(Code::Forbidden.because("only an admin key sees other tenants' usage"));
            }
            _ => Some(caller.tenant().to_owned()),
        };
        let limit = paging.limit.unwrap_or(USAGE_PAGE_ITEMS);
        let request = UsageRequest {
            tenant,
            from_unix_ms: query.from.map(Timestamp::unix_ms),
            to_unix_ms: query.to.map(Timestamp::unix_ms),
            by: query.by.unwrap_or_default().to_string(),
            limit: check::within("limit", limit, 1..=USAGE_PAGE_ITEMS)?,
            cursor: paging.cursor,
        };
        let page = call!(self.leader.metering().get_usage, caller, RetryPolicy::Always, request);
        Ok(page.await?.into())
    }
}
