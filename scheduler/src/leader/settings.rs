//! A sandbox's settings, from a create, a branch or a patch.

use coppice_proto::{
    Error, Result,
    cluster::{
        CreateRequest, Defaults, Exposure, Lifetime, LifetimeChange, MapChange, Network,
        UpdateRequest, lifetime_change::Seconds,
    },
    limits,
};

use super::validate::{Map, env, invalid, labels, name, outbound, seconds, within};
use crate::{
    ledger::Ledger,
    stored::{OutboundPolicy, Settings},
};

const HOST_MASK_BYTES: usize = 300;
/// This is limited because a gateway tries each key when it checks a signed URL.
const TOKEN_KEYS: usize = 8;

impl Settings {
    pub(super) fn new(request: &CreateRequest, checkpoint_s: Option<u32>) -> Result<Self> {
        let lifetime = Lifetime { auto_resume: true, checkpoint_s, ..Lifetime::default() };
        let (name, worker_labels) = (request.name.clone(), request.worker_labels.clone());
        let public_ports = ports(&request.public_ports)?;
        let exposure = request.exposure.clone();
        let rewrite_host = request.rewrite_host.then_some(true);
        Ok(Self {
            name,
            lifetime,
            worker_labels,
            public_ports,
            rewrite_host,
            exposure,
            ..Self::default()
        })
    }

    /// Applies a new sandbox's own choices on top of the settings that it inherits.
    pub(super) fn extend(
        &mut self,
        labels: &Map,
        env: &Map,
        lifetime: Option<LifetimeChange>,
    ) -> Result<()> {
        self.labels.extend(labels.clone());
        self.env.extend(env.clone());
        change_lifetime(&mut self.lifetime, lifetime.unwrap_or_default());
        self.check()
    }

    pub(super) fn patch(&mut self, request: &UpdateRequest) -> Result<()> {
        if let Some(name) = &request.name {
            self.name.clone_from(&name.value);
        }
        if let Some(public) = &request.public_ports {
            self.public_ports = ports(&public.value)?;
            self.exposure.iter_mut().for_each(|exposure| exposure.public = false);
        }
        self.rewrite_host = request.rewrite_host.or(self.rewrite_host);
        change_map(&mut self.labels, request.labels.clone().unwrap_or_default());
        change_map(&mut self.env, request.env.clone().unwrap_or_default());
        change_lifetime(&mut self.lifetime, request.lifetime.unwrap_or_default());
        self.check()
    }

    /// Records that an API key has obtained the sandbox's tokens. An empty id is ignored.
    pub(super) fn note_token_key(&mut self, ledger: &Ledger, id: &str) {
        if id.is_empty() {
            return;
        }
        let keys = &mut self.token_keys;
        keys.retain(|known| known != id);
        keys.push(id.to_owned());
        keys.retain(|known| ledger.key(known).is_ok());
        keys.drain(..keys.len().saturating_sub(TOKEN_KEYS));
    }

    fn check(&self) -> Result<()> {
        self.name.as_deref().map_or(Ok(()), name)?;
        labels("labels", &self.labels)?;
        labels("worker_labels", &self.worker_labels)?;
        env(&self.env)?;
        self.exposure.as_ref().map_or(Ok(()), exposure)?;
        if self.lifetime.failover && self.lifetime.checkpoint_s.is_none() {
            return Err(invalid(
                "failover restores the last checkpoint, so checkpoint_s may not be null".into(),
            ));
        }
        let Lifetime { timeline, history_s, .. } = self.lifetime;
        timeline.map(|steps| within("timeline", steps, limits::TIMELINE)).transpose()?;
        history_s.map(|time| within("history_s", time, limits::HISTORY_S)).transpose()?;
        seconds("ttl_s", self.lifetime.ttl_s)?;
        seconds("idle_suspend_s", self.lifetime.idle_suspend_s)?;
        seconds("retain_s", self.lifetime.retain_s)?;
        seconds("checkpoint_s", self.lifetime.checkpoint_s)
    }
}

