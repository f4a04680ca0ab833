//! This ingress's copy of the keys, and of the routes to sandboxes.
//!
//! Routes come from two sides, in no order: from the watch, and in the answers to our own calls.
//! The higher version wins. A route stays for good only if the watch gave it and it leads to a
//! worker, since then the watch will also tell of its end. Any other lasts until the second sweep
//! after it came, which is long enough to outrank a late answer or to be confirmed by the watch.

use std::{collections::HashMap, sync::Arc};

use coppice_proto::cluster::{ApiKey, Route, RouteUpdate, Sandbox, State};

#[derive(Default)]
pub struct Routes {
    caught_up: bool,
    /// By digest.
    keys: HashMap<Vec<u8>, ApiKey>,
    /// By id.
    entries: HashMap<String, Entry>,
    /// Ids, by tenant and name.
    names: HashMap<(String, String), String>,
}

/// A [`Route`] that is known to name its sandbox.
#[derive(Debug)]
pub struct Placement {
    pub sandbox: Sandbox,
    pub epoch: u64,
    pub endpoint: String,
    version: u64,
}

struct Entry {
    placement: Arc<Placement>,
    tenure: Tenure,
}

#[derive(Clone, Copy, PartialEq)]
enum Tenure {
    Lasting,
    Fresh,
    Swept,
}

impl Routes {
    pub fn has_caught_up(&self) -> bool {
        self.caught_up
    }

    pub fn key(&self, digest: &[u8]) -> Option<&ApiKey> {
        self.keys.get(digest)
    }

    /// A tenant's sandbox, by id or name.
    pub fn find(&self, tenant: &str, sandbox: &str) -> Option<Arc<Placement>> {
        let named = || self.entries.get(self.names.get(&(tenant.to_owned(), sandbox.to_owned()))?);
        let placement = &self.entries.get(sandbox).or_else(named)?.placement;
        (placement.sandbox.tenant == tenant).then(|| Arc::clone(placement))
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &str> {
        self.entries.values().map(|entry| entry.placement.endpoint.as_str())
    }

    /// Takes in a message of the watch.
    pub fn apply(&mut self, update: RouteUpdate) {
        self.caught_up |= update.caught_up;
        self.keys.extend(update.keys.into_iter().map(|key| (key.digest.to_vec(), key)));
        for placement in update.routes.into_iter().map(Placement::from) {
            let placed =
                !placement.endpoint.is_empty() && placement.sandbox.state() != State::Deleted;
            self.insert(Arc::new(placement), if placed { Tenure::Lasting } else { Tenure::Fresh });
        }
    }

    /// Takes in the route that a call answered with.
    pub fn learn(&mut self, placement: Arc<Placement>) {
        self.insert(placement, Tenure::Fresh);
    }

    /// Gives way to the copy that a new watch has built, keeping what may be newer than that.
    pub fn replace_with(&mut self, new: Self) {
        for entry in std::mem::replace(self, new).entries.into_values() {
            if entry.tenure != Tenure::Lasting {
                self.insert(entry.placement, entry.tenure);
            }
        }
    }

    pub fn sweep(&mut self) {
        self.entries.retain(|_, entry| match entry.tenure {
            Tenure::Lasting => true,
            Tenure::Fresh => {
                entry.tenure = Tenure::Swept;
                true
            }
            Tenure::Swept => false,
        });
        self.names.retain(|_, id| self.entries.contains_key(id));
    }

    fn insert(&mut self, placement: Arc<Placement>, mut tenure: Tenure) {
        let id = &placement.sandbox.id;
        if let Some(old) = self.entries.get(id) {
            if old.placement.version > placement.version {
                return;
            }
            if old.placement.version == placement.version && old.tenure == Tenure::Lasting {
                tenure = Tenure::Lasting;
            }
            // Another sandbox may have taken the name since.
            if let Some(name) = old.placement.name().filter(|name| self.names.get(name) == Some(id))
            {
                self.names.remove(&name);
            }
        }
        if let Some(name) = placement.name() {
            self.names.insert(name, id.clone());
        }
        self.entries.insert(id.clone(), Entry { placement, tenure });
    }
}

impl Placement {
    pub fn is_running(&self) -> bool {
        self.sandbox.state() == State::Running && !self.endpoint.is_empty()
    }

    fn name(&self) -> Option<(String, String)> {
        let name = self.sandbox.name.clone().filter(|_| self.sandbox.state() != State::Deleted)?;
        Some((self.sandbox.tenant.clone(), name))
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

    impl Routes {
        fn watched(&mut self, route: Route) {
            self.apply(RouteUpdate { routes: vec![route], ..RouteUpdate::default() });
        }

        fn answered(&mut self, route: Route) {
            self.learn(Arc::new(route.into()));
        }

        fn version(&self, sandbox: &str) -> Option<u64> {
            Some(self.find("t", sandbox)?.version)
        }
    }

    #[test]
    fn a_late_answer_does_not_revive_a_deleted_sandbox() {
        let mut routes = Routes::default();
        routes.watched(route("a", "web", 2, State::Deleted));
        routes.sweep();
        routes.answered(route("a", "web", 1, State::Running));
        assert_eq!((routes.version("a"), routes.version("web")), (Some(2), None));
    }

    #[test]
    fn only_watched_routes_to_a_worker_outlast_the_sweeps() {
        let mut routes = Routes::default();
        routes.watched(route("deleted", "n1", 1, State::Deleted));
        routes.watched(route("suspended", "n2", 1, State::Suspended));
        routes.answered(route("unconfirmed", "n3", 1, State::Running));
        routes.answered(route("confirmed", "n4", 1, State::Running));
        routes.watched(route("confirmed", "n4", 1, State::Running));
        routes.answered(route("confirmed", "n4", 1, State::Running));
        routes.sweep();
        routes.sweep();
        assert_eq!(routes.entries.keys().collect::<Vec<_>>(), ["confirmed"]);
        assert_eq!(routes.names.values().collect::<Vec<_>>(), ["confirmed"]);
    }

    #[test]
    fn a_name_stays_with_its_new_owner_when_the_old_one_lets_go_late() {
        let mut routes = Routes::default();
        routes.watched(route("a", "web", 1, State::Running));
        routes.answered(route("b", "web", 3, State::Running));
        routes.watched(route("a", "old", 2, State::Running));
        assert_eq!((routes.version("web"), routes.version("old")), (Some(3), Some(2)));
    }

    #[test]
    fn a_tenant_finds_only_its_own() {
        let mut routes = Routes::default();
        routes.watched(route("a", "web", 1, State::Running));
        assert!(routes.find("other", "a").is_none() && routes.find("other", "web").is_none());
    }

    #[test]
    fn a_new_watch_drops_what_ended_meanwhile_and_keeps_newer_answers() {
        let (mut routes, mut new) = (Routes::default(), Routes::default());
        routes.watched(route("gone", "n1", 1, State::Running));
        routes.answered(route("a", "n2", 5, State::Running));
        new.watched(route("a", "n2", 4, State::Running));
        routes.replace_with(new);
        assert_eq!((routes.version("gone"), routes.version("a")), (None, Some(5)));
    }
}
