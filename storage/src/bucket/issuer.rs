//! Asks STS, or a container's agent, for temporary keys.

use std::error::Error;
use std::fmt::Display;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use object_store::aws::AwsCredential;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Client, RequestBuilder, redirect::Policy};
use serde::Deserialize;
use url::form_urlencoded::Serializer;

use super::failure::describe;
use crate::{Issuer, Outage};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_LEN: usize = 64 << 10;
/// STS gives these with status 400, although a retry can succeed.
const TRANSIENT_CODES: [&str; 2] = ["Throttling", "IDPCommunicationError"];

pub(super) struct IssuerClient {
    issuer: Issuer,
    http: Client,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot get credentials from {issuer}: {cause}")]
pub(super) struct IssueError {
    issuer: String,
    cause: String,
    /// How the requests that needed the keys fail.
    pub outage: Outage,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Issued {
    access_key_id: String,
    secret_access_key: String,
    #[serde(alias = "Token")]
    session_token: Option<String>,
    expiration: String,
}

#[derive(Deserialize)]
struct StsAnswer {
    #[serde(rename = "AssumeRoleWithWebIdentityResult")]
    result: StsResult,
}

#[derive(Deserialize)]
struct StsResult {
    #[serde(rename = "Credentials")]
    credentials: Issued,
}

impl IssuerClient {
    pub fn new(issuer: Issuer) -> Result<Self, String> {
        // A redirect would take the token to another host.
        let builder = Client::builder().timeout(TIMEOUT).redirect(Policy::none());
        let builder = match issuer {
            // The agent is on this host, and a proxy would see the keys.
            Issuer::Container { .. } => builder.no_proxy(),
            Issuer::WebIdentity { .. } => builder,
        };
        Ok(Self { issuer, http: builder.build().map_err(|error| describe(&error))? })
    }

    /// Returns new keys, and how long they last.
    pub async fn issue(&self) -> Result<(AwsCredential, Duration), IssueError> {
        let answer = self.send(self.request().await?).await?;
        let issued = self.parse(&answer).map_err(|cause| {
            self.error(Outage::Denied, format!("its answer holds no usable keys: {cause}"))
        });
        let (keys, expires) = issued?;
        let life = expires.duration_since(SystemTime::now()).map_err(|_| {
            self.error(Outage::Unavailable, "its keys have expired; check this host's clock")
        })?;
        Ok((keys, life))
    }

    async fn request(&self) -> Result<RequestBuilder, IssueError> {
        match &self.issuer {
            Issuer::WebIdentity { url, token_file, role_arn, session_name } => {
                let token = self.read_token(token_file).await?;
                let form = Serializer::new(String::new())
                    .append_pair("Action", "AssumeRoleWithWebIdentity")
                    .append_pair("Version", "2011-06-15")
                    .append_pair("RoleArn", role_arn)
                    .append_pair("RoleSessionName", session_name)
                    .append_pair("WebIdentityToken", &token)
                    .finish();
                let request = self.http.post(url.clone());
                Ok(request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form))
            }
            Issuer::Container { url, token, token_file } => {
                let token = match token_file {
                    Some(path) => Some(self.read_token(path).await?),
                    None => token.clone(),
                };
                let request = self.http.get(url.clone());
                let Some(token) = token else { return Ok(request) };
                let token = HeaderValue::from_str(&token)
                    .map_err(|_| self.error(Outage::Denied, "the token is not one line of text"))?;
                Ok(request.header(AUTHORIZATION, token))
            }
        }
    }

    async fn read_token(&self, path: &str) -> Result<String, IssueError> {
        match tokio::fs::read_to_string(path).await {
            Ok(token) => Ok(token.trim().to_owned()),
            Err(error) => Err(self.error(Outage::Denied, format!("cannot read {path}: {error}"))),
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Vec<u8>, IssueError> {
        let unreachable =
            |error: reqwest::Error| self.error(Outage::Unavailable, describe(&error.without_url()));
        let mut response = request.send().await.map_err(unreachable)?;
        let mut answer = Vec::new();
        while let Some(bytes) = response.chunk().await.map_err(unreachable)? {
            answer.extend_from_slice(&bytes);
            if answer.len() > MAX_ANSWER_LEN {
                return Err(self.error(Outage::Denied, "its answer is longer than 64 KiB"));
            }
        }
        let status = response.status();
        if status.is_success() {
            return Ok(answer);
        }
        let text = String::from_utf8_lossy(&answer);
        let is_transient = matches!(status.as_u16(), 408 | 429 | 500..)
            || TRANSIENT_CODES.iter().any(|code| text.contains(code));
        let outage = if is_transient { Outage::Unavailable } else { Outage::Denied };
        Err(self.error(outage, format!("{status}: {text}")))
    }

    fn parse(&self, answer: &[u8]) -> Result<(AwsCredential, SystemTime), Box<dyn Error>> {
        let issued: Issued = match self.issuer {
            Issuer::WebIdentity { .. } => {
                quick_xml::de::from_reader::<_, StsAnswer>(answer)?.result.credentials
            }
            Issuer::Container { .. } => serde_json::from_slice(answer)?,
        };
        let token = issued.session_token.filter(|token| !token.is_empty());
        // Both go in headers, and signing panics on a value that a header cannot hold.
        let fits_header = |text: &String| text.bytes().all(|byte| byte.is_ascii_graphic());
        if !token.iter().chain([&issued.access_key_id]).all(fits_header) {
            return Err("a key has a character that is not allowed".into());
        }
        let expires = chrono::DateTime::parse_from_rfc3339(&issued.expiration)
            .map_err(|error| format!("its expiry time is not valid: {error}"))?;
        let expires = UNIX_EPOCH + Duration::from_secs(expires.timestamp().try_into()?);
        let (key_id, secret_key) = (issued.access_key_id, issued.secret_access_key);
        Ok((AwsCredential { key_id, secret_key, token }, expires))
    }

    fn error(&self, outage: Outage, cause: impl Display) -> IssueError {
        IssueError { issuer: self.issuer.to_string(), cause: cause.to_string(), outage }
    }
}