/// Fills in what a create's client left out from its tenant's defaults.
pub fn with_defaults(asked: LifetimeChange, defaults: &Defaults) -> LifetimeChange {
    fn choose<T: Copy>(asked: Option<T>, is_implied: bool, default: Option<T>) -> Option<T> {
        if is_implied { default.or(asked) } else { asked.or(default) }
    }
    let given = |value: Option<u32>| value.map(|_| Seconds { value });
    LifetimeChange {
        ttl_s: choose(asked.ttl_s, asked.ttl_is_implied, given(defaults.ttl_s)),
        suspend_on_ttl: asked.suspend_on_ttl.or(defaults.suspend_on_ttl),
        idle_suspend_s: asked.idle_suspend_s.or(given(defaults.idle_suspend_s)),
        auto_resume: choose(asked.auto_resume, asked.auto_resume_is_implied, defaults.auto_resume),
        retain_s: asked.retain_s.or(given(defaults.retain_s)),
        timeline: asked.timeline.or(given(defaults.timeline)),
        history_s: asked.history_s.or(given(defaults.history_s)),
        ..asked
    }
}

/// The policy of a new sandbox whose client named none. A secret that it uses may have been deleted
/// since it was set, so the error says where the policy came from.
pub fn default_outbound(ledger: &Ledger, tenant: &str, network: Network) -> Result<OutboundPolicy> {
    outbound(ledger, tenant, network).map_err(|Error { code, message }| {
        code.because(format!("the default policy of tenant {tenant} cannot be used: {message}"))
    })
}

fn exposure(Exposure { host_mask, tls_ports, .. }: &Exposure) -> Result<()> {
    if host_mask.len() > HOST_MASK_BYTES {
        return Err(invalid(format!("a host mask may be at most {HOST_MASK_BYTES} bytes")));
    }
    if tls_ports.len() > limits::PUBLIC_PORTS {
        return Err(invalid(format!("at most {} ports may speak TLS", limits::PUBLIC_PORTS)));
    }
    Ok(())
}

fn change_map(map: &mut Map, MapChange { clear, remove, set }: MapChange) {
    map.retain(|key, _| !clear && !remove.contains(key));
    map.extend(set);
}

fn change_lifetime(lifetime: &mut Lifetime, change: LifetimeChange) {
    let times = [
        (&mut lifetime.ttl_s, change.ttl_s),
        (&mut lifetime.idle_suspend_s, change.idle_suspend_s),
        (&mut lifetime.retain_s, change.retain_s),
        (&mut lifetime.checkpoint_s, change.checkpoint_s),
        (&mut lifetime.history_s, change.history_s),
        (&mut lifetime.timeline, change.timeline),
    ];
    for (time, change) in times {
        *time = change.map_or(*time, |seconds| seconds.value);
    }
    if let Some(suspend) = change.suspend_on_ttl {
        (lifetime.suspend_on_ttl, lifetime.drop_memory_on_ttl) =
            (suspend, change.drop_memory_on_ttl);
    }
    lifetime.auto_resume = change.auto_resume.unwrap_or(lifetime.auto_resume);
    lifetime.failover = change.failover.unwrap_or(lifetime.failover);
}

/// Validates, sorts and deduplicates ports.
fn ports(given: &[u32]) -> Result<Vec<u32>> {
    let checked = given.iter().map(|&port| within("a port in public_ports", port, 1..=65_535));
    let mut ports = checked.collect::<Result<Vec<_>>>()?;
    ports.sort_unstable();
    ports.dedup();
    if ports.len() > limits::PUBLIC_PORTS {
        let (count, max) = (ports.len(), limits::PUBLIC_PORTS);
        return Err(invalid(format!("public_ports has {count} ports, and may have at most {max}")));
    }
    Ok(ports)
}
