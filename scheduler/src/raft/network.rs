//! Calling the other members.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    iter,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use coppice_mesh::{Callee, Dialer, Link};
use coppice_proto::{Code, Error, Result};
use futures::{
    Stream, StreamExt,
    future::{BoxFuture, ready},
    stream::{self, BoxStream},
};
use openraft::{
    AnyError, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, StreamAppendError,
        StreamAppendResult, TransferLeaderRequest, TransferLeaderResponse, VoteRequest,
        VoteResponse,
    },
    type_config::alias::{SnapshotOf, VoteOf},
};
use parking_lot::Mutex;
use tokio::{sync::mpsc, task::spawn_blocking, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{
    Address, Types,
    peer::{FORMAT_HEADER, MEMBER_HEADER},
};
use crate::{
    Config,
    stored::{
        DumpChunk, FORMAT, IntroduceRequest, MemberInfo, TransferRequest, append_reply::Refusal,
        raft_client::RaftClient,
    },
};

/// How long a member may take over one batch of entries, or one chunk of a dump.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a member may take to load a dump that it has received.
const LOAD_TIMEOUT: Duration = Duration::from_secs(600);
const CHUNK_BYTES: u64 = 256 << 10;

type Rpc<T> = Result<T, RPCError<Types>>;

/// One link to each member, which its entries, heartbeats and votes share.
#[derive(Clone)]
pub struct Network {
    dialer: Dialer,
    heartbeat: Duration,
    probe_timeout: Duration,
    peers: Arc<Mutex<BTreeMap<u64, PeerLink>>>,
}

struct PeerLink {
    address: Address,
    link: Result<Link>,
    /// Why the last call failed. Only a change is logged.
    last_error: Option<String>,
}

impl Network {
    pub fn new(config: &Config) -> Self {
        let (heartbeat, probe_timeout) = (config.heartbeat, config.election_timeout * 2);
        Self { dialer: config.dialer.clone(), heartbeat, probe_timeout, peers: Arc::default() }
    }

    fn link(&self, address: &Address) -> Result<Link> {
        self.dialer.link(&address.endpoint, Callee::Scheduler(&address.name))
    }

    /// Sends all further calls for a member to this address.
    pub fn locate(&self, id: u64, address: &Address) {
        let mut peers = self.peers.lock();
        if peers.get(&id).is_none_or(|known| known.address != *address) {
            let link = self.link(address);
            peers.insert(id, PeerLink { address: address.clone(), link, last_error: None });
        }
    }

    /// Returns the identity of the scheduler at `address`.
    pub async fn introduce(&self, address: &Address) -> Result<MemberInfo> {
        let Address { name, endpoint } = address;
        let mut client = RaftClient::new(self.link(address)?);
        let why = match timeout(
            self.probe_timeout,
            client.introduce(with_format_header(IntroduceRequest {})),
        )
        .await
        {
            Ok(Ok(reply)) if reply.get_ref().name == *name => return Ok(reply.into_inner()),
            Ok(Ok(reply)) => format!("it is called {:.80}", reply.get_ref().name),
            Ok(Err(status)) => Error::from(status).message,
            Err(_) => "it does not answer".to_owned(),
        };
        Err(Code::Conflict.because(format!("cannot use scheduler {name} at {endpoint}: {why}")))
    }
}

fn with_format_header<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(FORMAT_HEADER, FORMAT.into());
    request
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, id: u64, address: &Address) -> Connection {
        self.locate(id, address);
        Connection { network: self.clone(), id }
    }
}

pub struct Connection {
    network: Network,
    id: u64,
}

impl Connection {
    async fn call<In, Out, F>(
        &self,
        message: In,
        method: impl FnOnce(RaftClient<Link>, Request<In>) -> F,
    ) -> Result<Out, Unreachable<Types>>
    where
        F: Future<Output = Result<Response<Out>, Status>>,
    {
        let link = self.network.peers.lock()[&self.id].link.clone();
        let mut request = with_format_header(message);
        request.metadata_mut().insert(MEMBER_HEADER, self.id.into());
        let client = RaftClient::new(link.map_err(|error| self.failed(error.message))?);
        let reply = method(client, request).await.map_err(|status| self.refused(status))?;
        if let Some(peer) = self.network.peers.lock().get_mut(&self.id)
            && peer.last_error.take().is_some()
        {
            tracing::info!("scheduler {} answers again", peer.address.name);
        }
        Ok(reply.into_inner())
    }

    fn refused(&self, status: Status) -> Unreachable<Types> {
        self.failed(Error::from(status).message)
    }

    fn failed(&self, why: impl ToString) -> Unreachable<Types> {
        let why = why.to_string();
        if let Some(peer) = self.network.peers.lock().get_mut(&self.id)
            && peer.last_error.replace(why.clone()).as_ref() != Some(&why)
        {
            tracing::warn!("scheduler {}: {why}", peer.address.name);
        }
        Unreachable::new(&AnyError::error(why))
    }

