//! Where a customer's bucket is, and which keys may go there. The scheduler checks both when a
//! volume is made, and the worker again when it is mounted.

use http::Uri;

use super::{Host, SecretValue, check_secret_name, secret::Hosts};
use crate::{Code, Error, Result, cluster::CustomerBucket};

const DEFAULT_REGION: &str = "us-east-1";
const MAX_PREFIX_BYTES: usize = 512;
const MAX_ENDPOINT_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketLocation {
    /// The URL of the whole bucket. It ends in a slash, so an object's encoded key can follow it.
    pub uri: Uri,
    pub name: String,
    /// Empty, or ending in a slash.
    pub prefix: String,
    pub region: String,
    host: Host,
}

/// It has no `Debug`, so it cannot reach a log.
pub struct BucketKeys {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: Option<String>,
}

impl CustomerBucket {
    /// Checks every field.
    pub fn location(&self) -> Result<BucketLocation> {
        let (name, prefix) = self.name_and_prefix()?;
        let region = self.region.as_deref().unwrap_or(DEFAULT_REGION);
        if !is_made_of(region, "-_") {
            return Err(invalid("region", "is 1 to 63 letters, digits, `-` and `_`"));
        }
        self.secret.as_deref().map_or(Ok(()), check_secret_name)?;

        let amazon = format!("https://s3.{region}.amazonaws.com");
        let endpoint = self.endpoint.as_deref().unwrap_or(&amazon).trim_end_matches('/');
        // Amazon's certificate covers only one label in front of its name.
        let is_in_host = self.virtual_hosted || self.endpoint.is_none() && !name.contains('.');
        let parse = || {
            let (scheme, rest) = endpoint.split_once("://")?;
            let is_plain = rest.bytes().all(|it| is_name_byte(it, "-_.:/[]"));
            let is_valid = matches!(scheme, "http" | "https") && is_plain && !rest.contains("/.");
            let uri = match is_in_host {
                true => format!("{scheme}://{name}.{rest}/"),
                false => format!("{endpoint}/{name}/"),
            };
            let uri: Uri =
                uri.parse().ok().filter(|_| is_valid && rest.len() <= MAX_ENDPOINT_BYTES)?;
            Some((Host::parse_with_port(uri.authority()?.as_str())?.0, uri))
        };
        let (host, uri) = parse().ok_or_else(|| {
            let form = "must be https://HOST or http://HOST, with an optional port and path; with \
                        `virtual_hosted`, HOST must be a name";
            invalid("endpoint", form)
        })?;
        Ok(BucketLocation { uri, name: name.into(), prefix, region: region.into(), host })
    }

    /// Reads the keys in the bucket's secret, if that may go to the bucket's host. No error shows
    /// any of its value.
    pub fn keys(&self, secret: &SecretValue) -> Result<BucketKeys> {
        let host = self.location()?.host;
        let may_go = match (Hosts::parse(&secret.hosts)?, &host) {
            (hosts, Host::Name(name)) => hosts.any(|pattern| pattern.matches(name)),
            (hosts, Host::Address(_)) => matches!(hosts, Hosts::Any),
        };
        if !may_go {
            return Err(invalid("secret", &format!("may not go to {host}; add that to its hosts")));
        }
        let mut parts = secret.value.splitn(3, ':').map(str::to_owned);
        let is_printable = secret.value.bytes().all(|byte| byte.is_ascii_graphic());
        match (parts.next(), parts.next(), parts.next()) {
            (Some(id), Some(key), token) if is_printable && !id.is_empty() && !key.is_empty() => {
                Ok(BucketKeys { access_key_id: id, secret_access_key: key, session_token: token })
            }
            _ => {
                Err(invalid("secret", "must hold ACCESS_KEY_ID:SECRET_ACCESS_KEY[:SESSION_TOKEN]"))
            }
        }
    }

