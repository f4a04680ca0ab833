//! Sandboxes' ports: who may reach one, and connecting them to it.

mod tunnel;

use std::{
    cmp::Reverse,
    num::NonZeroU16,
    ops::RangeInclusive,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use coppice_proto::{
    Code, Error, Result,
    agent::segment::Connect,
    api::{Map, Timestamp},
    cluster::Exposure,
};

pub use self::tunnel::{Inbound, Outbound, Tunnel, TunnelEvent};
use super::{
    agents::{Agents, unavailable_reason},
    auth::{Auth, Binding},
    caller::{Caller, Trace},
    check, commands,
    ids::{Port, SandboxRef},
    routes::{Placement, Routes},
    streams::StreamLimit,
};

const TOKEN_TTL_S: RangeInclusive<u32> = 1..=30 * 24 * 3600;
const DEFAULT_TOKEN_TTL_S: u32 = 3600;

pub struct Ports {
    pub(super) routes: Arc<Routes>,
    pub(super) auth: Arc<Auth>,
    pub(super) agents: Arc<Agents>,
    pub(super) streams: StreamLimit,
}

/// Permission to connect to a port.
pub struct PortGrant {
    pub port: Port,
    pub exposure: Exposure,
    /// The sandbox's setting of that name.
    pub rewrite_host: bool,
    /// The variables of the sandbox's commands, if the port is the code interpreter's.
    pub interpreter_env: Option<Map>,
    pub caller: Caller,
    /// Whether it was granted only because the port is public, which can change.
    as_public: bool,
    /// The token that was accepted, and the seconds that it has left. A public port needs none.
    pub token: Option<(String, u64)>,
}

impl PortGrant {
    /// A grant for a client that a front has authenticated by its own rules.
    pub fn granted(port: Port, placement: &Placement, caller: Caller) -> Self {
        let exposure = placement.sandbox.exposure.clone().unwrap_or_default();
        let rewrite_host = placement.sandbox.rewrite_host;
        let interpreter_env =
            port.is_interpreter().then(|| commands::environment(&placement.sandbox, &Map::new()));
        Self {
            port,
            exposure,
            rewrite_host,
            interpreter_env,
            caller,
            as_public: false,
            token: None,
        }
    }

    pub fn speaks_tls(&self) -> bool {
        self.exposure.tls_ports.contains(&self.port.number.get().into())
    }
}

impl Ports {
    /// Signs a token for a port. The sandbox is not woken, and nothing need listen on the port yet.
    pub async fn token(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        number: NonZeroU16,
        ttl_s: Option<u32>,
    ) -> Result<(Port, String, Timestamp)> {
        let ttl_s = check::within("ttl_s", ttl_s.unwrap_or(DEFAULT_TOKEN_TTL_S), TOKEN_TTL_S)?;
        let placement = self.routes.placement(caller, sandbox).await?;
        if let Some(gone) =
            unavailable_reason(&placement.sandbox).filter(|why| why.code == Code::NotFound)
        {
            return Err(gone);
        }
        let port = Port { sandbox: placement.sandbox.id.parse()?, number };
        let key_expiry = caller.key()?.expires.map_or(u64::MAX, |at| at.unix_ms() / 1000);
        let expiry = key_expiry.min(unix_s() + u64::from(ttl_s));
        let token =
            self.auth.signer()?.sign(&port, expiry, &Binding::new(caller, &placement.sandbox)?);
        Ok((port, token, Timestamp::from_unix_ms(expiry * 1000)))
    }

    /// Admits a client that has any valid token in `tokens`, or any client if the port is public. A
    /// refusal does not reveal whether the sandbox exists, unless it was created through E2B's API.
    pub async fn admit(&self, port: &Port, tokens: &[String], trace: Trace) -> Result<PortGrant> {
        let (signer, now) = (self.auth.signer()?, unix_s());
        let signed = tokens.iter().filter_map(|token| Some((signer.verify(port, token)?, token)));
        let mut signed = Vec::from_iter(signed);
        signed.sort_by_key(|((expiry, _), _)| Reverse(*expiry));
        let unexpired = signed.iter().filter(|((expiry, _), _)| *expiry >= now);
        let bindings = Vec::from_iter(unexpired.map(|((_, binding), _)| binding.clone()));
        let has_token = !bindings.is_empty();

        let placement = match self.routes.locate(&port.sandbox, has_token).await? {
            Some(placement) if has_token || port.is_public(&placement.sandbox) => placement,
            None if has_token => {
                return Err(Code::NotFound.because(format!("sandbox {} was deleted", port.sandbox)));
            }
            _ if !signed.is_empty() => {
                return Err(
                    Code::Unauthorized.because("the port's token has expired; get a new URL")
                );
            }
            Some(placement) if placement.sandbox.exposure.is_some() => {
                return Err(Error { code: Code::Forbidden, ..token_required(port) });
            }
            _ => return Err(token_required(port)),
        };
        let sandbox = &placement.sandbox;
        let redeemed = if port.is_public(&placement.sandbox) {
            // A revoked cookie must neither block nor delay a request to a public port, so this
            // does not wait for the watch.
            let redeem =
                |(index, it)| Some((index, self.auth.redeem_now(sandbox, it, &trace).ok()?));
            bindings.iter().enumerate().find_map(redeem)
        } else {
            Some(self.auth.redeem(&placement, &bindings, &trace).await?)
        };
        let Some((index, caller)) = redeemed else {
            let anyone = Caller::on_behalf_of(sandbox.tenant.clone(), trace);
            return Ok(PortGrant {
                as_public: true,
                ..PortGrant::granted(port.clone(), &placement, anyone)
            });
        };
        let ((expiry, _), token) = signed[index];
        let token = Some((token.clone(), expiry - now));
        Ok(PortGrant { token, ..PortGrant::granted(port.clone(), &placement, caller) })
    }

    /// Connects an admitted client, waking the sandbox if necessary.
    pub async fn connect(&self, grant: &PortGrant) -> Result<Tunnel> {
        let PortGrant { port, exposure, caller, as_public, .. } = grant;
        let skip_loopback = exposure.skip_loopback && !port.is_interpreter();
        let connect = Connect { port: port.number.get().into(), skip_loopback };
        let sandbox = SandboxRef::from(&port.sandbox);
        let opened = self.open(caller, &sandbox, connect, as_public.then_some(port)).await;
        opened.map_err(|Error { code, message }| match code {
            Code::Unauthorized | Code::PortClosed | Code::LimitExceeded | Code::AgentTooOld => {
                code.because(message)
            }
            // The other messages are for the owner, and may quote the guest's console.
            _ => code.because(format!("sandbox {} is not in service", port.sandbox)),
        })
    }

    /// Connects the sandbox's owner, who may reach every port.
    pub async fn tunnel(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        port: NonZeroU16,
    ) -> Result<Tunnel> {
        let connect = Connect { port: port.get().into(), skip_loopback: false };
        self.open(caller, sandbox, connect, None).await
    }

    /// `must_be_public` is checked again at each attempt, because waking the sandbox may bring a
    /// later record than the one that admitted the client.
    async fn open(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        connect: Connect,
        must_be_public: Option<&Port>,
    ) -> Result<Tunnel> {
        let permit = self.streams.acquire()?;
        let opened = self.agents.call_repeatable(caller, sandbox, |agent| async move {
            match must_be_public {
                Some(port) if !port.is_public(&agent.placement.sandbox) => {
                    Err(token_required(port))
                }
                _ => tunnel::connect(&agent, caller, connect).await,
            }
        });
        Ok(Tunnel::new(opened.await?, caller, permit))
    }
}

fn token_required(Port { sandbox, number }: &Port) -> Error {
    Code::Unauthorized.because(format!(
        "port {number} needs its URL or its token; get them with `coppice url {sandbox} {number}`"
    ))
}

fn unix_s() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
