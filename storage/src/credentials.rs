//! Where a store's S3 credentials come from, and the variables that choose it.

use std::{collections::HashMap, fmt, path::Path};

use url::{Host, Url};

use crate::config::{ALLOW_HTTP, Variables, parse_endpoint};

const KEY_ID: &str = "AWS_ACCESS_KEY_ID";
const SECRET_KEY: &str = "AWS_SECRET_ACCESS_KEY";
const SESSION_TOKEN: &str = "AWS_SESSION_TOKEN";
const INSTANCE: &str = "COPPICE_S3_INSTANCE_CREDENTIALS";
const IDENTITY_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const ROLE_ARN: &str = "AWS_ROLE_ARN";
const SESSION_NAME: &str = "AWS_ROLE_SESSION_NAME";
const STS_URL: &str = "AWS_ENDPOINT_URL_STS";
const RELATIVE_URI: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
const FULL_URI: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
const CONTAINER_TOKEN: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN";
const CONTAINER_TOKEN_FILE: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";

const ECS_AGENT: &str = "169.254.170.2";
/// Besides loopback, only these hosts may serve container credentials without TLS.
const PLAIN_HTTP_HOSTS: [&str; 4] = [ECS_AGENT, "169.254.170.23", "[fd00:ec2::23]", "localhost"];

pub(crate) const NO_CREDENTIALS: &str = "it has no credentials; set AWS_ACCESS_KEY_ID and \
    AWS_SECRET_ACCESS_KEY, or AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN, or \
    AWS_CONTAINER_CREDENTIALS_FULL_URI, or COPPICE_S3_INSTANCE_CREDENTIALS=true to use the cloud \
    instance's";

#[derive(Clone, Eq, PartialEq)]
pub enum Credentials {
    Keys {
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
    },
    /// Keys that expire, and are renewed from their issuer.
    Temporary(Issuer),
    /// The cloud instance's credentials. Only this variant allows requests to the metadata address.
    Instance,
}

/// A service that issues temporary keys. Token files are read again for each renewal, since the
/// platform rotates them.
#[derive(Clone, Eq, PartialEq)]
pub enum Issuer {
    /// STS, which exchanges an OpenID Connect token for a role's keys.
    WebIdentity { url: Url, token_file: String, role_arn: String, session_name: String },
    /// The agent of ECS or of EKS Pod Identity. `token_file` takes precedence over `token`.
    Container { url: Url, token: Option<String>, token_file: Option<String> },
}

impl Credentials {
    /// Chooses credentials by the environment variables that `lookup` gives. An error is the reason
    /// why a store cannot be opened with them.
    pub fn from_variables(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self, String> {
        let variables = Variables(lookup);
        match (variables.get(KEY_ID), variables.get(SECRET_KEY)) {
            (Some(access_key_id), Some(secret_access_key)) => {
                let session_token = variables.get(SESSION_TOKEN);
                Ok(Self::Keys { access_key_id, secret_access_key, session_token })
            }
            (None, None) if variables.flag(INSTANCE) => Ok(Self::Instance),
            (None, None) => match token_file(&variables, IDENTITY_FILE)? {
                Some(token_file) => web_identity(&variables, token_file).map(Self::Temporary),
                None => container(&variables).map(Self::Temporary),
            },
            _ => Err(format!("set both {KEY_ID} and {SECRET_KEY}, or neither")),
        }
    }

    /// The variables from which [`Self::from_variables`] gives these credentials again.
    pub fn variables(self) -> HashMap<String, String> {
        let variables: Vec<(&str, Option<String>)> = match self {
            Self::Keys { access_key_id, secret_access_key, session_token } => vec![
                (KEY_ID, Some(access_key_id)),
                (SECRET_KEY, Some(secret_access_key)),
                (SESSION_TOKEN, session_token),
            ],
            Self::Temporary(Issuer::WebIdentity { url, token_file, role_arn, session_name }) => {
                vec![
                    (ALLOW_HTTP, Some((url.scheme() == "http").to_string())),
                    (STS_URL, Some(url.into())),
                    (IDENTITY_FILE, Some(token_file)),
                    (ROLE_ARN, Some(role_arn)),
                    (SESSION_NAME, Some(session_name)),
                ]
            }
            Self::Temporary(Issuer::Container { url, token, token_file }) => vec![
                (FULL_URI, Some(url.into())),
                (CONTAINER_TOKEN, token),
                (CONTAINER_TOKEN_FILE, token_file),
            ],
            Self::Instance => vec![(INSTANCE, Some("true".into()))],
        };
        variables.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }
}

impl Issuer {
    pub(crate) fn url(&self) -> &Url {
        let (Self::WebIdentity { url, .. } | Self::Container { url, .. }) = self;
        url
    }
}

fn web_identity(variables: &Variables, token_file: String) -> Result<Issuer, String> {
    let role_arn =
        variables.get(ROLE_ARN).ok_or_else(|| format!("{IDENTITY_FILE} needs {ROLE_ARN}"))?;
    let s3 = variables.s3();
    // A service other than Amazon's has its own STS, and its tokens must not go to Amazon.
    let url = variables.get(STS_URL).or_else(|| s3.endpoint.clone());
    let url = url.unwrap_or_else(|| format!("https://sts.{}.amazonaws.com", s3.region()));
    let session_name = variables.get(SESSION_NAME).unwrap_or_else(|| "coppice".into());
    let url = parse_endpoint(&url, s3.allow_http)?;
    Ok(Issuer::WebIdentity { url, token_file, role_arn, session_name })
}

fn container(variables: &Variables) -> Result<Issuer, String> {
    let url = match variables.get(RELATIVE_URI) {
        Some(path) if path.starts_with('/') => format!("http://{ECS_AGENT}{path}"),
        Some(_) => return Err(format!("{RELATIVE_URI} must start with /")),
        None => variables.get(FULL_URI).ok_or(NO_CREDENTIALS)?,
    };
    let url = parse_endpoint(&url, true)?;
    let is_local = match url.host() {
        Some(Host::Ipv4(address)) if address.is_loopback() => true,
        Some(Host::Ipv6(address)) if address.is_loopback() => true,
        _ => url.host_str().is_some_and(|host| PLAIN_HTTP_HOSTS.contains(&host)),
    };
    if url.scheme() == "http" && !is_local {
        return Err(format!("{FULL_URI} must be https://, or on loopback or a container's agent"));
    }
    let token_file = token_file(variables, CONTAINER_TOKEN_FILE)?;
    Ok(Issuer::Container { url, token: variables.get(CONTAINER_TOKEN), token_file })
}

/// The pager reads the file too, and it runs in another directory.
fn token_file(variables: &Variables, name: &str) -> Result<Option<String>, String> {
    match variables.get(name) {
        Some(path) if Path::new(&path).is_relative() => {
            Err(format!("{name} must be an absolute path"))
        }
        path => Ok(path),
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keys { access_key_id, .. } => write!(f, "Keys({access_key_id}, ..)"),
            Self::Temporary(issuer) => write!(f, "Temporary({issuer})"),
            Self::Instance => f.write_str("Instance"),
        }
    }
}

