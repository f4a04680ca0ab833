//! Who may reach a sandbox's ports.

use std::{
    num::NonZeroU16,
    ops::RangeInclusive,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use coppice_proto::{
    ApiKey, Code, Error, Result, SandboxId,
    api::Timestamp,
    cluster::{SandboxRequest, State},
};

use super::{
    Caller, Operations, Repeat, Signer, Tunnel, call, check, reach::refusal, routes::Placement,
};

const TOKEN_TTL_S: RangeInclusive<u32> = 1..=30 * 24 * 3600;
const DEFAULT_TOKEN_TTL_S: u32 = 3600;
/// Anybody can ask for a port with no token, so the scheduler gets only this many such at once.
pub(super) const LOOKUPS: usize = 64;

/// One port of one sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub sandbox: SandboxId,
    pub number: NonZeroU16,
}

/// Leave to use a port, which only [`Operations::admit`] gives.
pub struct Pass {
    port: Port,
    caller: Caller,
    /// The token that was accepted, and the seconds that it has left. A public port needs none.
    pub token: Option<(String, u64)>,
}

impl Port {
    pub fn parse(sandbox: &str, number: &str) -> Result<Self> {
        Ok(Self { sandbox: sandbox.parse()?, number: Self::number(number)? })
    }

    /// Each port has one spelling, and so one origin.
    pub fn number(text: &str) -> Result<NonZeroU16> {
        let number = text.parse().ok().filter(|_| !text.starts_with(['0', '+']));
        number.ok_or_else(|| check::invalid(format!("{text:?} is not a port; give 1 to 65535")))
    }

    fn is_public(&self, placement: &Placement) -> bool {
        placement.sandbox.public_ports.contains(&self.number.get().into())
    }
}

impl Operations {
    /// Makes a token. That wakes nothing, and nothing need listen on the port yet.
    pub async fn port_token(
        &self,
        caller: &Caller,
        sandbox: &str,
        number: NonZeroU16,
        ttl_s: Option<u32>,
    ) -> Result<(Port, String, Timestamp)> {
        let ttl_s = check::within("ttl_s", ttl_s.unwrap_or(DEFAULT_TOKEN_TTL_S), TOKEN_TTL_S)?;
        let placement = self.placement(caller, sandbox).await?;
        if let Some(gone) = refusal(&placement.sandbox).filter(|why| why.code == Code::NotFound) {
            return Err(gone);
        }
        let port = Port { sandbox: placement.sandbox.id.parse()?, number };
        let expiry = unix_s() + u64::from(ttl_s);
        let token = Signer::new(&self.port_key())?.sign(&port, expiry);
        Ok((port, token, Timestamp::from_unix_ms(expiry * 1000)))
    }

    /// Lets a visitor in with any one of `tokens`, or because the port is public. Whoever is
    /// refused learns nothing of the sandbox, not even that there is one.
    pub async fn admit(&self, port: &Port, tokens: &[String], traceparent: String) -> Result<Pass> {
        self.ready()?;
        let (signer, now) = (Signer::new(&self.port_key())?, unix_s());
        let signed = tokens.iter().filter_map(|token| Some((signer.expiry(port, token)?, token)));
        let latest = signed.max();
        let token =
            latest.and_then(|(expiry, token)| Some((token.clone(), expiry.checked_sub(now)?)));

        let placement = match self.locate(&port.sandbox, token.is_some()).await? {
            Some(placement) if token.is_some() || port.is_public(&placement) => placement,
            None if token.is_some() => {
                return Err(Code::NotFound.because(format!("sandbox {} was deleted", port.sandbox)));
            }
            _ if latest.is_some() => {
                return Err(
                    Code::Unauthorized.because("the port's token has expired; get a new URL")
                );
            }
            _ => return Err(private(port)),
        };
        let caller = Caller::on_behalf_of(placement.sandbox.tenant.clone(), traceparent);
        Ok(Pass { port: port.clone(), caller, token })
    }

    /// Connects a visitor, and wakes the sandbox for it if need be.
    pub async fn visit(&self, Pass { port, caller, token }: &Pass) -> Result<Tunnel> {
        // The sandbox may have been woken with a later record than the one that let the visitor in.
        let still_allowed = |placement: &Placement| {
            (token.is_some() || port.is_public(placement))
                .then_some(())
                .ok_or_else(|| private(port))
        };
        let opened =
            self.tunnel_if(caller, port.sandbox.as_str(), port.number, still_allowed).await;
        opened.map_err(|Error { code, message }| match code {
            Code::Unauthorized | Code::PortClosed | Code::LimitExceeded | Code::AgentTooOld => {
                code.because(message)
            }
            // The other messages are for the owner, and may quote the guest's console.
            _ => code.because(format!("sandbox {} is not in service", port.sandbox)),
        })
    }

    /// Whether a visitor's text is an API key, or was meant to be one.
    pub fn is_key(&self, text: &str) -> bool {
        text.starts_with("cop_") || self.keyring.borrow().key(&ApiKey::new(text).digest()).is_some()
    }

    /// Where a sandbox is, without waking it.
    pub(super) async fn placement(&self, caller: &Caller, sandbox: &str) -> Result<Arc<Placement>> {
        if let Some(running) = self.known(caller, sandbox).filter(|known| known.is_running()) {
            return Ok(running);
        }
        let (caller, request) = (caller.aside(), SandboxRequest { sandbox: sandbox.to_owned() });
        Ok(self.learn(call!(self.scheduler().get_sandbox, &caller, Repeat::Safe, request).await?))
    }

    /// A sandbox of any tenant, unless it has been deleted.
    async fn locate(&self, id: &SandboxId, invited: bool) -> Result<Option<Arc<Placement>>> {
        let known = self.routes.read().by_id(id.as_str());
        let placement = match known {
            Some(known) => known,
            None => {
                let _turn = if invited { None } else { Some(self.port_lookups.acquire().await) };
                let nobody = Caller::on_behalf_of(String::new(), String::new());
                let request = SandboxRequest { sandbox: id.to_string() };
                match call!(self.scheduler().locate, &nobody, Repeat::Safe, request).await {
                    Err(error) if error.code == Code::NotFound => return Ok(None),
                    route => self.learn(route?),
                }
            }
        };
        Ok(Some(placement).filter(|it| it.sandbox.state() != State::Deleted))
    }
}

fn private(Port { sandbox, number }: &Port) -> Error {
    Code::Unauthorized.because(format!(
        "port {number} needs its URL or its token; get them with `coppice url {sandbox} {number}`"
    ))
}

fn unix_s() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
