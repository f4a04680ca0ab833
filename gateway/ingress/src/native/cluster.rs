//! The routes of `/v1/cluster` that look after the store.

use axum::{Json, extract::State};
use coppice_proto::api::{Collection, Verification};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Answer, Shared, extract::Sent};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new().routes(routes!(verify)).routes(routes!(collect))
}

/// Read every live snapshot back from the store
///
/// Needs an admin key.
#[utoipa::path(
    post, path = "/v1/cluster/verify", tag = "cluster",
    responses((status = 200, description = "It ran; see `faults`.", body = Verification)),
)]
async fn verify(
    State(operations): State<Shared>,
    Sent(caller, _): Sent,
) -> Answer<Json<Verification>> {
    Ok(Json(operations.verify(&caller).await?))
}

/// Run a round of compaction and collection now
///
/// Needs an admin key.
#[utoipa::path(
    post, path = "/v1/cluster/collect", tag = "cluster",
    responses((status = 200, description = "What it did.", body = Collection)),
)]
async fn collect(
    State(operations): State<Shared>,
    Sent(caller, _): Sent,
) -> Answer<Json<Collection>> {
    Ok(Json(operations.collect(&caller).await?))
}
