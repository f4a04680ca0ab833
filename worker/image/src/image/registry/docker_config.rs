//! The logins in Docker's `config.json`, and in the credential helpers that it names.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::Path,
    process::Stdio,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use coppice_proto::text::strip_bom_bytes;
use serde::Deserialize;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use super::{
    Credentials,
    names::{DOCKER_HUB, registry_name},
};
use crate::{Error, Result, error::invalid, limits::DOCUMENT_BYTES};

/// The name under which `docker login` saves a login for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// It allows for a helper that asks the user to unlock a keychain.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// What a helper prints when it has no login for a registry.
const NOT_FOUND: &str = "credentials not found";

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DockerConfig {
    auths: Option<BTreeMap<String, Entry>>,
    /// The helper for each registry.
    cred_helpers: Option<BTreeMap<String, String>>,
    /// The helper for all other registries.
    creds_store: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// `USER:PASSWORD` in Base64.
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl DockerConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(DOCUMENT_BYTES + 1).read_to_end(&mut bytes)?;
            Self::parse(&bytes)
        };
        read().map_err(|error| error.with_context(format_args!("cannot read {}", path.display())))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() as u64 > DOCUMENT_BYTES {
            return Err(Error::TooLarge(format!("it is above {} MiB", DOCUMENT_BYTES >> 20)));
        }
        let bytes = strip_bom_bytes(bytes);
        if bytes.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        // The parser's own message may quote a password.
        serde_json::from_slice(bytes).map_err(|error| {
            invalid!("it is no Docker config, at line {}, column {}", error.line(), error.column())
        })
    }

    /// Whether the file names this registry, rather than only a helper for all registries.
    pub(super) fn lists(&self, registry: &str) -> bool {
        find(self.auths.as_ref(), registry).is_some()
            || find(self.cred_helpers.as_ref(), registry).is_some()
    }

    /// The login that Docker would use for a registry, named as [`registry_name`] gives it.
    pub async fn login(&self, registry: &str) -> Result<Option<Credentials>> {
        let Some(helper) = self.helper(registry) else {
            let Some(entry) = find(self.auths.as_ref(), registry) else { return Ok(None) };
            return entry.login();
        };
        let program = format!("docker-credential-{helper}");
        let mut command = Command::new(&program);
        command.arg("get");
        ask_helper(command, key_of(registry)).await.map_err(|error| error.with_context(program))
    }

    fn helper(&self, registry: &str) -> Option<&str> {
        let helper = find(self.cred_helpers.as_ref(), registry).or(self.creds_store.as_ref());
        helper.map(String::as_str).filter(|name| !name.is_empty())
    }
}

fn key_of(registry: &str) -> &str {
    if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry }
}

/// Finds a registry's entry under Docker's own key, or else under any other spelling.
fn find<'a, T>(entries: Option<&'a BTreeMap<String, T>>, registry: &str) -> Option<&'a T> {
    let entries = entries?;
    entries.get(key_of(registry)).or_else(|| {
        // Docker keeps the tokens of its web login below Docker Hub's key, and they are no logins.
        let mut logins = entries.iter().filter(|(key, _)| !key.starts_with(DOCKER_HUB_KEY));
        logins.find(|(key, _)| registry_name(key) == registry).map(|(_, entry)| entry)
    })
}

impl Entry {
    fn login(&self) -> Result<Option<Credentials>> {
        if !self.identitytoken.is_empty() {
            return Ok(credentials(Credentials::IDENTITY_TOKEN, &self.identitytoken));
        } else if self.auth.is_empty() {
            return Ok(credentials(&self.username, &self.password));
        }
        let text = STANDARD.decode(&self.auth).ok().and_then(|it| String::from_utf8(it).ok());
        let pair = text.as_deref().and_then(|text| text.split_once(':'));
        let (username, password) =
            pair.ok_or_else(|| invalid!("its `auth` is not USER:PASSWORD in Base64"))?;
        Ok(credentials(username, password))
    }
}

fn credentials(username: &str, password: &str) -> Option<Credentials> {
    let login = Credentials { username: username.into(), password: password.into() };
    (!password.is_empty()).then_some(login)
}

