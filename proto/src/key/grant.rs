//! What an API key may do. Gateways and the scheduler both decide with these functions.
//!
//! A key's [`Grant`] has a [`Scope`], which says what it may do, and a reach, which says to which
//! sandboxes and volumes. A child key starts from its parent's grant and can only add limits to it, so at any
//! moment it reaches a subset of what its parent does, however labels change.

use std::collections::BTreeMap;

use crate::{
    Code, Result,
    cluster::{ApiKey, Grant, Scope},
    limits,
};

type Labels = BTreeMap<String, String>;
/// Volumes' ids, each with whether it may only be read.
type Volumes = BTreeMap<String, bool>;

static FULL: Grant = Grant {
    scope: Scope::Manage as i32,
    sandbox: None,
    labels: Labels::new(),
    volumes: Volumes::new(),
};

impl Scope {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Use => "use",
            Self::Manage => "manage",
        }
    }
}

impl Grant {
    /// The grant of a key that may do everything in its tenant.
    pub fn full() -> &'static Self {
        &FULL
    }

    pub fn is_full(&self) -> bool {
        *self == FULL
    }

    /// Whether the key is limited to one sandbox, to labels or to volumes.
    pub fn is_limited(&self) -> bool {
        self.sandbox.is_some() || !self.labels.is_empty() || !self.volumes.is_empty()
    }

    pub fn allows(&self, scope: Scope) -> bool {
        self.scope() >= scope
    }

    /// Whether the key reaches the sandbox of its tenant that has this id and these labels.
    pub fn reaches(&self, id: &str, labels: &Labels) -> bool {
        self.sandbox.as_ref().is_none_or(|only| only == id)
            && self.labels.iter().all(|(name, value)| labels.get(name) == Some(value))
    }

    pub fn require_scope(&self, scope: Scope) -> Result<()> {
        if self.allows(scope) {
            return Ok(());
        }
        let (needed, held) = (scope.name(), self.scope().name());
        Err(Code::Forbidden
            .because(format!("this needs the scope `{needed}`, and the API key has `{held}`")))
    }

    /// Refuses a limited key. `action` completes the error's sentence, as "manage secrets" does.
    pub fn require_whole_tenant(&self, action: &str) -> Result<()> {
        if !self.is_limited() {
            return Ok(());
        }
        let limit = match self.sandbox {
            Some(_) => "one sandbox",
            None if self.labels.is_empty() => "volumes",
            None => "labels",
        };
        Err(Code::Forbidden
            .because(format!("an API key that is limited to {limit} cannot {action}")))
    }

    /// Adds the key's labels to `labels`, and refuses one that has another value there.
    pub fn add_labels_to(&self, labels: &mut Labels) -> Result<()> {
        for (name, value) in &self.labels {
            labels.entry(name.clone()).or_insert_with(|| value.clone());
        }
        self.require_labels(labels)
    }

    /// Refuses labels that would put a sandbox out of the key's reach.
    pub fn require_labels(&self, labels: &Labels) -> Result<()> {
        match self.labels.iter().find(|(name, value)| labels.get(*name) != Some(value)) {
            Some((name, value)) => Err(Code::Forbidden.because(format!(
                "the API key is limited to the label {name}={value}, which it cannot change"
            ))),
            None => Ok(()),
        }
    }

    /// The grant of a child key. Whatever is not given stays as it is, except that a child for fewer
    /// sandboxes gets only the volumes that it names. `sandbox` is an id.
    pub fn narrow(
        &self,
        scope: Option<Scope>,
        sandbox: Option<String>,
        mut labels: Labels,
        mut volumes: Volumes,
    ) -> Result<Self> {
        let scope = scope.unwrap_or(self.scope());
        self.require_scope(scope)?;
        if self.sandbox.is_some() && sandbox.is_some() && sandbox != self.sandbox {
            self.require_whole_tenant("make a key for another sandbox")?;
        }
        if sandbox.is_none() && labels.is_empty() && volumes.is_empty() {
            volumes.clone_from(&self.volumes);
        }
        if let Some((id, _)) = volumes.iter().find(|(id, read_only)| !self.grants(id, **read_only))
        {
            self.require_whole_tenant(&format!("grant more than it was granted of volume {id}"))?;
        }
        self.add_labels_to(&mut labels)?;
        let sandbox = sandbox.or_else(|| self.sandbox.clone());
        Ok(Self { scope: scope.into(), sandbox, labels, volumes })
    }

    /// Whether the key may read the volume with this id, and write it too unless `read_only` is set.
    pub fn grants(&self, volume: &str, read_only: bool) -> bool {
        !self.is_limited() || self.volumes.get(volume).is_some_and(|only| read_only || !only)
    }
}

