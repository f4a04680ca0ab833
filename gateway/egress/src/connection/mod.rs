//! What becomes of a guest's TCP connection.
//!
//! If its address is allowed with no questions asked, it is relayed. Otherwise its opening decides:
//! HTTP is served request by request, TLS goes to the name in its hello, and anything else goes to
//! the name that its address stands for, if a rule for that port allows any protocol.

mod jobs;
pub mod kernel;
pub mod opening;
mod relay;
mod socket;

use std::{sync::Arc, time::Duration};

use coppice_proto::network::{Host, Name, Policy, Scrutiny};
pub use jobs::Jobs;
pub use relay::Pipes;
pub use socket::Socket;
use tokio::{io::BufReader, time::timeout};
use tokio_rustls::TlsAcceptor;

use self::opening::{Hello, Opening};
use crate::{
    http::{self, Purpose, Version},
    outside::dial,
    refusal::Refusal,
    sandbox::{Account, Checked, Names, Protocol, Route, Sandbox, Tasks},
};

/// How long a silent guest is given before its protocol is taken for one where the server begins.
const GUEST_FIRST: Duration = Duration::from_millis(50);
/// How long a refused guest is given to show a protocol in which it can be told why.
const EXPLAIN_TIME: Duration = Duration::from_secs(2);
/// rustls reads 4 KiB at a time, which without this would each be a system call.
pub const TLS_READ_AHEAD: usize = 64 << 10;

/// One connection from a guest.
#[derive(Clone)]
pub struct Flow {
    pub sandbox: Arc<Sandbox>,
    pub tasks: Tasks,
    pub jobs: Jobs,
    pub account: Arc<Account>,
    /// The address that the guest connected to, or the name that it stands for.
    pub asked: Host,
    pub port: u16,
}

/// A refusal, with what was refused.
#[derive(Clone)]
pub struct Refused {
    pub host: Host,
    pub why: Refusal,
}

pub async fn serve(flow: Flow, mut guest: Socket) {
    let scrutiny = flow.scrutiny(&flow.sandbox.rules().policy);
    let unread = flow.route(flow.asked.clone(), Protocol::Tcp, Checked::Nothing);
    let is_web = matches!(flow.port, 80 | 443);
    let mut early = None;
    match scrutiny {
        Ok(Scrutiny::Relay) => return flow.relay(guest, &unread).await,
        Ok(Scrutiny::Screen | Scrutiny::Detect)
            if !is_web && !guest.speaks_within(GUEST_FIRST).await =>
        {
            let (server, rule) = match dial(&flow, &unread).await {
                Ok(dialled) => dialled,
                Err(why) => return flow.refuse(guest, &unread, why).await,
            };
            tokio::select! {
                biased;
                () = guest.speaks() => early = Some((server, rule)),
                () = server.speaks() => return flow.join(guest, server, &unread, rule).await,
            }
        }
        _ => {}
    }

    let patience =
        if scrutiny.is_ok() || is_web { flow.sandbox.gateway.handshake_time } else { EXPLAIN_TIME };
    let opening = timeout(patience, opening::read(&mut guest)).await.unwrap_or(Err(Refusal::Slow));
    let early = early.filter(|_| matches!(opening, Ok(Opening::Other)));
    match (opening, scrutiny) {
        (Ok(Opening::Http(version)), _) => http::serve(flow, guest, version, Purpose::Plain).await,
        (Ok(Opening::Tls(hello)), scrutiny) => flow.serve_tls(guest, hello, scrutiny.ok()).await,
        (Ok(Opening::Other), Ok(_)) => match early {
            Some((server, rule)) => flow.join(guest, server, &unread, rule).await,
            None => flow.relay(guest, &unread).await,
        },
        (_, Err(why)) | (Err(why), _) => {
            flow.sandbox.log.refused(Protocol::Tcp, &flow.asked, flow.port, &why);
            guest.reset();
        }
    }
}

impl Flow {
    /// How the policy treats the address that the guest connected to.
    pub fn scrutiny(&self, policy: &Policy) -> Result<Scrutiny, Refusal> {
        if Names::is_forgotten(&self.asked) {
            return Err(Refusal::Forgotten);
        }
        Ok(policy.decide(&self.asked, self.port)?.scrutiny)
    }

