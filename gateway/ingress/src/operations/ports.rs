//! Who may reach a sandbox's ports.

use std::{
    cmp::Reverse,
    num::NonZeroU16,
    ops::RangeInclusive,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use coppice_proto::{
    ApiKey, Code, Error, Result, SandboxId,
    api::Timestamp,
    cluster::{Exposure, SandboxRequest, State},
};

use super::{
    Binding, Caller, Operations, Repeat, Signer, Trace, Tunnel, call, check, reach::refusal,
    routes::Placement,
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

/// Leave to use a port.
pub struct Pass {
    pub port: Port,
    pub exposure: Exposure,
    pub caller: Caller,
    /// Whether it rests on the port's being public, which can end.
    as_public: bool,
    /// The token that was accepted, and the seconds that it has left. A public port needs none.
    pub token: Option<(String, u64)>,
}

impl Pass {
    /// For a visitor whom a front has let in by rules of its own.
    pub fn granted(port: Port, placement: &Placement, caller: Caller) -> Self {
        let exposure = placement.sandbox.exposure.clone().unwrap_or_default();
        Self { port, exposure, caller, as_public: false, token: None }
    }
}

impl Port {
    /// Where E2B's code interpreter listens. It runs whatever it is sent, so it is not among "all"
    /// ports where those are public.
    pub const INTERPRETER: u16 = 49_999;

    pub fn parse(sandbox: &str, number: &str) -> Result<Self> {
        Ok(Self { sandbox: sandbox.parse()?, number: Self::number(number)? })
    }

    /// Each port has one spelling, and so one origin.
    pub fn number(text: &str) -> Result<NonZeroU16> {
        let number = text.parse().ok().filter(|_| !text.starts_with(['0', '+']));
        number.ok_or_else(|| check::invalid(format!("{text:?} is not a port; give 1 to 65535")))
    }

    pub fn is_interpreter(&self) -> bool {
        self.number.get() == Self::INTERPRETER
    }

    pub fn is_public(&self, Placement { sandbox, .. }: &Placement) -> bool {
        let all = sandbox.exposure.as_ref().is_some_and(|exposure| exposure.public);
        (all && !self.is_interpreter()) || sandbox.public_ports.contains(&self.number.get().into())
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
        let key_expiry = caller.key()?.expires.map_or(u64::MAX, |at| at.unix_ms() / 1000);
        let expiry = key_expiry.min(unix_s() + u64::from(ttl_s));
        let token = self.signer()?.sign(&port, expiry, &Binding::new(caller, &placement.sandbox)?);
        Ok((port, token, Timestamp::from_unix_ms(expiry * 1000)))
    }

    /// Lets a visitor in with any one of `tokens`, or because the port is public. Whoever is
    /// refused learns nothing of the sandbox, not even that there is one, unless it is E2B's.
    pub async fn admit(&self, port: &Port, tokens: &[String], trace: Trace) -> Result<Pass> {
        let (signer, now) = (self.signer()?, unix_s());
        let signed = tokens.iter().filter_map(|token| Some((signer.verify(port, token)?, token)));
        let mut signed = Vec::from_iter(signed);
        signed.sort_by_key(|((expiry, _), _)| Reverse(*expiry));
        let unexpired = signed.iter().filter(|((expiry, _), _)| *expiry >= now);
        let bindings = Vec::from_iter(unexpired.map(|((_, binding), _)| binding.clone()));
        let invited = !bindings.is_empty();

        let placement = match self.locate(&port.sandbox, invited).await? {
            Some(placement) if invited || port.is_public(&placement) => placement,
            None if invited => {
                return Err(Code::NotFound.because(format!("sandbox {} was deleted", port.sandbox)));
            }
            _ if !signed.is_empty() => {
                return Err(
                    Code::Unauthorized.because("the port's token has expired; get a new URL")
                );
            }
            Some(placement) if placement.sandbox.exposure.is_some() => {
                return Err(Error { code: Code::Forbidden, ..private(port) });
            }
            _ => return Err(private(port)),
        };
        let sandbox = &placement.sandbox;
        let redeemed = if port.is_public(&placement) {
            // A revoked cookie neither shuts its browser out of a public port, nor slows it.
            let redeem = |(index, it)| Some((index, self.redeem_now(sandbox, it, &trace).ok()?));
            bindings.iter().enumerate().find_map(redeem)
        } else {
            Some(self.redeem(&placement, &bindings, &trace).await?)
        };
        let Some((index, caller)) = redeemed else {
            let anyone = Caller::on_behalf_of(sandbox.tenant.clone(), trace);
            return Ok(Pass { as_public: true, ..Pass::granted(port.clone(), &placement, anyone) });
        };
        let ((expiry, _), token) = signed[index];
        let token = Some((token.clone(), expiry - now));
        Ok(Pass { token, ..Pass::granted(port.clone(), &placement, caller) })
    }

    /// Connects a visitor, and wakes the sandbox for it if need be.
    pub async fn visit(&self, pass: &Pass) -> Result<Tunnel> {
        let Pass { port, exposure, caller, as_public, .. } = pass;
        // The sandbox may have been woken with a later record than the one that let the visitor in.
        let still_allowed = |placement: &Placement| {
            (!as_public || port.is_public(placement)).then_some(()).ok_or_else(|| private(port))
        };
        let (sandbox, skip) =
            (port.sandbox.as_str(), exposure.skip_loopback && !port.is_interpreter());
        let opened = self.tunnel_if(caller, sandbox, port.number, skip, still_allowed).await;
        opened.map_err(|Error { code, message }| match code {
            Code::Unauthorized | Code::PortClosed | Code::LimitExceeded | Code::AgentTooOld => {
                code.because(message)
            }
            // The other messages are for the owner, and may quote the guest's console.
            _ => code.because(format!("sandbox {} is not in service", port.sandbox)),
        })
    }

    pub fn signer(&self) -> Result<Signer> {
        self.ready()?;
        Signer::new(&self.port_key())
    }

    /// Every tenant's sandboxes that have a worker, unless they are more than `limit`.
    pub fn placed(&self, limit: usize) -> Option<Vec<Arc<Placement>>> {
        let routes = self.routes.read();
        let placements = routes.placements();
        (placements.len() <= limit).then(|| placements.cloned().collect())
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
    pub async fn locate(&self, id: &SandboxId, invited: bool) -> Result<Option<Arc<Placement>>> {
        let known = self.routes.read().by_id(id.as_str());
        let placement = match known {
            Some(known) => known,
            None => {
                let _turn = if invited { None } else { Some(self.port_lookups.acquire().await) };
                let nobody = Caller::on_behalf_of(String::new(), Trace::default());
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
