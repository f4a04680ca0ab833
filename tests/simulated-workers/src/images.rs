//! Snapshots of a few bytes. They are really stored, so that their references are as long as a
//! VM's, and collection and verification find what they expect.

use anyhow::{Context, Result};
use coppice_proto::cluster::{Captured, Class, Images, Key, Machine};
use coppice_storage::{DataKey, ImageRef, KeyId, Keyring, Store, Tables};

/// Saves and loads the snapshots of a simulated worker of one class.
#[derive(Clone, Debug)]
pub struct SnapshotStore {
    pub store: Store,
    pub class: Class,
}

impl SnapshotStore {
    /// Without `memory`, the snapshot is a disk alone.
    pub async fn save(
        &self,
        upload: &str,
        keys: &[Key],
        disk: &[u8],
        memory: Option<&[u8]>,
    ) -> Result<Captured> {
        let upload = self.store.upload(upload, upload_key(keys)?, keyring(keys)?);
        let write = async |bytes| anyhow::Ok(upload.write_bytes(bytes).await?.to_bytes().into());
        let mut images = Images { disk: write(disk).await?, machine: None };
        if let Some(memory) = memory {
            let (class, memory) = (Some(self.class.clone()), write(memory).await?);
            let machine = Machine { class, memory, ..Machine::default() };
            let same = || machine.memory.clone();
            images.machine = Some(Machine { devices: same(), working_set: same(), ..machine });
        }
        let stats = upload.finish().await?;
        Ok(Captured {
            images: Some(images),
            disk_synced: true,
            changed_bytes: stats.changed_bytes,
            uploaded_bytes: stats.uploaded_bytes,
            ..Captured::default()
        })
    }

    /// The store as a volume of these keys' tenant uses it.
    pub fn tables(&self, keys: &[Key]) -> Result<Tables> {
        Ok(self.store.tables(upload_key(keys)?, keyring(keys)?))
    }

    pub async fn load(&self, reference: &[u8], keys: &[Key]) -> Result<Vec<u8>> {
        let image = self.store.image(ImageRef::from_bytes(reference)?, keyring(keys)?);
        Ok(image.read_all().await?.into())
    }
}

fn upload_key(keys: &[Key]) -> Result<DataKey> {
    data_key(keys.first().context("there is no key to upload with")?)
}

fn data_key(key: &Key) -> Result<DataKey> {
    let id = KeyId::from_bytes(key.id[..].try_into()?);
    Ok(DataKey::from_parts(id, key.secret[..].try_into()?))
}

fn keyring(keys: &[Key]) -> Result<Keyring> {
    keys.iter().map(data_key).collect()
}
