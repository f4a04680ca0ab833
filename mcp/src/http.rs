//! Serves `/mcp` on a gateway, over streamable HTTP with no sessions.
//!
//! Each request gets a server of its own. Its client calls the gateway's API within this process,
//! with the request's key and from the request's address, so audit records name the real caller.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    body::{Body, to_bytes},
    extract::{MatchedPath, Request, State},
    response::{IntoResponse, Response},
    routing::post,
};
use coppice_client::Client;
use coppice_proto::{Code, Error};
use futures::FutureExt;
use http::{HeaderMap, HeaderValue, StatusCode, header::ORIGIN, request::Parts};
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
};
use tokio::time::timeout;
use tower::ServiceExt;

use crate::{Settings, access::Access, server::Server};

const MESSAGE_BYTES: usize = 4 << 20;
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_SHARED_SANDBOXES: usize = 16;
/// The headers that pass from a request to the API calls that are made for it.
const FORWARDED_HEADERS: [&str; 3] = ["authorization", "traceparent", "x-forwarded-for"];

struct Endpoint {
    api: Router,
    allowed_origins: Vec<HeaderValue>,
    settings: Settings,
}

/// `api` is the gateway's own API. The gateway must wrap the result as it does its own routes: a
/// refusal here is only a status and an [`Error`] extension, which that turns into a body.
pub fn router(api: Router, allowed_origins: Vec<HeaderValue>, settings: Settings) -> Router {
    let endpoint = Arc::new(Endpoint { api, allowed_origins, settings });
    Router::new().route("/mcp", post(serve)).with_state(endpoint)
}

async fn serve(State(endpoint): State<Arc<Endpoint>>, request: Request) -> Response {
    endpoint.serve(request).await.unwrap_or_else(|error| {
        let status = StatusCode::from_u16(error.code.http_status());
        (status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Extension(error)).into_response()
    })
}

impl Endpoint {
    async fn serve(&self, request: Request) -> Result<Response, Error> {
        let (head, body) = request.into_parts();
        self.check_origin(&head.headers)?;
        let client = self.client_for(&head);
        let key = client.own_key().await.map_err(|error| {
            error.code().unwrap_or(Code::Unavailable).because(error.to_string())
        })?;
        let shared_sandboxes = shared_sandboxes(head.uri.query().unwrap_or_default())?;
        let settings = Arc::new(Settings { shared_sandboxes, ..self.settings.clone() });
        let message = read_message(body).await?;

        // A gateway has any number of host names. Its key and the origin's check keep pages out.
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_legacy_session_mode(false)
            .with_max_request_body_bytes(MESSAGE_BYTES);
        let server = move || Ok(Server(Access::new(client.clone(), key.clone(), settings.clone())));
        let service =
            StreamableHttpService::new(server, Arc::new(NeverSessionManager::default()), config);
        Ok(service.handle(Request::from_parts(head, message)).await.map(Body::new))
    }

    /// Only browsers send an origin.
    fn check_origin(&self, headers: &HeaderMap) -> Result<(), Error> {
        if headers.get_all(ORIGIN).iter().all(|origin| self.allowed_origins.contains(origin)) {
            return Ok(());
        }
        Err(Code::Forbidden
            .because("this page's origin is not one of the gateway's --allowed-origin"))
    }

    fn client_for(&self, head: &Parts) -> Client {
        let mut headers = HeaderMap::new();
        for name in FORWARDED_HEADERS {
            for value in head.headers.get_all(name) {
                headers.append(name, value.clone());
            }
        }
        let mut extensions = head.extensions.clone();
        // The API's router would take it for a prefix of its own routes.
        extensions.remove::<MatchedPath>();
        let api = self.api.clone();
        Client::in_process(move |mut request| {
            request.extensions_mut().clone_from(&extensions);
            request.headers_mut().extend(headers.clone());
            api.clone()
                .oneshot(request)
                .map(|Ok(response)| {
                    response.map(|body| reqwest::Body::wrap_stream(body.into_data_stream()))
                })
                .boxed()
        })
    }
}

/// The URL is the user's to write and not the model's, so it can share sandboxes as flags do.
fn shared_sandboxes(query: &str) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for (parameter, name) in url::form_urlencoded::parse(query.as_bytes()) {
        if parameter != "sandbox" || name.is_empty() || names.len() == MAX_SHARED_SANDBOXES {
            return Err(Code::InvalidRequest.because(format!(
                "the URL takes only `sandbox=NAME`, at most {MAX_SHARED_SANDBOXES} times"
            )));
        }
        names.push(name.into_owned());
    }
    Ok(names)
}

async fn read_message(body: Body) -> Result<Body, Error> {
    match timeout(MESSAGE_TIMEOUT, to_bytes(body, MESSAGE_BYTES)).await {
        Ok(Ok(bytes)) => Ok(bytes.into()),
        Ok(Err(_)) => Err(Code::TooLarge
            .because(format!("the message is over {MESSAGE_BYTES} bytes, or was cut short"))),
        Err(_) => Err(Code::RequestTimeout
            .because(format!("the message took over {MESSAGE_TIMEOUT:?} to arrive"))),
    }
}
