//! Where sandboxes run. Lookups use this gateway's copy of the routes, and ask the leader only for
//! a sandbox that the copy lacks.
//!
//! To a caller, the copy lacks every sandbox that its key does not reach. The leader then answers as
//! it does for a sandbox that does not exist, so the two cannot be told apart.

mod label_access;
mod table;

use std::sync::Arc;

use coppice_proto::{
    Code, Result, SandboxId,
    cluster::{Route, RouteUpdate, SandboxRequest, State},
};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::Semaphore;

use self::label_access::LabelAccesses;
pub use self::{
    label_access::LabelAccess,
    table::{Placement, RouteTable},
};
use super::{
    caller::{Caller, Trace},
    generations::TokenGenerations,
    ids::SandboxRef,
    leader::{Leader, RetryPolicy, call},
};

/// Anybody can ask for a port without a token, so only this many such lookups run at once.
const ANONYMOUS_LOOKUPS: usize = 64;

pub struct Routes {
    leader: Leader,
    table: RwLock<RouteTable>,
    /// Told of each record once it is in the table.
    pub(super) generations: TokenGenerations,
    /// Told of each record while the table is locked for it, or else afterwards.
    label_accesses: LabelAccesses,
    anonymous_lookups: Semaphore,
}

impl Routes {
    pub(super) fn new(leader: Leader) -> Self {
        Self {
            leader,
            table: RwLock::default(),
            generations: TokenGenerations::default(),
            label_accesses: LabelAccesses::default(),
            anonymous_lookups: Semaphore::new(ANONYMOUS_LOOKUPS),
        }
    }

    /// Succeeds from the time that the copy of the routes has first caught up.
    pub fn ready(&self) -> Result<()> {
        if self.table.read().has_caught_up() {
            return Ok(());
        }
        Err(Code::Unavailable.because("this gateway has not heard from a scheduler yet; try again"))
    }

    pub(super) fn table(&self) -> RwLockReadGuard<'_, RouteTable> {
        self.table.read()
    }

    /// The caller's sandbox, if the copy has it.
    pub(super) fn cached(&self, caller: &Caller, sandbox: &SandboxRef) -> Option<Arc<Placement>> {
        let found = self.table.read().find(caller.tenant(), sandbox.as_str());
        found.filter(|found| caller.reaches(&found.sandbox))
    }

    /// Has the caller's access end if this sandbox loses a label that the caller's key needs.
    pub(super) fn follow_labels(&self, caller: &Caller, admitted: &Placement) {
        let Some(access) = &caller.label_access else { return };
        self.label_accesses.add(access, &admitted.sandbox.id, admitted.version);
        // A change that was published too early for this request is in the table by now.
        let latest = self.table.read().by_id(&admitted.sandbox.id);
        if let Some(latest) = latest.filter(|latest| latest.version > admitted.version) {
            self.label_accesses.publish(&latest.sandbox, latest.version);
        }
    }

    /// The caller's sandbox, if the copy has it as running.
    pub(super) fn running(&self, caller: &Caller, sandbox: &SandboxRef) -> Option<Arc<Placement>> {
        self.cached(caller, sandbox).filter(|cached| cached.is_running())
    }

    /// Asks the leader, whatever the copy has.
    pub(super) async fn fetch(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
    ) -> Result<Arc<Placement>> {
        let request = SandboxRequest { sandbox: sandbox.to_string() };
        Ok(self.cache_route(
            call!(self.leader.scheduler().get_sandbox, caller, RetryPolicy::Always, request)
                .await?,
        ))
    }

    /// Where a sandbox is, without waking it.
    pub(super) async fn placement(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
    ) -> Result<Arc<Placement>> {
        match self.running(caller, sandbox) {
            Some(running) => Ok(running),
            None => self.fetch(&caller.without_idempotency(), sandbox).await,
        }
    }

    /// Refreshes a route that is older than the generation in a client's event id. The client may
    /// have heard of a rollback before this gateway's watch did.
    pub(super) async fn refresh_if_before(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        generation: u32,
    ) -> Result<()> {
        if self.cached(caller, sandbox).is_some_and(|it| it.sandbox.generation < generation) {
            self.fetch(caller, sandbox).await?;
        }
        Ok(())
    }

    /// Finds a sandbox of any tenant, unless it has been deleted.
    pub async fn locate(&self, id: &SandboxId, has_token: bool) -> Result<Option<Arc<Placement>>> {
        let known = self.table.read().by_id(id.as_str());
        let placement = match known {
            Some(known) => known,
            None => {
                let _turn =
                    if has_token { None } else { Some(self.anonymous_lookups.acquire().await) };
                let nobody = Caller::on_behalf_of(String::new(), Trace::default());
                let request = SandboxRequest { sandbox: id.to_string() };
                match call!(self.leader.scheduler().locate, &nobody, RetryPolicy::Always, request)
                    .await
                {
                    Err(error) if error.code == Code::NotFound => return Ok(None),
                    route => self.cache_route(route?),
                }
            }
        };
        Ok(Some(placement).filter(|it| it.sandbox.state() != State::Deleted))
    }

    /// Every tenant's sandboxes that have a worker, unless they are more than `limit`.
    pub fn placed(&self, limit: usize) -> Option<Vec<Arc<Placement>>> {
        let routes = self.table.read();
        let placements = routes.placements();
        (placements.len() <= limit).then(|| placements.cloned().collect())
    }

    /// Caches the route that a call returned, so that the caller's next request finds it.
    pub(super) fn cache_route(&self, route: Route) -> Arc<Placement> {
        let placement = Arc::new(Placement::from(route));
        let mut table = self.table.write();
        self.label_accesses.publish(&placement.sandbox, placement.version);
        table.cache_route(Arc::clone(&placement));
        drop(table);
        self.generations.publish(&placement.sandbox.id, placement.sandbox.token_generation);
        placement
    }

    /// Applies a message from the watch.
    pub(super) fn apply(&self, update: RouteUpdate) {
        let sandboxes = update.routes.iter().filter_map(|route| route.sandbox.as_ref());
        let revoked = sandboxes.filter(|sandbox| sandbox.token_generation > 0);
        let revoked = Vec::from_iter(revoked.map(|it| (it.id.clone(), it.token_generation)));
        let mut table = self.table.write();
        for route in &update.routes {
            if let Some(sandbox) = &route.sandbox {
                self.label_accesses.publish(sandbox, route.version);
            }
        }
        table.apply(update);
        drop(table);
        for (sandbox, generation) in revoked {
            self.generations.publish(&sandbox, generation);
        }
    }

    /// Swaps in the table that a new watch has built.
    pub(super) fn replace(&self, table: RouteTable) {
        // The old table is slow to free, so it is dropped after the lock is released.
        let old = self.table.write().replace_with(table);
        drop(old);
        for Placement { sandbox, version, .. } in self.table.read().placements().map(Arc::as_ref) {
            self.label_accesses.publish(sandbox, *version);
            self.generations.publish(&sandbox.id, sandbox.token_generation);
        }
    }

    pub(super) fn sweep(&self) {
        self.generations.sweep();
        self.label_accesses.sweep();
        self.table.write().sweep();
    }
}
