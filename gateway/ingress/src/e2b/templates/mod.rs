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

use axum::{Router, routing::put};

use crate::web::{AppState, Permission, ScopedRouter};

pub use self::names::{name, reference};

pub fn routes() -> ScopedRouter {
    ScopedRouter::new()
        .post("/v3/templates", Permission::ManageTenant, builds::request)
        .get("/templates/{id}/files/{hash}", Permission::ManageTenant, files::upload_url)
        .post("/v2/templates/{id}/builds/{build}", Permission::ManageTenant, builds::start)
        .get("/templates/{id}/builds/{build}/status", Permission::ReadTenant, status::read)
        .post("/templates/tags", Permission::ManageTenant, tags::assign)
        .delete("/templates/tags", Permission::ManageTenant, tags::remove)
        .get("/templates/{id}/tags", Permission::Read, tags::list)
        .get("/templates", Permission::Read, catalog::all)
        .get("/v2/templates", Permission::Read, catalog::page)
        .get("/v2/templates/{id}", Permission::Read, catalog::describe)
        .patch("/v2/templates/{id}", Permission::ManageTenant, catalog::publish)
        .delete("/templates/{id}", Permission::Manage, catalog::remove)
        .get("/templates/{id}/builds", Permission::ReadTenant, catalog::builds)
        .get("/templates/aliases/{name}", Permission::Read, catalog::alias)
}

/// These take a signature in place of an API key.
pub fn signed_routes() -> Router<AppState> {
    Router::new().route(&format!("{}/{{hash}}", files::UPLOADS), put(files::upload))
}
