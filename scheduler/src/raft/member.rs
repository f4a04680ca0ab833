//! This scheduler's Raft node, from its start to its shutdown.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use openraft::{
    Instant as _, LogIdOptionExt, Raft, RaftMetrics, ServerState, SnapshotPolicy, StepDownPolicy,
    async_runtime::WatchReceiver,
    type_config::alias::{LeaderIdOf, StoredMembershipOf},
};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Replica, Types,
    disk::{LOG_DIR, Sled},
    flush::sync_path,
    log::Log,
    machine::{State, StateMachine},
    network::Network,
    reserve::free_bytes,
};
use crate::Config;

/// The most records in one message to a follower, which is also limited by its size in bytes.
const MESSAGE_RECORDS: u64 = 4096;

pub struct Member {
    pub(super) id: u64,
    pub(super) config: Arc<Config>,
    pub(super) raft: Raft<Types, StateMachine>,
    pub(super) network: Network,
    pub(super) state: Arc<State>,
    pub(super) endpoints: watch::Sender<Vec<String>>,
    pub(super) closed: CancellationToken,
    pub(super) last_warning: Mutex<String>,
}

impl Member {
    /// A group of one has been bootstrapped, or has begun its election, when this returns.
    pub async fn open(config: Arc<Config>) -> io::Result<Arc<Self>> {
        let (dir, disk) = (std::path::absolute(&config.data_dir)?, config.disk.clone());
        let (log, machine) = spawn_blocking(move || {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
            dir.parent().map_or(Ok(()), sync_path)?;
            let disk = match disk {
                Some(disk) => disk,
                None => Arc::new(Sled::open(&dir, sync_path)?),
            };
            let log = Log::open_verified(disk)?;
            Ok::<_, io::Error>((log, StateMachine::open(&dir)?))
        })
        .await??;
        let (id, state) = (log.load_or_create_id().await?, machine.state.clone());
        let (settings, network) = (settings(&config)?, Network::new(&config));
        let raft = Raft::new(id, settings.into(), network.clone(), log, machine).await;
        let member = Arc::new(Self {
            id,
            config,
            raft: raft.map_err(io::Error::other)?,
            network,
            state,
            endpoints: watch::Sender::default(),
            closed: CancellationToken::new(),
            last_warning: Mutex::default(),
        });
        if let Err(error) = member.begin().await {
            member.shutdown().await;
            return Err(error);
        }
        tokio::spawn(member.closed.clone().run_until_cancelled_owned(member.clone().run()));
        Ok(member)
    }

    async fn begin(&self) -> io::Result<()> {
        let Config { name, founders, .. } = &*self.config;
        let uninitialized = self.is_uninitialized().await.map_err(io::Error::other)?;
        if uninitialized && founders.keys().all(|founder| founder == name) {
            self.try_bootstrap().await.map_err(io::Error::other)?;
        }
        // openraft's metrics lag behind the calls above, and callers read them next, so wait for
        // them.
        let members = self.raft.with_raft_state(|it| it.membership_state.effective().clone()).await;
        let members = members.map_err(io::Error::other)?;
        let mut metrics = self.raft.server_metrics();
        while metrics.borrow_watched().membership_config.log_id() < members.log_id() {
            metrics.changed().await.map_err(|_| self.failure())?;
        }
        if !uninitialized && self.has_seed()? {
            self.remove_seed()?;
        }
        if let Some(own) = members.get_node(&self.id)
            && !own.endpoint.is_empty()
            && own.name != *name
        {
            let owner = &own.name;
            return Err(io::Error::other(format!("it belongs to scheduler {owner}, not {name}")));
        }
        if !uninitialized && self.is_alone() {
            self.raft.trigger().elect(false).await.map_err(io::Error::other)?;
        }
        Ok(())
    }

    async fn run(self: Arc<Self>) {
        tokio::join!(biased; self.join(), self.heartbeat_loop(), self.follow_membership(), self.dump_loop());
    }

