//! Whether requests slow down when a tenant has a short-lived key for each of many visitors.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client, Paging,
    api::{CreateChildKey, CreateSandbox, KeyScope, NewKey, SandboxFilter},
};
use coppice_mesh::Role;
use coppice_proto::ApiKey;
use coppice_simulated_workers::SimulatedWorkers;
use coppice_tests::fleet::Fleet;
use futures::{StreamExt, TryStreamExt, stream};

use super::{start_without_workers, start_workers};
use crate::{
    figure::{Figure, Measurement, Target},
    sampling::{Times, millis, scaled, timed},
    servers::Servers,
};

const WORKERS: usize = 10;
const KEYS_AT_ONCE: usize = 128;
/// The baseline has this many keys, so that it can fill a page too.
const PAGE: u32 = 100;
const NO_SLOWER: Target = Target::RatioAtMost(1.1);

const REQUESTS: [(&str, Kind); 7] = [
    ("a visitor gets its sandbox", Kind::Get),
    ("a visitor lists sandboxes", Kind::List),
    ("an unknown key is refused", Kind::Refuse),
    ("create a sandbox", Kind::Create),
    ("make a key", Kind::MakeKey),
    ("revoke a key", Kind::RevokeKey),
    ("a page of keys", Kind::ListKeys),
];

#[derive(Clone, Copy)]
enum Kind {
    Get,
    List,
    Refuse,
    Create,
    MakeKey,
    RevokeKey,
    ListKeys,
}

pub async fn one_for_each_visitor(_: &Servers) -> Result<Measurement> {
    let (count, rounds) = scaled((100_000, 2000), (2000, 10));
    let (busy, quiet) = (KeyedCluster::start(rounds).await?, KeyedCluster::start(rounds).await?);
    // The baseline makes as many keys and revokes them, so that the two have logs of one length, and
    // differ only in the keys that they hold.
    let parent = quiet.api.create_child_key(&CreateChildKey::default()).await?;
    quiet.make_keys(&Client::new(quiet.fleet.url(), &parent.secret)?, count).await?;
    let revocation = timed(async { Ok(quiet.api.revoke_child_key(&parent.key.id).await?) }).await?;
    quiet.make_keys(&quiet.api, PAGE as usize).await?;

    let (before, start) = (busy.private_bytes()?, Instant::now());
    busy.make_keys(&busy.api, count).await?;
    let (rate, after) = (count as f64 / start.elapsed().as_secs_f64(), busy.private_bytes()?);
    let [scheduler, gateway] = [0, 1].map(|it| (after[it] - before[it]) / count as f64);

    let mut figures = Vec::new();
    for (name, kind) in REQUESTS {
        let (ours, baseline) = (async || busy.time(kind).await, async || quiet.time(kind).await);
        let times = Times::interleave(rounds, ours, baseline).await?;
        figures.extend([times.figure(name, 50).target(NO_SLOWER), times.figure(name, 99)]);
    }
    figures.extend([
        Figure::new("keys made", "/s", rate),
        Figure::new("scheduler memory a key", "bytes", scheduler),
        Figure::new("gateway memory a key", "bytes", gateway),
        Figure::new("revoking the parent of them all", "ms", millis(revocation)),
    ]);
    Ok(Measurement {
        method: format!(
            "One scheduler, one gateway and {WORKERS} simulated workers. The tenant has {count} \
             short-lived keys for one sandbox, made through the HTTP API, {KEYS_AT_ONCE} at a time. \
             Baseline: another such cluster, which made and revoked as many, and holds {PAGE}. \
             Requests go one at a time, to each cluster in turn. {rounds} samples each."
        ),
        figures,
    })
}

/// A cluster with one sandbox that visitors use.
struct KeyedCluster {
    api: Client,
    visitor: Client,
    stranger: Client,
    sandbox: String,
    _simulated: SimulatedWorkers,
    fleet: Arc<Fleet>,
}

impl KeyedCluster {
    async fn start(room: usize) -> Result<Self> {
        let fleet = start_without_workers().await?;
        let (api, _simulated) = (fleet.api(), start_workers(&fleet, WORKERS, room).await?);
        let sandbox = api.create_sandbox(&CreateSandbox::default()).await?.id;
        let visitor = Client::new(fleet.url(), make_key(&api, &sandbox).await?.secret)?;
        let stranger = Client::new(fleet.url(), ApiKey::random().expose())?;
        Ok(Self { api, visitor, stranger, sandbox, _simulated, fleet })
    }

    async fn make_keys(&self, parent: &Client, count: usize) -> Result<()> {
        let calls = stream::iter(0..count).map(|_| make_key(parent, &self.sandbox));
        let made = calls.buffer_unordered(KEYS_AT_ONCE).try_for_each(async |_| Ok(()));
        made.await.with_context(|| self.fleet.log_tail())
    }

    /// The scheduler's and the gateway's.
    fn private_bytes(&self) -> Result<[f64; 2]> {
        let of = |role| -> Result<f64> {
            let node = self.fleet.all(role).next().context("a fleet has every role")?;
            Ok(node.process()?.private_bytes()? as f64)
        };
        Ok([of(Role::Scheduler)?, of(Role::Gateway)?])
    }

    async fn time(&self, kind: Kind) -> Result<Duration> {
        let Self { api, visitor, stranger, sandbox, .. } = self;
        let doomed = match kind {
            Kind::RevokeKey => make_key(api, sandbox).await?.key.id,
            _ => String::new(),
        };
        timed(async {
            match kind {
                Kind::Get => _ = visitor.sandbox(sandbox).await?,
                Kind::List => {
                    ensure!(visitor.sandboxes(&SandboxFilter::default()).await?.len() == 1)
                }
                Kind::Refuse => {
                    ensure!(
                        stranger.sandbox(sandbox).await.is_err_and(|it| it.status() == Some(401))
                    );
                }
                Kind::Create => _ = api.create_sandbox(&CreateSandbox::default()).await?,
                Kind::MakeKey => _ = make_key(api, sandbox).await?,
                Kind::RevokeKey => api.revoke_child_key(&doomed).await?,
                Kind::ListKeys => {
                    let page = api.child_key_page(Paging { limit: Some(PAGE), cursor: None });
                    ensure!(page.await?.items.len() == PAGE as usize);
                }
            }
            Ok(())
        })
        .await
    }
}

async fn make_key(parent: &Client, sandbox: &str) -> Result<NewKey> {
    let request = CreateChildKey::default().scopes([KeyScope::Use]).sandbox(sandbox).ttl_s(3600);
    Ok(parent.create_child_key(&request).await?)
}
