//! This ingress's copy of the routes to sandboxes that have a worker.
//!
//! Routes arrive from the watch and in the replies to this gateway's own calls, in any order. The
//! higher version wins. A route is kept indefinitely only if it came from the watch, since the
//! watch will also report its end. Any other is kept until the second sweep after it arrived, which
//! gives the watch time to confirm it. For a sandbox with no worker only the version is kept, for
//! the same time, so that a late reply cannot revive its route.

use std::{collections::HashMap, mem, sync::Arc};

use bytes::Bytes;
use coppice_proto::{
    SandboxId,
    cluster::{Route, RouteUpdate, Sandbox, State},
};

#[derive(Default)]
pub struct RouteTable {
    /// Every scheduler's endpoint.
    pub schedulers: Vec<String>,
    pub port_key: Bytes,
    caught_up: bool,
    entries: HashMap<SandboxId, Entry>,
    /// Ids, by tenant and name.
    names: HashMap<(String, String), SandboxId>,
    /// Versions by id: those since the last sweep, and those from before it.
    unplaced: [HashMap<SandboxId, u64>; 2],
}

/// A [`Route`] whose sandbox is always present.
#[derive(Debug)]
pub struct Placement {
    pub sandbox: Sandbox,
    pub epoch: u64,
    pub endpoint: String,
    pub(super) version: u64,
}

struct Entry {
    placement: Arc<Placement>,
    retention: Retention,
}

#[derive(Clone, Copy, PartialEq)]
enum Retention {
    Watched,
    Fresh,
    Swept,
}

impl RouteTable {
    pub fn has_caught_up(&self) -> bool {
        self.caught_up
    }

    /// Any tenant's sandbox.
    pub fn by_id(&self, id: &str) -> Option<Arc<Placement>> {
        self.entries.get(id).map(|entry| Arc::clone(&entry.placement))
    }

    /// A tenant's sandbox, by id or name.
    pub fn find(&self, tenant: &str, sandbox: &str) -> Option<Arc<Placement>> {
        let named =
            || self.by_id(self.names.get(&(tenant.to_owned(), sandbox.to_owned()))?.as_str());
        self.by_id(sandbox).filter(|it| it.sandbox.tenant == tenant).or_else(named)
    }

    pub fn placements(&self) -> impl ExactSizeIterator<Item = &Arc<Placement>> {
        self.entries.values().map(|entry| &entry.placement)
    }

    /// Applies a message from the watch.
    pub fn apply(&mut self, update: RouteUpdate) {
        self.caught_up |= update.caught_up;
        if !update.schedulers.is_empty() {
            self.schedulers = update.schedulers;
        }
        if !update.port_key.is_empty() {
            self.port_key = Bytes::copy_from_slice(&update.port_key);
        }
        for route in update.routes {
            self.insert(Arc::new(route.into()), Retention::Watched);
        }
    }

    /// Stores the route that a call returned.
    pub fn cache_route(&mut self, placement: Arc<Placement>) {
        self.insert(placement, Retention::Fresh);
    }

    /// Replaces this table with one that a new watch has built, keeping the entries that may be
    /// newer. Returns the old table, which can be slow to free.
    pub fn replace_with(&mut self, new: Self) -> Self {
        let mut old = mem::replace(self, new);
        for entry in old.entries.values().filter(|entry| entry.retention != Retention::Watched) {
            self.insert(Arc::clone(&entry.placement), entry.retention);
        }
        for (id, version) in mem::take(&mut old.unplaced).into_iter().flatten() {
            if self.is_up_to_date(&id, version) {
                self.remove(&id);
                self.unplaced[0].insert(id, version);
            }
        }
        old
    }

    pub fn sweep(&mut self) {
        self.entries.retain(|_, entry| match entry.retention {
            Retention::Watched => true,
            Retention::Fresh => {
                entry.retention = Retention::Swept;
                true
            }
            Retention::Swept => false,
        });
        self.names.retain(|_, id| self.entries.contains_key(id));
        self.unplaced[1] = mem::take(&mut self.unplaced[0]);
    }

    fn insert(&mut self, placement: Arc<Placement>, mut retention: Retention) {
        let id = SandboxId::from_stored(&placement.sandbox.id);
        if !self.is_up_to_date(&id, placement.version) {
            return;
        }
        let old = self.remove(&id).filter(|old| old.placement.version == placement.version);
        if old.is_some_and(|old| old.retention == Retention::Watched) {
            retention = Retention::Watched;
        }
        if placement.endpoint.is_empty() || placement.sandbox.state() == State::Deleted {
            self.unplaced[0].insert(id, placement.version);
            return;
        }
        if let Some(name) = placement.name() {
            self.names.insert(name, id.clone());
        }
        self.entries.insert(id, Entry { placement, retention });
    }

