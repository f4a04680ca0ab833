//! A mount's open files, and what they count against the quota.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use coppice_proto::volumes::OpenFile;
use coppice_storage::Link;
use prost::Message;

use super::content::{BLOCK_BYTES, Content, Draft};
use super::inode::Inode;
use super::prefetch::SequentialReads;
use crate::validate::require;
use crate::{Errno, MemoryAccount, limits};

#[derive(Default)]
pub(super) struct Handles {
    by_id: BTreeMap<u64, Handle>,
    /// The inode and the id of each handle.
    by_inode: BTreeSet<(u64, u64)>,
    total: HeldBytes,
}

pub(super) struct Handle {
    pub state: HandleState,
    pub draft: Draft,
    pub reads: SequentialReads,
}

/// What a snapshot stores of a handle, beside its content.
#[derive(Clone, Copy, Message)]
pub(super) struct HandleState {
    #[prost(fixed64, tag = "1")]
    pub inode: u64,
    #[prost(fixed64, tag = "2")]
    pub version: u64,
    /// The version that it last opened or published.
    #[prost(fixed64, tag = "3")]
    pub base_version: u64,
    #[prost(bool, tag = "4")]
    pub is_inherited: bool,
    #[prost(uint64, tag = "5")]
    pub size: u64,
    /// The size of `base_version`.
    #[prost(uint64, tag = "6")]
    pub base_size: u64,
    /// The bytes written since `base_version`, with each write rounded up to whole blocks.
    #[prost(uint64, tag = "7")]
    pub written: u64,
    /// Whether this mount has since removed the file, or given it another content.
    #[prost(bool, tag = "8")]
    pub is_orphan: bool,
}

pub(super) enum Edit {
    Write(u64, Bytes),
    Truncate(u64),
}

#[derive(Clone, Copy)]
pub(super) struct Quota {
    pub limit: u64,
    /// What the view counts.
    pub used: u64,
}

impl Quota {
    pub fn admits(self, growth: u64) -> bool {
        self.used + growth <= self.limit
    }
}

/// The bytes that handles hold.
#[derive(Clone, Copy, Default)]
struct HeldBytes {
    /// How much publishing would add to the volume. This must fit in the quota beside the view.
    growth: u64,
    /// What only the handles have. This may be as much as the quota again, so that a full volume
    /// can still be overwritten, while open files cannot fill the bucket.
    private: u64,
    /// What they opened or published, which other mounts may since have removed.
    pinned: u64,
}

impl HeldBytes {
    fn of(state: &HandleState) -> Self {
        let pinned = state.base_size;
        if state.is_orphan {
            return Self { growth: 0, private: state.size, pinned };
        }
        Self {
            growth: state.size.saturating_sub(state.base_size),
            private: state.written.min(state.size),
            pinned,
        }
    }

    /// This total, with one handle's part changed.
    fn replacing(self, old: Self, new: Self) -> Self {
        Self {
            growth: self.growth - old.growth + new.growth,
            private: self.private - old.private + new.private,
            pinned: self.pinned - old.pinned + new.pinned,
        }
    }
}

impl Handles {
    pub fn contains(&self, id: u64) -> bool {
        self.by_id.contains_key(&id)
    }

    /// How much publishing every handle would add to the volume.
    pub fn growth(&self) -> u64 {
        self.total.growth
    }

    pub fn links(&self) -> impl Iterator<Item = Link> {
        self.by_id.values().filter_map(|handle| handle.draft.link())
    }

    /// Checks that another file can be opened.
    pub fn check_room(&self, id: u64, quota: Quota) -> Result<(), Errno> {
        require(self.by_id.len() < limits::OPEN_FILES || self.contains(id), Errno::ENFILE)?;
        self.check_pinned(quota)
    }

    /// Checks that a handle can replace a content of `replaced` bytes. Its writes have reserved
    /// enough, unless another handle has since made the file shorter.
    pub fn check_publish(
        &self,
        state: &HandleState,
        replaced: u64,
        quota: Quota,
    ) -> Result<(), Errno> {
        let unreserved = state.size.saturating_sub(replaced + HeldBytes::of(state).growth);
        require(unreserved == 0 || quota.admits(self.total.growth + unreserved), Errno::EDQUOT)
    }