/// A helper reads a server's name on stdin. It prints the login, or else fails and prints why.
async fn ask_helper(mut command: Command, server: &str) -> Result<Option<Credentials>> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "PascalCase", default)]
    struct Answer {
        username: String,
        secret: String,
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the helper exits without reading, its status says more than the broken pipe would.
        _ = stdin.write_all(server.as_bytes()).await;
    }
    let output = timeout(HELPER_TIMEOUT, child.wait_with_output()).await.map_err(|_| {
        io::Error::other(format!("it gave no answer in {} s", HELPER_TIMEOUT.as_secs()))
    })??;
    if !output.status.success() {
        let said = [output.stdout, output.stderr].concat();
        let said = String::from_utf8_lossy(&said);
        if said.contains(NOT_FOUND) {
            return Ok(None);
        }
        return Err(invalid!("it failed ({}): {:.200}", output.status, said.trim()));
    }
    let answer: Answer = serde_json::from_slice(&output.stdout)
        .map_err(|_| invalid!("its answer is not the JSON of a login"))?;
    Ok(credentials(&answer.username, &answer.secret))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config(value: &serde_json::Value) -> DockerConfig {
        DockerConfig::parse(format!("\u{feff}{value}\r\n").as_bytes()).unwrap()
    }

    #[tokio::test]
    async fn a_login_is_found_however_it_was_saved() {
        let config = config(&json!({
            "auths": {
                "https://index.docker.io/v1/access-token": { "auth": STANDARD.encode("no:no") },
                "registry-1.docker.io": { "auth": STANDARD.encode("ada:a:b") },
                "https://R.test:5000/v2/": { "username": "bob", "password": "c" },
                "token.test": { "auth": STANDARD.encode("0000:"), "identitytoken": "d" },
                "empty.test": {},
                "bad.test": { "auth": "secret" },
            },
            "credHelpers": null,
            "psFormat": "table",
        }));
        for (registry, login) in [
            ("docker.io", credentials("ada", "a:b")),
            ("r.test:5000", credentials("bob", "c")),
            ("token.test", credentials("<token>", "d")),
            ("r.test", None),
            ("empty.test", None),
        ] {
            assert_eq!(config.login(registry).await.unwrap(), login, "{registry}");
        }
        assert!(config.login("bad.test").await.unwrap_err().to_string().contains("Base64"));
    }

    #[tokio::test]
    async fn a_registrys_own_helper_comes_before_the_store() {
        let config = config(&json!({
            "credsStore": "coppice-absent",
            "credHelpers": { "index.docker.io": "hub", "file.test": "" },
        }));
        let helpers = ["docker.io", "file.test", "other.test"].map(|it| config.helper(it));
        assert_eq!(helpers, [Some("hub"), None, Some("coppice-absent")]);
        assert!(config.lists("docker.io") && !config.lists("other.test"));
        let error = config.login("other.test").await.unwrap_err().to_string();
        assert!(error.starts_with("docker-credential-coppice-absent: "), "{error}");
    }

    #[tokio::test]
    async fn a_helper_gives_a_login_or_none_or_its_reason() {
        let ask = |script: &str| {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            ask_helper(command, key_of("docker.io"))
        };
        let echo = r#"printf '{"Username": "ada", "Secret": "%s"}' "$(cat)""#;
        assert_eq!(ask(echo).await.unwrap(), credentials("ada", DOCKER_HUB_KEY));
        let none = "echo credentials not found in native keychain; exit 1";
        assert_eq!(ask(none).await.unwrap(), None);
        let locked = ask("echo it is locked >&2; exit 1").await.unwrap_err().to_string();
        assert!(locked.ends_with("it is locked"), "{locked}");
        assert!(!ask("echo sesame").await.unwrap_err().to_string().contains("sesame"));
    }

    #[test]
    fn a_malformed_file_is_refused_without_being_quoted() {
        assert!(DockerConfig::parse(b" \n").is_ok());
        let error = DockerConfig::parse(br#"{"auths": {"a": "sesame"}}"#).err().unwrap();
        assert!(error.to_string().contains("line 1") && !error.to_string().contains("sesame"));
    }
}
