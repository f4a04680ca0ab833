//! Sends a recipe's downloads through the operator's proxy.
//!
//! The operator chooses Debian's archive and no tenant has a say, so its address needs no check,
//! and apt gives the proxy its name.

use coppice_proto::network::{Host, UpstreamProxy};
use http::Uri;
use tokio::net::lookup_host;

/// Where mmdebstrap downloads from, unless it is given a mirror.
const DEBIAN_ARCHIVES: &str = "http://deb.debian.org http://security.debian.org";

/// The variables by which apt finds a proxy. Unlike apt's own settings, they put the proxy's login
/// in no file. `mirror` is a URL or a line of `sources.list`.
pub async fn variables(proxy: &UpstreamProxy, mirror: Option<&str>) -> [(&'static str, String); 3] {
    let archives = mirror.filter(|it| !it.is_empty()).unwrap_or(DEBIAN_ARCHIVES);
    let archives: Vec<_> = archives.split_whitespace().filter_map(host_and_port).collect();
    // apt's bypass list takes no range and no port, so ours is applied here.
    let mut direct = Vec::new();
    for (host, port) in archives {
        if is_bypassed(proxy, &host, port).await {
            direct.push(host.to_string().replace(['[', ']'], ""));
        }
    }
    // apt knows SOCKS5 only by this name.
    let url = proxy.url.expose().replacen("socks5://", "socks5h://", 1);
    [("http_proxy", url.clone()), ("https_proxy", url), ("no_proxy", direct.join(","))]
}

fn host_and_port(url: &str) -> Option<(Host, u16)> {
    let url: Uri = url.parse().ok()?;
    let default_port = if url.scheme_str()? == "https" { 443 } else { 80 };
    Some((Host::parse_with_port(url.host()?)?.0, url.port_u16().unwrap_or(default_port)))
}

async fn is_bypassed(proxy: &UpstreamProxy, host: &Host, port: u16) -> bool {
    if proxy.bypasses(host, port) {
        return true;
    }
    let Host::Name(name) = host else { return false };
    !proxy.bypass.is_empty()
        && lookup_host((name.as_str(), port)).await.is_ok_and(|mut addresses| {
            addresses.any(|address| proxy.bypasses(&Host::Address(address.ip()), port))
        })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
        process::Command,
    };

    use super::*;

    fn proxy(url: &str, bypass: &[&str]) -> UpstreamProxy {
        let bypass = bypass.iter().map(|entry| entry.parse().unwrap()).collect();
        UpstreamProxy { url: url.parse().unwrap(), bypass, blocks_private: false }
    }

    #[tokio::test]
    async fn the_bypass_list_applies_to_the_archive() {
        for (mirror, bypass, direct) in [
            (None, "debian.org", "deb.debian.org,security.debian.org"),
            (Some("deb https://apt.corp.test/d bookworm main"), "corp.test:443", "apt.corp.test"),
            (Some("http://localhost:8080/debian"), "127.0.0.0/8", "localhost"),
            (Some("http://127.0.0.1/debian"), "127.0.0.1:443", ""),
        ] {
            let [http, _, no_proxy] = variables(&proxy("socks5://p.test", &[bypass]), mirror).await;
            assert_eq!((&*http.1, &*no_proxy.1), ("socks5h://p.test:1080", direct));
        }
    }

    #[tokio::test]
    async fn apt_downloads_through_the_proxy_with_its_login() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        // Only a request to a proxy has the whole URL, so one listener can stand for both servers.
        let url = format!("http://{address}/Release");
        let proxy = proxy(&format!("http://me:p%40ss@{address}"), &[]);
        let served = tokio::spawn(async move {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let mut head = String::new();
            while stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok").await.unwrap();
            head
        });

        // This keeps the host's own settings for apt out of the test.
        let dir = tempfile::tempdir().unwrap();
        let (config, file) = (dir.path().join("config"), dir.path().join("file"));
        fs::write(&config, format!("Dir::Etc \"{}\";\n", dir.path().display())).unwrap();
        let mut apt = Command::new("/usr/lib/apt/apt-helper");
        apt.env("APT_CONFIG", config).envs(variables(&proxy, Some(&url)).await);
        apt.args(["download-file", &url]).arg(&file);
        let output = apt.output().await.expect("this test needs apt");
        assert!(output.status.success(), "{output:?}");

        let head = served.await.unwrap();
        assert!(head.starts_with(&format!("GET {url} ")), "{head}");
        assert!(head.contains(&proxy.url.login.as_ref().unwrap().basic()), "{head}");
        assert_eq!(fs::read_to_string(file).unwrap(), "ok");
    }
}