    fn name_and_prefix(&self) -> Result<(&str, String)> {
        let rest = self.url.strip_prefix("s3://").unwrap_or_default();
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let (name, prefix) = match rest.split_once('/') {
            Some((name, prefix)) => (name, format!("{prefix}/")),
            None => (rest, String::new()),
        };
        if !is_made_of(name, "-_.") || name.starts_with('.') {
            return Err(invalid("url", "must be s3://BUCKET or s3://BUCKET/PREFIX"));
        }
        let is_bad =
            |part: &str| matches!(part, "" | "." | "..") || part.contains(char::is_control);
        if prefix.len() > MAX_PREFIX_BYTES || prefix.split_terminator('/').any(is_bad) {
            let rule = format!(
                "has a prefix of at most {MAX_PREFIX_BYTES} bytes, with no control character and \
                 no part that is empty, `.` or `..`"
            );
            return Err(invalid("url", &rule));
        }
        Ok((name, prefix))
    }
}

fn is_made_of(text: &str, punctuation: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| is_name_byte(byte, punctuation))
}

fn is_name_byte(byte: u8, punctuation: &str) -> bool {
    byte.is_ascii_alphanumeric() || punctuation.as_bytes().contains(&byte)
}

fn invalid(field: &str, problem: &str) -> Error {
    Code::InvalidRequest.because(format!("`bucket.{field}` {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bucket(url: &str, endpoint: Option<&str>) -> CustomerBucket {
        CustomerBucket { url: url.into(), endpoint: endpoint.map(Into::into), ..Default::default() }
    }

    #[test]
    fn the_bucket_is_named_in_the_host_or_in_the_path() {
        let own = bucket("s3://oak/a b/c/", Some("http://s3.test:9000/gateway/"));
        assert_eq!(own.location().unwrap().prefix, "a b/c/");
        for (bucket, expected) in [
            (bucket("s3://oak", None), "https://oak.s3.us-east-1.amazonaws.com/"),
            (bucket("s3://o.k/", None), "https://s3.us-east-1.amazonaws.com/o.k/"),
            (own.clone(), "http://s3.test:9000/gateway/oak/"),
            (CustomerBucket { virtual_hosted: true, ..own }, "http://oak.s3.test:9000/gateway/"),
        ] {
            assert_eq!(bucket.location().unwrap().uri, expected);
        }
    }

    #[test]
    fn a_bad_field_is_refused_by_name() {
        let at = |endpoint| bucket("s3://oak", Some(endpoint));
        for (bucket, field) in [
            (bucket("oak", None), "url"),
            (bucket("s3://../a", None), "url"),
            (bucket("s3://oak/a/../b", None), "url"),
            (bucket("s3://oak//a", None), "url"),
            (at("s3.test"), "endpoint"),
            (at("https://me:secret@s3.test"), "endpoint"),
            (at("https://s3.test/?a"), "endpoint"),
            (CustomerBucket { virtual_hosted: true, ..at("http://192.0.2.1") }, "endpoint"),
            (CustomerBucket { region: Some("a.test/".into()), ..at("http://a") }, "region"),
        ] {
            let error = bucket.location().unwrap_err();
            assert!(error.message.starts_with(&format!("`bucket.{field}`")), "{bucket:?}: {error}");
        }
    }

    #[test]
    fn keys_go_only_to_their_secrets_hosts() {
        let keys = |endpoint, value: &str, host: &str| {
            let secret =
                SecretValue { name: "S3".into(), value: value.into(), hosts: vec![host.into()] };
            bucket("s3://oak", Some(endpoint)).keys(&secret).map_err(|error| error.message)
        };
        let found = keys("https://s3.test", "id:hush:to:ken", "s3.test").unwrap();
        assert_eq!(
            (&*found.secret_access_key, found.session_token.as_deref()),
            ("hush", Some("to:ken"))
        );
        assert!(keys("https://192.0.2.1", "id:hush", "*").is_ok());
        for refused in [
            keys("https://other.test", "id:hush", "s3.test"),
            keys("https://192.0.2.1", "id:hush", "s3.test"),
            keys("https://s3.test", "hush", "s3.test"),
            keys("https://s3.test", "é:hush", "s3.test"),
        ] {
            assert!(refused.is_err_and(|message| !message.contains("hush")));
        }
    }
}
