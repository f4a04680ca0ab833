//! Converts between openraft's types and our stored types, which stay stable across its releases.

use std::{collections::BTreeMap, io};

use bytes::BufMut;
use openraft::{
    EntryPayload,
    impls::leader_id_adv::LeaderId,
    raft::{AppendEntriesRequest, VoteRequest, VoteResponse},
    type_config::alias::{LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf},
};
use prost::Message;

use super::{Address, Membership, Proposal, Types};
use crate::stored::{self, FORMAT, check_format, log_record::Payload, membership::Voters};

/// Spelt out, since a trait cannot be implemented through openraft's alias.
type LogEntry = openraft::Entry<LeaderId<u64, u64>, EntryPayload<Proposal, u64, Address>>;

/// Encodes a stored value: the format number, followed by the message.
pub fn encode_versioned(message: &impl Message) -> Vec<u8> {
    let mut value = Vec::with_capacity(size_of_val(&FORMAT) + message.encoded_len());
    value.put_u32(FORMAT);
    message.encode(&mut value).expect("a vector grows");
    value
}

pub fn decode_versioned<M: Message + Default>(value: &[u8]) -> io::Result<M> {
    let (format, message) = value.split_first_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
    check_format(u32::from_be_bytes(*format))?;
    Ok(M::decode(message)?)
}

impl From<LogIdOf<Types>> for stored::LogId {
    fn from(id: LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<stored::LogId> for LogIdOf<Types> {
    fn from(id: stored::LogId) -> Self {
        Self::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
    }
}

impl From<VoteOf<Types>> for stored::Vote {
    fn from(vote: VoteOf<Types>) -> Self {
        let LeaderId { term, node_id } = vote.leader_id;
        Self { term, leader: node_id, committed: vote.committed }
    }
}

impl From<stored::Vote> for VoteOf<Types> {
    fn from(vote: stored::Vote) -> Self {
        let leader_id = LeaderId { term: vote.term, node_id: vote.leader };
        Self { leader_id, committed: vote.committed }
    }
}

impl From<&Membership> for stored::Membership {
    fn from(membership: &Membership) -> Self {
        let configs = membership.get_joint_config().iter();
        Self {
            configs: configs.map(|ids| Voters { ids: ids.iter().copied().collect() }).collect(),
            addresses: membership.nodes().map(|(id, node)| (*id, node.endpoint.clone())).collect(),
            names: membership.nodes().map(|(id, node)| (*id, node.name.clone())).collect(),
        }
    }
}

impl TryFrom<stored::Membership> for Membership {
    type Error = io::Error;

    fn try_from(membership: stored::Membership) -> io::Result<Self> {
        let stored::Membership { configs, addresses, mut names } = membership;
        if configs.is_empty() {
            return Ok(Self::default());
        }
        let configs = configs.into_iter().map(|voters| voters.ids.into_iter().collect());
        let nodes = addresses.into_iter().map(|(id, endpoint)| {
            (id, Address { name: names.remove(&id).unwrap_or_default(), endpoint })
        });
        Self::new(configs.collect(), nodes.collect::<BTreeMap<_, _>>()).map_err(io::Error::other)
    }
}

impl From<LogEntry> for stored::LogRecord {
    fn from(entry: LogEntry) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(Proposal::Entry(entry)) => Some(Payload::Entry(entry)),
            EntryPayload::Normal(Proposal::Batch(batch)) => Some(Payload::Batch(batch)),
            EntryPayload::Membership(members) => Some(Payload::Membership((&members).into())),
        };
        Self { id: entry.log_id.into(), payload }
    }
}

impl TryFrom<stored::LogRecord> for LogEntry {
    type Error = io::Error;

    fn try_from(record: stored::LogRecord) -> io::Result<Self> {
        let payload = match record.payload {
            None => EntryPayload::Blank,
            Some(Payload::Entry(entry)) => EntryPayload::Normal(Proposal::Entry(entry)),
            Some(Payload::Batch(batch)) => EntryPayload::Normal(Proposal::Batch(batch)),
            Some(Payload::Membership(members)) => EntryPayload::Membership(members.try_into()?),
        };
        Ok(Self { log_id: record.id.into(), payload })
    }
}

impl From<&SnapshotMetaOf<Types>> for stored::DumpMeta {
    fn from(meta: &SnapshotMetaOf<Types>) -> Self {
        Self {
            applied: meta.last_log_id.map(Into::into),
            membership_id: meta.last_membership.log_id().map(Into::into),
            membership: meta.last_membership.membership().into(),
        }
    }
}

impl TryFrom<stored::DumpMeta> for SnapshotMetaOf<Types> {
    type Error = io::Error;

    fn try_from(meta: stored::DumpMeta) -> io::Result<Self> {
        let (id, membership) = (meta.membership_id.map(Into::into), meta.membership.try_into()?);
        Ok(Self {
            last_log_id: meta.applied.map(Into::into),
            last_membership: StoredMembershipOf::<Types>::new(id, membership),
        })
    }
}

impl From<AppendEntriesRequest<Types>> for stored::AppendRequest {
    fn from(request: AppendEntriesRequest<Types>) -> Self {
        Self {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            records: request.entries.into_iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
        }
    }
}

impl TryFrom<stored::AppendRequest> for AppendEntriesRequest<Types> {
    type Error = io::Error;

    fn try_from(request: stored::AppendRequest) -> io::Result<Self> {
        let first = request.previous.map_or(0, |previous| previous.index.saturating_add(1));
        let mut indexes = request.records.iter().map(|record| record.id.index).enumerate();
        if !indexes.all(|(nth, index)| index.checked_sub(first) == Some(nth as u64)) {
            return Err(io::Error::other("the records do not follow one another"));
        }
        if !request.vote.committed {
            return Err(io::Error::other("only an elected leader appends"));
        }
        let entries = request.records.into_iter().map(TryInto::try_into);
        Ok(Self {
            vote: request.vote.into(),
            prev_log_id: request.previous.map(Into::into),
            entries: entries.collect::<io::Result<_>>()?,
            leader_commit: request.committed.map(Into::into),
        })
    }
}

impl From<VoteRequest<Types>> for stored::VoteRequest {
    fn from(request: VoteRequest<Types>) -> Self {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        Self { vote, last, transfer: request.leadership_transfer }
    }
}

impl From<stored::VoteRequest> for VoteRequest<Types> {
    fn from(request: stored::VoteRequest) -> Self {
        let (vote, last_log_id) = (request.vote.into(), request.last.map(Into::into));
        Self { vote, last_log_id, leadership_transfer: request.transfer }
    }
}

impl From<VoteResponse<Types>> for stored::VoteReply {
    fn from(reply: VoteResponse<Types>) -> Self {
        let (vote, last) = (reply.vote.into(), reply.last_log_id.map(Into::into));
        Self { vote, last, granted: reply.vote_granted }
    }
}

impl From<stored::VoteReply> for VoteResponse<Types> {
    fn from(reply: stored::VoteReply) -> Self {
        let (vote, last_log_id) = (reply.vote.into(), reply.last.map(Into::into));
        Self { vote, last_log_id, vote_granted: reply.granted }
    }
}
