//! Opens a pull's connections, directly or through the operator's proxy. Either way, a connection
//! goes to an address that the address policy returned.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use coppice_egress::proxy_handshake as handshake;
use coppice_proto::network::{Host, ProxyUrl};
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};
use url::Url;

use super::{
    RegistryAccess,
    transport::{connection_error, origin_of, refused},
};
use crate::{Error, Result};

/// A name's addresses share this time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_ADDRESSES: u32 = 3;

/// The outer error ends the search for a connection. After the inner one, the name's next address
/// may still work.
type Attempt = Result<Result<TcpStream>>;

/// The URL's host, without the brackets of an IPv6 address.
pub fn bare_host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

/// A mirror is the operator's choice, so the host resolves its name and the policy is not asked.
pub async fn connect(access: &RegistryAccess, url: &Url, is_mirror: bool) -> Result<TcpStream> {
    let host = url.host_str().and_then(Host::parse_with_port);
    let (Some((host, _)), Some(port)) = (host, url.port_or_known_default()) else {
        return Err(refused(url, "it is not an HTTP address"));
    };
    let addresses = if is_mirror {
        resolve(&host, port).await.unwrap_or_default()
    } else {
        let admitted = access.address_policy.admit(bare_host(url), port).await;
        admitted.map_err(|why| refused(url, &why))?
    };
    let proxy = access.proxy.as_ref().filter(|proxy| !proxy.bypasses(&host, port));
    if addresses.is_empty() {
        let failed =
            format!("the lookup of {host} failed: the worker's resolver has no address for it");
        return match proxy {
            Some(proxy) if proxy.blocks_private && matches!(host, Host::Name(_)) => {
                within(CONNECT_TIMEOUT, url, tunnel(&proxy.url, &host, port, url)).await?
            }
            Some(_) => Err(Error::Refused(format!(
                "{failed}, and only --proxy-blocks-private leaves a name to the upstream proxy"
            ))),
            None => Err(Error::Unreachable(failed)),
        };
    }
    // No guest may reach the proxy itself, so no pull may.
    if let Some(proxy) = access.proxy.as_ref().filter(|proxy| proxy.url.port == port) {
        let own = resolve(&proxy.url.host, port).await.map_err(|it| proxy_error(url, &it))?;
        if addresses.iter().any(|address| own.contains(&address.to_canonical())) {
            return Err(refused(url, "it is the upstream proxy"));
        }
    }

    let count = u32::try_from(addresses.len()).unwrap_or(u32::MAX).min(MAX_ADDRESSES);
    let mut outcome = Err(refused(url, "it has no address"));
    for address in addresses.into_iter().take(count as usize) {
        let target = Host::Address(address.to_canonical());
        let attempt = async {
            match proxy.filter(|proxy| !proxy.bypasses(&target, port)) {
                Some(proxy) => tunnel(&proxy.url, &target, port, url).await,
                None => Ok(dial(&[address], port).await.map_err(|it| connection_error(url, &it))),
            }
        };
        outcome = within(CONNECT_TIMEOUT / count, url, attempt).await?;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

async fn within(limit: Duration, url: &Url, attempt: impl Future<Output = Attempt>) -> Attempt {
    let late = |_| Ok(Err(connection_error(url, &io::Error::from(io::ErrorKind::TimedOut))));
    timeout(limit, attempt).await.unwrap_or_else(late)
}

/// Asks the proxy for a connection to `target`, on behalf of a request for `url`.
async fn tunnel(proxy: &ProxyUrl, target: &Host, port: u16, url: &Url) -> Attempt {
    let addresses = resolve(&proxy.host, proxy.port).await.map_err(|it| proxy_error(url, &it))?;
    let mut tcp = dial(&addresses, proxy.port).await.map_err(|it| proxy_error(url, &it))?;
    let handshake =
        handshake::perform(proxy.protocol, &mut tcp, target, port, proxy.login.as_ref());
    let Err(cause) = handshake.await else { return Ok(Ok(tcp)) };
    let why = format!("the connection to {} failed: the upstream proxy {cause}", origin_of(url));
    let error = match cause {
        handshake::Error::Login | handshake::Error::HttpRefused(_) => Error::Refused(why),
        _ => Error::Unreachable(why),
    };
    if cause.applies_to_every_address() { Err(error) } else { Ok(Err(error)) }
}

fn proxy_error(url: &Url, error: &io::Error) -> Error {
    Error::Unreachable(format!(
        "the connection to {} failed: the upstream proxy cannot be reached: {error}",
        origin_of(url)
    ))
}

/// Resolves a name that the operator gave, as any program on the host would.
async fn resolve(host: &Host, port: u16) -> io::Result<Vec<IpAddr>> {
    Ok(match host {
        Host::Address(address) => vec![*address],
        Host::Name(name) => lookup_host((name.as_str(), port)).await?.map(|it| it.ip()).collect(),
    })
}

async fn dial(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let addresses: Vec<_> = addresses.iter().map(|it| SocketAddr::new(*it, port)).collect();
    let tcp = TcpStream::connect(&addresses[..]).await?;
    tcp.set_nodelay(true)?;
    Ok(tcp)
}