impl ApiKey {
    pub fn effective_grant(&self) -> &Grant {
        self.grant.as_ref().unwrap_or(&FULL)
    }

    /// The id of the key that made this one.
    pub fn parent(&self) -> Option<&str> {
        self.ancestors.last().map(String::as_str)
    }

    /// Whether the key counts against [`limits::SHORT_LIVED_KEYS`] instead of [`limits::KEYS`].
    pub fn is_short_lived(&self) -> bool {
        let latest = self.created_unix_ms + u64::from(limits::SHORT_LIVED_KEY_S) * 1000;
        self.effective_grant().sandbox.is_some()
            && self.expires_unix_ms.is_some_and(|at| at <= latest)
    }

    /// Whether this key may list and revoke `other`. Every key oversees itself and its descendants.
    /// One that an operator made also oversees every key that its tenant made, and an admin key
    /// oversees all of its tenant's. Both keys must have their `id`.
    pub fn oversees(&self, other: &Self) -> bool {
        self.tenant == other.tenant
            && (self.admin
                || self.id == other.id
                || other.ancestors.contains(&self.id)
                || (self.parent().is_none() && other.parent().is_some()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCOPES: [Scope; 3] = [Scope::Read, Scope::Use, Scope::Manage];

    fn every_label_set() -> Vec<Labels> {
        let sets: [&[_]; 5] =
            [&[], &[("t", "a")], &[("t", "b")], &[("j", "1")], &[("t", "a"), ("j", "1")]];
        let owned = |&(name, value): &(&str, &str)| (name.to_owned(), value.to_owned());
        sets.iter().map(|set| set.iter().map(owned).collect()).collect()
    }

    fn every_grant() -> Vec<Grant> {
        let mut grants = Vec::new();
        for scope in SCOPES {
            for sandbox in [None, Some("x"), Some("y")] {
                let grant = |labels| Grant {
                    scope: scope.into(),
                    sandbox: sandbox.map(str::to_owned),
                    labels,
                    volumes: Volumes::new(),
                };
                grants.extend(every_label_set().into_iter().map(grant));
            }
        }
        grants
    }

    #[test]
    fn a_child_reaches_exactly_what_both_its_parent_and_its_request_do() {
        for parent in every_grant() {
            for asked in every_grant() {
                let Grant { sandbox, labels, .. } = asked.clone();
                let child = parent.narrow(Some(asked.scope()), sandbox, labels, Volumes::new());
                assert!(parent.allows(asked.scope()) || child.is_err());
                for id in ["x", "y", "z"] {
                    for labels in every_label_set() {
                        let both = parent.reaches(id, &labels) && asked.reaches(id, &labels);
                        let reached = child.as_ref().is_ok_and(|it| it.reaches(id, &labels));
                        assert_eq!(reached, both && parent.allows(asked.scope()), "{child:?}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_child_that_asks_for_nothing_has_its_parents_grant() {
        for parent in every_grant() {
            assert_eq!(parent.narrow(None, None, Labels::new(), Volumes::new()).unwrap(), parent);
        }
    }

    #[test]
    fn a_child_has_no_more_of_a_volume_than_its_parent() {
        let volumes = |id: &str, read_only| Volumes::from([(id.to_owned(), read_only)]);
        let parent =
            Grant::full().narrow(None, None, Labels::new(), volumes("data", true)).unwrap();
        assert!(parent.grants("data", true) && !parent.grants("data", false));
        let child = |sandbox: Option<&str>, volumes| {
            parent.narrow(None, sandbox.map(Into::into), Labels::new(), volumes)
        };
        assert!(child(None, volumes("data", false)).is_err());
        assert!(child(None, volumes("other", true)).is_err());
        assert_eq!(child(None, Volumes::new()).unwrap(), parent);
        assert!(!child(Some("x"), Volumes::new()).unwrap().grants("data", true));
    }

    #[test]
    fn a_scope_from_a_later_release_only_reads() {
        let grant = Grant { scope: 3, ..Grant::default() };
        assert_eq!(SCOPES.map(|scope| grant.allows(scope)), [true, false, false]);
    }
}
