//! The host names of ports: `<port>-<id>.<domain>`.

use std::str::FromStr;

use coppice_proto::{Error, Result};
use http::uri::Authority;
use url::Url;

use super::credentials::TOKEN_PARAMETER;
use crate::service::{Port, invalid};

/// Where clients reach sandboxes' ports, as a URL such as `https://sandboxes.example.net`. Every
/// name under it must lead to the gateways.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortDomain {
    secure: bool,
    name: String,
    /// `None` for the scheme's default port.
    port: Option<u16>,
}

impl PortDomain {
    /// Browsers and curl resolve every name under `localhost` to this machine, without DNS.
    pub(crate) fn localhost(secure: bool, port: u16) -> Self {
        Self { secure, name: "localhost".into(), port: Some(port) }
    }

    pub(super) fn scheme(&self) -> &'static str {
        if self.secure { "https" } else { "http" }
    }

    pub(super) fn origin(&self, Port { sandbox, number }: &Port) -> String {
        format!("{}://{number}-{sandbox}.{}", self.scheme(), self.authority())
    }

    /// Every port's origin, as a content security policy names them.
    pub fn origins(&self) -> String {
        format!("{}://*.{}", self.scheme(), self.authority())
    }

    /// The name, with its port if that is not the scheme's own.
    pub(crate) fn authority(&self) -> String {
        self.port.map_or_else(|| self.name.clone(), |port| format!("{}:{port}", self.name))
    }

    pub(crate) fn url(&self, port: &Port, token: &str) -> String {
        format!("{}/?{TOKEN_PARAMETER}={token}", self.origin(port))
    }

    /// The port that a host stands for. Any other name, such as `api.<domain>`, is the API's.
    pub(super) fn port_at(&self, authority: &Authority) -> Option<Port> {
        let host = authority.host().to_ascii_lowercase();
        let label = host.trim_end_matches('.').strip_suffix(&self.name)?.strip_suffix('.')?;
        let (number, sandbox) = label.split_once('-')?;
        Port::parse(sandbox, number).ok()
    }
}

impl FromStr for PortDomain {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let url =
                Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
            let name = url.domain()?.trim_end_matches('.').to_owned();
            let bare = url.as_str().strip_suffix('/')? == url.origin().ascii_serialization();
            let domain = Self { secure: url.scheme() == "https", name, port: url.port() };
            (bare && !domain.name.contains('*')).then_some(domain)
        };
        parse().ok_or_else(|| {
            invalid(format!(
                "{text:?} is no domain for ports; give a URL with a name and no path, such as \
                 https://sandboxes.example.net"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_label_under_the_domain_names_a_port() {
        let domain: PortDomain = "https://Box.test:443".parse().unwrap();
        let at = |host: &str| domain.port_at(&host.parse().unwrap());
        assert_eq!(domain.origin(&at("80-SB1.box.test.:8443").unwrap()), "https://80-sb1.box.test");
        for label in ["api.", "80-sb1", "80-a.sb1.", "080-sb1.", "0-sb1.", "65536-sb1.", "80-.", ""]
        {
            assert_eq!(at(&format!("{label}box.test")), None, "{label}");
        }
    }

    #[test]
    fn a_domain_is_a_bare_url_with_a_name() {
        for bad in
            ["box.test", "ftp://a", "http://127.0.0.1", "http://a/b", "http://u@a", "http://*.a"]
        {
            assert!(bad.parse::<PortDomain>().is_err(), "{bad}");
        }
    }
}
