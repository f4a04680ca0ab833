//! Snapshots.

use coppice_proto::api::{CreateSnapshot, Lineage, Page, Snapshot, SnapshotFilter};
use reqwest::Method;

use crate::{Client, Download, Paging, Result, paging};

impl Client {
    /// Returns once the snapshot is durable. The sandbox runs on.
    pub async fn create_snapshot(
        &self,
        sandbox: &str,
        request: &CreateSnapshot,
    ) -> Result<Snapshot> {
        self.post(&["sandboxes", sandbox, "snapshots"])?.json(request).send_json().await
    }

    /// Makes a snapshot of your own with the content of another, such as a step's. It lives until
    /// it is deleted or expires.
    pub async fn keep_snapshot(
        &self,
        snapshot: &str,
        request: &CreateSnapshot,
    ) -> Result<Snapshot> {
        self.post(&["snapshots", snapshot, "keep"])?.json(request).send_json().await
    }

    pub async fn snapshot(&self, snapshot: &str) -> Result<Snapshot> {
        self.get(&["snapshots", snapshot])?.send_json().await
    }

    /// Every snapshot that matches, oldest first unless the filter says otherwise.
    pub async fn snapshots(&self, filter: &SnapshotFilter) -> Result<Vec<Snapshot>> {
        paging::all(|paging| self.snapshot_page(filter, paging)).await
    }

    pub async fn snapshot_page(
        &self,
        filter: &SnapshotFilter,
        paging: Paging,
    ) -> Result<Page<Snapshot>> {
        let request = self.get(&["snapshots"])?.query(&[("sandbox", &filter.sandbox)]);
        let request = request.query(&[("kind", filter.kind)]);
        let request = request.query(&[("newest_first", filter.newest_first)]);
        request.query(&paging::label_query(&filter.labels)).query(&paging).send_json().await
    }

    /// The sandboxes and snapshots that are related to it.
    pub async fn snapshot_lineage(&self, snapshot: &str) -> Result<Lineage> {
        self.get(&["snapshots", snapshot, "lineage"])?.send_json().await
    }

    pub async fn delete_snapshot(&self, snapshot: &str) -> Result<()> {
        self.request(Method::DELETE, &["snapshots", snapshot])?.send().await
    }

    /// The snapshot's disk, as a raw image.
    pub async fn export_disk(&self, snapshot: &str) -> Result<Download> {
        self.get(&["snapshots", snapshot, "disk"])?.send_raw().await.map(Download::new)
    }
}
