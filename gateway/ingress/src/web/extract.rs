//! Extractors for a request's caller, path, query and body. Each rejection names its cause.

use std::{error::Error as _, iter::successors, pin::pin, time::Duration};

use async_stream::try_stream;
use axum::{
    body::{Body, HttpBody},
    extract::{FromRequest, FromRequestParts, Request},
};
use bytes::Bytes;
use coppice_proto::{Code, Error, Idempotency, Result, api::GENERATION_HEADER};
use futures::{Stream, StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue, Method, request::Parts};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout_at};

use super::{
    ApiError, ApiResult, AppState,
    query::{self, FromQuery},
};
use crate::{
    limits::{IDEMPOTENCY_KEY_BYTES, JSON_BYTES, MIN_BODY_BYTES_PER_S},
    service::{ByteStream, Caller, Services, invalid},
};

/// An authenticated request, and its query.
pub struct AuthedQuery<Q = ()>(pub Caller, pub Q);

/// An authenticated request, and its JSON body.
pub struct AuthedJson<T = EmptyBody>(pub Caller, pub T);

/// The body of a request that has no fields.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmptyBody {}

/// axum's `Path`, with our form of error.
pub struct Path<T>(pub T);

impl<Q: FromQuery> FromRequestParts<AppState> for AuthedQuery<Q> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &AppState) -> ApiResult<Self> {
        let caller = head.extensions.remove::<Caller>();
        let caller = caller.ok_or_else(|| Code::Internal.because("this route has no gate"))?;
        let caller = caller.in_generation(generation(&head.headers)?);
        Ok(Self(caller, query::parse(head.uri.query().unwrap_or_default())?))
    }
}

impl<T: Serialize + DeserializeOwned> FromRequest<AppState> for AuthedJson<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, services: &AppState) -> ApiResult<Self> {
        let (head, caller, bytes) = read_json_request(request, services).await?;
        let parsed: T = parse_json(&bytes)?;
        // The body is serialized again, so that spacing and the order of keys do not affect the
        // digest.
        let canonical = || serde_json::json!(parsed).to_string().into_bytes();
        let idempotency = idempotency(services, &head, &canonical)?;
        Ok(Self(caller.with_idempotency(idempotency), parsed))
    }
}

/// The part of [`AuthedJson`] that does not depend on the body's type, and so is compiled once.
async fn read_json_request(
    request: Request,
    services: &AppState,
) -> ApiResult<(Parts, Caller, Vec<u8>)> {
    let (mut head, body) = request.into_parts();
    let AuthedQuery(caller, ()) = AuthedQuery::from_request_parts(&mut head, services).await?;
    Ok((head, caller, read_body(body, JSON_BYTES, services.limits.body_idle_timeout).await?))
}

impl<T: DeserializeOwned + Send> FromRequestParts<AppState> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, services: &AppState) -> ApiResult<Self> {
        match axum::extract::Path::from_request_parts(head, services).await {
            Ok(axum::extract::Path(values)) => Ok(Self(values)),
            Err(rejection) => Err(invalid(rejection.body_text()).into()),
        }
    }
}

fn generation(headers: &HeaderMap) -> Result<Option<u32>> {
    let parse = |value: &HeaderValue| {
        let number = value.to_str().ok().and_then(|text| text.parse().ok());
        number.ok_or_else(|| invalid("Coppice-Generation must be a sandbox's `generation`"))
    };
    headers.get(GENERATION_HEADER).map(parse).transpose()
}