    async fn heartbeat_loop(&self) {
        let mut changes = self.raft.server_metrics();
        while self.leadership().is_some() || changes.changed().await.is_ok() {
            _ = self.raft.trigger().heartbeat().await;
            if self.leadership().is_some() {
                sleep(self.config.heartbeat).await;
            }
        }
    }

    async fn follow_membership(&self) {
        let mut metrics = self.raft.server_metrics();
        loop {
            let members = self.membership();
            let reachable = members.nodes().filter(|(_, it)| !it.endpoint.is_empty());
            let mut endpoints = Vec::new();
            for (id, address) in reachable {
                self.network.locate(*id, address);
                endpoints.push(address.endpoint.clone());
            }
            endpoints.sort();
            endpoints.dedup();
            if *self.endpoints.borrow() != endpoints {
                self.endpoints.send_replace(endpoints);
            }
            if metrics.changed().await.is_err() {
                break;
            }
        }
    }

    /// Dumps the ledger once there are as many new entries as it has rows, so the cost per entry is
    /// constant. Then it purges the log.
    async fn dump_loop(&self) {
        let mut purge_to = None;
        loop {
            sleep(self.config.election_timeout / 2).await;
            let (applied, dumped, leads) = self.metrics(|it| {
                (it.last_applied.next_index(), it.snapshot.next_index(), it.state.is_leader())
            });
            if let Some(index) = purge_to.take_if(|index| *index < dumped) {
                _ = self.raft.trigger().purge_log(index).await;
            }
            let entries = self.state.undumped_entries.load(Relaxed);
            let rows = self.state.dumped_rows.load(Relaxed) as u64;
            if entries >= rows.max(self.config.entries_between_dumps) {
                if self.has_space_for_dump() {
                    _ = self.raft.trigger().snapshot().await;
                    // openraft counts the records to keep, and would keep too much if they are
                    // batches. So this keeps as many as hold the same number of entries.
                    let records = applied.saturating_sub(dumped);
                    let kept = records * (self.config.entries_between_dumps / 2) / entries;
                    purge_to = applied.checked_sub(kept + 1);
                } else {
                    self.warn_once("the scheduler's disk has no room to dump the ledger");
                }
            }
            if !leads {
                self.state.feed.expire_pending_cleanups(Duration::ZERO);
            }
        }
    }

    /// Raft stops when a dump fails. The last dump and the log together are about the most that the
    /// next can take.
    fn has_space_for_dump(&self) -> bool {
        let dir = &self.config.data_dir;
        let files = [dir.join("ledger"), dir.join(LOG_DIR).join("db")];
        let needed = files.iter().flat_map(fs::metadata).map(|file| file.len()).sum();
        File::open(dir).and_then(|dir| free_bytes(&dir)).map_or(true, |free| free >= needed)
    }

    pub(super) fn metrics<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    pub(super) fn membership(&self) -> Arc<StoredMembershipOf<Types>> {
        self.raft.server_metrics().borrow_watched().membership_config.clone()
    }

    /// Logs a problem that the operator must fix, unless it was also the last one logged.
    pub(super) fn warn_once(&self, what: &str) {
        let mut last = self.last_warning.lock();
        if *last != what {
            tracing::warn!("{what}");
            what.clone_into(&mut last);
        }
    }

    /// Whether this member is the only voter.
    pub fn is_alone(&self) -> bool {
        self.membership().voter_ids().eq([self.id])
    }

    /// Where the leader is, as far as this member knows, if it is another.
    pub fn leader_endpoint(&self) -> Option<String> {
        self.metrics(|it| {
            let leader = it.current_leader.filter(|leader| *leader != self.id)?;
            Some(it.membership_config.get_node(&leader)?.endpoint.clone())
        })
    }

