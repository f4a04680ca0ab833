//! Adding, replacing and removing members while the group serves.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
};

use coppice_mesh::check_name;
use coppice_proto::{
    Code, Result,
    cluster::{self, MemberList},
};
use futures::future::join_all;
use openraft::{ChangeMembers, LogIdOptionExt, Precondition};
use tokio::{
    sync::MutexGuard,
    time::{Instant, sleep},
};

use super::{Address, Replica};
use crate::config::MAX_MEMBERS;

/// How many election timeouts a new member may be silent for, as it is while it loads a large dump.
const MAX_SILENT_ELECTIONS: u32 = 120;

impl Replica {
    pub async fn members(&self) -> Result<MemberList> {
        self.read_barrier().await?;
        Ok(self.list())
    }

    fn list(&self) -> MemberList {
        let member = &self.member;
        member.metrics(|metrics| {
            let (members, end) = (&metrics.membership_config, metrics.last_log_index);
            let describe = |(&id, address): (&u64, &Address)| {
                let matched = metrics.replication.as_ref().and_then(|all| *all.get(&id)?);
                let behind = end.map_or(0, |last| last + 1).saturating_sub(matched.next_index());
                let own = id == member.id;
                cluster::Member {
                    name: if own { &member.config.name } else { &address.name }.clone(),
                    endpoint: address.endpoint.clone(),
                    voter: members.voter_ids().any(|voter| voter == id),
                    reachable: member.has_heard_from(metrics, id),
                    behind: if own { 0 } else { behind },
                }
            };
            let mut items: Vec<_> = members.nodes().map(describe).collect();
            items.sort_by(|a, b| a.name.cmp(&b.name));
            MemberList {
                items,
                leader: member.config.name.clone(),
                term: self.term(),
                committed: metrics.local_committed.map_or(0, |id| id.index),
            }
        })
    }

    /// Makes an uninitialised scheduler a voter. It replaces a member of the same name, if that one
    /// is gone. For an existing member, this only records its endpoint.
    pub async fn add_member(&self, name: String, endpoint: String) -> Result<MemberList> {
        check_name(&name)?;
        let _changing = self.lock_membership()?;
        let (members, address) = (self.member.membership(), Address { name, endpoint });
        let newcomer = self.member.network.introduce(&address).await?;
        let (id, name) = (newcomer.id, &address.name);
        if members.get_node(&id).is_none() && !newcomer.uninitialized {
            return Err(Code::Conflict.because(format!(
                "scheduler {name} has been part of a group; start it with an empty data \
                 directory, and with founders that do not consist of itself alone"
            )));
        }
        if members.nodes().any(|(other, it)| *other != id && it.endpoint.is_empty()) {
            return Err(Code::Conflict.because(format!(
                "scheduler {0} founded its group alone and has no endpoint; give it one first \
                 with `coppice cluster member add {0} ENDPOINT`",
                self.member.config.name
            )));
        }

        let mut replaced = self.named(name);
        replaced.remove(&id);
        if !self.responding(&replaced).await.is_empty() {
            return Err(Code::NameTaken.because(format!(
                "another scheduler called {name} is a member and answers; remove it first"
            )));
        }
        let mut voters = &self.voters() - &replaced;
        if voters.insert(id) && voters.len() > MAX_MEMBERS {
            return Err(Code::Conflict
                .because(format!("a group has at most {MAX_MEMBERS} members; remove one first")));
        }
        self.check_quorum(&voters, Some(id)).await?;

        self.member.network.locate(id, &address);
        self.change(ChangeMembers::SetNodes(BTreeMap::from([(id, address.clone())]))).await?;
        self.in_term(pin!(self.caught_up(id, name))).await?;
        self.check_quorum(&voters, None).await?;
        self.set_voters(voters, replaced).await
    }

    /// The leader may remove itself, and then hands over.
    pub async fn remove_member(&self, name: &str) -> Result<MemberList> {
        check_name(name)?;
        let _changing = self.lock_membership()?;
        let leaving = self.named(name);
        if leaving.is_empty() {
            self.read_barrier().await?;
            return Err(Code::NotFound.because(format!("no member is called {name}")));
        }
        let voters = &self.voters() - &leaving;
        if voters.is_empty() {
            return Err(Code::Conflict.because(format!("{name} is the only member that votes")));
        }
        self.check_quorum(&voters, None).await?;
        self.set_voters(voters, leaving).await
    }

