//! Volumes and their versions. A volume's files are reached with [`crate::Source::volume`].

use coppice_proto::api::{
    CreateVolume, CreateVolumeVersion, Page, RollbackVolume, Volume, VolumeVersion,
};
use reqwest::Method;

use crate::{Client, Paging, Result, paging};

impl Client {
    /// Makes an empty volume, a copy of another or of a version, or one that stands for a bucket.
    pub async fn create_volume(&self, request: &CreateVolume) -> Result<Volume> {
        self.post(&["volumes"])?.json(request).send_json().await
    }

    pub async fn volume(&self, volume: &str) -> Result<Volume> {
        self.get(&["volumes", volume])?.send_json().await
    }

    /// Every volume that the key reaches, oldest first.
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        paging::all(|paging| self.volume_page(paging)).await
    }

    pub async fn volume_page(&self, paging: Paging) -> Result<Page<Volume>> {
        self.get(&["volumes"])?.query(&paging).send_json().await
    }

    /// Deletes its versions too. It is refused while a sandbox mounts the volume.
    pub async fn delete_volume(&self, volume: &str) -> Result<()> {
        self.request(Method::DELETE, &["volumes", volume])?.send().await
    }

    /// Gives the volume's present content a name, which `VOLUME@NAME` then refers to.
    pub async fn create_volume_version(&self, volume: &str, name: &str) -> Result<VolumeVersion> {
        let request = CreateVolumeVersion::new(name);
        self.post(&["volumes", volume, "versions"])?.json(&request).send_json().await
    }

    /// Every version of a volume, oldest first.
    pub async fn volume_versions(&self, volume: &str) -> Result<Vec<VolumeVersion>> {
        paging::all(|paging| async move {
            self.get(&["volumes", volume, "versions"])?.query(&paging).send_json().await
        })
        .await
    }

    pub async fn delete_volume_version(&self, volume: &str, version: &str) -> Result<()> {
        self.request(Method::DELETE, &["volumes", volume, "versions", version])?.send().await
    }

    /// Puts a volume back to one of its versions, for every sandbox that mounts it.
    pub async fn rollback_volume(&self, volume: &str, version: &str) -> Result<Volume> {
        let request = RollbackVolume::to(version);
        self.post(&["volumes", volume, "rollback"])?.json(&request).send_json().await
    }
}
