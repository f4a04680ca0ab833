//! One entry of `credentials`. No error here shows a value.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderName, HeaderValue, header::AUTHORIZATION};
use percent_encoding::percent_decode;

use super::{
    Credential, MAX_VALUE_BYTES, Name, Secrets,
    host::{Pattern, split_port},
    quote, secret,
};
use crate::{Code, Result};

const MAX_PATH_PREFIX: usize = 1024;
const MAX_SECRETS_PER_VALUE: usize = 4;
/// How many layers of percent-encoding a path may have.
const MAX_ENCODINGS: usize = 3;
/// These headers control a request's routing or framing, so a credential may not set them.
const RESERVED_HEADERS: [&str; 10] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Clone)]
pub(super) struct Injection {
    pub hosts: Pattern,
    port: Option<u16>,
    path_prefix: String,
    pub header: HeaderName,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Plain(Template),
    Basic { username: Template, password: Template },
}

impl Injection {
    pub fn parse(credential: &Credential) -> Result<Self, String> {
        let Credential { host, path_prefix, header, value, basic } = credential;
        let (hosts, port) = split_port(host)
            .and_then(|(hosts, port)| Some((Pattern::parse(hosts)?, port)))
            .ok_or("`host` must be a name, as in `api.example.com` or `*.example.com`")?;
        check_path_prefix(path_prefix)?;
        let (header, value) = match (basic, header.is_empty(), value.is_empty()) {
            (None, false, false) => (parse_header(header)?, Value::Plain(Template::parse(value)?)),
            (Some(basic), true, true) if basic.username.contains(':') => {
                return Err("`basic.username` cannot hold a colon".into());
            }
            (Some(basic), true, true) => {
                let username = Template::parse(&basic.username)?;
                let password = Template::parse(&basic.password)?;
                (AUTHORIZATION, Value::Basic { username, password })
            }
            _ => {
                return Err(
                    "give either `header` and `value`, or `basic: {username, password}`".into()
                );
            }
        };
        Ok(Self { hosts, port, path_prefix: path_prefix.clone(), header, value })
    }

    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let templates = match &self.value {
            Value::Plain(value) => [Some(value), None],
            Value::Basic { username, password } => [Some(username), Some(password)],
        };
        templates.into_iter().flatten().flat_map(Template::secrets)
    }

    pub fn is_for(&self, name: &Name, port: u16) -> bool {
        self.port.is_none_or(|own| own == port) && self.hosts.matches(name)
    }

    /// A prefix is made of whole segments, so `/team` does not cover `/teammate`.
    pub fn covers_path(&self, path: &str) -> bool {
        if matches!(self.path_prefix.as_str(), "" | "/") {
            return true;
        }
        path.strip_prefix(&self.path_prefix).is_some_and(|rest| {
            (rest.is_empty() || rest.starts_with('/') || self.path_prefix.ends_with('/'))
                && !may_traverse(rest)
        })
    }

    pub fn rank(&self) -> (usize, usize, bool) {
        (self.hosts.precision(), self.path_prefix.len(), self.port.is_some())
    }

    pub fn render(&self, to: &Name, secrets: &Secrets) -> Result<HeaderValue> {
        let text = match &self.value {
            Value::Plain(value) => value.render(to, secrets)?,
            Value::Basic { username, password } => {
                let pair = [username.render(to, secrets)?, password.render(to, secrets)?];
                format!("Basic {}", STANDARD.encode(pair.join(":")))
            }
        };
        let mut value = HeaderValue::from_bytes(text.as_bytes())
            .map_err(|_| Code::Internal.because("a credential does not fit in a header"))?;
        // Keeps it out of `Debug` output, and out of the tables that HTTP/2 compresses with.
        value.set_sensitive(true);
        Ok(value)
    }
}

fn parse_header(text: &str) -> Result<HeaderName, String> {
    let header = HeaderName::try_from(text)
        .map_err(|_| "`header` must be a header's name alone, as in `Authorization`")?;
    if RESERVED_HEADERS.contains(&header.as_str()) {
        return Err(format!("a credential cannot set the header `{header}`"));
    }
    Ok(header)
}

fn check_path_prefix(prefix: &str) -> Result<(), String> {
    let plain = prefix.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#*".contains(&byte));
    let valid = prefix.starts_with('/') && prefix.len() <= MAX_PATH_PREFIX && plain;
    if prefix.is_empty() || valid && !may_traverse(prefix) {
        return Ok(());
    }
    Err(format!(
        "{} is not a `path_prefix`; write the start of a path, as in `/v1/models`, percent-encoded \
         and with no query, `*` or `..`",
        quote(prefix)
    ))
}

/// Whether some server might find a `..` segment in `path`. Servers differ in how often they
/// decode, what they take for a slash and what they ignore in a segment, so this assumes the worst.
fn may_traverse(path: &str) -> bool {
    let mut path = path.as_bytes().to_vec();
    for _ in 0..=MAX_ENCODINGS {
        let decoded: Vec<u8> = percent_decode(&path).collect();
        if decoded != path {
            path = decoded;
            continue;
        }
        // Invalid UTF-8 may be an overlong dot. Some servers also read `%u002e`, and these
        // characters, as a dot.
        let Ok(path) = str::from_utf8(&path) else { return true };
        let odd =
            path.contains("%u") || path.contains("%U") || path.contains(['．', '․', '‥', '﹒']);
        let path: String = path.chars().filter(|c| !c.is_control() && *c != ' ').collect();
        return odd || path.split(['/', '\\', '／', '＼']).any(|segment| segment.starts_with(".."));
    }
    true
}

/// Text with `${secret.NAME}` in it.
#[derive(Clone)]
struct Template(Vec<Part>);

#[derive(Clone)]
enum Part {
    Text(String),
    Secret(String),
}

impl Template {
    fn parse(mut text: &str) -> Result<Self, String> {
        if text.len() > MAX_VALUE_BYTES || text.contains(char::is_control) {
            return Err(format!("a value is one line of at most {MAX_VALUE_BYTES} bytes"));
        }
        let mut parts = Vec::new();
        while let Some((before, reference)) = text.split_once("${") {
            let (name, after) = reference
                .strip_prefix("secret.")
                .and_then(|rest| rest.split_once('}'))
                .filter(|(name, _)| secret::is_name(name))
                .ok_or("`${` must begin a secret's name, as in `Bearer ${secret.API_KEY}`")?;
            parts.extend([Part::Text(before.to_owned()), Part::Secret(name.to_owned())]);
            text = after;
        }
        parts.push(Part::Text(text.to_owned()));
        let template = Self(parts);
        if template.secrets().count() > MAX_SECRETS_PER_VALUE {
            return Err(format!("a value holds at most {MAX_SECRETS_PER_VALUE} secrets"));
        }
        Ok(template)
    }

    fn secrets(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Secret(name) => Some(name.as_str()),
        })
    }

    fn render(&self, to: &Name, secrets: &Secrets) -> Result<String> {
        let parts = self.0.iter().map(|part| match part {
            Part::Text(text) => Ok(text.as_str()),
            Part::Secret(name) => secrets.reveal(name, to),
        });
        parts.collect()
    }
}
