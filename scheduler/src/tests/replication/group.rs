//! Schedulers in one process, with links between them that a test can cut.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::Arc,
    time::Duration,
};

use coppice_mesh::{Authority, Callee, Dialer, Link, Listener, Role, Schedulers, unsent};
use coppice_proto::{
    ApiKey, Error,
    cluster::{
        AddMemberRequest, Empty, MemberList, MemberRequest, members_client::MembersClient,
        scheduler_client::SchedulerClient,
    },
};
use futures::{StreamExt, future::ready};
use http_body_util::{BodyStream, StreamBody};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tower::{ServiceExt, service_fn};

use crate::{
    Config, Scheduler, StartError,
    raft::Member,
    tests::{TENANT, access::secret, config, request, until},
};

pub const FOUNDERS: [&str; 3] = ["a", "b", "c"];

pub fn endpoint(name: &str) -> String {
    format!("{name}.test:1")
}

#[derive(Default)]
struct Partitions {
    /// Where each endpoint really is. A scheduler has another port after each start.
    addresses: BTreeMap<String, String>,
    /// Endpoints of schedulers that neither hear the others nor are heard by them.
    cut: BTreeSet<String>,
    /// Endpoints of those that have asked for a vote since they were cut off.
    campaigners: BTreeSet<String>,
}

pub struct Group {
    pub template: Config,
    authority: Authority,
    partitions: Arc<Mutex<Partitions>>,
    running: BTreeMap<String, Scheduler>,
    dir: TempDir,
}

