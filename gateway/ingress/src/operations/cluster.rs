//! Templates, and the upkeep of the store.

use coppice_proto::{
    Code, Result,
    api::{Collection, Page, Template, Verification},
    cluster::Empty,
};

use super::{Caller, Operations, Repeat, call};

impl Operations {
    pub async fn templates(&self, caller: &Caller) -> Result<Page<Template>> {
        let all = call!(self.scheduler().list_templates, caller, Repeat::Safe, Empty {}).await?;
        Ok(Page::new(all.items, None))
    }

    pub async fn template(&self, caller: &Caller, name: &str) -> Result<Template> {
        let mut all = self.templates(caller).await?.items.into_iter();
        all.find(|template| template.name == name)
            .ok_or_else(|| Code::NotFound.because(format!("there is no template {name:?}")))
    }

    pub async fn verify(&self, caller: &Caller) -> Result<Verification> {
        caller.must_be_admin()?;
        Ok(call!(self.scheduler().verify, caller, Repeat::Safe, Empty {}).await?.into())
    }

    pub async fn collect(&self, caller: &Caller) -> Result<Collection> {
        caller.must_be_admin()?;
        Ok(call!(self.scheduler().collect, caller, Repeat::Safe, Empty {}).await?.into())
    }
}
