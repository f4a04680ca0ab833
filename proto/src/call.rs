//! The context that travels with every internal call, as gRPC metadata.

use http::{HeaderMap, HeaderValue};
use tonic::{Request, metadata::MetadataMap};

/// On whose behalf a call is made, and for which placement. Empty fields are not sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    pub tenant: String,
    /// The id of the API key that the call acts with. The scheduler holds the call to that key's
    /// grant. A call with no key acts for the whole tenant.
    pub key: String,
    /// The sandbox's id and epoch, on calls to a worker.
    pub sandbox: String,
    pub epoch: u64,
    pub idempotency: Option<Idempotency>,
    /// W3C trace context.
    pub traceparent: String,
    /// The gateway's id for the request, which every role's log repeats.
    pub request_id: String,
    /// Whether a worker syncs the sandbox's changed files before it answers. By default it does so
    /// for the calls that change files. A batch of those turns it off, and on for a last call.
    pub sync: Option<bool>,
    /// Allows one call on stored images. See `disks.proto`.
    pub ticket: String,
}

/// Lets a retried request share the result of the first attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Idempotency {
    /// The client's key, in visible ASCII.
    pub key: String,
    /// Distinguishes a retry from a different request with the same key.
    pub digest: String,
}

const TENANT: &str = "coppice-tenant";
const API_KEY: &str = "coppice-key";
const SANDBOX: &str = "coppice-sandbox";
const EPOCH: &str = "coppice-epoch";
const KEY: &str = "idempotency-key";
const DIGEST: &str = "idempotency-digest";
const TRACEPARENT: &str = "traceparent";
const REQUEST_ID: &str = "coppice-request-id";
const SYNC: &str = "coppice-sync";
const TICKET: &str = "coppice-ticket";

impl Call {
    /// The context that a request arrived with.
    pub fn of<T>(request: &Request<T>) -> Self {
        Self::from_headers(request.metadata().as_ref())
    }

    pub fn from_headers(headers: &HeaderMap) -> Self {
        let get = |name| Some(headers.get(name)?.to_str().ok()?.to_owned());
        Self {
            tenant: get(TENANT).unwrap_or_default(),
            key: get(API_KEY).unwrap_or_default(),
            sandbox: get(SANDBOX).unwrap_or_default(),
            epoch: get(EPOCH).and_then(|epoch| epoch.parse().ok()).unwrap_or_default(),
            idempotency: get(KEY).zip(get(DIGEST)).map(|(key, digest)| Idempotency { key, digest }),
            traceparent: get(TRACEPARENT).unwrap_or_default(),
            request_id: get(REQUEST_ID).unwrap_or_default(),
            sync: get(SYNC).and_then(|sync| sync.parse().ok()),
            ticket: get(TICKET).unwrap_or_default(),
        }
    }

    /// The id of the call's API key, if it has one.
    pub fn key_id(&self) -> Option<String> {
        (!self.key.is_empty()).then(|| self.key.clone())
    }

    /// Removes the key's id, the request id and the trace context, which a guest must not see.
    pub fn untrace(headers: &mut HeaderMap) {
        headers.remove(API_KEY);
        headers.remove(TRACEPARENT);
        headers.remove(REQUEST_ID);
    }

    /// A request that carries this context.
    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut headers = HeaderMap::new();
        let mut set = |name, value: &str| {
            if let Ok(value) = HeaderValue::from_str(value)
                && !value.is_empty()
            {
                headers.insert(name, value);
            }
        };
        set(TENANT, &self.tenant);
        set(API_KEY, &self.key);
        set(SANDBOX, &self.sandbox);
        set(TRACEPARENT, &self.traceparent);
        set(REQUEST_ID, &self.request_id);
        set(TICKET, &self.ticket);
        if self.epoch != 0 {
            set(EPOCH, &self.epoch.to_string());
        }
        if let Some(sync) = self.sync {
            set(SYNC, &sync.to_string());
        }
        if let Some(Idempotency { key, digest }) = &self.idempotency {
            set(KEY, key);
            set(DIGEST, digest);
        }
        Request::from_parts(MetadataMap::from_headers(headers), Default::default(), message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_survives_a_request() {
        let full = Call {
            tenant: "default".into(),
            key: "ky01".into(),
            sandbox: "abc".into(),
            epoch: 7,
            idempotency: Some(Idempotency { key: "k-1".into(), digest: "00ff".into() }),
            traceparent: "00-01-02-01".into(),
            request_id: "5f0c".into(),
            sync: Some(false),
            ticket: "9a1e".into(),
        };
        for call in [full, Call::default()] {
            assert_eq!(Call::of(&call.request(())), call);
        }
    }

    #[test]
    fn a_guest_is_told_nothing_of_the_trace() {
        let bare = Call { sandbox: "abc".into(), ..Call::default() };
        let full = Call { traceparent: "00-01".into(), request_id: "5f0c".into(), ..bare.clone() };
        let full = Call { key: "ky01".into(), ..full };
        let mut headers = full.request(()).into_parts().0.into_headers();
        Call::untrace(&mut headers);
        assert_eq!(Call::from_headers(&headers), bare);
    }
}
