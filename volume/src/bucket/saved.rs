//! What a snapshot keeps of a bucket's mount: a table in the chunk store, with its directories, its
//! handles and a link to their drafts. It holds none of the bucket's keys.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bytes::Bytes;
use coppice_storage::{Link, Tables, Value};
use prost::Message;

use super::{Mount, Result, changes::FinishedChange, files::Handle, nodes::Node};
use crate::{Errno, Origin, SavedSession, UPLOAD_PREFIX};

/// A key is one of these, and a number in eight bytes. The tree's own rows use lower ones, so that
/// neither back end opens the other's table.
const NODE_ROW: u8 = 0x81;
const HANDLE_ROW: u8 = 0x82;
const DRAFTS_ROW: u8 = 0x83;
const CHANGE_ROW: u8 = 0x84;

const RETRY_DELAY: Duration = Duration::from_millis(500);

type Rows = BTreeMap<Bytes, Option<Value>>;

/// The last table that was saved, which the next snapshot shares if it has the same rows.
#[derive(Default)]
pub(super) struct LastSave {
    rows: Rows,
    pub table: Option<Link>,
    /// The latest upload, which may be under way.
    pub upload: Option<String>,
}

impl Mount {
    pub(super) async fn save(&self, change: Option<FinishedChange>) -> Result<SavedSession> {
        let mut rows = Rows::new();
        let mut add = |kind: u8, number: u64, value: Value| {
            rows.insert([&[kind][..], &number.to_be_bytes()].concat().into(), Some(value));
        };
        let drafts = Link::from_image(&self.staging.backend().save().await?.handles);
        if let Some(drafts) = drafts.map_err(|_| Errno::EIO)? {
            add(DRAFTS_ROW, 0, drafts.into());
        }
        if let Some(change) = change {
            add(CHANGE_ROW, 0, encode(&change));
        }
        let handles = self.handles.lock().clone();
        for (id, (_, handle)) in handles {
            add(HANDLE_ROW, id, encode(&*handle.read().await));
        }
        self.nodes.lock().to_save().for_each(|(inode, node)| add(NODE_ROW, inode, encode(node)));

        while self.last_save.lock().rows != rows {
            match self.store(&rows).await {
                Ok(()) => {}
                Err(error) if error.is_transient() => tokio::time::sleep(RETRY_DELAY).await,
                Err(error) => {
                    tracing::warn!(%error, "cannot save a bucket's mount");
                    return Err(Errno::EIO);
                }
            }
        }
        let handles = Link::to_image(self.last_save.lock().table.as_ref());
        Ok(SavedSession { handles, ..SavedSession::default() })
    }

    async fn store(&self, rows: &Rows) -> coppice_storage::Result<()> {
        let id = format!("{UPLOAD_PREFIX}{:016x}", rand::random::<u64>());
        let writer = self.tables.writer(&id)?;
        self.last_save.lock().upload = Some(id);
        let table = writer.update(None, rows.clone(), None).await?;
        writer.finish().await?;
        *self.last_save.lock() = LastSave { rows: rows.clone(), table, upload: None };
        Ok(())
    }
}

fn encode(message: &impl Message) -> Value {
    Value { bytes: message.encode_to_vec().into(), link: None }
}

/// What a new mount takes from a saved one.
#[derive(Default)]
pub(super) struct RestoredMount {
    pub nodes: HashMap<u64, Node>,
    pub handles: HashMap<u64, Handle>,
    pub staging: SavedSession,
    pub change: Option<FinishedChange>,
}

impl RestoredMount {
    pub async fn load(
        tables: &Tables,
        saved: &SavedSession,
        origin: Origin,
    ) -> coppice_storage::Result<Self> {
        let (table, mut restored) = (Link::from_image(&saved.handles)?, Self::default());
        for (key, value) in tables.scan(table.as_ref(), &[][..]..&[u8::MAX][..], usize::MAX).await?
        {
            restored.add(&key, value, origin).ok_or_else(|| coppice_storage::Error::Invalid {
                what: "saved mount",
                reason: "a row is malformed, or from a later release".into(),
            })?;
        }
        Ok(restored)
    }

    fn add(&mut self, key: &[u8], value: Value, origin: Origin) -> Option<()> {
        let (&kind, number) = key.split_first()?;
        let number = u64::from_be_bytes(number.try_into().ok()?);
        match kind {
            NODE_ROW => _ = self.nodes.insert(number, Node::decode(value.bytes).ok()?),
            HANDLE_ROW => {
                let mut handle = Handle::decode(value.bytes).ok()?;
                handle.is_inherited |= origin != Origin::Continued;
                self.handles.insert(number, handle);
            }
            DRAFTS_ROW => self.staging.handles = Link::to_image(value.link.as_ref()),
            CHANGE_ROW => self.change = Some(FinishedChange::decode(value.bytes).ok()?),
            _ => return None,
        }
        Some(())
    }
}
