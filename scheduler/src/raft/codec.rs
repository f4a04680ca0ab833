//! Between openraft's types and our own, which outlast its releases.

use std::{collections::BTreeMap, io};

use bytes::BufMut;
use openraft::{
    BasicNode, EntryPayload, Membership,
    impls::leader_id_adv::LeaderId,
    type_config::alias::{LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf},
};
use prost::Message;

use super::Types;
use crate::stored::{self, FORMAT, check_format, log_record::Payload, membership::Voters};

/// Spelt out, since a trait cannot be implemented through openraft's alias.
type LogEntry = openraft::Entry<LeaderId<u64, u64>, EntryPayload<stored::Entry, u64, BasicNode>>;

/// A value as it is stored: the format's number, then a message.
pub fn seal(message: &impl Message) -> Vec<u8> {
    let mut value = Vec::new();
    value.put_u32(FORMAT);
    value.extend(message.encode_to_vec());
    value
}

pub fn unseal<M: Message + Default>(value: &[u8]) -> io::Result<M> {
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

impl From<&Membership<u64, BasicNode>> for stored::Membership {
    fn from(membership: &Membership<u64, BasicNode>) -> Self {
        let configs = membership.get_joint_config().iter();
        Self {
            configs: configs.map(|ids| Voters { ids: ids.iter().copied().collect() }).collect(),
            addresses: membership.nodes().map(|(id, node)| (*id, node.addr.clone())).collect(),
        }
    }
}

impl TryFrom<stored::Membership> for Membership<u64, BasicNode> {
    type Error = io::Error;

    fn try_from(stored::Membership { configs, addresses }: stored::Membership) -> io::Result<Self> {
        if configs.is_empty() {
            return Ok(Self::default());
        }
        let configs = configs.into_iter().map(|voters| voters.ids.into_iter().collect());
        let nodes = addresses.into_iter().map(|(id, addr)| (id, BasicNode { addr }));
        Self::new(configs.collect(), nodes.collect::<BTreeMap<_, _>>()).map_err(io::Error::other)
    }
}

impl From<LogEntry> for stored::LogRecord {
    fn from(entry: LogEntry) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(entry) => Some(Payload::Entry(entry)),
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
            Some(Payload::Entry(entry)) => EntryPayload::Normal(entry),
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
