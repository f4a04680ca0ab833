//! The three `coppice dev`s that tests run on, and the cleaning up after each test.

use std::{
    any::Any,
    ops::Deref,
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_client::api::{
    CreateSandbox, SandboxFilter, SandboxState, Snapshot, SnapshotFilter, SnapshotKind,
    UpdateSandbox,
};
use coppice_tests::{
    Dev, DevOptions, Guest, Namespace, Proxy, ProxyMode, S3Server, internet::Internet, within,
};
use futures::FutureExt;
use tokio::{
    runtime::Handle,
    sync::{Mutex, RwLock, watch},
};

use crate::{
    case::{Body, Case, Lane, Test},
    fleet_env::FleetEnv,
};

/// Each new size costs a boot, so nearly every test takes this one.
pub const MEMORY_MIB: u32 = 256;
/// The prefix of the breakable cluster in its bucket.
pub const PREFIX: &str = "tests";

const OWNER_LABEL: &str = "test";
pub const TEST_S: u32 = 420;
/// Long enough to build the base template from packages.
pub const FIRST_CREATE_S: u32 = 1200;

/// The environment that a test is given. It derefs to its `coppice dev`.
pub struct TestEnv {
    cluster: Cluster,
    /// Labels the test's sandboxes, which are deleted when it ends.
    owner: String,
}

impl TestEnv {
    /// A request for a small sandbox that belongs to this test.
    pub fn small(&self) -> CreateSandbox {
        self.request().memory_mib(MEMORY_MIB)
    }

    pub async fn sandbox(&self) -> Result<Guest> {
        self.create(&self.small()).await
    }

    /// A request for a sandbox of this test from a snapshot, which sets its size.
    pub fn copy_of(&self, snapshot: &str) -> CreateSandbox {
        self.request().snapshot(snapshot)
    }

    /// It takes no checkpoints, since tests count snapshots and the bytes that each one holds.
    fn request(&self) -> CreateSandbox {
        CreateSandbox::default().checkpoint_s(None).label(OWNER_LABEL, &self.owner)
    }

    pub async fn restore(&self, snapshot: &Snapshot) -> Result<Guest> {
        self.create(&self.copy_of(&snapshot.id)).await.context("restoring a snapshot")
    }

    /// Selects this test's sandboxes.
    pub fn mine(&self) -> SandboxFilter {
        SandboxFilter::default().label(OWNER_LABEL, &self.owner)
    }

    /// The value of the label `test` on this test's sandboxes.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    pub fn s3(&self) -> &S3Server {
        self.cluster.s3.as_deref().expect("only a breakable test has an S3 server")
    }

    pub fn internet(&self) -> &Internet {
        self.cluster.internet.as_deref().expect("only an isolated test has an internet")
    }

    /// The proxy between Coppice and the store.
    pub fn proxy(&self) -> &Proxy {
        self.s3().proxy()
    }

    async fn clean_up(&self, lane: Lane) -> Result<()> {
        if lane == Lane::Breakable {
            self.proxy().set(ProxyMode::Forward);
            self.ensure_running().await?;
        }
        if lane == Lane::Isolated {
            self.ensure_running().await?;
            for secret in self.api().secrets().await? {
                self.api().delete_secret(&secret.name).await?;
            }
            for webhook in self.api().webhooks().await? {
                self.api().delete_webhook(&webhook.id).await?;
            }
        }
        if lane == Lane::Shared {
            return self.purge(self.mine()).await;
        }
        self.purge(SandboxFilter::default()).await?;
        self.delete_snapshots().await
    }

    /// Deletes sandboxes, and drops what `history_s` would leave in the store for later tests.
    async fn purge(&self, filter: SandboxFilter) -> Result<()> {
        let (api, no_history) = (self.api(), UpdateSandbox::default().history_s(None));
        self.delete_all(&filter).await?;
        let deleted = api.sandboxes(&filter.state(SandboxState::Deleted)).await?;
        for sandbox in deleted.iter().filter(|sandbox| sandbox.history_until.is_some()) {
            match api.update_sandbox(&sandbox.id, &no_history).await {
                // A history may expire meanwhile.
                Err(error) if error.status() != Some(404) => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    pub async fn delete_snapshots(&self) -> Result<()> {
        let all = self.api().snapshots(&SnapshotFilter::default()).await?;
        for snapshot in all.iter().filter(|snapshot| snapshot.kind == SnapshotKind::User) {
            self.api().delete_snapshot(&snapshot.id).await?;
        }
        Ok(())
    }
}

impl Deref for TestEnv {
    type Target = Arc<Dev>;

    fn deref(&self) -> &Arc<Dev> {
        &self.cluster.dev
    }
}

#[derive(Clone)]
struct Cluster {
    dev: Arc<Dev>,
    s3: Option<Arc<S3Server>>,
    internet: Option<Arc<Internet>>,
}

impl Cluster {
    async fn start(lane: Lane) -> Result<Self> {
        let (mut s3, mut internet) = (None, None);
        let options = match lane {
            Lane::Breakable => {
                let s3 = s3.insert(Arc::new(S3Server::start().await?));
                s3.dev_options(PREFIX).flag("--chunk-cache-mib", CACHE_MIB)
            }
            Lane::Isolated => {
                let internet = internet.insert(Arc::new(Internet::start().await?));
                internet.dev_options().env("AWS_SECRET_ACCESS_KEY", "for the pager alone").seeded()
            }
            _ => DevOptions::default().seeded(),
        };
        let dev = Dev::start(options.flag("--collect-grace-s", 1)).await?;
        // The first create prepares the template, which no test's deadline should have to cover.
        let request = CreateSandbox::default().memory_mib(MEMORY_MIB);
        let first = within(FIRST_CREATE_S, "the first sandbox", dev.create(&request)).await;
        first.flatten().with_context(|| dev.log_tail())?;
        dev.delete_all(&SandboxFilter::default()).await.with_context(|| dev.log_tail())?;
        Ok(Self { dev, s3, internet })
    }
}

/// The size of the breakable cluster's chunk cache.
pub const CACHE_MIB: u64 = 128;

/// A cluster that starts when a test first needs it, and is tried only once.
#[derive(Default)]
struct OnDemand {
    cluster: Mutex<Option<Result<Cluster, String>>>,
    turn: RwLock<()>,
}

impl OnDemand {
    async fn get(&self, lane: Lane) -> Result<Cluster> {
        let mut slot = self.cluster.lock().await;
        match &*slot {
            Some(Ok(cluster)) => Ok(cluster.clone()),
            Some(Err(cause)) => bail!("its cluster did not start: {cause}"),
            None => {
                let started = Cluster::start(lane).await;
                *slot = Some(started.as_ref().cloned().map_err(|it| it.root_cause().to_string()));
                started
            }
        }
    }

    async fn close(&self) -> Result<()> {
        match self.cluster.lock().await.take() {
            Some(Ok(cluster)) => {
                let log = std::fs::read(cluster.dev.log());
                cluster.dev.close().await?;
                // The restore that follows a failed overlay hides that failure from every test.
                let log = String::from_utf8_lossy(&log?).into_owned();
                let failed = log.lines().find(|line| line.contains("did not take an overlay"));
                failed.map_or(Ok(()), |line| Err(anyhow!("{line}")))
            }
            _ => Ok(()),
        }
    }
}

pub struct TestEnvs {
    shared: OnDemand,
    breakable: OnDemand,
    isolated: OnDemand,
    fleet: FleetEnv,
    namespace: OnceLock<Result<Namespace>>,
    interrupted: watch::Receiver<bool>,
}

impl TestEnvs {
    pub fn new(interrupted: watch::Receiver<bool>) -> Arc<Self> {
        let (shared, breakable, isolated, fleet, namespace) = Default::default();
        Arc::new(Self { shared, breakable, isolated, fleet, namespace, interrupted })
    }

    pub fn run(&self, runtime: &Handle, case: &Case) -> Result<()> {
        let run = || match case.body {
            Body::TestEnv(test) => runtime.block_on(self.run_here(case.lane, test)),
            Body::Fleet(test) => runtime.block_on(self.unless_interrupted(self.fleet.run(test))),
        };
        if case.lane != Lane::Isolated {
            return run();
        }
        self.namespace
            .get_or_init(Namespace::new)
            .as_ref()
            .map_err(|it| anyhow!("{it:#}"))?
            .enter(run)
    }

    async fn run_here(&self, lane: Lane, test: Test<TestEnv>) -> Result<()> {
        let home = match lane {
            Lane::Breakable => &self.breakable,
            Lane::Isolated => &self.isolated,
            _ => &self.shared,
        };
        let _turn = match lane {
            Lane::Shared => (Some(home.turn.read().await), None),
            _ => (None, Some(home.turn.write().await)),
        };
        let cluster = self.unless_interrupted(home.get(lane)).await?;
        cluster.internet.iter().for_each(|internet| internet.reset());
        let env = TestEnv { cluster, owner: format!("{:016x}", rand::random::<u64>()) };

        let outcome = self.unless_interrupted(catch_panic_and_hang(test(&env))).await;
        ensure!(!*self.interrupted.borrow(), "the run was interrupted");
        // Take the log's tail now, since cleaning up writes to the log too.
        let outcome = outcome.map_err(|error| anyhow!("{error:?}\n\n{}", env.log_tail()));
        let cleaned = within(TEST_S, "the test's sandboxes to go", env.clean_up(lane)).await;
        outcome.and(cleaned.flatten().with_context(|| format!("tidying up; {}", env.log_tail())))
    }

    /// Stops every cluster, and fails if any leaked.
    pub fn close(&self, runtime: &Handle) -> Result<()> {
        let namespace = self.namespace.get().and_then(|namespace| namespace.as_ref().ok());
        let isolated = namespace.map(|it| it.enter(|| runtime.block_on(self.isolated.close())));
        let others = runtime.block_on(self.close_others());
        others.and(isolated.unwrap_or(Ok(()))).context("the run did not end cleanly")
    }

    async fn close_others(&self) -> Result<()> {
        if let Some(Ok(Cluster { s3: Some(s3), .. })) = &*self.breakable.cluster.lock().await {
            s3.proxy().set(ProxyMode::Forward);
        }
        let (shared, breakable) = tokio::join!(self.shared.close(), self.breakable.close());
        shared.and(breakable).and(self.fleet.close().await)
    }

    async fn unless_interrupted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut interrupted = self.interrupted.clone();
        tokio::select! {
            biased;
            _ = interrupted.wait_for(|&is| is) => bail!("the run was interrupted"),
            done = work => done,
        }
    }
}

/// Turns a test's panic or hang into an error.
pub async fn catch_panic_and_hang(test: impl Future<Output = Result<()>>) -> Result<()> {
    within(TEST_S, "the test", AssertUnwindSafe(test).catch_unwind()).await?.map_err(panicked)?
}

fn panicked(payload: Box<dyn Any + Send>) -> anyhow::Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    anyhow!("{}", text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("it panicked"))
}
