//! `/v1/sign-in`, and sandboxes' share links

use axum::{
    Extension, Json,
    body::Body,
    extract::{RawQuery, State},
    response::IntoResponse,
};
use coppice_proto::api::{CreateShare, Key, NewKey, NewShare, Page, SignIn, SignInCode};
use http::{HeaderMap, HeaderName, StatusCode, header::CACHE_CONTROL};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    service::{Paging, SandboxRef},
    web::{
        ApiResult, AppState, AuditDetails, AuthedJson, AuthedQuery, Path, bearer, parse_json,
        query, read_body,
    },
};

const NO_STORE: [(HeaderName, &str); 1] = [(CACHE_CONTROL, "no-store")];
/// Anyone can send this body, so its limit is much less than that of the others.
const SIGN_IN_BYTES: usize = 1024;

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .routes(routes!(create_sign_in_code))
        .routes(routes!(create_share, list_shares))
}

/// The route that takes a code in place of a key.
pub fn open_routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(sign_in))
}

/// Make a code that signs a browser in with your key
///
/// It works once, for two minutes. Open `/console/#code=CODE` to use it.
#[utoipa::path(
    post, path = "/v1/sign-in/codes", tag = "keys", security(("key" = ["read"])),
    responses((status = 201, description = "It works through every gateway.", body = SignInCode)),
)]
async fn create_sign_in_code(
    State(services): State<AppState>,
    headers: HeaderMap,
    AuthedJson(caller, _): AuthedJson,
) -> ApiResult<impl IntoResponse> {
    let code = services.sign_ins.create_code(&caller, &bearer(&headers)?).await?;
    Ok((StatusCode::CREATED, NO_STORE, Json(code)))
}

/// Exchange a code for the key that it stands for
///
/// The code is a sign-in code or a share link's. This needs no key.
#[utoipa::path(
    post, path = "/v1/sign-in", tag = "keys", request_body = SignIn, security(()),
    responses((status = 200, description = "The key, with its secret.", body = NewKey)),
)]
async fn sign_in(
    State(services): State<AppState>,
    RawQuery(parameters): RawQuery,
    body: Body,
) -> ApiResult<impl IntoResponse> {
    query::parse::<()>(&parameters.unwrap_or_default())?;
    let body = read_body(body, SIGN_IN_BYTES, services.limits.body_idle_timeout).await?;
    let signed_in = services.sign_ins.redeem(&parse_json::<SignIn>(&body)?.code).await?;
    let Key { id, tenant, .. } = signed_in.key.clone();
    let details = AuditDetails { signed_in: Some((tenant, id)), ..AuditDetails::default() };
    Ok((NO_STORE, Extension(details), Json(signed_in)))
}

/// Make a link that shows a sandbox in the console
///
/// The link has a key of its own, for this sandbox alone, which ends with the caller's. Revoke that
/// key to end the link.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/shares", tag = "keys",
    params(("sandbox" = String, Path)), request_body = CreateShare,
    security(("key" = ["read"])),
    responses((status = 201, description = "Its key, and the code for its URL.", body = NewShare)),
)]
async fn create_share(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedJson(caller, body): AuthedJson<CreateShare>,
) -> ApiResult<impl IntoResponse> {
    let share = services.sign_ins.create_share(&caller, &sandbox, body).await?;
    Ok((StatusCode::CREATED, NO_STORE, AuditDetails::affected([&share.key.id]), Json(share)))
}

/// List a sandbox's share links
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/shares", tag = "keys", security(("key" = ["read"])),
    params(
        ("sandbox" = String, Path),
        ("limit" = Option<u32>, Query),
        ("cursor" = Option<String>, Query),
    ),
    responses((status = 200, description = "The keys of those that you can revoke, oldest first.", body = Page<Key>)),
)]
async fn list_shares(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, paging): AuthedQuery<Paging>,
) -> ApiResult<Json<Page<Key>>> {
    Ok(Json(services.keys.list_children(&caller, Some(&sandbox), paging).await?))
}