/// Leaves out the URL's path, which on ECS is enough to fetch the keys.
impl fmt::Display for Issuer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url().origin().ascii_serialization())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDENTITY: [(&str, &str); 2] = [(IDENTITY_FILE, "/token"), (ROLE_ARN, "role")];

    fn chosen_by(variables: &[(&str, &str)]) -> Result<Credentials, String> {
        let chosen = Credentials::from_variables(&|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })?;
        let shared = chosen.clone().variables();
        assert_eq!(Credentials::from_variables(&|name| shared.get(name).cloned())?, chosen);
        Ok(chosen)
    }

    fn described(variables: &[(&str, &str)]) -> String {
        format!("{:?}", chosen_by(variables).unwrap())
    }

    #[test]
    fn the_first_source_that_is_set_wins_and_no_secret_is_printed() {
        let all = [
            (KEY_ID, "id"),
            (SECRET_KEY, "hush"),
            (INSTANCE, "true"),
            IDENTITY[0],
            IDENTITY[1],
            (RELATIVE_URI, "/hush"),
            (FULL_URI, "http://[fd00:ec2::23]/v1/credentials"),
            (CONTAINER_TOKEN, "hush"),
        ];
        assert_eq!(described(&all), "Keys(id, ..)");
        assert_eq!(described(&all[2..]), "Instance");
        assert_eq!(described(&all[3..]), "Temporary(https://sts.us-east-1.amazonaws.com)");
        assert_eq!(described(&all[5..]), "Temporary(http://169.254.170.2)");
        assert_eq!(described(&all[6..]), "Temporary(http://[fd00:ec2::23])");
    }

    #[test]
    fn sts_is_at_the_endpoint_unless_it_has_its_own() {
        let own = [(STS_URL, "http://sts.test"), (ALLOW_HTTP, "true")];
        let all = [&own[..], &[("AWS_ENDPOINT_URL", "https://s3.test")], &IDENTITY].concat();
        assert_eq!(described(&all), "Temporary(http://sts.test)");
        assert_eq!(described(&all[2..]), "Temporary(https://s3.test)");
    }

    #[test]
    fn incomplete_or_unsafe_settings_are_refused() {
        let cases: [(&[(&str, &str)], &str); 7] = [
            (&[], "it has no credentials"),
            (&[(KEY_ID, "id"), (INSTANCE, "true")], SECRET_KEY),
            (&[IDENTITY[0]], ROLE_ARN),
            (&[(IDENTITY_FILE, "token"), IDENTITY[1]], "absolute"),
            (&[IDENTITY[0], IDENTITY[1], (STS_URL, "http://sts.test")], ALLOW_HTTP),
            (&[(RELATIVE_URI, ".elsewhere.test/")], "must start with /"),
            (&[(FULL_URI, "http://elsewhere.test/"), (ALLOW_HTTP, "true")], "must be https://"),
        ];
        for (variables, cause) in cases {
            let reason = chosen_by(variables).unwrap_err();
            assert!(reason.contains(cause), "{reason}");
        }
    }
}
