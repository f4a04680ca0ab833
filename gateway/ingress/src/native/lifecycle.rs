//! `/v1/events`

use async_stream::stream;
use axum::{Extension, extract::State, response::Response};
use coppice_proto::{
    Result,
    api::{Change, ErrorBody, Map},
    cluster::LifecycleEvent,
};
use http::HeaderMap;
use serde_json::json;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::sse::{self, event};
use crate::web::{ApiResult, AppState, AuthedQuery, FromQuery, QueryParams, RequestId};

pub fn routes() -> OpenApiRouter<AppState> {
    OpenApiRouter::new().routes(routes!(follow_changes))
}

struct Labels(Map);

impl FromQuery for Labels {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        fields.labels().map(Self)
    }
}

/// Follow the changes to your sandboxes
///
/// First `start`; then a `sandbox` (Change) for each change, and now and then a `mark`, which only
/// moves the id on. It ends only with `error` (ErrorBody).
#[utoipa::path(
    get, path = "/v1/events", tag = "sandboxes",
    params(
        ("label" = Option<Vec<String>>, Query),
        ("Last-Event-ID" = Option<String>, Header, description = "Begin after this event."),
    ),
    security(("key" = ["read"])),
    responses((
        status = 200, description = "Server-sent events.",
        body = String, content_type = "text/event-stream",
    )),
)]
async fn follow_changes(
    State(services): State<AppState>,
    Extension(request): Extension<RequestId>,
    headers: HeaderMap,
    AuthedQuery(caller, Labels(labels)): AuthedQuery<Labels>,
) -> ApiResult<Response> {
    let (mut last, mut events) =
        services.sandboxes.events(&caller, labels, sse::last_event_id(&headers)).await?;
    let all = stream! {
        yield event("start", &last, &json!({}));
        let error = loop {
            let LifecycleEvent { id, at_unix_ms, sandbox } = match events.next().await {
                Ok(event) => event,
                Err(error) => break error,
            };
            last.clone_from(&id);
            yield match sandbox {
                Some(sandbox) => event("sandbox", &last, &Change::new(id, at_unix_ms, sandbox)),
                None => event("mark", &last, &json!({})),
            };
        };
        yield event("error", &last, &ErrorBody::new(error, request.to_string()));
    };
    Ok(sse::respond(Box::pin(all), services.limits.keep_alive))
}
