//! The upkeep of the store.

use coppice_proto::{
    Result,
    api::{Backup, ClassUse, Collection, Page, Verification},
    cluster::{BackupRequest, Empty},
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

    pub async fn release_collection(&self, caller: &Caller) -> Result<()> {
        caller.must_be_admin()?;
        call!(self.admin().release_collection, caller, Repeat::Safe, Empty {}).await.map(drop)
    }

    pub async fn take_backup(&self, caller: &Caller) -> Result<Backup> {
        caller.must_be_admin()?;
        Ok(call!(self.admin().take_backup, caller, Repeat::Safe, Empty {}).await?.into())
    }

    pub async fn backups(&self, caller: &Caller) -> Result<Page<Backup>> {
        caller.must_be_admin()?;
        let backups = call!(self.admin().list_backups, caller, Repeat::Safe, Empty {}).await?;
        Ok(Page::new(backups.items, None))
    }

    pub async fn delete_backup(&self, caller: &Caller, id: String) -> Result<()> {
        caller.must_be_admin()?;
        call!(self.admin().delete_backup, caller, Repeat::Safe, BackupRequest { id })
            .await
            .map(drop)
    }

    pub async fn classes(&self, caller: &Caller) -> Result<Page<ClassUse>> {
        caller.must_be_admin()?;
        let classes = call!(self.admin().list_classes, caller, Repeat::Safe, Empty {}).await?;
        Ok(Page::new(classes.items, None))
    }
}
