//! Templates: finding, listing, tagging and deleting them.
//!
//! ```text
//! request ─► build ─► assembly (a worker makes the disk) ─► prepare (and boots it) ─► tags move
//!              └─► journal          ▲ files                     ▲
//!                                                     a create at a new size, or of a built-in
//! ```

mod assembly;
mod build;
mod built_in;
mod files;
mod journal;
mod prepare;
mod request;

use std::collections::BTreeMap;

use coppice_proto::{
    BuildId, Call, Code, Result,
    cluster::{
        self, BuildLine, DEFAULT_TAG, Size, SizeChoice, TagRequest, build::State, build_line,
        template_name,
    },
};

pub use self::{
    build::{Runs, abandon_builds},
    prepare::{Flights, Preparation},
};
use super::{Leader, validate};
use crate::{
    ledger::{Index, Ledger},
    stored::{Build, Command, Outbound, SetTag},
};

/// What a template's name, with its tag or its build, stands for now.
pub struct Version {
    /// Of its row in the ledger.
    pub name: String,
    pub is_built_in: bool,
    size: Size,
    least_disk_mib: u32,
}

impl Version {
    pub fn find(ledger: &Ledger, tenant: &str, reference: &str) -> Result<Self> {
        let bare = reference.strip_suffix(DEFAULT_TAG).and_then(|it| it.strip_suffix(':'));
        if let Some(&built_in::BuiltIn { name, size, least_disk_mib, .. }) =
            built_in::find(bare.unwrap_or(reference))
        {
            return Ok(Self { name: name.into(), is_built_in: true, size, least_disk_mib });
        }
        if built_in::find(template_name(reference)).is_some() {
            let message =
                format!("there is no {reference:.80}: a built-in template has no versions");
            return Err(Code::NotFound.because(message));
        }
        let build = ledger.version(tenant, reference)?;
        let (name, size) = (build.version_name(), build.about.size.unwrap_or_default());
        Ok(Self { name, is_built_in: false, size, least_disk_mib: size.disk_mib })
    }

    /// The chosen size, with the template's own for what was left out.
    pub fn size(&self, choice: Option<SizeChoice>) -> Result<Size> {
        let (size, least) = (validate::size(self.size, choice)?, self.least_disk_mib);
        if size.disk_mib < least {
            return Err(validate::invalid(format!(
                "disk_mib is {}, and must be at least the {least} of template {}",
                size.disk_mib,
                template_name(&self.name)
            )));
        }
        Ok(size)
    }
}

impl Leader {
    /// The built-in ones, and then the tenant's by name.
    pub async fn templates(&self, call: &Call) -> Result<Vec<cluster::Template>> {
        let read = |ledger: &Ledger| {
            let mut own = BTreeMap::<String, Vec<Build>>::new();
            for build in ledger.builds.find(Index::Tenant(&call.tenant)) {
                own.entry(build.about.template.clone()).or_default().push(build);
            }
            let built_in = built_in::ALL.iter().map(|it| cluster::Template {
                name: it.name.into(),
                built: ledger.templates.contains(it.name),
                progress: self.flights.progress(it.name),
                default_size: Some(it.size),
                built_in: true,
                tags: BTreeMap::new(),
            });
            built_in.chain(own.into_iter().map(|(name, all)| self.summary(name, &all))).collect()
        };
        self.replica.read(read).await
    }

    fn summary(&self, name: String, builds: &[Build]) -> cluster::Template {
        let progress = builds.iter().rev().find_map(|build| {
            let step = self.runs.journal(&build.about.id).map(|journal| journal.step());
            step.or_else(|| self.flights.progress(&build.version_name()))
        });
        let all = builds.iter().map(|build| &build.about);
        let tags =
            all.clone().flat_map(|it| it.tags.iter().map(|tag| (tag.clone(), it.id.clone())));
        let default = all.clone().max_by_key(|it| it.tags.iter().any(|tag| tag == DEFAULT_TAG));
        cluster::Template {
            name,
            built: all.clone().any(|it| it.state() == State::Ready),
            progress,
            default_size: default.and_then(|it| it.size),
            built_in: false,
            tags: tags.collect(),
        }
    }

    pub async fn list_builds(&self, call: &Call, name: &str) -> Result<Vec<cluster::Build>> {
        if built_in::find(name).is_some() {
            return Ok(Vec::new());
        }
        let builds = self.replica.read(|ledger| ledger.builds_of(&call.tenant, name)).await??;
        Ok(builds.into_iter().rev().map(|build| build.about).collect())
    }

    pub async fn set_tag(&self, call: &Call, request: &TagRequest) -> Result<cluster::Build> {
        let TagRequest { template, tag, target } = request;
        request::name(template)?;
        let joint = if BuildId::could_be(target) { '@' } else { ':' };
        let plan = |ledger: &Ledger| {
            let mut build = ledger.version(&call.tenant, &format!("{template}{joint}{target}"))?;
            build.about.tags.push(tag.clone());
            request::tags(build.about.tags)?;
            let (template, tag, build) = (template.clone(), tag.clone(), Some(build.about.id));
            Ok(Command::SetTag(SetTag { template, tag, build }))
        };
        self.at_once(call, plan).await?;
        let tagged = format!("{template}:{tag}");
        Ok(self.replica.peek(|ledger| ledger.version(&call.tenant, &tagged))?.about)
    }

    pub async fn delete_tag(&self, call: &Call, request: &TagRequest) -> Result<()> {
        let TagRequest { template, tag, .. } = request.clone();
        request::name(&template)?;
        request::tags(vec![tag.clone()])?;
        let command = Command::SetTag(SetTag { template, tag, build: None });
        self.at_once(call, |_| Ok(command.clone())).await.map(drop)
    }

    pub async fn delete_template(&self, call: &Call, name: &str) -> Result<()> {
        request::name(name)?;
        self.at_once(call, |_| Ok(Command::DeleteTemplate(name.into()))).await?;
        self.replica.peek(|ledger| {
            self.runs.cancel(|job| !ledger.builds.contains(&job.id));
            let is_gone = |it: &str| built_in::find(it).is_none() && !ledger.templates.contains(it);
            self.flights.cancel(is_gone);
        });
        Ok(())
    }

    /// A build's VM, unlike a sandbox, is given its secrets only once.
    pub(super) async fn end_builds_using(&self, tenant: &str, secret: &str) {
        let uses = |owner: &str, policy: &Outbound| {
            owner == tenant && policy.secrets.iter().any(|name| name == secret)
        };
        self.replica.peek(|ledger| {
            self.flights.cancel(|version| {
                let template = ledger.templates.get(version).unwrap_or_default();
                template.outbound.as_ref().is_some_and(|policy| uses(template.tenant(), policy))
            });
        });
        for journal in self.runs.cancel(|job| uses(&job.tenant, &job.outbound)) {
            let why = format!("the secret {secret}, which this build uses, was deleted");
            journal.write(BuildLine::new(build_line::Kind::Note, why));
            journal.closed().await;
        }
    }
}