    /// Keeps one batch in flight while the next accumulates.
    ///
    /// No request may be taken before the last is answered. openraft credits an answer to every
    /// request that ends at the same entry, so an old answer could confirm a later read.
    fn append(
        &self,
        mut requests: impl Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin,
    ) -> impl Stream<Item = Rpc<StreamAppendResult<Types>>> + Send {
        async_stream::try_stream! {
            let (sender, outgoing) = mpsc::channel(1);
            let mut outgoing = Some(ReceiverStream::new(outgoing));
            let mut replies = None;
            let mut next = requests.next().await;
            // A request that only advances the commit index can wait for the next entry or
            // heartbeat.
            let mut requests = requests.filter(|request| ready(!request.entries.is_empty()));
            while let Some(request) = next {
                let last = request.entries.last().map(|it| it.log_id).or(request.prev_log_id);
                let exchange = async {
                    _ = sender.send(request.into()).await;
                    if let Some(outgoing) = outgoing.take() {
                        let open = |mut client: RaftClient<_>, it| async move { client.append(it).await };
                        replies = Some(self.call(outgoing, open).await?);
                    }
                    match replies.as_mut().expect("it was just opened").message().await {
                        Ok(reply) => reply.ok_or_else(|| self.failed("it has stopped")),
                        Err(status) => Err(self.refused(status)),
                    }
                };
                let reply = timeout(STEP_TIMEOUT, exchange).await;
                let reply = reply.unwrap_or_else(|_| Err(self.failed("it does not answer")))?;
                yield match reply.refusal {
                    None => Ok(last),
                    Some(Refusal::Conflict(id)) => Err(StreamAppendError::Conflict(id.into())),
                    Some(Refusal::HigherVote(it)) => Err(StreamAppendError::HigherVote(it.into())),
                };
                next = if reply.refusal.is_none() { requests.next().await } else { None };
            }
            // Close the stream cleanly. Dropping it would reset it, and HTTP/2 treats many resets
            // as an attack.
            drop(sender);
            if let Some(mut replies) = replies {
                tokio::spawn(timeout(STEP_TIMEOUT, async move { replies.message().await }));
            }
        }
    }

    /// Sends a dump in chunks, and then gives the receiver time to load it.
    async fn send_dump(
        &self,
        vote: VoteOf<Types>,
        dump: File,
        chunks: mpsc::Sender<DumpChunk>,
    ) -> Unreachable<Types> {
        let dump = Arc::new(dump);
        loop {
            let dump = dump.clone();
            let read = spawn_blocking(move || {
                let mut data = Vec::new();
                (&*dump).take(CHUNK_BYTES).read_to_end(&mut data).map(|_| data)
            });
            let data = match read.await.map_err(io::Error::from).flatten() {
                Ok(data) if data.is_empty() => break,
                Ok(data) => data.into(),
                Err(error) => return self.failed(format!("cannot read the dump for it: {error}")),
            };
            let chunk = DumpChunk { vote: vote.into(), data };
            match timeout(STEP_TIMEOUT, chunks.send(chunk)).await {
                Ok(Ok(())) => {}
                // The call has ended, and will say why.
                Ok(Err(_)) => break,
                Err(_) => return self.failed("it has stopped reading the dump"),
            }
        }
        drop(chunks);
        tokio::time::sleep(LOAD_TIMEOUT).await;
        self.failed("it did not load the dump in time")
    }
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = File;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Rpc<AppendEntriesResponse<Types>> {
        let reply = pin!(self.append(stream::iter([request]))).next().await;
        reply.expect("each request is answered").map(Into::into)
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Rpc<BoxStream<'s, Rpc<StreamAppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(ready(Ok(self.append(requests).boxed())))
    }

    async fn pre_vote(
        &mut self,
        ask: VoteRequest<Types>,
        _: RPCOption,
    ) -> Rpc<VoteResponse<Types>> {
        let reply =
            self.call(ask.into(), |mut client, it| async move { client.pre_vote(it).await });
        Ok(reply.await?.into())
    }

    async fn vote(&mut self, ask: VoteRequest<Types>, _: RPCOption) -> Rpc<VoteResponse<Types>> {
        let reply =
            self.call(ask.into(), |mut client, it| async move { client.request_vote(it).await });
        Ok(reply.await?.into())
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Rpc<TransferLeaderResponse<Types>> {
        let request = TransferRequest {
            vote: (*request.from_leader()).into(),
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().map(Into::into),
        };
        self.call(request, |mut client, it| async move { client.transfer(it).await }).await?;
        Ok(Ok(()))
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        dump: SnapshotOf<Types, File>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let (sender, chunks) = mpsc::channel(2);
        let install = self.call(ReceiverStream::new(chunks), |mut client, it| async move {
            client.install(it).await
        });
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            vote = install => Ok(SnapshotResponse::new(vote?.into())),
            failure = self.send_dump(vote, dump.snapshot, sender) => Err(failure.into()),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(iter::repeat(self.network.heartbeat)))
    }
}
