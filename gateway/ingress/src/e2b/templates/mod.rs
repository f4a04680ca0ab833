//! Templates. A client builds one in four steps, and a gateway keeps no state between them:
//!
//! ```text
//! request ids ─► upload each COPY's tar ─► start ─────────────► poll
//!   names           files                  builds, steps         status
//! ```

mod builds;
mod catalog;
mod files;
mod names;
mod status;
mod steps;
mod tags;

use axum::{
    Router,
    routing::{delete, get, post, put},
};

use crate::web::AppState;

pub use self::names::{name, reference};

pub fn routes() -> Router<AppState> {
    Router::new()
        .route("/v3/templates", post(builds::request))
        .route("/templates/{id}/files/{hash}", get(files::upload_url))
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/templates/{id}/builds/{build}/status", get(status::read))
        .route("/templates/tags", post(tags::assign).delete(tags::remove))
        .route("/templates/{id}/tags", get(tags::list))
        .route("/templates", get(catalog::all))
        .route("/v2/templates", get(catalog::page))
        .route("/v2/templates/{id}", get(catalog::describe).patch(catalog::publish))
        .route("/templates/{id}", delete(catalog::remove))
        .route("/templates/{id}/builds", get(catalog::builds))
        .route("/templates/aliases/{name}", get(catalog::alias))
}

/// These take a signature in place of an API key.
pub fn signed_routes() -> Router<AppState> {
    Router::new().route(&format!("{}/{{hash}}", files::UPLOADS), put(files::upload))
}
