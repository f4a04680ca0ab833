//! Lists, a page at a time.

use coppice_proto::api::{Map, Page};
use serde::Serialize;

use crate::Result;

/// Which page of a list to get. The default is the first, at the server's page size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Paging {
    pub limit: Option<u32>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
}

/// Follows cursors to the end of a list.
pub(crate) async fn all<T, F>(page: impl Fn(Paging) -> F) -> Result<Vec<T>>
where
    F: Future<Output = Result<Page<T>>>,
{
    let mut all = Vec::new();
    let mut cursor = None;
    loop {
        let Page { items, next_cursor, .. } = page(Paging { limit: None, cursor }).await?;
        all.extend(items);
        cursor = next_cursor;
        if cursor.is_none() {
            return Ok(all);
        }
    }
}

pub(crate) fn label_query(labels: &Map) -> Vec<(&'static str, String)> {
    labels.iter().map(|(name, value)| ("label", format!("{name}={value}"))).collect()
}
