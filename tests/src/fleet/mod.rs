//! A whole fleet on this machine, set up as its manual says: config files, join tokens and all.

mod balancer;
mod collector;
mod node;
mod prometheus;
mod spec;
mod switch;

use std::{
    fs::{self, File},
    io::Write,
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result};
use coppice_client::{
    Client,
    api::{CreateSandbox, SandboxFilter},
};
use coppice_mesh::{Authority, Dialer, Role, Schedulers};
use coppice_proto::cluster::{
    Empty, MemberList, admin_client::AdminClient, members_client::MembersClient,
    worker_status::Condition,
};
use tempfile::TempDir;
use tokio::runtime::Handle;

use self::switch::Switch;
pub use self::{
    collector::{Collector, Span},
    node::Node,
    prometheus::Prometheus,
    spec::FleetSpec,
};
use crate::{
    Guest, HostResources, S3Server, Server, eventually,
    guest::{self, Cluster},
    server, until,
};

/// The address that [`Fleet::listen_outside`] listens on.
pub const OUTSIDE: Ipv4Addr = Switch::ADDRESS;

/// End it with [`Self::close`], which reports leaks. Dropping it removes whatever is left by force.
pub struct Fleet {
    spec: FleetSpec,
    url: String,
    /// An admin key of the tenant `default`, and a client that uses it.
    key: OnceLock<(String, Client)>,
    authority: Authority,
    dir: PathBuf,
    // These drop in this order.
    balancer: Option<Server>,
    nodes: Vec<Node>,
    _s3: Option<S3Server>,
    switch: Option<Switch>,
    _scratch: Option<TempDir>,
}

impl Fleet {
    /// Returns once every node is in service.
    pub async fn start(spec: FleetSpec) -> Result<Arc<Self>> {
        let fleet = Self::configure(spec)?;
        fleet.founders().iter().try_for_each(Node::launch)?;
        let key =
            fleet.nodes[0].run_subcommand(&["admin-key"]).with_context(|| fleet.log_tail())?;
        let client = Client::new(&fleet.url, &key)?;
        fleet.key.get_or_init(|| (key, client));
        for node in fleet.nodes.iter().filter(|node| node.role != Role::Scheduler) {
            fleet.give_token(node)?;
        }
        fleet.ensure_running().await.with_context(|| fleet.log_tail())?;
        Ok(Arc::new(fleet))
    }

