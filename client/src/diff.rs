//! The differences between two snapshots or sandboxes.

use coppice_proto::api::{DiffEntry, DiffOptions, Page};

use crate::{Client, Download, Paging, Result, Source, paging, request::Request};

/// `to` is the later of the two disks, and `options` names the earlier one.
impl Client {
    /// Every path that differs, sorted by its bytes.
    pub async fn diff(
        &self,
        to: impl Into<Source>,
        options: &DiffOptions,
    ) -> Result<Vec<DiffEntry>> {
        let to = &to.into();
        paging::all(|paging| self.diff_page(to, options, Paging { limit: Some(1000), ..paging }))
            .await
    }

    /// All pages compare the disks that the first one did, even if a sandbox runs on.
    pub async fn diff_page(
        &self,
        to: impl Into<Source>,
        options: &DiffOptions,
        paging: Paging,
    ) -> Result<Page<DiffEntry>> {
        self.diff_request(&to.into(), "diff", options)?.query(&paging).send_json().await
    }

    /// A unified diff that `git apply` takes, with paths relative to the options' `path`.
    pub async fn patch(&self, to: impl Into<Source>, options: &DiffOptions) -> Result<Download> {
        self.diff_request(&to.into(), "patch", options)?.send_raw().await.map(Download::new)
    }

    fn diff_request(&self, to: &Source, route: &str, options: &DiffOptions) -> Result<Request> {
        let exclude = Vec::from_iter(options.exclude.iter().map(|pattern| ("exclude", pattern)));
        let request = self.get(&to.route(&[route]))?;
        Ok(request.query(&[("from", &options.from), ("path", &options.path)]).query(&exclude))
    }
}
