//! What tenants have used.

use coppice_proto::api::{UsageQuery, UsageReport};

use crate::{Client, Paging, Result};

impl Client {
    /// Sums what sandboxes have used, with the items of every page.
    pub async fn usage(&self, query: &UsageQuery) -> Result<UsageReport> {
        let mut report = self.usage_page(query, Paging::default()).await?;
        // The default range moves with the clock, and every page must cover the same one.
        let query = query.clone().from(report.from).to(report.to);
        while let Some(cursor) = report.next_cursor.take() {
            let page =
                self.usage_page(&query, Paging { limit: None, cursor: Some(cursor) }).await?;
            report.items.extend(page.items);
            report.next_cursor = page.next_cursor;
        }
        Ok(report)
    }

    pub async fn usage_page(&self, query: &UsageQuery, paging: Paging) -> Result<UsageReport> {
        self.get(&["usage"])?.query(query).query(&paging).send_json().await
    }
}
