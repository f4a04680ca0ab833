//! Lists the objects in a directory of the store.

use std::time::Duration;

use futures::TryStreamExt;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::{ObjectMeta, path::Path};
use tokio::time::Instant;

use super::retry::{Retry, with_timeout};
use super::{Bucket, Failure, S3, metrics};
use crate::Outage;

/// An object's path below the directory that was listed, and its size.
pub(super) type Entry = (String, u64);

impl Bucket {
    /// Lists every object below `dir`, in no particular order. `operation` labels the metrics.
    ///
    /// A large listing takes long, so time limits apply to each page and not to the whole.
    pub(super) async fn list_dir(
        &self,
        operation: &'static str,
        dir: &str,
        retry_for: Duration,
    ) -> Result<Vec<Entry>, Failure> {
        if let Some(s3) = &self.s3 {
            return self.list_pages(s3, operation, dir, retry_for).await;
        }
        let mut retry = Retry::within(retry_for);
        loop {
            let began = Instant::now();
            let outcome = self.list_whole(dir).await;
            metrics::record(operation, began, &outcome);
            match outcome {
                Ok(entries) => return Ok(entries),
                Err(failure) => retry.after(failure).await?,
            }
        }
    }

    /// Retries each page by itself, with the service's continuation token. Resuming after the last
    /// name would skip objects on a service that does not list them in order.
    async fn list_pages(
        &self,
        s3: &S3,
        operation: &'static str,
        dir: &str,
        retry_for: Duration,
    ) -> Result<Vec<Entry>, Failure> {
        let prefix = format!("{}/", s3.prefix.clone().join(dir));
        let (mut entries, mut token) = (Vec::new(), None::<String>);
        loop {
            let request = || {
                let options =
                    PaginatedListOptions { page_token: token.clone(), ..Default::default() };
                s3.client.list_paginated(Some(&prefix), options)
            };
            let page =
                Retry::within(retry_for).run(operation, self.timeouts.give_up, request).await?;
            entries.extend(page.result.objects.iter().filter_map(|meta| entry(meta, &prefix)));
            match page.page_token.filter(|next| !next.is_empty()) {
                None => return Ok(entries),
                next if next == token => {
                    let detail = "it returns the same page of the listing again".into();
                    return Err(Failure::Outage(Outage::Unavailable, detail));
                }
                next => token = next,
            }
        }
    }

    async fn list_whole(&self, dir: &str) -> Result<Vec<Entry>, Failure> {
        self.check_dir().await?;
        let mut listing = self.objects.list(Some(&Path::from(dir)));
        let (mut entries, prefix) = (Vec::new(), format!("{dir}/"));
        while let Some(meta) = with_timeout(self.timeouts.give_up, listing.try_next()).await? {
            entries.extend(entry(&meta, &prefix));
        }
        Ok(entries)
    }
}

fn entry(meta: &ObjectMeta, prefix: &str) -> Option<Entry> {
    Some((meta.location.as_ref().strip_prefix(prefix)?.to_owned(), meta.size))
}
