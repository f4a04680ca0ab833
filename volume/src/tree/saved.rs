//! What a snapshot keeps of a mount, as a table of its own. Its links keep the open files' contents
//! from collection for as long as the snapshot lasts.

use std::collections::BTreeMap;

use bytes::Bytes;
use coppice_storage::{Link, Tables, Value};
use prost::Message;

use super::Mount;
use super::content::Content;
use super::error::Result;
use super::handles::{HandleState, Handles};
use super::view::Aliases;
use crate::{Origin, SavedSession};

/// A key is one of these, and a number in eight bytes.
const HANDLE_ROW: u8 = 1;
const ALIAS_ROW: u8 = 2;
const UNREPORTED_LOSS_ROW: u8 = 3;

/// The last table that was saved, which the next snapshot shares if it has the same rows.
#[derive(Default)]
pub(super) struct LastSave {
    rows: BTreeMap<Bytes, Option<Value>>,
    pub table: Option<Link>,
}

impl Mount {
    pub(super) async fn save(&self) -> Result<SavedSession> {
        let handles = loop {
            let handles = self.handles.lock().seal(&self.memory);
            let are_stored = handles.iter().all(|(.., content)| content.is_stored());
            if are_stored && self.log.read().await.is_empty() {
                break handles;
            }
            self.commits.flush(true).await?;
        };
        // An idle mount's view is as old as its last lookup, and a copy must have every commit since.
        let view = self.fresh_view().await?;
        let (root, aliases) = (view.rows.root(view.table.as_ref()), view.aliases.clone());
        drop(view);

        let mut rows = BTreeMap::new();
        let mut add = |kind: u8, number: u64, bytes: Vec<u8>, link| {
            let key = [&[kind][..], &number.to_be_bytes()].concat();
            rows.insert(Bytes::from(key), Some(Value { bytes: bytes.into(), link }));
        };
        for (id, state, content) in handles {
            add(HANDLE_ROW, id, state.encode_to_vec(), content.link());
        }
        for (alias, number) in aliases.iter() {
            add(ALIAS_ROW, alias, number.to_be_bytes().into(), None);
        }
        if self.commits.has_unreported_loss() {
            add(UNREPORTED_LOSS_ROW, 0, Vec::new(), None);
        }

        if self.last_save.lock().rows != rows {
            let (writer, _pinned) = self.begin_upload()?;
            let table = writer.update(None, rows.clone(), None).await?;
            self.finish_upload(writer).await?;
            *self.last_save.lock() = LastSave { rows, table };
        }
        let handles = Link::to_image(self.last_save.lock().table.as_ref());
        Ok(SavedSession { root, handles, ..SavedSession::default() })
    }
}

/// What a new mount takes from a saved one.
#[derive(Default)]
pub(super) struct RestoredMount {
    pub handles: Handles,
    pub aliases: Aliases,
    pub has_unreported_loss: bool,
}

impl RestoredMount {
    pub async fn load(
        tables: &Tables,
        saved: &SavedSession,
        origin: Origin,
    ) -> coppice_storage::Result<Self> {
        let table = Link::from_image(&saved.handles)?;
        let mut restored = Self::default();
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
        let number = |bytes: &[u8]| bytes.try_into().ok().map(u64::from_be_bytes);
        match key.split_first()? {
            (&HANDLE_ROW, id) => {
                let mut state = HandleState::decode(value.bytes).ok()?;
                state.is_inherited |= origin != Origin::Continued;
                self.handles.insert(number(id)?, state, Content::stored(state.size, value.link));
            }
            (&ALIAS_ROW, alias) => self.aliases.set(number(alias)?, number(&value.bytes)?),
            (&UNREPORTED_LOSS_ROW, _) => self.has_unreported_loss = true,
            _ => return None,
        }
        Some(())
    }
}