    fn configure(spec: FleetSpec) -> Result<Self> {
        let scratch = spec.dir.is_none().then(|| TempDir::with_prefix("coppice-")).transpose()?;
        let dir = spec.dir.as_deref().or(scratch.as_ref().map(TempDir::path));
        let dir = dir.context("a fleet has a folder")?.canonicalize()?;
        let cluster_key: [u8; 32] = rand::random();
        write_private(&dir.join("cluster.key"), &hex::encode(cluster_key))?;

        let switch = spec.namespaced.then(Switch::new).transpose()?;
        let s3 = switch.as_ref().map(start_s3).transpose()?;
        let (store, variables) = match &s3 {
            Some(s3) => {
                let direct = ("NO_PROXY", Switch::ADDRESS.to_string());
                let variables = s3.variables(s3.address()).into_iter().chain([direct]);
                (format!("s3://{}/fleet", s3.bucket()), variables.collect())
            }
            None => (format!("file://{}/store", dir.display()), Vec::new()),
        };
        let [high, low] = rand::random::<[u8; 2]>().map(|byte| byte.max(1));
        let host = |number| match switch {
            Some(_) => Switch::address(number),
            None => Ipv4Addr::new(127, high, low, number),
        };
        let mut nodes = Vec::new();
        for node_address in spec.node_addresses(host) {
            let namespace =
                switch.as_ref().map(|switch| switch.attach(&node_address.1, node_address.2.ip()));
            let (namespace, binary) = (namespace.transpose()?, spec.binary.clone());
            nodes.push(Node::new(&dir, node_address, namespace, binary, variables.clone()));
        }

        let mut gateways = nodes.iter().filter(|node| node.role == Role::Gateway);
        let (front, balancer) = match &switch {
            Some(Switch { namespace }) => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
                let gateways = gateways.map(|node| (node.name.clone(), node.address));
                let front = listener.local_addr()?;
                (front, Some(balancer::start(&dir, namespace, listener, gateways)?))
            }
            None => (gateways.next().context("a fleet needs a gateway")?.address, None),
        };
        for node in &nodes {
            let founders = &nodes[..spec.schedulers.into()];
            fs::write(node.file("toml"), spec.config(node, founders, &store, front.port()))?;
        }
        Ok(Self {
            spec,
            url: format!("http://{front}"),
            key: OnceLock::new(),
            authority: Authority::new(&cluster_key, Authority::LIFE)?,
            dir,
            balancer,
            nodes,
            _s3: s3,
            switch,
            _scratch: scratch,
        })
    }

    /// Reconnects the network, starts every member, worker and gateway that is down, and waits
    /// until all are in service. A spare that was made a member must be running.
    pub async fn ensure_running(&self) -> Result<()> {
        for node in &self.nodes {
            self.switch.iter().try_for_each(|switch| switch.connect(&node.name, true))?;
            node.process().iter().for_each(|it| it.signal(nix::sys::signal::Signal::SIGCONT));
        }
        let kept = self.founders().iter().filter(|node| node.file("toml").exists());
        let others = self.nodes.iter().filter(|node| node.role != Role::Scheduler);
        kept.clone().chain(others.clone()).try_for_each(Node::launch)?;
        for node in kept.chain(others.clone()) {
            node.ensure_running().await?;
        }
        until("the fleet to be whole", async || {
            others.clone().try_for_each(|node| node.check())?;
            Ok(self.is_healthy().await.unwrap_or(false))
        })
        .await
    }

    async fn is_healthy(&self) -> Result<bool> {
        for gateway in self.all(Role::Gateway) {
            let client = Client::new(format!("http://{}", gateway.address), self.key())?;
            on(gateway, async || Ok(client.ready().await?))?;
        }
        self.api().ready().await?;
        let members = self.members()?.items;
        let status = self
            .call_leader(async |leader| Ok(AdminClient::new(leader).get_fleet(Empty {}).await?))?;
        let is_connected = |node: &Node| {
            let worker = status.get_ref().workers.iter().find(|worker| worker.name == node.name);
            worker.is_some_and(|it| {
                !matches!(it.condition(), Condition::Unreachable | Condition::Lost)
            })
        };
        Ok(members.iter().all(|member| member.reachable)
            && self.all(Role::Worker).all(is_connected))
    }

    /// Deletes every sandbox, stops every node, and fails if anything is left on the host.
    pub async fn close(&self) -> Result<()> {
        let orderly = async {
            self.ensure_running().await?;
            self.delete_all().await?;
            for node in self.nodes.iter().rev().filter(|node| node.process().is_ok()) {
                node.resources.record_seen();
                node.stop().await?;
                node.resources.check_for_leaks().await?;
            }
            anyhow::Ok(())
        };
        orderly.await.with_context(|| self.log_tail())
    }

    pub fn api(&self) -> Client {
        self.key.get().expect("`start` makes the key").1.clone()
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn key(&self) -> &str {
        &self.key.get().expect("`start` makes the key").0
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The `coppice` binary, pointed at this cluster.
    pub fn cli(&self, args: &[&str]) -> tokio::process::Command {
        server::cli(&self.url, self.key(), args)
    }

    pub async fn create(self: &Arc<Self>, request: &CreateSandbox) -> Result<Guest> {
        let sandbox = self.api().create_sandbox(request).await.context("creating a sandbox")?;
        Ok(self.guest(&sandbox.id))
    }

    pub fn guest(self: &Arc<Self>, id: &str) -> Guest {
        Guest::new(self.clone(), id)
    }

    /// Deletes the sandboxes of the admin's tenant, and waits until no worker has a trace of them.
    pub async fn delete_all(&self) -> Result<()> {
        guest::delete_all(self, &SandboxFilter::default()).await
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn all(&self, role: Role) -> impl Iterator<Item = &Node> + Clone {
        self.nodes.iter().filter(move |node| node.role == role)
    }

    pub fn node(&self, name: &str) -> Result<&Node> {
        self.nodes.iter().find(|node| node.name == name).with_context(|| format!("no {name}"))
    }

    /// Waits until there is one.
    pub async fn leader(&self) -> Result<&Node> {
        self.node(&eventually("a leader", async || Ok(self.members().ok())).await?.leader)
    }

    pub fn members(&self) -> Result<MemberList> {
        self.call_leader(async |leader| {
            Ok(MembersClient::new(leader).list_members(Empty {}).await?.into_inner())
        })
    }

    /// Disconnects a node from the network, or reconnects it.
    pub fn connect(&self, node: &Node, connected: bool) -> Result<()> {
        self.switch
            .as_ref()
            .context("on loopback there are no cables")?
            .connect(&node.name, connected)
    }

    /// Listens beside the store, at an address that is no node's.
    pub fn listen_outside(&self) -> Result<TcpListener> {
        let switch = self.switch.as_ref().context("on loopback there is no outside")?;
        switch.namespace.enter(|| Ok(TcpListener::bind((OUTSIDE, 0))?))
    }

    /// Writes a new join token for a worker or a gateway.
    pub fn give_token(&self, node: &Node) -> Result<()> {
        let scheduler = self.all(Role::Scheduler).find(|it| it.file("toml").exists());
        let words = ["token", node.role.name(), &node.name];
        write_private(
            &node.file("token"),
            &scheduler.context("no scheduler")?.run_subcommand(&words)?,
        )
    }

    /// The cluster's CA, which can issue a certificate for any node.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    pub fn scheduler_endpoints(&self) -> Vec<String> {
        self.all(Role::Scheduler).map(|node| node.address.to_string()).collect()
    }

    /// A connection to the leader, as a node of this role and name.
    pub fn schedulers_for(&self, role: Role, name: &str) -> Result<Schedulers> {
        let dialer = Dialer::secure(&self.authority.identity(role, name)?);
        Ok(Schedulers::new(&dialer, &self.scheduler_endpoints())?)
    }

    pub fn log_tail(&self) -> String {
        let servers = self.nodes.iter().map(|node| &**node).chain(&self.balancer);
        servers.map(Server::log_tail).collect()
    }

    fn founders(&self) -> &[Node] {
        &self.nodes[..self.spec.schedulers.into()]
    }

    /// Calls the leader as a gateway would.
    fn call_leader<T: Send>(
        &self,
        call: impl AsyncFnOnce(Schedulers) -> Result<T> + Send,
    ) -> Result<T> {
        let gateway = self.all(Role::Gateway).next().context("a fleet needs a gateway")?;
        on(gateway, async || call(self.schedulers_for(Role::Gateway, "tests")?).await)
    }
}

impl Cluster for Fleet {
    fn api(&self) -> Client {
        self.api()
    }

    fn worker_resources(&self) -> Vec<&HostResources> {
        self.all(Role::Worker).map(|worker| &worker.resources).collect()
    }
}

/// Does `work` on a node's machine. It has a runtime of its own, so that its tasks stay there too.
pub fn on<T: Send>(node: &Node, work: impl AsyncFnOnce() -> Result<T> + Send) -> Result<T> {
    let run =
        || tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work());
    let outcome = std::thread::scope(|scope| scope.spawn(|| node.enter(run)).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn start_s3(switch: &Switch) -> Result<S3Server> {
    let runtime = Handle::current();
    switch.namespace.enter(|| runtime.block_on(S3Server::start_at(Switch::ADDRESS)))
}

pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    Ok(writeln!(file, "{text}")?)
}