    pub(super) fn leadership(&self) -> Option<LeaderIdOf<Types>> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let (vote, leads) = (metrics.vote, metrics.state == ServerState::Leader);
        (leads && vote.committed && vote.leader_id.node_id == self.id).then_some(vote.leader_id)
    }

    /// Whether member `id` has answered this leader within an election timeout.
    pub(super) fn has_heard_from(&self, metrics: &RaftMetrics<Types>, id: u64) -> bool {
        let heard = metrics.heartbeat.as_ref().and_then(|heard| *heard.get(&id)?);
        id == self.id || heard.is_some_and(|at| at.elapsed() < self.config.election_timeout)
    }

    /// Waits until this member leads and has applied all that earlier leaders committed.
    pub async fn lead(self: &Arc<Self>) -> io::Result<Arc<Replica>> {
        let mut metrics = self.raft.server_metrics();
        loop {
            match self.leadership() {
                None => metrics.changed().await.map_err(|_| self.failure())?,
                Some(leader) => match Replica::begin(self.clone(), leader).await {
                    Ok(replica) => return Ok(replica),
                    Err(_) if self.metrics(|it| it.running_state.is_err()) => {
                        return Err(self.failure());
                    }
                    Err(_) => sleep(self.config.heartbeat).await,
                },
            }
        }
    }

    fn failure(&self) -> io::Error {
        let error = self.metrics(|it| it.running_state.clone().err());
        error.map_or_else(|| io::Error::other("Raft has stopped"), io::Error::other)
    }

    /// If this member leads, has the follower with the longest log elected at once.
    async fn transfer_leadership(&self) {
        let successor = self.metrics(|it| {
            let matched = it.replication.as_ref()?;
            let voters = it.membership_config.voter_ids();
            let fit = voters.filter(|id| *id != self.id && self.has_heard_from(it, *id));
            // Among equal logs prefer the latest heartbeat, since the other member may have just
            // died.
            let heard = |id: &u64| it.heartbeat.as_ref()?.get(id)?.map(|at| at.into_inner());
            fit.max_by_key(|id| (matched.get(id).copied(), heard(id)))
        });
        let Some(successor) = successor else { return };
        let mut metrics = self.raft.server_metrics();
        let replaced = async {
            _ = self.raft.trigger().transfer_leader(successor).await;
            while self.leader_endpoint().is_none() && metrics.changed().await.is_ok() {}
        };
        if timeout(self.config.election_timeout, replaced).await.is_err() {
            tracing::warn!("no other scheduler was seen to take over");
        }
    }

    pub async fn shutdown(&self) {
        self.raft.runtime_config().elect(false);
        self.transfer_leadership().await;
        self.closed.cancel();
        if let Err(error) = self.raft.shutdown().await {
            tracing::error!(%error, "Raft did not stop cleanly");
        }
    }
}

fn settings(config: &Config) -> io::Result<openraft::Config> {
    let ms = |time: Duration| u64::try_from(time.as_millis()).map_err(io::Error::other);
    let (heartbeat, election) = (ms(config.heartbeat)?, ms(config.election_timeout)?);
    let min = election * 9 / 20;
    let settings = openraft::Config {
        // A follower waits out the leader's lease, which is the larger of these, and then a time
        // between the two. That adds up to between 1 and 1.1 election timeouts.
        election_timeout_min: min,
        election_timeout_max: election - min,
        // openraft also uses this as the timeout of a heartbeat, and a follower answers only once
        // its disk has synced. So it is as long as possible, and `heartbeat_loop` sends the
        // heartbeats instead.
        heartbeat_interval: min - 1,
        enable_heartbeat: false,
        enable_pre_vote: Some(true),
        // The commit index is not stored, so only an election tells how much to apply.
        enable_leader_restore: Some(false),
        removed_leader_step_down: StepDownPolicy::After(heartbeat),
        max_payload_entries: MESSAGE_RECORDS,
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: config.entries_between_dumps / 2,
        ..Default::default()
    };
    settings.validate().map_err(io::Error::other)
}
