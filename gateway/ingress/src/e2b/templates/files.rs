//! The tars that `COPY` reads. A client sends each, with no API key, to a URL that it is given.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::{
    Extension, Json,
    body::Body,
    extract::{RawQuery, State},
};
use coppice_proto::{Code, Result};
use http::{StatusCode, header::HOST, request::Parts, uri::Authority};
use serde_json::{Value, json};

use super::names::check_word;
use crate::{
    service::{Binding, Signer, Trace, invalid},
    web::{
        ApiResult, AppState, AuthedQuery, FromQuery, Path, PeerInfo, QueryParams, body_stream,
        query,
    },
};

pub const UPLOADS: &str = "/template-files";
/// How long the client has to begin an upload.
const URL_TTL: Duration = Duration::from_secs(15 * 60);

/// The name of the build file for a hash. The client chooses the hash, so it proves nothing about
/// the content.
pub fn build_file(hash: &str) -> Result<String> {
    check_word("a hash of files", hash).map(|()| format!("e2b:{hash}"))
}

pub async fn upload_url(
    State(services): State<AppState>,
    Path((_, hash)): Path<(String, String)>,
    AuthedQuery(caller, ()): AuthedQuery,
    head: Parts,
) -> ApiResult<(StatusCode, Json<Value>)> {
    let present = match services.templates.build_file(&caller, build_file(&hash)?).await {
        Ok(file) => file.will_last(),
        Err(error) if error.code == Code::NotFound => false,
        Err(error) => return Err(error.into()),
    };
    let binding = Binding::without_sandbox(&caller)?;
    let grant = UploadGrant::new(
        &services.auth.signer()?,
        caller.tenant(),
        binding,
        &hash,
        now() + URL_TTL,
    );
    let url = format!("{}{UPLOADS}/{hash}?{}", origin(&head)?, grant.query());
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

pub async fn upload(
    State(services): State<AppState>,
    Extension(trace): Extension<Trace>,
    Path(hash): Path<String>,
    RawQuery(query): RawQuery,
    body: Body,
) -> ApiResult<StatusCode> {
    let grant: UploadGrant = query::parse(&query.unwrap_or_default())?;
    grant.check(&services.auth.signer()?, &hash, now())?;
    let caller = services.auth.redeem_key(&grant.tenant, &grant.binding, &trace).await?;
    services.auth.check_rate_limit(&caller)?;
    let body = body_stream(body, services.limits.body_idle_timeout);
    caller
        .until_revoked(services.templates.put_build_file(&caller, build_file(&hash)?, body))
        .await??;
    Ok(StatusCode::OK)
}

/// Lets its holder store one of a tenant's build files, for a time and while its key lasts.
struct UploadGrant {
    tenant: String,
    binding: Binding,
    expires_unix_s: u64,
    signature: blake3::Hash,
}

impl UploadGrant {
    fn new(signer: &Signer, tenant: &str, binding: Binding, hash: &str, expires: Duration) -> Self {
        let expires_unix_s = expires.as_secs();
        let subject = format!("{}{binding}", json!([tenant, hash, expires_unix_s]));
        let signature = signer.derive("upload", &subject);
        Self { tenant: tenant.into(), binding, expires_unix_s, signature }
    }

    fn query(&self) -> String {
        url::form_urlencoded::Serializer::new(String::new())
            .append_pair("tenant", &self.tenant)
            .append_pair("expires", &self.expires_unix_s.to_string())
            .append_pair("signature", &format!("{}{}", self.signature, self.binding))
            .finish()
    }

    fn check(&self, signer: &Signer, hash: &str, now: Duration) -> Result<()> {
        let expires = Duration::from_secs(self.expires_unix_s);
        // `blake3::Hash` compares in constant time.
        if Self::new(signer, &self.tenant, self.binding.clone(), hash, expires).signature
            != self.signature
        {
            return Err(unsigned());
        }
        if expires < now {
            return Err(Code::Unauthorized.because("the upload's URL has expired; ask for another"));
        }
        Ok(())
    }
}

impl FromQuery for UploadGrant {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let token: String = fields.optional("signature")?.ok_or_else(unsigned)?;
        let (signature, binding) = Binding::split(&token).ok_or_else(unsigned)?;
        Ok(Self {
            binding,
            tenant: fields.optional("tenant")?.ok_or_else(unsigned)?,
            expires_unix_s: fields.optional("expires")?.ok_or_else(unsigned)?,
            signature: signature.parse().map_err(|_| unsigned())?,
        })
    }
}

fn unsigned() -> coppice_proto::Error {
    Code::Unauthorized.because("the upload's URL is not one that a gateway signed")
}

/// The origin at which the client reached this gateway. Only that client is told it, so the headers
/// can be trusted.
fn origin(head: &Parts) -> Result<String> {
    let host = || Authority::try_from(head.headers.get(HOST)?.as_bytes()).ok();
    let host = head.uri.authority().cloned().or_else(host);
    let host = host.ok_or_else(|| invalid("the request names no host"))?;
    let is_secure = head.extensions.get::<PeerInfo>().is_some_and(|peer| peer.secure)
        || head.headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    Ok(format!("{}://{host}", if is_secure { "https" } else { "http" }))
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upload_grant_is_valid_only_for_its_tenant_key_file_and_time() {
        let (signer, at) = (Signer::new(b"key").unwrap(), Duration::from_secs);
        let binding = Binding { generation: 0, key: Some("ky1".into()) };
        let given = UploadGrant::new(&signer, "one", binding, "abc", at(70)).query();
        let holds = |query: &str, hash, now| {
            query::parse(query).and_then(|it: UploadGrant| it.check(&signer, hash, at(now))).is_ok()
        };
        assert!(holds(&given, "abc", 70));
        assert!(!holds(&given, "abc", 71) && !holds(&given, "abd", 0) && !holds("", "abc", 0));
        for (old, new) in [
            ("tenant=one", "tenant=two"),
            ("expires=70", "expires=80"),
            ("ky1", "ky2"),
            (".0.ky1", ""),
        ] {
            assert!(!holds(&given.replace(old, new), "abc", 0), "{new}");
        }
    }
}
