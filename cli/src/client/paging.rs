//! Reads a whole list. Unlike the client's own methods, it keeps the pages' warnings.

use coppice_client::{Paging, Result, api::Page};

/// The most items that the API gives at once.
pub const LARGEST_PAGE: u32 = 1000;

/// Joins all the pages into one.
pub async fn join<T>(
    limit: Option<u32>,
    get: impl AsyncFn(Paging) -> Result<Page<T>>,
) -> Result<Page<T>> {
    let mut all = get(Paging { limit, cursor: None }).await?;
    while let Some(cursor) = all.next_cursor.take() {
        let page = get(Paging { limit, cursor: Some(cursor) }).await?;
        all.items.extend(page.items);
        all.next_cursor = page.next_cursor;
        all.may_be_behind |= page.may_be_behind;
        all.partial |= page.partial;
    }
    Ok(all)
}
