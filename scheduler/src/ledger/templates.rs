//! Tenants' templates. A template is a set of builds. Each ready build is a version, and tags point
//! to versions. A sandbox keeps its own images, so no change here can harm one.

use coppice_proto::{
    Code, Result,
    cluster::{self, DEFAULT_TAG, build::State, template_build, template_name},
};

use super::{ApplyResult, Index, Ledger, Outcome, Row, Transaction};
use crate::stored::{Answer, Build, EndBuild, Flavor, SetTag, Version, WarmMachine};

/// Each template keeps this many failed builds, and as many versions with no tag or pool.
const OLD_BUILDS: usize = 10;

impl Ledger {
    pub fn build(&self, tenant: &str, id: &str) -> Result<Build> {
        let found = self.builds.get(id).filter(|build| build.tenant == tenant);
        found.ok_or_else(|| Code::NotFound.because(format!("there is no build {id:.80}")))
    }

    /// Lists a template's builds, oldest first.
    pub fn builds_of(&self, tenant: &str, name: &str) -> Result<Vec<Build>> {
        let all: Vec<_> = self.builds.find(Index::Name { tenant, name }).collect();
        if all.is_empty() {
            return Err(Code::NotFound.because(format!("there is no template {name:.80}")));
        }
        Ok(all)
    }

    /// The ready build that `NAME`, `NAME:TAG` or `NAME@BUILD` stands for.
    pub fn version(&self, tenant: &str, reference: &str) -> Result<Build> {
        let name = template_name(reference);
        let tag = reference.split_once(':').map_or(DEFAULT_TAG, |(_, tag)| tag);
        let (found, lack) = match template_build(reference) {
            Some(id) => (self.build(tenant, id).ok(), format!("no ready build {id:.80}")),
            None => (self.tagged(tenant, name, tag), format!("no version with the tag {tag:.80}")),
        };
        match found.filter(|it| it.info.template == name && it.info.state() == State::Ready) {
            Some(build) => Ok(build),
            None => {
                self.builds_of(tenant, name)?;
                Err(Code::NotFound.because(format!("template {name} has {lack}")))
            }
        }
    }

    /// Lists the builds that have neither a tag nor a pool, oldest first.
    fn unreferenced_builds(&self, tenant: &str, name: &str) -> Result<Vec<Build>> {
        let pools: Vec<_> = self.pools.all().filter(|pool| pool.tenant() == tenant).collect();
        let has_pool = |build: &Build| pools.iter().any(|it| it.template == build.version_name());
        let mut builds = self.builds_of(tenant, name)?;
        builds.retain(|build| build.info.tags.is_empty() && !has_pool(build));
        Ok(builds)
    }

    fn tagged(&self, tenant: &str, template: &str, tag: &str) -> Option<Build> {
        self.builds.find(Index::Label { tenant, key: template, value: tag }).next()
    }
}

