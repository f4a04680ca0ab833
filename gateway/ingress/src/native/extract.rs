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
    operations::{Caller, Operations, invalid},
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

    async fn from_request(request: Request, operations: &Shared) -> Answer<Self> {
        let (mut head, body) = request.into_parts();
        let Asked(caller, ()) = Asked::from_request_parts(&mut head, operations).await?;
        let asked: T = json(&whole(body, JSON_BYTES, operations.limits.body_stall).await?)?;
        // Written out again, so that spacing and the order of keys make no difference.
        let idempotency = idempotency(operations, &head, || serde_json::json!(asked).to_string())?;
        Ok(Self(caller.with_idempotency(idempotency), asked))
    }
}

impl<T: DeserializeOwned + Send> FromRequestParts<Shared> for Path<T> {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, operations: &Shared) -> Answer<Self> {
        match axum::extract::Path::from_request_parts(head, operations).await {
            Ok(axum::extract::Path(values)) => Ok(Self(values)),
            Err(rejection) => Err(invalid(rejection.body_text()).into()),
        }
    }
}

/// A POST's idempotency key, with a digest of all that the request says. The digest is stored,
/// and the request may hold a password, so it is keyed.
pub fn idempotency<B: AsRef<[u8]>>(
    operations: &Operations,
    head: &Parts,
    canonical_body: impl FnOnce() -> B,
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
    digest.update(canonical_body().as_ref());
    let digest = operations.signer()?.lasting("request", &digest.finalize().to_hex());
    Ok(Some(Idempotency { key: key.to_owned(), digest: digest.to_string() }))
}

/// A body as it arrives. Only time spent waiting for the client counts toward `stall`.
pub fn pieces(body: Body, stall: Duration) -> impl Stream<Item = Result<Bytes>> {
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
}

/// For a body that is of no use until it is whole: after `grace` it must keep up a least rate.
pub fn paced(
    pieces: impl Stream<Item = Result<Bytes>>,
    grace: Duration,
) -> impl Stream<Item = Result<Bytes>> {
    let too_slow = |_| {
        Code::RequestTimeout
            .because(format!("the body came slower than {BODY_BYTES_PER_S} bytes a second"))
    };
    try_stream! {
        let (mut pieces, mut deadline) = (pin!(pieces), Instant::now() + grace);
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
    let body = coppice_proto::text::strip_bom_bytes(body);
    let body = match body.trim_ascii_start().first() {
        None => b"{}",
        Some(b'{') => body,
        // serde would read an array as the fields in order.
        Some(_) => return Err(invalid("the body must be a JSON object")),
    };
    let malformed = |error: &serde_json::Error| invalid(format!("the body is not JSON: {error}"));
    let mut reader = serde_json::Deserializer::from_slice(body);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        match (error.path().iter().next(), error.inner()) {
            (_, cause) if !cause.is_data() => malformed(cause),
            (None, cause) => invalid(cause.to_string()),
            (Some(_), cause) => invalid(format!("`{}`: {cause}", error.path())),
        }
    })?;
    reader.end().map_err(|error| malformed(&error))?;
    Ok(value)
}