/// A POST's idempotency key, with a digest of the whole request. The digest is keyed, because it is
/// stored and the request may hold a password.
pub fn idempotency(
    services: &Services,
    head: &Parts,
    canonical_body: &dyn Fn() -> Vec<u8>,
) -> Result<Option<Idempotency>> {
    let Some(key) = head.headers.get("idempotency-key").filter(|_| head.method == Method::POST)
    else {
        return Ok(None);
    };
    let key = key.to_str().ok().filter(|key| {
        (1..=IDEMPOTENCY_KEY_BYTES).contains(&key.len())
            && key.bytes().all(|b| b.is_ascii_graphic())
    });
    let key = key.ok_or_else(|| {
        invalid(format!(
            "Idempotency-Key must be 1 to {IDEMPOTENCY_KEY_BYTES} ASCII characters, with no spaces"
        ))
    })?;
    let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
    let mut digest = blake3::Hasher::new_derive_key("coppice idempotency digest v1");
    digest.update(format!("{} {path}?{query}\n", head.method).as_bytes());
    digest.update(&canonical_body());
    let digest = services.auth.signer()?.derive("request", &digest.finalize().to_hex());
    Ok(Some(Idempotency { key: key.to_owned(), digest: digest.to_string() }))
}

/// Streams a body. Only time spent waiting for the client counts toward `stall`.
pub fn body_stream(body: Body, stall: Duration) -> ByteStream {
    futures::stream::try_unfold(body.into_data_stream(), move |mut body| async move {
        let next = tokio::time::timeout(stall, body.next()).await.map_err(|_| {
            Code::RequestTimeout.because(format!("nothing of the body came for {stall:?}"))
        })?;
        let next = next.transpose().map_err(|error| {
            // The gate fails a body whose key has ended.
            let mut causes = successors(error.source(), |&cause| cause.source());
            let own = causes.find_map(|cause| cause.downcast_ref::<Error>());
            own.cloned().unwrap_or_else(|| invalid("the body was cut short"))
        })?;
        Ok(next.map(|chunk| (chunk, body)))
    })
    .boxed()
}

/// Enforces a minimum rate after `grace`. It is for bodies that are buffered whole.
pub fn with_min_rate(mut chunks: ByteStream, grace: Duration) -> impl Stream<Item = Result<Bytes>> {
    let too_slow = |_| {
        Code::RequestTimeout
            .because(format!("the body came slower than {MIN_BODY_BYTES_PER_S} bytes a second"))
    };
    try_stream! {
        let mut deadline = Instant::now() + grace;
        while let Some(chunk) = timeout_at(deadline, chunks.try_next()).await.map_err(too_slow)?? {
            deadline += Duration::from_secs(chunk.len() as u64) / MIN_BODY_BYTES_PER_S;
            yield chunk;
        }
    }
}

pub async fn read_body(body: Body, limit: usize, stall: Duration) -> Result<Vec<u8>> {
    let too_large =
        || Code::TooLarge.because(format!("the body is over its limit of {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let mut all = Vec::new();
    let mut chunks = pin!(with_min_rate(body_stream(body, stall), stall));
    while let Some(chunk) = chunks.try_next().await? {
        if all.len() + chunk.len() > limit {
            return Err(too_large());
        }
        all.extend_from_slice(&chunk);
    }
    Ok(all)
}

/// Ignores the content type, so that plain `curl -d` works.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let mut reader = serde_json::Deserializer::from_slice(json_object(body)?);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(json_error)?;
    reader.end().map_err(|error| not_json(&error))?;
    Ok(value)
}

/// An empty body stands for an empty object.
fn json_object(body: &[u8]) -> Result<&[u8]> {
    let body = coppice_proto::text::strip_bom_bytes(body);
    match body.trim_ascii_start().first() {
        None => Ok(b"{}"),
        Some(b'{') => Ok(body),
        // serde would read an array as the fields in order.
        Some(_) => Err(invalid("the body must be a JSON object")),
    }
}

fn json_error(error: serde_path_to_error::Error<serde_json::Error>) -> Error {
    match (error.path().iter().next(), error.inner()) {
        (_, cause) if !cause.is_data() => not_json(cause),
        (None, cause) => invalid(cause.to_string()),
        (Some(_), cause) => invalid(format!("`{}`: {cause}", error.path())),
    }
}

fn not_json(error: &serde_json::Error) -> Error {
    invalid(format!("the body is not JSON: {error}"))
}