impl Transaction<'_> {
    pub(super) fn begin_build(&mut self, info: cluster::Build) -> ApplyResult {
        if self.ledger.builds.contains(&info.id) {
            return Err(Code::Conflict.because(format!("build {} has begun", info.id)).into());
        }
        let answer = Answer { build: Some(info.id.clone()), ..Answer::default() };
        let info = cluster::Build { created_unix_ms: self.now_ms, ..info };
        let (tenant, serial) = (self.tenant.clone(), self.next_serial());
        self.ledger.builds.put(&Build { info, tenant, serial, log: None });
        Ok(Outcome::Done(answer.into()))
    }

    pub(super) fn add_version(
        &mut self,
        Version { template, identical_version }: Version,
    ) -> Result<()> {
        self.running_build(template_build(&template.name).unwrap_or_default())?;
        let machines = identical_version.iter().flat_map(|identical_version| {
            self.ledger.warm.find(Index::Children(identical_version))
        });
        for warm in machines.collect::<Vec<_>>() {
            let flavor = Flavor { template: template.name.clone(), ..warm.flavor };
            self.ledger.warm.put(&WarmMachine { flavor, ..warm });
        }
        self.ledger.templates.put(&template);
        Ok(())
    }

    pub(super) fn end_build(&mut self, EndBuild { build, error, tags }: EndBuild) -> Result<()> {
        let mut build = self.running_build(&build)?;
        // List these before the tags move, so that the version last in service is kept for a
        // rollback.
        let unnamed = self.ledger.unreferenced_builds(&build.tenant, &build.info.template)?;
        build.info.ended_unix_ms = Some(self.now_ms);
        if error.is_some() {
            (build.info.state, build.info.error) = (State::Failed.into(), error);
            self.remove_version(&build);
        } else {
            build.info.set_state(State::Ready);
            for tag in tags {
                self.move_tag(&mut build, tag);
            }
        }
        self.ledger.builds.put(&build);

        let alike = unnamed.iter().filter(|it| it.info.state() == build.info.state());
        // One slot is left for this build, or for the one that it replaces.
        alike.rev().skip(OLD_BUILDS - 1).for_each(|old| self.remove_build(old));
        Ok(())
    }

    pub(super) fn set_tag(&mut self, SetTag { template, tag, build }: SetTag) -> Result<()> {
        let Some(id) = build else {
            let holder = self.ledger.version(&self.tenant, &format!("{template}:{tag}"))?;
            self.untag(holder, &tag);
            return Ok(());
        };
        let mut build = self.ledger.version(&self.tenant, &format!("{template}@{id}"))?;
        self.move_tag(&mut build, tag);
        self.ledger.builds.put(&build);
        Ok(())
    }

    pub(super) fn delete_template(&mut self, name: &str) -> Result<()> {
        for build in self.ledger.builds_of(&self.tenant, name)? {
            self.remove_build(&build);
        }
        for pool in self.ledger.pools.iter_frozen() {
            if pool.tenant() == self.tenant && template_name(&pool.template) == name {
                self.ledger.pools.remove(&pool.key());
            }
        }
        Ok(())
    }

    pub(super) fn running_build(&self, id: &str) -> Result<Build> {
        let build = self.ledger.builds.get(id).filter(|it| it.info.state() == State::Building);
        build.ok_or_else(|| Code::NotFound.because(format!("build {id} is no longer under way")))
    }

    fn move_tag(&mut self, build: &mut Build, tag: String) {
        if build.info.tags.contains(&tag) {
            return;
        }
        if let Some(holder) = self.ledger.tagged(&build.tenant, &build.info.template, &tag) {
            self.untag(holder, &tag);
        }
        build.info.tags.push(tag);
        build.info.tags.sort();
    }

    /// A version with no tag keeps its disk, and is booted again if it is ever wanted.
    fn untag(&mut self, mut build: Build, tag: &str) {
        build.info.tags.retain(|it| it != tag);
        if build.info.tags.is_empty() {
            self.remove_machines(&build);
        }
        self.ledger.builds.put(&build);
    }

    fn remove_build(&mut self, build: &Build) {
        self.remove_version(build);
        self.ledger.builds.remove(&build.info.id);
    }

    fn remove_version(&mut self, build: &Build) {
        self.remove_machines(build);
        self.ledger.templates.remove(&build.version_name());
    }

    fn remove_machines(&mut self, build: &Build) {
        for key in self.ledger.warm.ids(Index::Children(&build.version_name())) {
            self.ledger.warm.remove(&key);
        }
    }
}

impl Build {
    /// The key of this version's row in `templates`. Sandboxes and warm machines refer to it.
    pub fn version_name(&self) -> String {
        format!("{}@{}", self.info.template, self.info.id)
    }
}

impl Row for Build {
    fn key(&self) -> String {
        self.info.id.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let (tenant, name) = (self.tenant.as_str(), self.info.template.as_str());
        let mut listed = vec![Index::Tenant(tenant), Index::Name { tenant, name }];
        listed.extend(self.info.tags.iter().map(|value| Index::Label { tenant, key: name, value }));
        listed.extend((self.info.state() == State::Building).then_some(Index::Building));
        listed.into_iter().map(|index| (index, self.serial)).collect()
    }
}
