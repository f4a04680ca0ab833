//! The outermost middleware. It gives every request an id, a trace and a span, and renders errors.
//!
//! It also keeps every response from acting as a page, unless that states a content security policy
//! of its own, as the console's do. The API's origin serves both guests' bytes and the console, which
//! holds a key there. A port's responses are confined by the port proxy instead.

use std::{
    mem,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use axum::{
    Extension, Json,
    body::{Body, HttpBody},
    extract::Request,
    middleware::Next,
    response::{IntoResponse, Response},
};
use coppice_proto::{Code, Error, api::ErrorBody};
use futures::FutureExt;
use http::{
    HeaderValue, StatusCode, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, RETRY_AFTER, WWW_AUTHENTICATE,
        X_CONTENT_TYPE_OPTIONS,
    },
};
use http_body_util::BodyExt;
use tracing::Instrument;

use super::trace::{PortRequest, RequestId, RequestTelemetry, record_error};
use crate::limits::HEAD_BYTES;

/// Messages quote the request, which can be long. This leaves room for a console's last lines.
const MESSAGE_BYTES: usize = 16 << 10;
/// A browser runs and loads nothing for such a response, and gives it an origin of its own.
const NOT_A_PAGE: &str = "sandbox allow-downloads; default-src 'none'";

/// An error response. [`wrap_request`] writes its body, because only that knows the request's id.
pub struct ApiError(Error);

pub async fn wrap_request(mut request: Request, next: Next) -> Response {
    let id = RequestId::random();
    request.extensions_mut().insert(id);
    let telemetry = RequestTelemetry::begin(&mut request, id);
    let for_port = request.extensions().get::<PortRequest>().is_some();

    // Under HTTP/2 an unread body ends only its own stream, so it need not be tracked.
    let read_whole = (request.version() < Version::HTTP_2).then(|| watch_body(&mut request));
    let mut response = handle(request, next).instrument(telemetry.span.clone()).await;
    let _entered = telemetry.span.enter();
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        let native = |error| Json(ErrorBody::new(error, id.to_string()));
        response = render_error(response, error, native);
    }
    telemetry.end(response.status());
    tracing::debug!(status = response.status().as_u16(), "answered");
    let id = HeaderValue::try_from(id.to_string()).expect("hex digits fit a header");
    response.headers_mut().insert("x-request-id", id);
    if !for_port {
        let headers = response.headers_mut();
        headers.entry(CONTENT_SECURITY_POLICY).or_insert(HeaderValue::from_static(NOT_A_PAGE));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    }
    if read_whole.is_some_and(|flag| !flag.load(Relaxed)) {
        // The connection cannot carry another request, and a client that is not told would try.
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// The flag turns true once the request's body has been read to its end.
fn watch_body(request: &mut Request) -> Arc<AtomicBool> {
    let ended = Arc::new(AtomicBool::new(request.body().is_end_stream()));
    if !ended.load(Relaxed) {
        let flag = ended.clone();
        let body = mem::take(request.body_mut()).with_trailers(async move {
            flag.store(true, Relaxed);
            None
        });
        *request.body_mut() = Body::new(body);
    }
    ended
}

async fn handle(request: Request, next: Next) -> Response {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    if target + headers.sum::<usize>() > HEAD_BYTES {
        let error = Code::TooLarge
            .because(format!("the URL and headers are over their limit of {HEAD_BYTES} bytes"));
        return (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, ApiError(error)).into_response();
    }
    AssertUnwindSafe(next.run(request)).catch_unwind().await.unwrap_or_else(|_| {
        ApiError(Code::Internal.because("the gateway hit a bug; its log has the details"))
            .into_response()
    })
}

/// Gives an [`ApiError`] its body, in the format that `body` produces.
pub fn render_error<B: IntoResponse>(
    response: Response,
    mut error: Error,
    body: impl FnOnce(Error) -> B,
) -> Response {
    let (mut head, _) = response.into_parts();
    error.message.truncate(error.message.floor_char_boundary(MESSAGE_BYTES));
    record_error(error.code, head.status);
    if head.status == StatusCode::INTERNAL_SERVER_ERROR {
        tracing::warn!(code = error.code.name(), %error, "failed");
    } else {
        // Its message may quote a path, a query or a command.
        tracing::debug!(code = error.code.name(), "refused");
    }
    let advice = match head.status.as_u16() {
        401 => Some((WWW_AUTHENTICATE, "Bearer")),
        429 | 503 => Some((RETRY_AFTER, "1")),
        _ => None,
    };
    head.headers.extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
    head.headers.remove(CONTENT_LENGTH);
    (head, body(error)).into_response()
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.code.http_status());
        (status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Extension(self.0)).into_response()
    }
}
