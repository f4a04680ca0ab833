//! Tenants' templates. A template is its builds: one that is ready is a version, and tags lead to
//! versions. A sandbox holds its own images, so none of this can harm one.

use coppice_proto::{
    Code, Result,
    cluster::{self, DEFAULT_TAG, build::State, template_build, template_name},
};

use super::{Index, Ledger, Outcome, Row, Step, Verdict};
use crate::stored::{Answer, Build, EndBuild, Flavor, SetTag, Version, WarmMachine};

/// Of each template, this many failed builds are kept, and as many versions that nothing names.
const OLD_BUILDS: usize = 10;

impl Ledger {
    pub fn build(&self, tenant: &str, id: &str) -> Result<Build> {
        let found = self.builds.get(id).filter(|build| build.tenant == tenant);
        found.ok_or_else(|| Code::NotFound.because(format!("there is no build {id:.80}")))
    }

    /// Oldest first.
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
        match found.filter(|it| it.about.template == name && it.about.state() == State::Ready) {
            Some(build) => Ok(build),
            None => {
                self.builds_of(tenant, name)?;
                Err(Code::NotFound.because(format!("template {name} has {lack}")))
            }
        }
    }

    /// Those that have neither a tag nor a pool, oldest first.
    fn unnamed_builds(&self, tenant: &str, name: &str) -> Result<Vec<Build>> {
        let pools: Vec<_> = self.pools.all().filter(|pool| pool.tenant() == tenant).collect();
        let has_pool = |build: &Build| pools.iter().any(|it| it.template == build.version_name());
        let mut builds = self.builds_of(tenant, name)?;
        builds.retain(|build| build.about.tags.is_empty() && !has_pool(build));
        Ok(builds)
    }

    fn tagged(&self, tenant: &str, template: &str, tag: &str) -> Option<Build> {
        self.builds.find(Index::Label { tenant, key: template, value: tag }).next()
    }
}

impl Step<'_> {
    pub(super) fn begin_build(&mut self, about: cluster::Build) -> Verdict {
        if self.ledger.builds.contains(&about.id) {
            return Err(Code::Conflict.because(format!("build {} has begun", about.id)).into());
        }
        let answer = Answer { build: Some(about.id.clone()), ..Answer::default() };
        let about = cluster::Build { created_unix_ms: self.now_ms, ..about };
        let (tenant, serial) = (self.tenant.clone(), self.next_serial());
        self.ledger.builds.put(&Build { about, tenant, serial, log: None });
        Ok(Outcome::Done(answer.into()))
    }

    pub(super) fn add_version(&mut self, Version { template, twin }: Version) -> Result<()> {
        self.under_way(template_build(&template.name).unwrap_or_default())?;
        let machines = twin.iter().flat_map(|twin| self.ledger.warm.find(Index::Children(twin)));
        for warm in machines.collect::<Vec<_>>() {
            let flavor = Flavor { template: template.name.clone(), ..warm.flavor };
            self.ledger.warm.put(&WarmMachine { flavor, ..warm });
        }
        self.ledger.templates.put(&template);
        Ok(())
    }

    pub(super) fn end_build(&mut self, EndBuild { build, error, tags }: EndBuild) -> Result<()> {
        let mut build = self.under_way(&build)?;
        // Before the tags move, so that the version last in service stays to be rolled back to.
        let unnamed = self.ledger.unnamed_builds(&build.tenant, &build.about.template)?;
        build.about.ended_unix_ms = Some(self.now_ms);
        if error.is_some() {
            (build.about.state, build.about.error) = (State::Failed.into(), error);
            self.remove_version(&build);
        } else {
            build.about.set_state(State::Ready);
            for tag in tags {
                self.move_tag(&mut build, tag);
            }
        }
        self.ledger.builds.put(&build);

        let alike = unnamed.iter().filter(|it| it.about.state() == build.about.state());
        // The last place is for this build, or for the one that it displaces.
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
        for pool in self.ledger.pools.detach() {
            if pool.tenant() == self.tenant && template_name(&pool.template) == name {
                self.ledger.pools.remove(&pool.key());
            }
        }
        Ok(())
    }

    pub(super) fn under_way(&self, id: &str) -> Result<Build> {
        let build = self.ledger.builds.get(id).filter(|it| it.about.state() == State::Building);
        build.ok_or_else(|| Code::NotFound.because(format!("build {id} is no longer under way")))
    }

    fn move_tag(&mut self, build: &mut Build, tag: String) {
        if build.about.tags.contains(&tag) {
            return;
        }
        if let Some(holder) = self.ledger.tagged(&build.tenant, &build.about.template, &tag) {
            self.untag(holder, &tag);
        }
        build.about.tags.push(tag);
        build.about.tags.sort();
    }

    /// A version with no tag keeps its disk, and is booted again if it is ever wanted.
    fn untag(&mut self, mut build: Build, tag: &str) {
        build.about.tags.retain(|it| it != tag);
        if build.about.tags.is_empty() {
            self.remove_machines(&build);
        }
        self.ledger.builds.put(&build);
    }

    fn remove_build(&mut self, build: &Build) {
        self.remove_version(build);
        self.ledger.builds.remove(&build.about.id);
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
    /// That of its row among the templates, which sandboxes and machines go by.
    pub fn version_name(&self) -> String {
        format!("{}@{}", self.about.template, self.about.id)
    }
}

impl Row for Build {
    fn key(&self) -> String {
        self.about.id.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let (tenant, name) = (self.tenant.as_str(), self.about.template.as_str());
        let mut listed = vec![Index::Tenant(tenant), Index::Name { tenant, name }];
        listed.extend(self.about.tags.iter().map(|value| Index::Label {
            tenant,
            key: name,
            value,
        }));
        listed.extend((self.about.state() == State::Building).then_some(Index::Building));
        listed.into_iter().map(|index| (index, self.serial)).collect()
    }
}
