//! Volumes and their versions. The scheduler decides everything about them, including which of them
//! a key reaches. [`super::files`] has their files.

use coppice_proto::{
    Result,
    api::Page,
    cluster::{
        CreateVolumeRequest, ListVersionsRequest, ListVolumesRequest, VersionRequest, Volume,
        VolumeRequest, VolumeVersion,
    },
};

use super::{
    caller::Caller,
    ids::VolumeRef,
    leader::{Leader, RetryPolicy, call},
    paging::Paging,
};

pub struct Volumes {
    pub(super) leader: Leader,
}

impl Volumes {
    pub async fn create(&self, caller: &Caller, request: CreateVolumeRequest) -> Result<Volume> {
        call!(self.leader.volumes().create_volume, caller, RetryPolicy::WithGeneratedKey, request)
            .await
    }

    pub async fn get(&self, caller: &Caller, VolumeRef(volume): VolumeRef) -> Result<Volume> {
        let request = VolumeRequest { volume };
        call!(self.leader.volumes().get_volume, caller, RetryPolicy::Always, request).await
    }

    pub async fn list(&self, caller: &Caller, paging: Paging) -> Result<Page<Volume>> {
        let request = ListVolumesRequest { limit: paging.checked_limit()?, cursor: paging.cursor };
        let page =
            call!(self.leader.volumes().list_volumes, caller, RetryPolicy::Always, request).await?;
        Ok(Page::new(page.items, page.next_cursor))
    }

    pub async fn delete(&self, caller: &Caller, VolumeRef(volume): VolumeRef) -> Result<()> {
        let request = VolumeRequest { volume };
        call!(self.leader.volumes().delete_volume, caller, RetryPolicy::IfKeyed, request)
            .await
            .map(drop)
    }

    pub async fn create_version(
        &self,
        caller: &Caller,
        version: VersionRequest,
    ) -> Result<VolumeVersion> {
        call!(self.leader.volumes().create_version, caller, RetryPolicy::WithGeneratedKey, version)
            .await
    }

    pub async fn version(&self, caller: &Caller, version: VersionRequest) -> Result<VolumeVersion> {
        call!(self.leader.volumes().get_version, caller, RetryPolicy::Always, version).await
    }

    pub async fn versions(
        &self,
        caller: &Caller,
        VolumeRef(volume): VolumeRef,
        paging: Paging,
    ) -> Result<Page<VolumeVersion>> {
        let limit = paging.checked_limit()?;
        let request = ListVersionsRequest { volume, limit, cursor: paging.cursor };
        let page = call!(self.leader.volumes().list_versions, caller, RetryPolicy::Always, request)
            .await?;
        Ok(Page::new(page.items, page.next_cursor))
    }

    pub async fn delete_version(&self, caller: &Caller, version: VersionRequest) -> Result<()> {
        call!(self.leader.volumes().delete_version, caller, RetryPolicy::IfKeyed, version)
            .await
            .map(drop)
    }

    /// A blind repeat would undo whatever had been written since the first attempt.
    pub async fn rollback(&self, caller: &Caller, version: VersionRequest) -> Result<Volume> {
        call!(self.leader.volumes().restore_version, caller, RetryPolicy::WithGeneratedKey, version)
            .await
    }
}
