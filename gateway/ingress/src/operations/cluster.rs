//! The upkeep of the store.

use coppice_proto::{
    Result,
    api::{Collection, Verification},
    cluster::Empty,
};

use super::{Caller, Operations, Repeat, call};

impl Operations {
    pub async fn verify(&self, caller: &Caller) -> Result<Verification> {
        caller.must_be_admin()?;
        Ok(call!(self.scheduler().verify, caller, Repeat::Safe, Empty {}).await?.into())
    }

    pub async fn collect(&self, caller: &Caller) -> Result<Collection> {
        caller.must_be_admin()?;
        Ok(call!(self.scheduler().collect, caller, Repeat::Safe, Empty {}).await?.into())
    }
}
