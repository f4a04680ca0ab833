//! Answering the other members.

use std::{io, io::Write, sync::Arc};

use coppice_mesh::{Peer, Role};
use coppice_proto::{Code, Error, Result};
use futures::{StreamExt, stream::BoxStream};
use openraft::{
    Snapshot,
    raft::{AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest},
};
use tokio::task::spawn_blocking;
use tonic::{Request, Response, Status, Streaming};

use super::{Member, Types, dump, founding::how_to_replace, unavailable};
use crate::stored::{
    AppendReply, AppendRequest, DumpChunk, FORMAT, IntroduceRequest, MemberInfo, OLDEST_FORMAT,
    TransferReply, TransferRequest, Vote, VoteReply, VoteRequest,
    append_reply::Refusal,
    raft_server::{Raft, RaftServer},
};

pub const FORMAT_HEADER: &str = "coppice-format";
pub const MEMBER_HEADER: &str = "coppice-member";
/// A batch is a mebibyte and one more entry, and this is far more than any entry takes.
const MESSAGE_BYTES: usize = 64 << 20;

type Reply<T> = Result<Response<T>, Status>;

impl Member {
    pub fn service(self: Arc<Self>) -> RaftServer<RaftService> {
        RaftServer::new(RaftService(self)).max_decoding_message_size(MESSAGE_BYTES)
    }
}

#[derive(Clone)]
pub struct RaftService(Arc<Member>);

impl RaftService {
    /// Refuses any caller except a scheduler whose format this release can read.
    fn check_peer<T>(&self, request: &Request<T>) -> Result<Peer> {
        let peer = Peer::of(request);
        peer.admit("/coppice.scheduler.v1.Raft/")?;
        let format = header(request, FORMAT_HEADER)?;
        if format > FORMAT.into() {
            return Err(self.refuse(format!(
                "{peer} writes format {format}, and scheduler {0} reads up to {FORMAT}; \
                 upgrade {0}",
                self.0.config.name
            )));
        }
        if format < OLDEST_FORMAT.into() {
            return Err(self.refuse(format!(
                "{peer} writes format {format}, which no release wrote; replace that scheduler"
            )));
        }
        Ok(peer.clone())
    }

    /// Also refuses a call for another member, such as the one that had this name and lost its
    /// data.
    fn check_receiver<T>(&self, request: &Request<T>) -> Result<Peer> {
        let peer = self.check_peer(request)?;
        if header(request, MEMBER_HEADER)? != self.0.id {
            return Err(self.refuse(how_to_replace(&self.0.config.name)));
        }
        Ok(peer)
    }

    fn refuse(&self, why: String) -> Error {
        self.0.warn_once(&why);
        Code::Conflict.because(why)
    }

    /// Refuses a vote cast in another member's name. Any scheduler may use an id that this member
    /// does not know yet.
    fn check_voter(&self, peer: &Peer, vote: Vote) -> Result<()> {
        match self.0.membership().get_node(&vote.leader) {
            Some(known) if !known.endpoint.is_empty() => peer.must_be(Role::Scheduler, &known.name),
            _ => Ok(()),
        }
    }

    async fn append_batch(&self, peer: &Peer, request: AppendRequest) -> Result<AppendReply> {
        self.check_voter(peer, request.vote)?;
        let previous = request.previous;
        let request = AppendEntriesRequest::<Types>::try_from(request).map_err(invalid)?;
        let refusal = match self.0.raft.append_entries(request).await.map_err(unavailable)? {
            AppendEntriesResponse::Success => None,
            AppendEntriesResponse::HigherVote(vote) => Some(Refusal::HigherVote(vote.into())),
            AppendEntriesResponse::Conflict if previous.is_some() => {
                previous.map(Refusal::Conflict)
            }
            other => return Err(unavailable(other)),
        };
        Ok(AppendReply { refusal })
    }
}

fn header<T>(request: &Request<T>, name: &str) -> Result<u64> {
    let value = request.metadata().get(name).and_then(|value| value.to_str().ok()?.parse().ok());
    value.ok_or_else(|| invalid(format!("the header {name} must be a number")))
}

fn invalid(why: impl ToString) -> Error {
    Code::InvalidRequest.because(why.to_string())
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let done = spawn_blocking(work).await.map_err(io::Error::from).flatten();
    done.map_err(|error| Code::Unavailable.because(format!("cannot take the dump: {error}")))
}

#[tonic::async_trait]
impl Raft for RaftService {
    type AppendStream = BoxStream<'static, Result<AppendReply, Status>>;

    async fn introduce(&self, request: Request<IntroduceRequest>) -> Reply<MemberInfo> {
        self.check_peer(&request)?;
        Ok(Response::new(self.0.info().await?))
    }

    async fn append(
        &self,
        request: Request<Streaming<AppendRequest>>,
    ) -> Reply<Self::AppendStream> {
        let (this, peer) = (self.clone(), self.check_receiver(&request)?);
        let mut requests = request.into_inner();
        let replies = async_stream::try_stream! {
            while let Some(request) = requests.message().await? {
                yield this.append_batch(&peer, request).await?;
            }
        };
        Ok(Response::new(replies.take_until(self.0.closed.clone().cancelled_owned()).boxed()))
    }

    async fn pre_vote(&self, request: Request<VoteRequest>) -> Reply<VoteReply> {
        self.check_voter(&self.check_receiver(&request)?, request.get_ref().vote)?;
        let reply = self.0.raft.pre_vote(request.into_inner().into()).await;
        Ok(Response::new(reply.map_err(unavailable)?.into()))
    }

    async fn request_vote(&self, request: Request<VoteRequest>) -> Reply<VoteReply> {
        self.check_voter(&self.check_receiver(&request)?, request.get_ref().vote)?;
        let reply = self.0.raft.vote(request.into_inner().into()).await;
        Ok(Response::new(reply.map_err(unavailable)?.into()))
    }

    async fn transfer(&self, request: Request<TransferRequest>) -> Reply<TransferReply> {
        self.check_voter(&self.check_receiver(&request)?, request.get_ref().vote)?;
        let TransferRequest { vote, successor, last } = request.into_inner();
        let request = TransferLeaderRequest::new(vote.into(), successor, last.map(Into::into));
        let taken = self.0.raft.handle_transfer_leader(request).await.map_err(unavailable)?;
        taken.map_err(|error| Code::Conflict.because(error.to_string()))?;
        Ok(Response::new(TransferReply {}))
    }

    async fn install(&self, request: Request<Streaming<DumpChunk>>) -> Reply<Vote> {
        let peer = self.check_receiver(&request)?;
        let (mut chunks, state) = (request.into_inner(), self.0.state.clone());
        let mut spool = on_disk(move || state.file.spool()).await?;
        let mut vote = None;
        while let Some(chunk) = chunks.message().await? {
            self.check_voter(&peer, *vote.insert(chunk.vote))?;
            spool = on_disk(move || spool.write_all(&chunk.data).map(|()| spool)).await?;
        }
        let vote = vote.filter(|vote| vote.committed);
        let vote = vote.ok_or_else(|| invalid("only an elected leader sends a dump"))?;
        // Raft stops permanently if the machine refuses a dump, so a short or damaged one ends
        // here.
        let mut snapshot = spool.file;
        let verify = move || dump::verify(&mut snapshot).map(|meta| Snapshot { meta, snapshot });
        let reply = self.0.raft.install_full_snapshot(vote.into(), on_disk(verify).await?).await;
        Ok(Response::new(reply.map_err(unavailable)?.vote.into()))
    }
}
