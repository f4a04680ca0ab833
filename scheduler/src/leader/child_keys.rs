//! The keys that a tenant makes for itself. Each is the child of the key that made it.

use std::{collections::BTreeMap, sync::Arc};

use coppice_proto::{
    Call, Code, Error, Result,
    cluster::{ApiKey, CreateChildKeyRequest, KeyPage, ListChildKeysRequest, Scope},
    limits,
};
use coppice_telemetry::Scrape;

use super::{
    context::Context,
    proposer::{Attempt, Plan, Proposer},
    queries::page_limit,
    revocations::RevocationLogger,
    validate::{self, invalid},
};
use crate::{
    ledger::{Index, Ledger, Row, View, key_id, no_such_key, with_id},
    raft::now_ms,
    stored::{Command, Tick},
};

const MAX_UNLOGGED_REVOCATIONS: usize = 1000;

pub struct ChildKeys {
    cx: Arc<Context>,
    proposer: Arc<Proposer>,
    revocations: Arc<RevocationLogger>,
}

impl ChildKeys {
    pub fn new(
        cx: &Arc<Context>,
        proposer: &Arc<Proposer>,
        revocations: &Arc<RevocationLogger>,
    ) -> Self {
        Self { cx: cx.clone(), proposer: proposer.clone(), revocations: revocations.clone() }
    }

    /// Repeating this changes nothing.
    pub async fn create(&self, call: &Call, request: &CreateChildKeyRequest) -> Result<ApiKey> {
        let id = key_id(&request.digest);
        let plan = |ledger: &Ledger| match ledger.key(&id) {
            Ok(_) => Ok(Plan::Blocked(())),
            Err(_) => Ok(Command::AddChildKey(plan_key(ledger, call, request)?).into()),
        };
        if let Attempt::Accepted(pending, _) = self.proposer.try_propose(call, plan).await? {
            pending.answer().await?;
        }
        let made = self.cx.replica.read_local(|ledger| ledger.key(&id)).ok();
        made.filter(|key| key.digest == request.digest && key.parent() == Some(&call.key))
            .ok_or_else(secret_was_shown)
    }

    pub async fn list(&self, call: &Call, request: &ListChildKeysRequest) -> Result<KeyPage> {
        let limit = page_limit(request.limit)?;
        let from = request.cursor.as_deref().map(parse_cursor).transpose()?.unwrap_or_default();
        let read = |ledger: &Ledger| -> Result<_> {
            let caller = ledger.calling_key(&call.key)?;
            let view = ledger.view(call)?;
            let shared =
                request.shared_sandbox.as_deref().map(|it| view.sandbox(it)).transpose()?;
            let index = match (&shared, caller.parent()) {
                (Some(sandbox), _) => Index::Shares(&sandbox.id),
                (None, Some(_)) => Index::KeyFamily(&caller.id),
                (None, None) => Index::AllKeys(&caller.tenant),
            };
            let rows = ledger.keys.keys_from(index, from.0).skip_while(|row| *row < from);
            let keys = rows.filter_map(|(_, row)| ledger.keys.get(row)).map(with_id);
            Ok(Vec::from_iter(keys.filter(|key| caller.oversees(key)).take(limit + 1)))
        };
        let mut items = self.cx.replica.read(read).await??;
        let next_cursor = items.split_off(limit.min(items.len())).first().map(cursor_at);
        Ok(KeyPage { items, next_cursor })
    }

    pub async fn revoke(&self, call: &Call, id: &str) -> Result<()> {
        let plan = |ledger: &Ledger| {
            let caller = ledger.calling_key(&call.key)?;
            if !caller.oversees(&ledger.key(id)?) {
                return Err(no_such_key(id));
            }
            // A link or a lasting key may have many holders, and one must not end it for all.
            if caller.id == id && (caller.is_share || !caller.is_short_lived()) {
                caller.effective_grant().require_scope(Scope::Manage)?;
            }
            Ok(Command::RevokeKey(id.to_owned()))
        };
        self.proposer.propose_now(call, plan).await?;
        finish_revocation(&self.cx, &self.revocations, id).await
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        let count = |ledger: &Ledger| (ledger.keys.len(), ledger.keys.short_lived_total());
        let (all, short_lived) = self.cx.replica.read_local(count);
        let long_lived = (all - short_lived) as u64;
        scrape.gauge("coppice_api_keys", "API keys that are not short-lived", long_lived);
        scrape.gauge("coppice_short_lived_keys", "Short-lived API keys", short_lived as u64);
    }
}

/// Waits until a revoked key's descendants are removed, and a restore would find the revocation.
/// The timers would remove them too, but more slowly.
pub async fn finish_revocation(cx: &Context, log: &RevocationLogger, id: &str) -> Result<()> {
    while cx.replica.read_local(|ledger| ledger.keys.is_being_revoked(id)) {
        cx.replica.commit(Command::Tick(Tick::default())).await?;
    }
    log.flush().await;
    Ok(())
}

/// The answer to a request whose idempotency key has already made a key with another secret.
pub fn secret_was_shown() -> Error {
    Code::Conflict.because(
        "this request has already made a key, whose secret cannot be shown again; \
         revoke that one, and use a new idempotency key",
    )
}

/// With the key's id after it, this names the label that limits a key which is given only volumes to
/// the sandboxes that it makes. Each key's label has its own name, so it adds to its parent's.
const OWNER_LABEL_PREFIX: &str = "coppice.key/";