    /// Ends a change that the last leader left half done.
    pub(super) async fn finish_change(&self) -> Result<()> {
        if self.member.membership().get_joint_config().len() > 1 {
            self.change(ChangeMembers::AddVoterIds(BTreeSet::new())).await?;
        }
        Ok(())
    }

    fn lock_membership(&self) -> Result<MutexGuard<'_, ()>> {
        let busy = |_| Code::Conflict.because("another change of members is under way");
        self.changing.try_lock().map_err(busy)
    }

    fn voters(&self) -> BTreeSet<u64> {
        self.member.membership().voter_ids().collect()
    }

    /// Returns the members with this name. There are two while one replaces the other.
    fn named(&self, name: &str) -> BTreeSet<u64> {
        let members = self.member.membership();
        let ids = members.nodes().filter(|(_, it)| it.name == name).map(|(id, _)| *id);
        ids.chain((name == self.member.config.name).then_some(self.member.id)).collect()
    }

    /// Probes the members now, since heartbeats are slow to notice one that has just died.
    async fn responding(&self, ids: &BTreeSet<u64>) -> BTreeSet<u64> {
        let (member, members) = (&self.member, &self.member.membership());
        let answers = ids.iter().map(|&id| async move {
            if id == member.id {
                return Some(id);
            }
            let found = member.network.introduce(members.get_node(&id)?).await.ok()?;
            (found.id == id).then_some(id)
        });
        join_all(answers).await.into_iter().flatten().collect()
    }

    async fn check_quorum(&self, voters: &BTreeSet<u64>, just_seen: Option<u64>) -> Result<()> {
        let mut responding = self.responding(voters).await;
        responding.extend(just_seen);
        if responding.len() * 2 > voters.len() {
            return Ok(());
        }
        let members = self.member.membership();
        let silent = voters.difference(&responding).filter_map(|id| members.get_node(id));
        let mut silent: Vec<_> = silent.map(|address| address.name.as_str()).collect();
        silent.sort_unstable();
        Err(Code::Conflict.because(format!(
            "that would leave {} of {} members answering, which is no quorum; \
             first bring back or remove {}",
            responding.len(),
            voters.len(),
            silent.join(", ")
        )))
    }

    /// Waits until a member lacks no more than what was written in the last heartbeat.
    async fn caught_up(&self, id: u64, name: &str) -> Result<()> {
        let (member, config) = (&self.member, &self.member.config);
        let mut heard = Instant::now();
        while heard.elapsed() < config.election_timeout * MAX_SILENT_ELECTIONS {
            let goal = member.metrics(|it| it.last_log_index);
            sleep(config.heartbeat).await;
            let matched = member.metrics(|it| *it.replication.as_ref()?.get(&id)?);
            if matched.index() >= goal {
                return Ok(());
            }
            if member.metrics(|it| member.has_heard_from(it, id)) {
                heard = Instant::now();
            }
        }
        Err(Code::Unavailable.because(format!(
            "scheduler {name} fell silent while it caught up; add it again, or remove it"
        )))
    }

    async fn set_voters(
        &self,
        voters: BTreeSet<u64>,
        leaving: BTreeSet<u64>,
    ) -> Result<MemberList> {
        let learners = &leaving - &self.voters();
        let changes =
            [ChangeMembers::RemoveNodes(learners), ChangeMembers::ReplaceAllVoters(voters)];
        self.change(ChangeMembers::Batch(changes.into())).await?;
        Ok(self.list())
    }

    async fn change(&self, change: ChangeMembers<u64, Address>) -> Result<()> {
        let in_this_term = [Precondition::CommittedLeaderId { committed_leader_id: self.leader }];
        let changed = self.member.raft.change_membership_if(change, false, in_this_term);
        let Err(error) = self.in_term(pin!(async { Ok(changed.await) })).await? else {
            return Ok(());
        };
        tracing::warn!("a change of members failed: {error}");
        // The next term finishes what may be half done.
        Err(self.resign())
    }
}