    fn is_up_to_date(&self, id: &SandboxId, version: u64) -> bool {
        let placed = self.entries.get(id).map(|entry| &entry.placement.version);
        let unplaced = self.unplaced.iter().filter_map(|versions| versions.get(id));
        unplaced.chain(placed).all(|known| *known <= version)
    }

    fn remove(&mut self, id: &SandboxId) -> Option<Entry> {
        let old = self.entries.remove(id)?;
        // Another sandbox may have taken the name since.
        let still_its = |name: &_| self.names.get(name).is_some_and(|owner| owner == id);
        if let Some(name) = old.placement.name().filter(still_its) {
            self.names.remove(&name);
        }
        Some(old)
    }
}

impl Placement {
    pub fn is_running(&self) -> bool {
        self.sandbox.state() == State::Running && !self.endpoint.is_empty()
    }

    fn name(&self) -> Option<(String, String)> {
        self.sandbox.name.clone().map(|name| (self.sandbox.tenant.clone(), name))
    }
}

impl From<Route> for Placement {
    fn from(Route { sandbox, version, epoch, endpoint }: Route) -> Self {
        Self { sandbox: sandbox.unwrap_or_default(), epoch, endpoint, version }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(id: &str, name: &str, version: u64, state: State) -> Route {
        let sandbox = Sandbox {
            id: id.into(),
            tenant: "t".into(),
            name: Some(name.into()),
            state: state.into(),
            ..Sandbox::default()
        };
        let endpoint = if state == State::Running { "unix:///w" } else { "" };
        Route { sandbox: Some(sandbox), version, epoch: 1, endpoint: endpoint.into() }
    }

    impl RouteTable {
        fn watched(&mut self, route: Route) {
            self.apply(RouteUpdate { routes: vec![route], ..RouteUpdate::default() });
        }

        fn answered(&mut self, route: Route) {
            self.cache_route(Arc::new(route.into()));
        }

        fn version(&self, sandbox: &str) -> Option<u64> {
            Some(self.find("t", sandbox)?.version)
        }
    }

    #[test]
    fn a_late_answer_does_not_revive_a_deleted_sandbox() {
        let mut routes = RouteTable::default();
        routes.watched(route("a", "web", 2, State::Deleted));
        routes.sweep();
        routes.answered(route("a", "web", 1, State::Running));
        assert_eq!((routes.version("a"), routes.version("web")), (None, None));
    }

    #[test]
    fn only_watched_routes_to_a_worker_outlast_the_sweeps() {
        let mut routes = RouteTable::default();
        routes.watched(route("deleted", "n1", 1, State::Deleted));
        routes.watched(route("suspended", "n2", 1, State::Suspended));
        routes.answered(route("unconfirmed", "n3", 1, State::Running));
        routes.answered(route("confirmed", "n4", 1, State::Running));
        routes.watched(route("confirmed", "n4", 1, State::Running));
        routes.answered(route("confirmed", "n4", 1, State::Running));
        assert!(routes.by_id("deleted").is_none() && routes.by_id("suspended").is_none());
        routes.sweep();
        routes.sweep();
        assert!(routes.unplaced.iter().all(HashMap::is_empty));
        assert_eq!(routes.entries.keys().map(SandboxId::as_str).collect::<Vec<_>>(), ["confirmed"]);
        assert_eq!(routes.names.values().map(SandboxId::as_str).collect::<Vec<_>>(), ["confirmed"]);
    }

    #[test]
    fn a_late_rename_does_not_take_a_name_from_its_new_owner() {
        let mut routes = RouteTable::default();
        routes.watched(route("a", "web", 1, State::Running));
        routes.answered(route("b", "web", 3, State::Running));
        routes.watched(route("a", "old", 2, State::Running));
        assert_eq!((routes.version("web"), routes.version("old")), (Some(3), Some(2)));
    }

    #[test]
    fn a_tenant_finds_only_its_own() {
        let mut routes = RouteTable::default();
        routes.watched(route("a", "web", 1, State::Running));
        assert!(routes.find("other", "a").is_none() && routes.find("other", "web").is_none());
    }

    #[test]
    fn a_new_watch_drops_what_ended_meanwhile_and_keeps_newer_answers() {
        let (mut routes, mut new) = (RouteTable::default(), RouteTable::default());
        routes.watched(route("gone", "n1", 1, State::Running));
        routes.answered(route("a", "n2", 5, State::Running));
        new.watched(route("a", "n2", 4, State::Running));
        routes.answered(route("b", "n3", 7, State::Deleted));
        new.watched(route("b", "n3", 6, State::Running));
        routes.replace_with(new);
        assert_eq!(routes.version("b"), None);
        assert_eq!((routes.version("gone"), routes.version("a")), (None, Some(5)));
    }
}
