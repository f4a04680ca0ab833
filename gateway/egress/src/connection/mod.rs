//! What becomes of a guest's TCP connection.
//!
//! If its address is allowed with no questions asked, it is relayed. Otherwise its opening decides:
//! HTTP is served request by request, TLS goes to the name in its hello, and anything else goes to
//! the name that its address stands for, if a rule for that port allows any protocol.

mod dial;
mod flow;
pub mod http;
mod jobs;
pub mod opening;
mod relay;
mod socket;

use std::{sync::Arc, time::Duration};

use coppice_proto::network::{Host, Name, Scrutiny};
use tokio::{io::BufReader, time::timeout};
use tokio_rustls::TlsAcceptor;

use self::{
    dial::dial,
    http::{Purpose, Version},
    opening::{Hello, Opening},
    socket::TLS_READ_AHEAD,
};
pub use self::{flow::Flow, jobs::Jobs, socket::Socket};
use crate::{
    refusal::{Refusal, Refused},
    sandbox::{Checked, Protocol, Route},
};

/// How long a silent guest is given before its protocol is taken for one where the server begins.
const GUEST_FIRST: Duration = Duration::from_millis(50);
/// How long a refused guest is given to show a protocol in which it can be told why.
const EXPLAIN_TIME: Duration = Duration::from_secs(2);

pub async fn serve(flow: Flow, mut guest: Socket) {
    let scrutiny = flow.scrutiny(&flow.sandbox.rules().policy);
    let unread = flow.route(flow.asked.clone(), Protocol::Tcp, Checked::Nothing);
    let is_web = matches!(flow.port, 80 | 443);
    let mut early = None;
    match scrutiny {
        Ok(Scrutiny::Relay) => return relay(flow, guest, &unread).await,
        Ok(Scrutiny::Screen | Scrutiny::Detect)
            if !is_web && !guest.speaks_within(GUEST_FIRST).await =>
        {
            let (server, rule) = match dial(&flow, &unread).await {
                Ok(dialled) => dialled,
                Err(why) => return refuse(flow, guest, &unread, why).await,
            };
            tokio::select! {
                biased;
                () = guest.speaks() => early = Some((server, rule)),
                () = server.speaks() => return join(flow, guest, server, &unread, rule).await,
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
        (Ok(Opening::Tls(hello)), scrutiny) => serve_tls(flow, guest, hello, scrutiny.ok()).await,
        (Ok(Opening::Other), Ok(_)) => match early {
            Some((server, rule)) => join(flow, guest, server, &unread, rule).await,
            None => relay(flow, guest, &unread).await,
        },
        (_, Err(why)) | (Err(why), _) => {
            flow.sandbox.log.refused(Protocol::Tcp, &flow.asked, flow.port, &why);
            guest.reset();
        }
    }
}

async fn serve_tls(flow: Flow, guest: Socket, hello: Hello, scrutiny: Option<Scrutiny>) {
    let to_asked = |checked| flow.route(flow.asked.clone(), Protocol::Tls, checked);
    let route = match (hello.name.clone(), scrutiny) {
        (Some(name), Some(Scrutiny::Screen)) => to_asked(Checked::Claim(Host::Name(name))),
        (Some(name), _) if inspects(&flow, &name, &hello) => {
            let host = Host::Name(name.clone());
            return terminate(flow, guest, &host, Purpose::Secure(name)).await;
        }
        (Some(name), _) => flow.route(Host::Name(name), Protocol::Tls, Checked::TlsName),
        (None, Some(Scrutiny::Screen)) => to_asked(Checked::Nothing),
        (None, Some(Scrutiny::Detect)) if hello.offers_http != Some(true) => {
            to_asked(Checked::Nothing)
        }
        (None, _) => {
            let why = match flow.scrutiny(&flow.sandbox.rules().policy) {
                Err(why @ Refusal::Policy(_)) => why,
                _ => Refusal::NoTlsName,
            };
            let route = to_asked(Checked::Nothing);
            return refuse(flow, guest, &route, why).await;
        }
    };
    relay(flow, guest, &route).await;
}

fn inspects(flow: &Flow, name: &Name, hello: &Hello) -> bool {
    let policy = &flow.sandbox.rules().policy;
    match policy.decide(&Host::Name(name.clone()), flow.port).map(|allowed| allowed.scrutiny) {
        Ok(Scrutiny::Inspect) => true,
        Ok(Scrutiny::Detect) => {
            hello.offers_http.unwrap_or_else(|| policy.has_credential(name, flow.port))
        }
        _ => false,
    }
}

async fn terminate(flow: Flow, guest: Socket, host: &Host, purpose: Purpose) {
    let gateway = &flow.sandbox.gateway;
    let accepted = async {
        let site = gateway.certificates.pose_as(host);
        let site = site.map_err(Refusal::failed("the gateway cannot make a certificate"))?;
        let accept =
            TlsAcceptor::from(site).accept(BufReader::with_capacity(TLS_READ_AHEAD, guest));
        let accepted = timeout(gateway.handshake_time, accept).await.map_err(|_| Refusal::Slow)?;
        accepted.map_err(Refusal::failed(
            "the guest's TLS handshake failed, as it does if a program pins certificates or \
                 has a trust store of its own",
        ))
    };
    match Box::pin(accepted).await {
        Ok(tls) => {
            let is_two = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            let version = if is_two { Version::Two } else { Version::One };
            http::serve(flow, tls, version, purpose).await;
        }
        Err(_) if matches!(purpose, Purpose::Explain(_)) => {}
        Err(why) => flow.sandbox.log.refused(Protocol::Https, host, flow.port, &why),
    }
}

async fn relay(flow: Flow, guest: Socket, route: &Route) {
    match dial(&flow, route).await {
        Ok((server, rule)) => join(flow, guest, server, route, rule).await,
        Err(why) => refuse(flow, guest, route, why).await,
    }
}

async fn join(flow: Flow, guest: Socket, server: Socket, route: &Route, rule: Arc<str>) {
    flow.sandbox.log.allowed(route.protocol, &route.host, route.port, rule);
    relay::between(guest, server, &flow.sandbox).await;
}

/// Tells the guest why, if it speaks HTTP. A server's failure is passed on as a reset.
async fn refuse(flow: Flow, mut guest: Socket, route: &Route, why: Refusal) {
    let host = route.subject().clone();
    flow.sandbox.log.refused(route.protocol, &host, route.port, &why);
    if matches!(why, Refusal::Failed(_)) {
        return guest.reset();
    }
    let purpose = Purpose::Explain(Refused { host: host.clone(), why });
    match timeout(EXPLAIN_TIME, opening::read(&mut guest)).await {
        Ok(Ok(Opening::Http(version))) => http::serve(flow, guest, version, purpose).await,
        Ok(Ok(Opening::Tls(hello))) if hello.offers_http != Some(false) => {
            terminate(flow, guest, &hello.name.map_or(host, Host::Name), purpose).await;
        }
        _ => guest.reset(),
    }
}
