//! Templates, and the upkeep of the store.

use coppice_proto::{
    Code, Result,
    api::{Collection, Page, Template, Verification},
    cluster::Empty,
};
use tonic::Request;

use super::{Caller, Operations, answer};

impl Operations {
    pub async fn templates(&self, caller: &Caller) -> Result<Page<Template>> {
        let all = answer(self.scheduler().list_templates(caller.request(Empty {})).await)?;
        Ok(Page::new(all.items, None))
    }

    pub async fn template(&self, caller: &Caller, name: &str) -> Result<Template> {
        let mut all = self.templates(caller).await?.items.into_iter();
        all.find(|template| template.name == name)
            .ok_or_else(|| Code::NotFound.because(format!("there is no template {name:?}")))
    }

    pub async fn verify(&self, caller: &Caller) -> Result<Verification> {
        Ok(answer(self.scheduler().verify(as_admin(caller)?).await)?.into())
    }

    pub async fn collect(&self, caller: &Caller) -> Result<Collection> {
        Ok(answer(self.scheduler().collect(as_admin(caller)?).await)?.into())
    }
}

fn as_admin(caller: &Caller) -> Result<Request<Empty>> {
    if !caller.admin {
        return Err(Code::Forbidden.because("this acts on the whole cluster, so use an admin key"));
    }
    Ok(caller.request(Empty {}))
}
