//! Lists, which are bare arrays with the next page's token in a header.

use axum::{
    Json,
    response::{AppendHeaders, IntoResponse, Response},
};
use coppice_proto::Result;
use serde::Serialize;

use crate::{
    service::Paging,
    web::{Fields, FromQuery},
};

pub struct Paged(pub Paging);

impl FromQuery for Paged {
    fn take(fields: &mut Fields) -> Result<Self> {
        let cursor = fields.optional::<String>("nextToken")?.filter(|token| !token.is_empty());
        Ok(Self(Paging { limit: fields.optional("limit")?, cursor }))
    }
}

pub fn answer(items: impl IntoIterator<Item: Serialize>, next: Option<String>) -> Response {
    let next = AppendHeaders(next.map(|token| ("x-next-token", token)));
    (next, Json(Vec::from_iter(items))).into_response()
}
