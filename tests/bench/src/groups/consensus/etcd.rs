//! The baseline: etcd, through the two calls of its gRPC API that are needed.

use std::{
    net::{Ipv4Addr, TcpListener},
    process::Command,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use coppice_tests::{Server, eventually};
use futures::future::try_join_all;
use http::uri::PathAndQuery;
use prost::Message;
use tempfile::TempDir;
use tonic::{
    Request,
    client::Grpc,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

use super::{ELECTION_TIMEOUT_MS, ElectedLeader, Group, HEARTBEAT_MS, MEMBERS, VALUE_BYTES};

#[derive(Message)]
struct Put {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

#[derive(Message)]
struct Header {
    #[prost(uint64, tag = "2")]
    member: u64,
}

#[derive(Message)]
struct Status {
    #[prost(message, required, tag = "1")]
    header: Header,
    #[prost(uint64, tag = "4")]
    leader: u64,
    #[prost(uint64, tag = "5")]
    committed: u64,
    #[prost(uint64, tag = "6")]
    term: u64,
}

/// Dropping it ends the members and removes their data.
pub struct Etcd {
    members: Vec<Member>,
    dir: TempDir,
}

struct Member {
    name: String,
    client_url: String,
    peer_url: String,
    channel: Channel,
    server: Server,
}

impl Etcd {
    pub async fn start() -> Result<Self> {
        let dir = TempDir::with_prefix("coppice-etcd-")?;
        // No outgoing connection takes a port on this address, so these stay free.
        let [high, low] = rand::random::<[u8; 2]>().map(|byte| byte.max(1));
        let host = Ipv4Addr::new(127, high, low, 250);
        let (mut members, mut ports) = (Vec::new(), Vec::new());
        for number in 1..=MEMBERS {
            let mut url = || {
                let port = TcpListener::bind((host, 0))?;
                let url = format!("http://{}", port.local_addr()?);
                ports.push(port);
                anyhow::Ok(url)
            };
            let (name, client_url, peer_url) = (format!("etcd-{number}"), url()?, url()?);
            let channel = Endpoint::from_shared(client_url.clone())?.connect_lazy();
            let server = Server::new(&name, dir.path().join(&name).with_extension("log"));
            members.push(Member { name, client_url, peer_url, channel, server });
        }
        drop(ports);
        let etcd = Self { members, dir };
        (0..MEMBERS).try_for_each(|member| etcd.launch(member)).context("is etcd installed?")?;
        etcd.settle().await?;
        Ok(etcd)
    }
}

async fn call<In, Out>(channel: Channel, path: &'static str, message: In) -> Result<Out>
where
    In: Message + 'static,
    Out: Message + Default + 'static,
{
    let (mut grpc, path) = (Grpc::new(channel), PathAndQuery::from_static(path));
    grpc.ready().await?;
    Ok(grpc.unary(Request::new(message), path, ProstCodec::default()).await?.into_inner())
}

impl Group for Etcd {
    fn server(&self, member: usize) -> &Server {
        &self.members[member].server
    }

    fn launch(&self, member: usize) -> Result<()> {
        let Member { name, client_url, peer_url, server, .. } = &self.members[member];
        let all = self.members.iter().map(|it| format!("{}={}", it.name, it.peer_url));
        server.start(
            Command::new("etcd")
                .args(["--name", name, "--pre-vote", "--data-dir"])
                .arg(self.dir.path().join(name))
                .args(["--listen-client-urls", client_url, "--advertise-client-urls", client_url])
                .args(["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url])
                .args(["--initial-cluster", &Vec::from_iter(all).join(",")])
                .args(["--heartbeat-interval", &HEARTBEAT_MS.to_string()])
                .args(["--election-timeout", &ELECTION_TIMEOUT_MS.to_string()]),
        )
    }

    async fn settle(&self) -> Result<ElectedLeader> {
        let status = |member: &Member| {
            call::<(), Status>(member.channel.clone(), "/etcdserverpb.Maintenance/Status", ())
        };
        eventually("etcd to settle", async || {
            for Member { server, .. } in &self.members {
                server.check().with_context(|| server.log_tail())?;
            }
            let Ok(all) = try_join_all(self.members.iter().map(status)).await else {
                return Ok(None);
            };
            let Status { leader, committed, term, .. } = all[0];
            let agreed = all.iter().all(|it| (it.leader, it.committed) == (leader, committed));
            let member = all.iter().position(|it| it.header.member == leader);
            Ok(member.filter(|_| agreed).map(|member| ElectedLeader { member, term }))
        })
        .await
    }

    fn write(
        &self,
        member: usize,
        key: usize,
    ) -> impl Future<Output = Result<()>> + Send + 'static {
        let put =
            Put { key: format!("KEY_{key}"), value: Bytes::from_static(&[b'x'; VALUE_BYTES]) };
        call(self.members[member].channel.clone(), "/etcdserverpb.KV/Put", put)
    }
}
