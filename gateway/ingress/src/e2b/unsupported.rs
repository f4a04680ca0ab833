//! E2B features that Coppice lacks. Each is refused by name, never silently ignored.

use axum::{Router, routing::any};
use coppice_proto::{Error, Result};

use crate::{
    service::invalid,
    web::{ApiError, AppState},
};

/// These need no key, as some carry tokens that we never issue.
pub fn routes() -> Router<AppState> {
    let routes = [
        ("/teams", "teams, or logging in; set E2B_API_KEY"),
        ("/teams/{*rest}", "teams"),
        ("/sandboxes/{id}/resume", "this old route; use `connect`"),
        ("/sandboxes/{id}/refreshes", "this old route; use `timeout`"),
        ("/sandboxes/metrics", "the metrics of many sandboxes at once"),
    ];
    routes.into_iter().fold(Router::new(), |router, (route, what)| {
        router.route(route, any(move || async move { ApiError::from(unsupported(what)) }))
    })
}

/// The error is a 400, which clients neither retry nor treat as a missing resource.
pub fn unsupported(what: &str) -> Error {
    invalid(format!("Coppice does not serve {what}"))
}

pub fn refuse_if(requested: bool, what: &str) -> Result<()> {
    if requested { Err(unsupported(what)) } else { Ok(()) }
}
