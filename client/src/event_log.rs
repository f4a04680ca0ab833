//! The lifecycle events of the last 7 days.

use coppice_proto::api::{EventFilter, LifecycleEvent, Page};

use crate::{Client, Paging, Result, paging, request::Request};

impl Client {
    /// Every event of the tenant that matches.
    pub async fn lifecycle_events(&self, filter: &EventFilter) -> Result<Vec<LifecycleEvent>> {
        paging::all(|paging| self.lifecycle_event_page(filter, paging)).await
    }

    /// A page may be short, or empty, and still have a `next_cursor`.
    pub async fn lifecycle_event_page(
        &self,
        filter: &EventFilter,
        paging: Paging,
    ) -> Result<Page<LifecycleEvent>> {
        filtered(self.get(&["events", "history"])?, filter).query(&paging).send_json().await
    }

    /// Like [`Self::lifecycle_event_page`], for an admin key. Without `tenant`, it has the events of
    /// every tenant, and those of the workers.
    pub async fn cluster_event_page(
        &self,
        tenant: Option<&str>,
        filter: &EventFilter,
        paging: Paging,
    ) -> Result<Page<LifecycleEvent>> {
        let request = self.get(&["cluster", "events"])?.query(&[("tenant", tenant)]);
        filtered(request, filter).query(&paging).send_json().await
    }
}

fn filtered(request: Request, filter: &EventFilter) -> Request {
    request
        .query(&[("from", filter.from), ("to", filter.to)])
        .query(&Vec::from_iter(filter.types.iter().map(|kind| ("type", kind))))
        .query(&[("sandbox", &filter.sandbox), ("worker", &filter.worker)])
        .query(&paging::label_query(&filter.labels))
        .query(&[("newest_first", filter.newest_first.then_some(true))])
}
