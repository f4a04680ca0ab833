//! Whether a scheduler's latency or memory per sandbox grows with the number of sandboxes.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_mesh::{Role, Schedulers};
use coppice_proto::{
    Call,
    cluster::{
        CreateRequest, ListSandboxesRequest, SandboxRequest, SuspendRequest,
        scheduler_client::SchedulerClient,
    },
};
use coppice_simulated_workers::SimulatedWorkers;
use coppice_tests::fleet::Fleet;
use futures::{StreamExt, TryStreamExt, stream};
use rand::seq::IndexedRandom;
use tonic::Request;

use super::{start_without_workers, start_workers};
use crate::{
    figure::{Figure, Measurement, Target},
    sampling::{Times, scaled, timed},
    servers::Servers,
};

const WORKERS: usize = 100;
const CREATES_AT_ONCE: usize = 512;
const PAGE: u32 = 100;
/// The fewest places in the list that a page is read from.
const CURSORS: usize = 50;
const NO_SLOWER: Target = Target::RatioAtMost(1.5);
const RUNNING_BYTES: Target = Target::Under(2048.0);
const SUSPENDED_BYTES: Target = Target::Under(1500.0);

pub async fn ten_times_as_many(_: &Servers) -> Result<Measurement> {
    let (many, rounds) = (scaled(1_000_000, 3000), scaled(1000, 10));
    let (settling, suspended) = scaled((10_000, 30_000), (100, 300));
    let suspended_bytes = bytes_each_suspended(settling, suspended).await?;
    let (large, small) = (Record::of(many).await?, Record::of(many / 10).await?);
    let memory = Figure::new("scheduler memory a sandbox", "bytes", large.bytes_each()?);
    let memory = memory.with_baseline(small.bytes_each()?).target(RUNNING_BYTES);

    let mut figures = Vec::new();
    for call in [Kind::Create, Kind::Get, Kind::List] {
        let (ours, baseline) = (async || large.time(call).await, async || small.time(call).await);
        let times = Times::interleave(rounds, ours, baseline).await?;
        figures.push(times.figure(call.name(), 50).target(NO_SLOWER));
        figures.push(times.figure(call.name(), 99));
    }
    figures.push(memory);
    figures.push(
        Figure::new("and for a suspended one", "bytes", suspended_bytes).target(SUSPENDED_BYTES),
    );
    Ok(Measurement {
        method: format!(
            "One scheduler with {many} running sandboxes, each made by a create of its own onto \
             {WORKERS} simulated workers. Baseline: another with a tenth as many. Calls go one at \
             a time to their gRPC, for a random sandbox or a page of {PAGE} from anywhere in the \
             list. Memory is all that the process has resident and does not map from a file, once \
             it is full. For suspended sandboxes it is a third scheduler's growth over \
             {suspended} of them, after its first {settling}. {rounds} samples each."
        ),
        figures,
    })
}

/// The scheduler's memory for each suspended sandbox. Each suspend needs an upload, so a million
/// would take too long.
async fn bytes_each_suspended(settling: usize, count: usize) -> Result<f64> {
    let record = Record::empty(settling + count).await?;
    record.repeat(settling, create_suspended).await?;
    let before = record.bytes()?;
    record.repeat(count, create_suspended).await?;
    Ok((record.bytes()? - before) / count as f64)
}

#[derive(Clone, Copy)]
enum Kind {
    Create,
    Get,
    List,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Get => "get",
            Self::List => "a page of a list",
        }
    }
}

type Client = SchedulerClient<Schedulers>;

struct Record {
    client: Client,
    ids: Vec<String>,
    cursors: Vec<String>,
    _simulated: SimulatedWorkers,
    fleet: Arc<Fleet>,
}

impl Record {
    async fn empty(room: usize) -> Result<Self> {
        let fleet = start_without_workers().await?;
        // It would only add its own time to both sides, and its copy of the routes to the machine.
        fleet.all(Role::Gateway).next().context("a fleet has a gateway")?.stop().await?;
        let client = SchedulerClient::new(fleet.schedulers_for(Role::Gateway, "bench")?);
        let _simulated = start_workers(&fleet, WORKERS, room).await?;
        Ok(Self { client, ids: Vec::new(), cursors: Vec::new(), _simulated, fleet })
    }

    async fn of(count: usize) -> Result<Self> {
        let mut record = Self::empty(count).await?;
        record.ids = record.repeat(count, create).await?;
        record.walk_the_list().await?;
        Ok(record)
    }

    async fn repeat<F>(&self, count: usize, make: fn(Client) -> F) -> Result<Vec<String>>
    where
        F: Future<Output = Result<String>> + Send + 'static,
    {
        let calls = stream::iter(0..count).map(|_| tokio::spawn(make(self.client.clone())));
        let ids = calls.buffer_unordered(CREATES_AT_ONCE).map(|made| made?).try_collect();
        ids.await.with_context(|| self.fleet.log_tail())
    }

    /// Checks that every sandbox is on record, and keeps cursors from all along the way.
    async fn walk_the_list(&mut self) -> Result<()> {
        let (count, mut listed) = (self.ids.len(), 0);
        let limit = (count / CURSORS).min(1000).try_into()?;
        let mut list = ListSandboxesRequest { limit, ..Default::default() };
        loop {
            let page = self.client.list_sandboxes(request(list.clone())).await?.into_inner();
            listed += page.items.len();
            let Some(cursor) = page.next_cursor else { break };
            if listed + PAGE as usize <= count {
                self.cursors.push(cursor.clone());
            }
            list.cursor = Some(cursor);
        }
        ensure!(listed == count, "{count} sandboxes were made, and {listed} are listed");
        Ok(())
    }

    fn bytes(&self) -> Result<f64> {
        Ok(self.fleet.nodes()[0].process()?.private_bytes()? as f64)
    }

    fn bytes_each(&self) -> Result<f64> {
        Ok(self.bytes()? / self.ids.len() as f64)
    }

    async fn time(&self, kind: Kind) -> Result<Duration> {
        let any = |among: &[String]| among.choose(&mut rand::rng()).cloned();
        let (mut client, sandbox) = (self.client.clone(), any(&self.ids).unwrap_or_default());
        let list =
            ListSandboxesRequest { limit: PAGE, cursor: any(&self.cursors), ..Default::default() };
        timed(async {
            match kind {
                Kind::Create => _ = create(client).await?,
                Kind::Get => _ = client.get_sandbox(request(SandboxRequest { sandbox })).await?,
                Kind::List => {
                    let listed = client.list_sandboxes(request(list)).await?.get_ref().items.len();
                    ensure!(listed == PAGE as usize, "a page had {listed} sandboxes");
                }
            }
            Ok(())
        })
        .await
    }
}

async fn create(mut client: Client) -> Result<String> {
    let route = client.create_sandbox(request(CreateRequest::default())).await?.into_inner();
    Ok(route.sandbox.context("a route has a sandbox")?.id)
}

async fn create_suspended(mut client: Client) -> Result<String> {
    let sandbox = create(client.clone()).await?;
    client
        .suspend(request(SuspendRequest { sandbox: sandbox.clone(), ..Default::default() }))
        .await?;
    Ok(sandbox)
}

fn request<T>(message: T) -> Request<T> {
    Call { tenant: "default".into(), ..Call::default() }.request(message)
}
