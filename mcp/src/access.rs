//! Which sandboxes a model reaches, and what a new one is like.
//!
//! A model must not get a wider network policy than the operator gave it. That holds because:
//!
//! - No tool takes a policy, a secret, a volume, a label or a snapshot. A new sandbox gets the
//!   policy of the settings, or else its tenant's default, and a template carries none.
//! - A branch keeps the policy of its source, and an undo leaves the policy as it is.
//! - Each tool gets its sandbox from [`Access::sandbox`], and then names it only by id. That returns
//!   a sandbox only if the operator shared it or if this key made it with this model's owner label.
//! - The owner label is a digest of the key's id and of the settings that grant anything. So a server
//!   with no network does not reach the sandboxes of one with more, even under the same key.
//!
//! What a model forgets expires without this server's help, since the timers are part of the request
//! that makes each sandbox: it is suspended when idle or after `ttl_s`, and deleted after `retain_s`.

use std::sync::Arc;

use coppice_client::{
    Client, Code, Error,
    api::{BranchSandbox, Key, Map, OnBranch, OnTtl, Sandbox, SandboxFilter, SandboxState},
};
use futures::future::join_all;

use crate::{
    Settings,
    error::{Result, ToolError},
    text,
};

const OWNER_LABEL: &str = "coppice.mcp";
/// Holds the model's own note of what a sandbox is for.
pub const PURPOSE_LABEL: &str = "coppice.mcp.purpose";
const PURPOSE_BYTES: usize = 200;
const IDLE_SUSPEND_S: u32 = 600;
const TIMELINE_STEPS: u32 = 50;

pub struct Access {
    pub client: Client,
    pub key: Key,
    pub settings: Arc<Settings>,
    /// The value of [`OWNER_LABEL`] on the model's own sandboxes.
    owner: String,
}

/// The times that a request names. One that is left out is the tenant's to choose.
#[derive(Clone, Copy)]
struct Timers {
    ttl_s: Option<u32>,
    retain_s: Option<u32>,
}

/// A create and a branch have the same fields for these, and share no type.
macro_rules! with_timers {
    ($request:expr, $timers:expr) => {{
        let mut request = $request
            .on_ttl(OnTtl::Suspend)
            .idle_suspend_s(IDLE_SUSPEND_S)
            .auto_resume(true)
            .timeline(TIMELINE_STEPS);
        request.ttl_s = $timers.ttl_s.map(Some);
        request.retain_s = $timers.retain_s.map(Some);
        request
    }};
}

impl Access {
    pub fn new(client: Client, key: Key, settings: Arc<Settings>) -> Self {
        Self { owner: owner(&key.id, &settings), client, key, settings }
    }

    /// A client for one POST, which it can then retry safely.
    pub fn once(&self) -> Client {
        self.client.idempotent(format!("mcp-{:032x}", rand::random::<u128>()))
    }

    /// Looks up a sandbox that the model named. One that it may not use does not exist for it.
    pub async fn sandbox(&self, name: &str) -> Result<Sandbox> {
        let advice = "Call list_sandboxes to see yours, or create_sandbox to make one.";
        let found = self.find(name).await?.filter(|it| self.is_own(it) || self.is_shared(it));
        let sandbox = found.ok_or_else(|| {
            ToolError::new(format!(
                "You have no sandbox {name:.80?}. {advice} If you used it before this server's key \
                 or flags changed, ask the user to share it with `--sandbox ID`."
            ))
        })?;
        if sandbox.state == SandboxState::Deleted {
            let why = sandbox.reason.map(|it| format!(" ({it})")).unwrap_or_default();
            return Err(ToolError::new(format!("Sandbox {name} was deleted{why}. {advice}")));
        }
        Ok(sandbox)
    }

    /// The model's own sandboxes, oldest first.
    pub async fn own_sandboxes(&self) -> Result<Vec<Sandbox>> {
        let filter = SandboxFilter::default().label(OWNER_LABEL, &self.owner);
        let mut sandboxes = self.client.sandboxes(&filter).await?;
        sandboxes.retain(|it| self.is_own(it));
        Ok(sandboxes)
    }

    pub async fn shared_sandboxes(&self) -> Result<Vec<Sandbox>> {
        let mut found = Vec::new();
        for name in self.shared_names() {
            found.extend(self.find(name).await?.filter(|it| it.state != SandboxState::Deleted));
        }
        Ok(found)
    }

    pub fn is_shared(&self, sandbox: &Sandbox) -> bool {
        self.shared_names().any(|name| *name == sandbox.id || Some(name) == sandbox.name.as_ref())
    }

    pub async fn create(&self, template: Option<String>, purpose: &str) -> Result<Sandbox> {
        let allowed = &self.settings.templates;
        let mut request = self.settings.new_sandbox.clone().rewrite_host(true);
        request.template = template.or_else(|| allowed.first().cloned());
        if !allowed.is_empty() && !allowed.iter().any(|it| Some(it) == request.template.as_ref()) {
            let allowed = allowed.join(", ");
            return Err(ToolError::new(format!("Choose one of these templates: {allowed}.")));
        }
        request.labels.extend(self.labels(purpose));
        let create = |timers: Timers| {
            let (client, request) = (self.once(), with_timers!(request.clone(), timers));
            async move { Ok(vec![client.create_sandbox(&request).await?]) }
        };
        Ok(self.add(1, create).await?.remove(0))
    }

