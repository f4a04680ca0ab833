//! Finds the cluster that client commands talk to.

use std::{env, fs, io, path::Path};

use anyhow::{Context, Result, bail};
use coppice_client::Client;

/// Where `coppice dev` keeps its data, unless `COPPICE_DATA_DIR` says otherwise.
pub const DEFAULT_DATA_DIR: &str = "/var/lib/coppice";

const URL: &str = "COPPICE_URL";
const KEY: &str = "COPPICE_API_KEY";
const CA_FILE: &str = "COPPICE_CA_FILE";
const ADVICE: &str = "start one with `coppice dev`, or set COPPICE_URL and COPPICE_API_KEY";

pub fn connect() -> Result<Client> {
    let (url, key) = choose(variable(URL), variable(KEY), read_local)?;
    let Some(path) = env::var_os(CA_FILE).filter(|path| !path.is_empty()) else {
        return Ok(Client::new(url, key)?);
    };
    let named = || format!("{CA_FILE} is {}", path.display());
    Client::trusting(url, key, &fs::read(&path).with_context(named)?).with_context(named)
}

/// What to do about a failure to connect.
pub fn advice(error: &anyhow::Error) -> &'static str {
    // The TLS library's error arrives inside an `io::Error`, as text alone.
    if error.root_cause().to_string().contains("certificate") {
        return "if its certificate is from a private authority, name that in COPPICE_CA_FILE";
    }
    ADVICE
}

fn choose(
    url: Option<String>,
    key: Option<String>,
    local: impl FnOnce() -> Result<(String, String)>,
) -> Result<(String, String)> {
    match (url, key) {
        (Some(url), Some(key)) => Ok((url, key)),
        // The local key must never travel to an address that something else chose.
        (Some(_), None) => bail!("{URL} is set and {KEY} is not; set both, or neither"),
        (None, key) => local().map(|(url, local_key)| (url, key.unwrap_or(local_key))),
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn read_local() -> Result<(String, String)> {
    let folder = env::var_os("COPPICE_DATA_DIR").filter(|folder| !folder.is_empty());
    read_env_file(Path::new(&folder.unwrap_or_else(|| DEFAULT_DATA_DIR.into())))
}

/// The URL and the key of the `coppice dev` with this data directory.
pub fn read_env_file(data_dir: &Path) -> Result<(String, String)> {
    let path = data_dir.join("env");
    let shown = path.display();
    let text = match fs::read_to_string(&path) {
        Ok(text) => text,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("found no running Coppice ({shown} does not exist); {ADVICE}")
        }
        Err(error) => bail!(
            "cannot read {shown}: {error}; run as the user of `coppice dev`, or set {URL} and {KEY}"
        ),
    };
    let value = |name| {
        exported(&text, name)
            .with_context(|| format!("{shown} has no {name}; start `coppice dev` to rewrite it"))
    };
    Ok((value(URL)?, value(KEY)?))
}

/// As in a shell, the last assignment wins.
fn exported(text: &str, name: &str) -> Option<String> {
    let value = coppice_proto::text::strip_bom(text).lines().rev().find_map(|line| {
        let line = line.trim();
        line.strip_prefix("export ").unwrap_or(line).trim().strip_prefix(name)?.strip_prefix('=')
    })?;
    let unquoted = ['"', '\''].into_iter().find_map(|q| value.strip_prefix(q)?.strip_suffix(q));
    Some(unquoted.unwrap_or(value).to_owned()).filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_env_file_may_have_quotes_crlf_and_a_bom() {
        let text = "\u{feff}export COPPICE_URL='http://a'\r\nexport COPPICE_API_KEY=k=\r\n# x\r\n";
        assert_eq!(exported(text, URL).unwrap(), "http://a");
        assert_eq!(exported(text, KEY).unwrap(), "k=");
        assert_eq!(exported(text, "COPPICE"), None);
    }

    #[test]
    fn the_local_key_never_goes_to_a_url_from_the_environment() {
        let local = || Ok(("http://local".into(), "secret".into()));
        assert!(choose(Some("http://other".into()), None, local).is_err());
        assert_eq!(choose(None, None, local).unwrap().1, "secret");
    }
}