    /// Open files outlast their removal by another mount. They may hold the whole volume and as
    /// much again.
    fn check_pinned(&self, quota: Quota) -> Result<(), Errno> {
        let limit = quota.limit.max(quota.used).saturating_mul(2);
        // The running total counts a content once for each handle that has it.
        let distinct = || {
            let states = self.by_id.values().map(|handle| &handle.state);
            let sizes = states.map(|it| ((it.inode, it.base_version), it.base_size));
            BTreeMap::from_iter(sizes).into_values().sum::<u64>()
        };
        require(self.total.pinned <= limit || distinct() <= limit, Errno::EDQUOT)
    }

    pub fn open(&mut self, id: u64, number: u64, inode: &Inode, is_inherited: bool) {
        let (version, size) = (inode.meta.version, inode.content.size());
        let state = HandleState {
            inode: number,
            version,
            base_version: version,
            is_inherited,
            size,
            base_size: size,
            ..HandleState::default()
        };
        self.insert(id, state, inode.content.clone());
    }

    pub fn insert(&mut self, id: u64, state: HandleState, content: Content) {
        self.remove(id);
        self.total = self.total.replacing(HeldBytes::default(), HeldBytes::of(&state));
        self.by_inode.insert((state.inode, id));
        self.by_id
            .insert(id, Handle { state, draft: Draft::over(content), reads: Default::default() });
    }

    pub fn remove(&mut self, id: u64) {
        if let Some(Handle { state, .. }) = self.by_id.remove(&id) {
            self.total = self.total.replacing(HeldBytes::of(&state), HeldBytes::default());
            self.by_inode.remove(&(state.inode, id));
        }
    }

    /// Reads or changes a handle, and keeps the total right.
    pub fn update<T>(
        &mut self,
        file: &OpenFile,
        change: impl FnOnce(&mut Handle) -> T,
    ) -> Result<T, Errno> {
        let handle = self.by_id.get_mut(&file.handle).filter(|it| it.state.inode == file.inode);
        let handle = handle.ok_or(Errno::ESTALE)?;
        let before = HeldBytes::of(&handle.state);
        let outcome = change(handle);
        self.total = self.total.replacing(before, HeldBytes::of(&handle.state));
        Ok(outcome)
    }

    /// Gives a handle new content under `version`, if the quota allows it.
    pub fn edit(
        &mut self,
        file: &OpenFile,
        edit: Edit,
        version: u64,
        quota: Quota,
        memory: &Arc<MemoryAccount>,
    ) -> Result<(), Errno> {
        self.check_pinned(quota)?;
        let before = self.total;
        self.update(file, |handle| {
            let old = handle.state;
            let (size, written) = match &edit {
                Edit::Write(_, data) if data.is_empty() => (old.size, 0),
                Edit::Write(offset, data) => {
                    let len = data.len() as u64;
                    (old.size.max(offset + len), len.next_multiple_of(BLOCK_BYTES))
                }
                Edit::Truncate(size) => (*size, 0),
            };
            let new =
                HandleState { version, size, written: old.written.saturating_add(written), ..old };
            let after = before.replacing(HeldBytes::of(&old), HeldBytes::of(&new));
            let may_grow = after.growth <= before.growth || quota.admits(after.growth);
            let may_hold = after.private <= before.private.max(quota.limit);
            require(may_grow && may_hold, Errno::EDQUOT)?;
            handle.state = new;
            match edit {
                Edit::Write(offset, data) => handle.draft.write(offset, data, memory),
                Edit::Truncate(size) => handle.draft.truncate(size, memory),
            }
            Ok(())
        })?
    }

    /// Notes that the handle's content has become its file's.
    pub fn set_published(&mut self, file: &OpenFile) {
        self.orphan(file.inode);
        let publish = |Handle { state, .. }: &mut Handle| {
            (state.base_version, state.base_size) = (state.version, state.size);
            (state.written, state.is_orphan) = (0, false);
        };
        // The guest may have closed it meanwhile.
        let _ = self.update(file, publish);
    }

    /// Notes that the view no longer has the content which the inode's handles opened.
    pub fn orphan(&mut self, inode: u64) {
        for (_, id) in self.by_inode.range((inode, 0)..=(inode, u64::MAX)) {
            let state = &mut self.by_id.get_mut(id).expect("both have every handle").state;
            let before = HeldBytes::of(state);
            state.is_orphan = true;
            self.total = self.total.replacing(before, HeldBytes::of(state));
        }
    }

    /// Each handle's id, state and content as they are now.
    pub fn seal(&mut self, memory: &Arc<MemoryAccount>) -> Vec<(u64, HandleState, Content)> {
        self.by_id.iter_mut().map(|(&id, it)| (id, it.state, it.draft.seal(memory))).collect()
    }
}
