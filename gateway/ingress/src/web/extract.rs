//! Reading a request: its caller, path, query and body. Each refusal names its cause.

use std::{error::Error as _, iter::successors, pin::pin, time::Duration};

use async_stream::try_stream;
use axum::{
    body::{Body, HttpBody},
    extract::{FromRequest, FromRequestParts, Request},
};
use bytes::Bytes;
use coppice_proto::{Code, Error, Idempotency, Result};
use futures::{Stream, StreamExt, TryStreamExt};
use http::{Method, request::Parts};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout_at};

use super::{
    Answer, Failure, Shared,
    query::{self, FromQuery},
};
use crate::{
    limits::{BODY_BYTES_PER_S, IDEMPOTENCY_KEY_BYTES, JSON_BYTES},
    service::{ByteStream, Caller, Services, invalid},
};

/// An authenticated request, and its query.
pub struct Asked<Q = ()>(pub Caller, pub Q);

/// An authenticated request, and its JSON body.
pub struct Sent<T = Nothing>(pub Caller, pub T);

/// The body of a request that has no fields.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// axum's `Path`, with our form of error.
pub struct Path<T>(pub T);

impl<Q: FromQuery> FromRequestParts<Shared> for Asked<Q> {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, _: &Shared) -> Answer<Self> {
        let caller = head.extensions.remove::<Caller>();
        let caller = caller.ok_or_else(|| Code::Internal.because("this route has no gate"))?;
        Ok(Self(caller, query::parse(head.uri.query().unwrap_or_default())?))
    }
}

impl<T: Serialize + DeserializeOwned> FromRequest<Shared> for Sent<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, services: &Shared) -> Answer<Self> {
        let (head, caller, bytes) = read_json_request(request, services).await?;
        let asked: T = json(&bytes)?;
        // Written out again, so that spacing and the order of keys make no difference.
        let canonical = || serde_json::json!(asked).to_string().into_bytes();
        let idempotency = idempotency(services, &head, &canonical)?;
        Ok(Self(caller.with_idempotency(idempotency), asked))
    }
}

/// The part of [`Sent`] that does not depend on the body's type, and so is compiled once.
async fn read_json_request(
    request: Request,
    services: &Shared,
) -> Answer<(Parts, Caller, Vec<u8>)> {
    let (mut head, body) = request.into_parts();
    let Asked(caller, ()) = Asked::from_request_parts(&mut head, services).await?;
    Ok((head, caller, whole(body, JSON_BYTES, services.limits.body_stall).await?))
}

impl<T: DeserializeOwned + Send> FromRequestParts<Shared> for Path<T> {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, services: &Shared) -> Answer<Self> {
        match axum::extract::Path::from_request_parts(head, services).await {
            Ok(axum::extract::Path(values)) => Ok(Self(values)),
            Err(rejection) => Err(invalid(rejection.body_text()).into()),
        }
    }
}

/// A POST's idempotency key, with a digest of all that the request says. The digest is stored,
/// and the request may hold a password, so it is keyed.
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
    let digest = services.auth.signer()?.lasting("request", &digest.finalize().to_hex());
    Ok(Some(Idempotency { key: key.to_owned(), digest: digest.to_string() }))
}

/// A body as it arrives. Only time spent waiting for the client counts toward `stall`.
pub fn pieces(body: Body, stall: Duration) -> ByteStream {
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
        Ok(next.map(|piece| (piece, body)))
    })
    .boxed()
}

/// For a body that is of no use until it is whole: after `grace` it must keep up a least rate.
pub fn paced(mut pieces: ByteStream, grace: Duration) -> impl Stream<Item = Result<Bytes>> {
    let too_slow = |_| {
        Code::RequestTimeout
            .because(format!("the body came slower than {BODY_BYTES_PER_S} bytes a second"))
    };
    try_stream! {
        let mut deadline = Instant::now() + grace;
        while let Some(piece) = timeout_at(deadline, pieces.try_next()).await.map_err(too_slow)?? {
            deadline += Duration::from_secs(piece.len() as u64) / BODY_BYTES_PER_S;
            yield piece;
        }
    }
}

pub async fn whole(body: Body, limit: usize, stall: Duration) -> Result<Vec<u8>> {
    let too_large =
        || Code::TooLarge.because(format!("the body is over its limit of {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let mut all = Vec::new();
    let mut pieces = pin!(paced(pieces(body, stall), stall));
    while let Some(piece) = pieces.try_next().await? {
        if all.len() + piece.len() > limit {
            return Err(too_large());
        }
        all.extend_from_slice(&piece);
    }
    Ok(all)
}

/// Pays no heed to the content type, so that `curl -d` works as it is.
pub fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let mut reader = serde_json::Deserializer::from_slice(json_object(body)?);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(json_error)?;
    reader.end().map_err(|error| not_json(&error))?;
    Ok(value)
}

/// An empty body stands for an empty object.
fn json_object(body: &[u8]) -> Result<&[u8]> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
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
