//! The operator's upstream proxy: which connections go through it, and how to reach it.

pub mod handshake;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use coppice_proto::network::{Host, Name, ProxyLogin, UpstreamProxy};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

use super::resolver::{Resolved, Resolver};
use crate::{
    refusal::Refusal,
    tcp::{self, CONNECT_TIMEOUT},
};

/// How long the proxy's own addresses are cached.
const ADDRESSES_TTL: Duration = Duration::from_secs(30);
/// Behind a proxy, the resolver often ignores queries for outside names. So a name is left to the
/// proxy after this wait, and is not asked for again until [`UNANSWERED_TTL`] has passed. The wait
/// covers two attempts, and is shorter than the 5 seconds for which a guest waits.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(4200);
const UNANSWERED_TTL: Duration = Duration::from_secs(60);
const UNANSWERED_NAMES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

type Addresses = Arc<[SocketAddr]>;

/// The outer error ends a dial. After the inner one, the name's next address may still work.
pub type Attempt = Result<Result<TcpStream, Refusal>, Refusal>;

pub struct Proxy {
    settings: UpstreamProxy,
    login: Mutex<Option<ProxyLogin>>,
    addresses: Mutex<Option<(Instant, Addresses)>>,
    unanswered: Mutex<LruCache<Name, Instant>>,
}

impl Proxy {
    pub fn new(mut settings: UpstreamProxy) -> Self {
        Self {
            login: Mutex::new(settings.url.login.take()),
            addresses: Mutex::default(),
            unanswered: Mutex::new(LruCache::new(UNANSWERED_NAMES)),
            settings,
        }
    }

    pub fn set_login(&self, login: Option<ProxyLogin>) {
        *self.login.lock() = login;
    }

    pub fn carries(&self, host: &Host, port: u16) -> bool {
        !self.settings.bypasses(host, port)
    }

    /// Resolves `name`. If that fails, the name is left to the proxy, but only if the operator has
    /// declared that the proxy blocks private addresses.
    pub async fn resolve(&self, resolver: &Resolver, name: &Name) -> Result<Resolved, Refusal> {
        if !self.settings.blocks_private {
            return resolver.resolve(name).await;
        }
        if self.unanswered.lock().get(name).is_some_and(|at| at.elapsed() < UNANSWERED_TTL) {
            return Ok(Resolved::LeftToProxy);
        }
        match timeout(LOOKUP_TIMEOUT, resolver.resolve(name)).await {
            Ok(Ok(Resolved::Addresses(found))) if !found.is_empty() => {
                Ok(Resolved::Addresses(found))
            }
            Ok(Ok(_) | Err(Refusal::Failed(_))) => Ok(Resolved::LeftToProxy),
            Ok(Err(why)) => Err(why),
            Err(_) => {
                self.unanswered.lock().put(name.clone(), Instant::now());
                Ok(Resolved::LeftToProxy)
            }
        }
    }

    /// Whether the proxy itself listens there. A guest that reached it could ask it for anything.
    pub async fn is_at(&self, address: IpAddr, port: u16) -> Result<bool, Refusal> {
        Ok(port == self.settings.url.port
            && self.addresses().await?.iter().any(|it| it.ip() == address.to_canonical()))
    }

    /// Asks the proxy for a tunnel to `target`. Nothing that the target sends is consumed.
    pub async fn tunnel(&self, target: &Host, port: u16) -> Attempt {
        let mut tcp = self.connect().await?;
        let login = self.login.lock().clone();
        let protocol = self.settings.url.protocol;
        let handshake = handshake::perform(protocol, &mut tcp, target, port, login.as_ref());
        match timeout(CONNECT_TIMEOUT, handshake).await {
            Ok(Ok(())) => Ok(Ok(tcp)),
            Ok(Err(error)) if error.applies_to_every_address() => {
                Err(Refusal::Proxy(error.to_string()))
            }
            Ok(Err(error)) => Ok(Err(Refusal::Proxy(error.to_string()))),
            Err(_) => Ok(Err(Refusal::Proxy("did not connect in time".into()))),
        }
    }

    async fn connect(&self) -> Result<TcpStream, Refusal> {
        let mut failure = Refusal::Proxy("has no address".into());
        let addresses = self.addresses().await?;
        for &address in addresses.iter() {
            match tcp::connect(address).await {
                Ok(tcp) => return Ok(tcp),
                Err(error) => failure = Refusal::Proxy(format!("cannot be reached: {error}")),
            }
        }
        Err(failure)
    }

    /// The host's own resolver finds these, since the operator's name may be in `/etc/hosts`.
    async fn addresses(&self) -> Result<Addresses, Refusal> {
        let port = self.settings.url.port;
        let name = match &self.settings.url.host {
            Host::Address(address) => return Ok(Arc::from([SocketAddr::new(*address, port)])),
            Host::Name(name) => name,
        };
        let lookup = async {
            let found = lookup_host((name.as_str(), port)).await?;
            io::Result::<Addresses>::Ok(found.collect())
        };
        self.cached_or(lookup).await
    }

    /// The cached addresses, or those of `lookup` once they are old. If it fails, they stay.
    async fn cached_or(
        &self,
        lookup: impl Future<Output = io::Result<Addresses>>,
    ) -> Result<Addresses, Refusal> {
        let known = self.addresses.lock().as_mut().map(|(at, addresses)| {
            // One caller renews an old list, and the others use it meanwhile.
            let is_old = at.elapsed() >= ADDRESSES_TTL;
            if is_old {
                *at = Instant::now();
            }
            (addresses.clone(), is_old)
        });
        if let Some((addresses, false)) = known {
            return Ok(addresses);
        }
        let found = timeout(LOOKUP_TIMEOUT, lookup).await;
        let addresses = match found.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(found) => found,
            Err(error) => {
                let old = known.map(|(addresses, _)| addresses);
                return old.ok_or_else(|| Refusal::Proxy(format!("cannot be found: {error}")));
            }
        };
        *self.addresses.lock() = Some((Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures::FutureExt;

    use super::*;

    fn at(last: u8) -> Addresses {
        Arc::from([SocketAddr::from(([192, 0, 2, last], 80))])
    }

    fn age(proxy: &Proxy) {
        proxy.addresses.lock().as_mut().unwrap().0 -= ADDRESSES_TTL;
    }

    #[tokio::test]
    async fn the_proxys_addresses_outlast_a_lookup_that_fails_or_hangs() {
        let url = "http://proxy.test".parse().unwrap();
        let proxy = Proxy::new(UpstreamProxy { url, bypass: Vec::new(), blocks_private: false });
        let fail = || ready(Err(io::Error::other("no answer")));
        let error = proxy.cached_or(fail()).await.unwrap_err();
        assert_eq!(error.to_string(), "the upstream proxy cannot be found: no answer");
        assert_eq!(proxy.cached_or(ready(Ok(at(1)))).await, Ok(at(1)));
        assert_eq!(proxy.cached_or(ready(Ok(at(2)))).await, Ok(at(1)));
        age(&proxy);
        assert_eq!(proxy.cached_or(fail()).await, Ok(at(1)));

        // One caller waits for the lookup that hangs, and the next does not.
        age(&proxy);
        let mut first = Box::pin(proxy.cached_or(pending()));
        assert_eq!(first.as_mut().now_or_never(), None);
        assert_eq!(proxy.cached_or(pending()).now_or_never(), Some(Ok(at(1))));
        assert_eq!(first.await, Ok(at(1)));
        age(&proxy);
        assert_eq!(proxy.cached_or(ready(Ok(at(2)))).await, Ok(at(2)));
    }
}
