//! Decides whether a guest's TCP connection is allowed, and how it is served.
//!
//! A connection to an address that the policy allows without inspection is relayed. Otherwise its
//! first bytes decide. HTTP is checked request by request, and TLS goes to the name in its
//! ClientHello. Anything else goes to the name behind its synthetic address, if a rule for that
//! port allows any protocol.

mod dial;
mod flow;
pub mod http;
mod jobs;
pub mod preamble;
mod relay;
mod socket;

use std::{sync::Arc, time::Duration};

use coppice_proto::network::{Host, InspectionMode, Name};
use tokio::{io::BufReader, time::timeout};
use tokio_rustls::TlsAcceptor;

use self::{
    dial::dial,
    http::{Mode, Version},
    preamble::{Hello, Preamble},
    socket::TLS_READ_AHEAD,
};
pub use self::{flow::Flow, jobs::Jobs, socket::Socket};
use crate::{
    refusal::{Refusal, Refused},
    sandbox::{HostCheck, Protocol, Route},
};

/// If a guest sends nothing for this long, the server is assumed to speak first.
const SERVER_FIRST_DELAY: Duration = Duration::from_millis(50);
/// How long to wait for a refused guest's first bytes, in case it speaks HTTP and can be told why.
const EXPLAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn serve(flow: Flow, mut guest: Socket) {
    let inspection_mode = flow.inspection_mode(&flow.sandbox.rules().policy);
    let uninspected = flow.route(flow.destination.clone(), Protocol::Tcp, HostCheck::None);
    let is_web = matches!(flow.port, 80 | 443);
    let mut early = None;
    match inspection_mode {
        Ok(InspectionMode::Relay) => return relay(flow, guest, &uninspected).await,
        Ok(InspectionMode::DenyListOnly | InspectionMode::Detect)
            if !is_web && !guest.readable_within(SERVER_FIRST_DELAY).await =>
        {
            let (server, rule) = match dial(&flow, &uninspected).await {
                Ok(dialled) => dialled,
                Err(why) => return refuse(flow, guest, &uninspected, why).await,
            };
            tokio::select! {
                biased;
                () = guest.readable() => early = Some((server, rule)),
                () = server.readable() => return relay_connected(flow, guest, server, &uninspected, rule).await,
            }
        }
        _ => {}
    }

    let deadline = if inspection_mode.is_ok() || is_web {
        flow.sandbox.gateway.handshake_time
    } else {
        EXPLAIN_TIMEOUT
    };
    let preamble = timeout(deadline, preamble::read(&mut guest))
        .await
        .unwrap_or(Err(Refusal::HandshakeTimeout));
    let early = early.filter(|_| matches!(preamble, Ok(Preamble::Other)));
    match (preamble, inspection_mode) {
        (Ok(Preamble::Http(version)), _) => http::serve(flow, guest, version, Mode::Plain).await,
        (Ok(Preamble::Tls(hello)), inspection_mode) => {
            serve_tls(flow, guest, hello, inspection_mode.ok()).await
        }
        (Ok(Preamble::Other), Ok(_)) => match early {
            Some((server, rule)) => relay_connected(flow, guest, server, &uninspected, rule).await,
            None => relay(flow, guest, &uninspected).await,
        },
        (_, Err(why)) | (Err(why), _) => {
            flow.log_refused(Protocol::Tcp, &flow.destination, &why);
            guest.reset();
        }
    }
}

async fn serve_tls(
    flow: Flow,
    guest: Socket,
    hello: Hello,
    inspection_mode: Option<InspectionMode>,
) {
    let to_destination = |check| flow.route(flow.destination.clone(), Protocol::Tls, check);
    let route = match (hello.name.clone(), inspection_mode) {
        (Some(name), Some(InspectionMode::DenyListOnly)) => {
            to_destination(HostCheck::Claimed(Host::Name(name)))
        }
        (Some(name), _) if inspects(&flow, &name, &hello) => {
            let host = Host::Name(name.clone());
            return terminate_tls(flow, guest, &host, Mode::Secure(name)).await;
        }
        (Some(name), _) => flow.route(Host::Name(name), Protocol::Tls, HostCheck::Sni),
        (None, Some(InspectionMode::DenyListOnly)) => to_destination(HostCheck::None),
        (None, Some(InspectionMode::Detect)) if hello.offers_http != Some(true) => {
            to_destination(HostCheck::None)
        }
        (None, _) => {
            let why = match flow.inspection_mode(&flow.sandbox.rules().policy) {
                Err(why @ Refusal::Policy(_)) => why,
                _ => Refusal::NoTlsName,
            };
            let route = to_destination(HostCheck::None);
            return refuse(flow, guest, &route, why).await;
        }
    };
    relay(flow, guest, &route).await;
}

fn inspects(flow: &Flow, name: &Name, hello: &Hello) -> bool {
    let policy = &flow.sandbox.rules().policy;
    match policy.decide(&Host::Name(name.clone()), flow.port).map(|allowed| allowed.inspection_mode)
    {
        Ok(InspectionMode::Inspect) => true,
        Ok(InspectionMode::Detect) => {
            hello.offers_http.unwrap_or_else(|| policy.has_credential(name, flow.port))
        }
        _ => false,
    }
}

async fn terminate_tls(flow: Flow, guest: Socket, host: &Host, mode: Mode) {
    let gateway = &flow.sandbox.gateway;
    let accepted = async {
        let site = gateway.certificates.server_config(host);
        let site = site.map_err(Refusal::failed("the gateway cannot make a certificate"))?;
        let accept =
            TlsAcceptor::from(site).accept(BufReader::with_capacity(TLS_READ_AHEAD, guest));
        let accepted =
            timeout(gateway.handshake_time, accept).await.map_err(|_| Refusal::HandshakeTimeout)?;
        accepted.map_err(Refusal::failed(
            "the guest's TLS handshake failed, as it does if a program pins certificates or \
                 has a trust store of its own",
        ))
    };
    match Box::pin(accepted).await {
        Ok(tls) => {
            let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            let version = if is_http2 { Version::Two } else { Version::One };
            http::serve(flow, tls, version, mode).await;
        }
        Err(_) if matches!(mode, Mode::ExplainRefusal(_)) => {}
        Err(why) => flow.log_refused(Protocol::Https, host, &why),
    }
}

async fn relay(flow: Flow, guest: Socket, route: &Route) {
    match dial(&flow, route).await {
        Ok((server, rule)) => relay_connected(flow, guest, server, route, rule).await,
        Err(why) => refuse(flow, guest, route, why).await,
    }
}

async fn relay_connected(flow: Flow, guest: Socket, server: Socket, route: &Route, rule: Arc<str>) {
    flow.log_allowed(route, rule);
    relay::between(guest, server, &flow.sandbox).await;
}

/// Tells the guest why, if it speaks HTTP. A server's failure is passed on as a reset.
async fn refuse(flow: Flow, mut guest: Socket, route: &Route, why: Refusal) {
    let host = route.refused_host().clone();
    flow.log_refused(route.protocol, &host, &why);
    if matches!(why, Refusal::Failed(_)) {
        return guest.reset();
    }
    let mode = Mode::ExplainRefusal(Refused { host: host.clone(), why });
    match timeout(EXPLAIN_TIMEOUT, preamble::read(&mut guest)).await {
        Ok(Ok(Preamble::Http(version))) => http::serve(flow, guest, version, mode).await,
        Ok(Ok(Preamble::Tls(hello))) if hello.offers_http != Some(false) => {
            terminate_tls(flow, guest, &hello.name.map_or(host, Host::Name), mode).await;
        }
        _ => guest.reset(),
    }
}
