//! Lists, which are bare arrays with the next page's token in a header.

use axum::{
    Json,
    response::{AppendHeaders, IntoResponse, Response},
};
use coppice_proto::Result;
use serde::Serialize;

use crate::{
    service::Paging,
    web::{FromQuery, QueryParams},
};

pub struct PageParams(pub Paging);

impl FromQuery for PageParams {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let cursor = fields.optional::<String>("nextToken")?.filter(|token| !token.is_empty());
        Ok(Self(Paging { limit: fields.optional("limit")?, cursor }))
    }
}

pub fn respond(items: impl IntoIterator<Item: Serialize>, next: Option<String>) -> Response {
    let next = AppendHeaders(next.map(|token| ("x-next-token", token)));
    (next, Json(Vec::from_iter(items))).into_response()
}