    pub fn route(&self, host: Host, protocol: Protocol, checked: Checked) -> Route {
        Route { host, port: self.port, protocol, checked }
    }

    async fn serve_tls(self, guest: Socket, hello: Hello, scrutiny: Option<Scrutiny>) {
        let to_asked = |checked| self.route(self.asked.clone(), Protocol::Tls, checked);
        let route = match (hello.name.clone(), scrutiny) {
            (Some(name), Some(Scrutiny::Screen)) => to_asked(Checked::Claim(Host::Name(name))),
            (Some(name), _) if self.inspects(&name, &hello) => {
                let host = Host::Name(name.clone());
                return self.terminate(guest, &host, Purpose::Secure(name)).await;
            }
            (Some(name), _) => self.route(Host::Name(name), Protocol::Tls, Checked::TlsName),
            (None, Some(Scrutiny::Screen)) => to_asked(Checked::Nothing),
            (None, Some(Scrutiny::Detect)) if hello.offers_http != Some(true) => {
                to_asked(Checked::Nothing)
            }
            (None, _) => {
                let why = match self.scrutiny(&self.sandbox.rules().policy) {
                    Err(why @ Refusal::Policy(_)) => why,
                    _ => Refusal::NoTlsName,
                };
                let route = to_asked(Checked::Nothing);
                return self.refuse(guest, &route, why).await;
            }
        };
        self.relay(guest, &route).await;
    }

    fn inspects(&self, name: &Name, hello: &Hello) -> bool {
        let policy = &self.sandbox.rules().policy;
        match policy.decide(&Host::Name(name.clone()), self.port).map(|allowed| allowed.scrutiny) {
            Ok(Scrutiny::Inspect) => true,
            Ok(Scrutiny::Detect) => {
                hello.offers_http.unwrap_or_else(|| policy.has_credential(name, self.port))
            }
            _ => false,
        }
    }

    async fn terminate(self, guest: Socket, host: &Host, purpose: Purpose) {
        let gateway = &self.sandbox.gateway;
        let accepted = async {
            let site = gateway.certificates.pose_as(host);
            let site = site.map_err(Refusal::failed("the gateway cannot make a certificate"))?;
            let accept =
                TlsAcceptor::from(site).accept(BufReader::with_capacity(TLS_READ_AHEAD, guest));
            let accepted =
                timeout(gateway.handshake_time, accept).await.map_err(|_| Refusal::Slow)?;
            accepted.map_err(Refusal::failed(
                "the guest's TLS handshake failed, as it does if a program pins certificates or \
                 has a trust store of its own",
            ))
        };
        match Box::pin(accepted).await {
            Ok(tls) => {
                let is_two = tls.get_ref().1.alpn_protocol() == Some(b"h2");
                let version = if is_two { Version::Two } else { Version::One };
                http::serve(self, tls, version, purpose).await;
            }
            Err(_) if matches!(purpose, Purpose::Explain(_)) => {}
            Err(why) => self.sandbox.log.refused(Protocol::Https, host, self.port, &why),
        }
    }

    async fn relay(self, guest: Socket, route: &Route) {
        match dial(&self, route).await {
            Ok((server, rule)) => self.join(guest, server, route, rule).await,
            Err(why) => self.refuse(guest, route, why).await,
        }
    }

    async fn join(self, guest: Socket, server: Socket, route: &Route, rule: Arc<str>) {
        self.sandbox.log.allowed(route.protocol, &route.host, route.port, rule);
        relay::between(guest, server, &self.sandbox).await;
    }

    /// Tells the guest why, if it speaks HTTP. A server's failure is passed on as a reset.
    async fn refuse(self, mut guest: Socket, route: &Route, why: Refusal) {
        let host = route.subject().clone();
        self.sandbox.log.refused(route.protocol, &host, route.port, &why);
        if matches!(why, Refusal::Failed(_)) {
            return guest.reset();
        }
        let purpose = Purpose::Explain(Refused { host: host.clone(), why });
        match timeout(EXPLAIN_TIME, opening::read(&mut guest)).await {
            Ok(Ok(Opening::Http(version))) => http::serve(self, guest, version, purpose).await,
            Ok(Ok(Opening::Tls(hello))) if hello.offers_http != Some(false) => {
                self.terminate(guest, &hello.name.map_or(host, Host::Name), purpose).await;
            }
            _ => guest.reset(),
        }
    }
}
