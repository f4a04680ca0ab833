//! How an uninitialised member joins a group.
//!
//! Only the first founder by name bootstraps the group, and only once every other founder says that
//! it is uninitialised too. It lists them by id, and they wait to hear from it. A founder that has
//! lost its data directory has a new id and finds the others already in a group, so it neither
//! bootstraps a second group nor passes for its old self.

use std::collections::BTreeMap;

use coppice_proto::{Code, Result};
use futures::future::join_all;
use openraft::errors::RaftError;
use tokio::time::{Instant, sleep};

use super::{Address, Member, unavailable};
use crate::stored::MemberInfo;

pub fn how_to_replace(name: &str) -> String {
    format!(
        "the group knows scheduler {name} by a data directory that it no longer has, so it takes \
         no part; replace it with `coppice cluster member add {name} ENDPOINT`"
    )
}

impl Member {
    pub(super) async fn info(&self) -> Result<MemberInfo> {
        Ok(MemberInfo {
            id: self.id,
            name: self.config.name.clone(),
            uninitialized: self.is_uninitialized().await?,
            founders: self.config.founders.keys().cloned().collect(),
            membership: self.membership().membership().into(),
        })
    }

    pub(super) async fn is_uninitialized(&self) -> Result<bool> {
        if self.has_seed().map_err(unavailable)? {
            // A kill may have come between the seed's vote and its dump. openraft takes a member
            // with a vote for initialised, but this one must bootstrap again.
            let members = self.raft.with_raft_state(|it| it.membership_state.effective().clone());
            return Ok(members.await.map_err(unavailable)?.log_id().is_none());
        }
        self.raft.is_initialized().await.map(|it| !it).map_err(unavailable)
    }

    /// Returns once this member is part of a group.
    pub(super) async fn join(&self) {
        let began = Instant::now();
        while self.is_uninitialized().await.unwrap_or(false) {
            // Founders seldom start at the same moment, so wait before warning.
            if let Err(error) = self.try_bootstrap().await
                && began.elapsed() > self.config.election_timeout
            {
                self.warn_once(&error.message);
            }
            sleep(self.config.heartbeat).await;
        }
    }

    pub(super) async fn try_bootstrap(&self) -> Result<()> {
        let (name, founders) = (&self.config.name, &self.config.founders);
        let waiting = |why: String| Err(Code::Conflict.because(why));
        let to_be_added = || {
            waiting(format!(
                "scheduler {name} waits for `coppice cluster member add {name} ENDPOINT`"
            ))
        };
        if !founders.is_empty() && !founders.contains_key(name) {
            return to_be_added();
        }
        let others = founders.iter().filter(|(other, _)| *other != name);
        let others = others.map(|(name, endpoint)| async {
            let address = Address { name: name.clone(), endpoint: endpoint.clone() };
            self.network.introduce(&address).await.map(|other| (address, other))
        });
        let others = join_all(others).await;

        let in_a_group =
            others.iter().flatten().map(|(_, other)| other).filter(|it| !it.uninitialized);
        if let Some(other) = in_a_group.max_by_key(|other| other.membership.names.len()) {
            let names = &other.membership.names;
            return if names.contains_key(&self.id) {
                Ok(())
            } else if names.values().any(|it| it == name) {
                waiting(how_to_replace(name))
            } else {
                to_be_added()
            };
        }

        let endpoint = founders.get(name).cloned().unwrap_or_default();
        let mut members = BTreeMap::from([(self.id, Address { name: name.clone(), endpoint })]);
        for other in others {
            let (address, other) = match other {
                Ok(other) => other,
                Err(error) => {
                    return waiting(format!("waiting for all founders: {}", error.message));
                }
            };
            if !other.founders.iter().eq(founders.keys()) {
                return waiting(format!(
                    "scheduler {} has the founders {:?}; all founders must list the same",
                    other.name, other.founders
                ));
            }
            members.insert(other.id, address);
        }
        if founders.keys().next().is_some_and(|first| first != name) {
            return Ok(());
        }
        if self.bootstrap_from_seed(&members).await.map_err(unavailable)? {
            return Ok(());
        }
        match self.raft.initialize(members).await {
            Err(RaftError::Fatal(error)) => Err(unavailable(error)),
            // An API error means that a group has just added this member.
            Ok(()) | Err(RaftError::APIError(_)) => Ok(()),
        }
    }
}