fn plan_key(ledger: &Ledger, call: &Call, request: &CreateChildKeyRequest) -> Result<ApiKey> {
    let (parent, view, now_ms) = (ledger.calling_key(&call.key)?, ledger.view(call)?, now_ms());
    if parent.is_share {
        return Err(Code::Forbidden.because("a share link cannot make keys or other links"));
    }
    let sandbox = request.sandbox.as_deref().map(|it| view.sandbox_with_history(it)).transpose()?;
    let scope = request.scope.map(|_| request.scope());
    let volumes = granted_volumes(&view, &request.volumes)?;
    let mut grant =
        view.grant.narrow(scope, sandbox.map(|it| it.id), request.labels.clone(), volumes)?;
    // Through its parent's sandboxes, it could use every volume that they mount.
    if !request.volumes.is_empty() && request.sandbox.is_none() && request.labels.is_empty() {
        let name = format!("{OWNER_LABEL_PREFIX}{}", key_id(&request.digest));
        grant.labels.insert(name, "owner".into());
    }
    validate::labels("labels", &grant.labels)?;
    let bytes: usize = grant.labels.iter().map(|(name, value)| name.len() + value.len()).sum();
    if bytes > limits::KEY_LABEL_BYTES {
        let max = limits::KEY_LABEL_BYTES;
        return Err(invalid(format!("labels takes {bytes} bytes, and a key's may take {max}")));
    }
    let key = ApiKey {
        id: key_id(&request.digest),
        digest: request.digest.clone(),
        admin: false,
        is_share: request.is_share,
        descendants_made: 0,
        description: request.description.clone(),
        created_unix_ms: now_ms,
        expires_unix_ms: expiry(&parent, request.ttl_s, now_ms)?,
        grant: Some(grant).filter(|grant| !grant.is_full()),
        ancestors: parent.ancestors.into_iter().chain([parent.id]).collect(),
        tenant: parent.tenant,
    };
    validate::key(&key, now_ms)?;
    check_limits(ledger, &key)?;
    // A revocation is never refused, so their queue is bounded by refusing more keys to revoke.
    if ledger.header.unlogged_revocations.len() >= MAX_UNLOGGED_REVOCATIONS {
        return Err(Code::StoreUnavailable.because(format!(
            "{MAX_UNLOGGED_REVOCATIONS} revocations are waiting for the bucket, and no key can be \
             made until they are written"
        )));
    }
    Ok(key)
}

/// Turns the volumes' names into ids.
fn granted_volumes(view: &View, asked: &BTreeMap<String, bool>) -> Result<BTreeMap<String, bool>> {
    if asked.len() > limits::KEY_VOLUMES {
        return Err(invalid(format!("a key may be granted {} volumes", limits::KEY_VOLUMES)));
    }
    let mut granted = BTreeMap::new();
    for (id_or_name, read_only) in asked {
        // A volume that is given by both its id and its name gets the lesser access.
        *granted.entry(view.volume(id_or_name)?.info.id).or_default() |= read_only;
    }
    Ok(granted)
}

fn expiry(parent: &ApiKey, ttl_s: Option<u32>, now_ms: u64) -> Result<Option<u64>> {
    let Some(ttl_s) = ttl_s else { return Ok(parent.expires_unix_ms) };
    let at = now_ms + u64::from(validate::within("ttl_s", ttl_s, 1..=u32::MAX)?) * 1000;
    match parent.expires_unix_ms {
        Some(latest) if at > latest => Err(Code::Forbidden.because(format!(
            "ttl_s is {ttl_s}, but the API key that makes it has only {} s left; leave ttl_s out \
             to have both expire together",
            latest.saturating_sub(now_ms) / 1000
        ))),
        _ => Ok(Some(at)),
    }
}

/// Checks that there is room for a new key. Calls that are in flight are not counted.
pub fn check_limits(ledger: &Ledger, key: &ApiKey) -> Result<()> {
    let refuse = |message: String| Err(Code::LimitExceeded.because(message));
    let count = |index: Index| ledger.keys.keys_from(index, 0).count();
    if key.ancestors.len() > limits::KEY_DEPTH {
        let max = limits::KEY_DEPTH;
        return refuse(format!("a key may have {max} ancestors; make it with an earlier one"));
    }
    if !key.is_short_lived() {
        // A tenant that has used up its limit must not keep an operator from making it a key.
        let own = Index::Tenant(&key.tenant);
        let held = match key.parent() {
            Some(_) => count(own),
            None => ledger.keys.find(own).filter(|it| it.parent().is_none()).count(),
        };
        if held >= limits::KEYS {
            return refuse(format!("a tenant may have {} keys; revoke some first", limits::KEYS));
        }
        return Ok(());
    }
    if ledger.keys.short_lived_of(&key.tenant) >= limits::SHORT_LIVED_KEYS {
        let max = limits::SHORT_LIVED_KEYS;
        return refuse(format!("a tenant may have {max} short-lived keys; give them less ttl_s"));
    }
    // Short-lived keys go to strangers. None of them may use up the tenant's limit, or fill the log
    // of revocations by making and revoking keys in a loop.
    match ledger.first_short_lived_ancestor(key) {
        Some(first) if first.descendants_made as usize >= limits::SHORT_LIVED_DESCENDANTS => {
            let max = limits::SHORT_LIVED_DESCENDANTS;
            refuse(format!("a short-lived key may make {max} keys in all, with its descendants"))
        }
        _ => Ok(()),
    }
}

/// A cursor is the rank of the next key, and as much of its digest as its id shows.
fn cursor_at(key: &ApiKey) -> String {
    format!("{}-{:.18}", key.created_unix_ms, key.key())
}

fn parse_cursor(cursor: &str) -> Result<(u64, &str)> {
    let parsed = cursor.split_once('-').and_then(|(rank, row)| Some((rank.parse().ok()?, row)));
    parsed.ok_or_else(|| invalid("cursor is not a next_cursor that this list gave".into()))
}