    /// `snapshot` must be one of the source's own steps.
    pub async fn branch(
        &self,
        source: &Sandbox,
        snapshot: Option<String>,
        count: u32,
        purpose: &str,
    ) -> Result<Vec<Sandbox>> {
        // A branch's copy of a volume outlives the branch, and has no timer.
        if source.volumes.iter().any(|mount| mount.on_branch == OnBranch::Copy) {
            return Err(ToolError::new(
                "Each branch of this sandbox would copy a volume, which only the user may do. Work \
                 in the sandbox itself, or ask the user to branch it and share the branch.",
            ));
        }
        let mut request = BranchSandbox::default().count(count);
        (request.snapshot, request.labels) = (snapshot, self.labels(purpose));
        let branch = |timers: Timers| {
            let (client, request) = (self.once(), with_timers!(request.clone(), timers));
            async move { Ok(client.branch(&source.id, &request).await?.items) }
        };
        self.add(count, branch).await
    }

    /// Makes `count` sandboxes with `make`, within the limit on their number.
    async fn add<F>(&self, count: u32, make: impl Fn(Timers) -> F) -> Result<Vec<Sandbox>>
    where
        F: Future<Output = Result<Vec<Sandbox>, Error>>,
    {
        let limit = self.settings.max_sandboxes as usize;
        let over_limit = || {
            ToolError::new(format!(
                "That would be more than your limit of {limit} sandboxes. Call list_sandboxes, \
                 and reuse one or delete those that you no longer need."
            ))
        };
        if self.own_sandboxes().await?.len() + count as usize > limit {
            return Err(over_limit());
        }

        let Settings { ttl_s, retain_s, .. } = *self.settings;
        let mut timers = Timers { ttl_s: Some(ttl_s), retain_s: Some(retain_s) };
        let made = loop {
            match make(timers).await {
                Ok(made) => break made,
                Err(error) if timers.yield_to_maximum(&error) => {}
                Err(error) => return Err(error.into()),
            }
        };

        // Calls that overlap, perhaps on other gateways, all pass the first check. Those whose
        // sandboxes came last give them back, before the model has heard of them.
        let all = self.own_sandboxes().await.unwrap_or_default();
        if all.iter().skip(limit).any(|extra| made.iter().any(|it| it.id == extra.id)) {
            join_all(made.iter().map(|it| self.client.delete_sandbox(&it.id))).await;
            return Err(over_limit());
        }
        Ok(made)
    }

    async fn find(&self, name: &str) -> Result<Option<Sandbox>> {
        match self.client.sandbox(name).await {
            Ok(sandbox) => Ok(Some(sandbox)),
            Err(error) if error.code() == Some(Code::NotFound) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// The label alone is not enough, since a branch that someone else makes inherits it.
    fn is_own(&self, sandbox: &Sandbox) -> bool {
        sandbox.labels.get(OWNER_LABEL) == Some(&self.owner)
            && sandbox.created_by.as_ref() == Some(&self.key.id)
    }

    /// A key for one sandbox shares that sandbox.
    fn shared_names(&self) -> impl Iterator<Item = &String> {
        self.settings.shared_sandboxes.iter().chain(&self.key.sandbox)
    }

    fn labels(&self, purpose: &str) -> Map {
        let purpose = text::one_line(purpose, PURPOSE_BYTES);
        [(OWNER_LABEL.into(), self.owner.clone()), (PURPOSE_LABEL.into(), purpose)].into()
    }
}

impl Timers {
    /// If `error` says that a time is over the tenant's maximum, leaves that time out and returns
    /// true. The sandbox then gets at most the maximum, which a limited key has no way to read.
    ///
    /// This reads the scheduler's message, so `tests/mcp/test_limits.py` holds that to its wording.
    fn yield_to_maximum(&mut self, error: &Error) -> bool {
        let message = error.to_string();
        let time = match message.split(' ').next() {
            Some("ttl_s") => &mut self.ttl_s,
            Some("retain_s") => &mut self.retain_s,
            _ => return false,
        };
        error.code() == Some(Code::InvalidRequest)
            && message.contains("maximum of tenant")
            && time.take().is_some()
    }
}

/// Variables count by name only, so that the digest says nothing of their values.
fn owner(key_id: &str, settings: &Settings) -> String {
    let Settings { new_sandbox: new, templates, shared_sandboxes: shared, .. } = settings;
    let variables = Vec::from_iter(new.env.keys());
    let grants = (key_id, &new.network, &new.volumes, &new.labels, variables, templates, shared);
    let json = serde_json::to_vec(&grants).expect("these types serialise");
    blake3::hash(&json).to_hex()[..16].to_owned()
}

#[cfg(test)]
mod tests {
    use coppice_client::api::{CreateSandbox, Network, VolumeMount};

    use super::*;

    #[test]
    fn only_the_same_key_and_grants_give_the_same_owner() {
        let plain = owner("key", &Settings::default());
        let new = CreateSandbox::default;
        for new_sandbox in [
            new().network(Network::default()),
            new().network(Network::default().allow("public")),
            new().volume(VolumeMount::new("data", "/data")),
            new().env("TOKEN", "x"),
            new().label("project", "a"),
        ] {
            assert_ne!(owner("key", &Settings { new_sandbox, ..Settings::default() }), plain);
        }
        let sharing = Settings { shared_sandboxes: vec!["web".into()], ..Settings::default() };
        assert_ne!(owner("key", &sharing), plain);
        let one_template = Settings { templates: vec!["base".into()], ..Settings::default() };
        assert_ne!(owner("key", &one_template), plain);
        assert_ne!(owner("other", &Settings::default()), plain);

        let resized = Settings { new_sandbox: new().vcpus(4), ttl_s: 5, ..Settings::default() };
        assert_eq!(owner("key", &resized), plain);
    }
}
