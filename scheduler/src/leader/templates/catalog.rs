//! Lists, tags and deletes templates.

use std::{collections::BTreeMap, sync::Arc};

use coppice_proto::{
    BuildId, Call, Result,
    cluster::{self, DEFAULT_TAG, TagRequest, build::State},
};

use super::{builds::BuildCoordinator, built_in, prepare::TemplatePreparer, request};
use crate::{
    leader::{context::Context, proposer::Proposer},
    ledger::{Index, Ledger},
    stored::{Build, Command, SetTag},
};

pub struct TemplateCatalog {
    cx: Arc<Context>,
    proposer: Arc<Proposer>,
    preparer: Arc<TemplatePreparer>,
    builds: Arc<BuildCoordinator>,
}

impl TemplateCatalog {
    pub fn new(
        cx: &Arc<Context>,
        proposer: &Arc<Proposer>,
        preparer: &Arc<TemplatePreparer>,
        builds: &Arc<BuildCoordinator>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            proposer: proposer.clone(),
            preparer: preparer.clone(),
            builds: builds.clone(),
        }
    }

    /// Lists the built-in templates, and then the tenant's own by name.
    pub async fn templates(&self, call: &Call) -> Result<Vec<cluster::Template>> {
        let read = |ledger: &Ledger| {
            let mut own = BTreeMap::<String, Vec<Build>>::new();
            for build in ledger.builds.find(Index::Tenant(&call.tenant)) {
                own.entry(build.info.template.clone()).or_default().push(build);
            }
            let built_in = built_in::ALL.iter().map(|it| cluster::Template {
                name: it.name.into(),
                built: ledger.templates.contains(it.name),
                progress: self.preparer.progress(it.name),
                default_size: Some(it.size),
                built_in: true,
                tags: BTreeMap::new(),
            });
            built_in.chain(own.into_iter().map(|(name, all)| self.summary(name, &all))).collect()
        };
        self.cx.replica.read(read).await
    }

    fn summary(&self, name: String, builds: &[Build]) -> cluster::Template {
        let progress = builds.iter().rev().find_map(|build| {
            let id = BuildId::from_stored(&build.info.id);
            let step = self.builds.log_buffer(&id).map(|log_buffer| log_buffer.step());
            step.or_else(|| self.preparer.progress(&build.version_name()))
        });
        let all = builds.iter().map(|build| &build.info);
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
        let builds = self.cx.replica.read(|ledger| ledger.builds_of(&call.tenant, name)).await??;
        Ok(builds.into_iter().rev().map(|build| build.info).collect())
    }

    pub async fn set_tag(&self, call: &Call, request: &TagRequest) -> Result<cluster::Build> {
        let TagRequest { template, tag, target } = request;
        request::name(template)?;
        let separator = if BuildId::could_be(target) { '@' } else { ':' };
        let plan = |ledger: &Ledger| {
            let mut build =
                ledger.version(&call.tenant, &format!("{template}{separator}{target}"))?;
            build.info.tags.push(tag.clone());
            request::tags(build.info.tags)?;
            let (template, tag, build) = (template.clone(), tag.clone(), Some(build.info.id));
            Ok(Command::SetTag(SetTag { template, tag, build }))
        };
        self.proposer.propose_now(call, plan).await?;
        let tagged = format!("{template}:{tag}");
        Ok(self.cx.replica.read_local(|ledger| ledger.version(&call.tenant, &tagged))?.info)
    }

    pub async fn delete_tag(&self, call: &Call, request: &TagRequest) -> Result<()> {
        let TagRequest { template, tag, .. } = request.clone();
        request::name(&template)?;
        request::tags(vec![tag.clone()])?;
        let command = Command::SetTag(SetTag { template, tag, build: None });
        self.proposer.propose_now(call, |_| Ok(command.clone())).await.map(drop)
    }

    pub async fn delete_template(&self, call: &Call, name: &str) -> Result<()> {
        request::name(name)?;
        self.proposer.propose_now(call, |_| Ok(Command::DeleteTemplate(name.into()))).await?;
        self.builds.cancel_deleted();
        Ok(())
    }
}