impl Group {
    /// With nobody running.
    pub fn plan() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let founders = FOUNDERS.map(|name| (name.to_owned(), endpoint(name))).into();
        let template = Config { founders, entries_between_dumps: 20, ..config(dir.path()) };
        let authority = Authority::new(template.cluster_key.secret(), Authority::LIFE).unwrap();
        Self { template, authority, partitions: Arc::default(), running: BTreeMap::new(), dir }
    }

    pub async fn found() -> Self {
        let mut group = Self::plan();
        for name in FOUNDERS {
            group.start(name).await;
        }
        group.add_tenant().await;
        group
    }

    pub async fn add_tenant(&self) {
        let key = ApiKey::new("secret");
        until("tenant", async || {
            self.running[&self.leader().await].add_api_key(TENANT, &key, true).await.ok()
        })
        .await;
    }

    pub fn config(&self, name: &str) -> Config {
        Config {
            name: name.into(),
            data_dir: self.dir.path().join(name),
            dialer: self.dialer(Role::Scheduler, name),
            ..self.template.clone()
        }
    }

    pub async fn start(&mut self, name: &str) {
        self.start_with(self.config(name)).await.unwrap();
    }

    pub async fn start_with(&mut self, config: Config) -> Result<(), StartError> {
        let name = config.name.clone();
        let scheduler = Scheduler::start(config).await?;
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let identity = self.authority.identity(Role::Scheduler, &name).unwrap();
        let (serving, listener) = (scheduler.clone(), Listener::secure(socket, &identity));
        tokio::spawn(async move { serving.serve(listener, CancellationToken::new()).await });
        self.partitions.lock().addresses.insert(endpoint(&name), address);
        self.running.insert(name, scheduler);
        Ok(())
    }

    pub async fn stop(&mut self, name: &str) {
        self.running.remove(name).unwrap().shutdown().await;
        self.partitions.lock().addresses.remove(&endpoint(name));
    }

    /// Stops a scheduler without a handover.
    pub async fn kill(&mut self, name: &str) {
        self.connect(name, false);
        self.stop(name).await;
        self.connect(name, true);
    }

    pub fn wipe(&self, name: &str) {
        // Set aside, since its last files may still be closing.
        let grave = tempfile::tempdir_in(&self.dir).unwrap().keep();
        fs::rename(self.dir.path().join(name), grave.join(name)).unwrap();
    }

    pub fn connect(&self, name: &str, connected: bool) {
        let cut = &mut self.partitions.lock().cut;
        _ = if connected { cut.remove(&endpoint(name)) } else { cut.insert(endpoint(name)) };
    }

    pub fn dialer(&self, role: Role, name: &str) -> Dialer {
        let real = Dialer::secure(&self.authority.identity(role, name).unwrap());
        let (partitions, from) = (self.partitions.clone(), endpoint(name));
        Dialer::new(move |to, callee| {
            coppice_mesh::check_address(to)?;
            let name = if let Callee::Scheduler(name) = callee { Some(name.into()) } else { None };
            let ends = (role == Role::Scheduler).then(|| [from.clone(), to.to_owned()]);
            let (partitions, dialer, to) = (partitions.clone(), real.clone(), to.to_owned());
            let test_link =
                Arc::new(TestLink { partitions, dialer, to, name, ends, link: Mutex::default() });
            Ok(Link::new(service_fn(move |request| test_link.clone().forward(request))))
        })
    }

    /// A gateway's way to one scheduler, whether or not it leads.
    pub fn link(&self, name: &str) -> Link {
        self.dialer(Role::Gateway, "gateway").link(&endpoint(name), Callee::AnyScheduler).unwrap()
    }

    fn schedulers(&self) -> Schedulers {
        let connected = self.running.keys().map(|name| endpoint(name));
        let cut = self.partitions.lock().cut.clone();
        let endpoints = Vec::from_iter(connected.filter(|it| !cut.contains(it)));
        Schedulers::new(&self.dialer(Role::Gateway, "gateway"), &endpoints).unwrap()
    }

    pub fn scheduler(&self, name: &str) -> &Scheduler {
        &self.running[name]
    }

    pub fn member(&self, name: &str) -> &Member {
        &self.running[name].0.member
    }

    pub async fn members(&self) -> MemberList {
        let mut client = MembersClient::new(self.schedulers());
        until("leader", async || client.list_members(Empty {}).await.ok()).await.into_inner()
    }

    pub async fn leader(&self) -> String {
        self.members().await.leader
    }

    pub async fn followers(&self) -> Vec<String> {
        let MemberList { items, leader, .. } = self.members().await;
        items.into_iter().map(|member| member.name).filter(|name| *name != leader).collect()
    }

    pub async fn add(&self, name: &str, endpoint: String) -> Result<MemberList, Error> {
        let request = AddMemberRequest { name: name.into(), endpoint };
        Ok(MembersClient::new(self.schedulers()).add_member(request).await?.into_inner())
    }

    pub async fn remove(&self, name: &str) -> Result<MemberList, Error> {
        let request = MemberRequest { name: name.into() };
        Ok(MembersClient::new(self.schedulers()).remove_member(request).await?.into_inner())
    }

    /// Sets a secret of this name, and tries again while that is in doubt.
    pub async fn write(&self, name: &str, value: &str) {
        let mut client = SchedulerClient::new(self.schedulers());
        until("write", async || client.set_secret(request(secret(name, value), None)).await.ok())
            .await;
    }

    pub async fn read(&self) -> Vec<String> {
        let mut client = SchedulerClient::new(self.schedulers());
        let list = until("read", async || client.list_secrets(request(Empty {}, None)).await.ok());
        list.await.into_inner().items.into_iter().map(|secret| secret.name).collect()
    }

    /// Waits until these have the leader's very ledger.
    pub async fn converge(&self, names: &[&str]) {
        let leader = self.leader().await;
        let dump = |name: &str| self.member(name).read_local(crate::ledger::Ledger::dump);
        until("agreement", async || names.iter().all(|it| dump(it) == dump(&leader)).then_some(()))
            .await;
    }

    /// Waits until a scheduler that is cut off has tried to be elected.
    pub async fn campaign_of(&self, name: &str) {
        until("campaign", async || self.partitions.lock().campaigners.take(&endpoint(name))).await;
    }

    /// Makes an election by timeout take longer than any test waits.
    pub fn never_time_out(&mut self) {
        self.template.election_timeout = Duration::from_secs(600);
    }
}

struct TestLink {
    partitions: Arc<Mutex<Partitions>>,
    dialer: Dialer,
    to: String,
    name: Option<String>,
    /// Gateways have none, and are never cut off.
    ends: Option<[String; 2]>,
    link: Mutex<Option<(String, Link)>>,
}

impl TestLink {
    fn is_connected(&self) -> bool {
        self.ends.iter().flatten().all(|end| !self.partitions.lock().cut.contains(end))
    }

    fn link(&self) -> Option<Link> {
        let address = self.partitions.lock().addresses.get(&self.to)?.clone();
        let mut link = self.link.lock();
        link.take_if(|(known, _)| *known != address);
        let callee = self.name.as_deref().map_or(Callee::AnyScheduler, Callee::Scheduler);
        let dial = || (address.clone(), self.dialer.link(&address, callee).unwrap());
        Some(link.get_or_insert_with(dial).1.clone())
    }

    async fn forward(
        self: Arc<Self>,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>, tonic::Status> {
        if request.uri().path().ends_with("Vote") && !self.is_connected() {
            self.partitions.lock().campaigners.extend(self.ends.clone().map(|[from, _]| from));
        }
        let link = self.link().filter(|_| self.is_connected()).ok_or_else(|| unsent("no cable"))?;
        let while_whole =
            |body| BodyStream::new(body).take_while(move |_| ready(self.is_connected()));
        link.oneshot(request.map(|body| Body::new(StreamBody::new(while_whole(body))))).await
    }
}
