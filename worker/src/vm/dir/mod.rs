//! A VM's directory. Everything else that the VM holds on this host can be found from it.
//!
//! A pooled VM's directory keeps its name for life. The sandbox that takes it has a link to it in
//! place of a directory, so a claim is one system call, which no crash can leave half done.
//!
//! A standby VM's directory keeps its name too, since the pager knows it by its path. The placement
//! that claims the VM has the one link to it.

mod base;
mod record;
mod steps;
pub(super) mod unlink;

use std::{
    collections::HashSet,
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::{chown, symlink},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result};
use coppice_pager::Sealed;
use coppice_proto::cluster::{Assignment, Class, Images, Step};
use coppice_storage::PageHints;
use nix::{sys::stat::Mode, unistd::mkfifo};
use parking_lot::Mutex;
use prost::Message;

use super::{
    memory_layers::MemoryLayers,
    snapshot::{Keys, Snapshot},
};
use crate::{
    host::Host,
    placement::PlacementId,
    sys::cgroup::Cgroup,
    vmm::{Files, Pages},
};

const LAYERS: &str = "layers";
const MEMORY_LAYERS: &str = "memory";
/// The entries that a VM's end leaves. A timeline goes on uploading the captures that it has queued.
const OUTLAST_VM: [&str; 5] = [LAYERS, MEMORY_LAYERS, base::NAME, record::NAME, steps::NAME];
const PAUSED: &str = "paused";
const POOLED: &str = "pool-";

/// Held to move a link, and to list the links. A listing can miss a name that is being renamed, and
/// the directory behind it would then seem to belong to nobody.
static LINKS: Mutex<()> = Mutex::new(());

#[derive(Clone, Debug)]
pub struct VmDir {
    name: String,
    path: PathBuf,
}

impl VmDir {
    pub fn new(vms: &Path, name: String) -> Self {
        Self { path: vms.join(&name), name }
    }

    pub fn all(vms: &Path) -> Result<Vec<Self>> {
        let names = fs::read_dir(vms)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
        names.map(|name: Result<String>| Ok(Self::new(vms, name?))).collect()
    }

    /// All but the directories that are in use under the name of a link.
    pub fn all_but_linked_to(vms: &Path) -> Result<Vec<Self>> {
        let _links = LINKS.lock();
        let mut dirs = Self::all(vms)?;
        let targets: HashSet<_> = dirs.iter().flat_map(|dir| fs::read_link(&dir.path)).collect();
        dirs.retain(|dir| !targets.contains(Path::new(&dir.name)));
        Ok(dirs)
    }

    /// A new name for a pooled VM's directory.
    pub fn pooled(vms: &Path) -> Self {
        Self::new(vms, format!("{POOLED}{:024x}", rand::random::<u128>() >> 32))
    }

    pub fn is_pooled(&self) -> bool {
        self.name.starts_with(POOLED)
    }

    /// The pooled directories that no sandbox links to.
    pub fn unclaimed(vms: &Path) -> Result<Vec<Self>> {
        let (mut pooled, others): (Vec<_>, Vec<_>) =
            Self::all(vms)?.into_iter().partition(Self::is_pooled);
        let taken: HashSet<_> = others.iter().map(Self::pager_name).collect();
        pooled.retain(|dir| !taken.contains(&dir.name));
        Ok(pooled)
    }

    pub fn link_to(&self, pooled: &Self) -> Result<()> {
        symlink(&pooled.name, &self.path).context("taking a pooled VM")
    }

    /// Gives a standby VM to the placement `to`, in one system call. A link never leads to a link.
    pub fn hand_over(&self, to: &PlacementId) -> Result<()> {
        let (_links, link) = (LINKS.lock(), self.path.with_file_name(to.as_str()));
        let linked = match self.path.is_symlink() {
            true => fs::rename(&self.path, link),
            false => symlink(&self.name, link),
        };
        linked.context("taking a standby VM")
    }

    /// The name of the real directory, by which the pager knows the VM.
    pub fn pager_name(&self) -> String {
        let link = fs::read_link(&self.path);
        link.map_or_else(|_| self.name.clone(), |to| to.to_string_lossy().into())
    }

    /// The directory's name, by which the egress gateway and the fence also know the VM.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name as a placement's id. A pooled VM's or a build's matches no real placement.
    pub fn placement(&self) -> PlacementId {
        PlacementId::from_name(self.name())
    }

    pub fn exists(&self) -> bool {
        self.path.symlink_metadata().is_ok()
    }

    /// The disk's writes since the last snapshot.
    pub fn layers(&self) -> PathBuf {
        self.path.join(LAYERS)
    }

    pub(super) fn memory_layers(&self) -> MemoryLayers {
        MemoryLayers(self.path.join(MEMORY_LAYERS))
    }

    pub fn cgroup_record(&self) -> PathBuf {
        Cgroup::record_in(&self.path)
    }

    pub fn cgroup(&self) -> Cgroup {
        Cgroup::recorded(&self.cgroup_record())
    }

    /// See [`UsageMeter`](super::usage::UsageMeter).
    pub fn usage_baseline(&self) -> PathBuf {
        self.path.join("usage")
    }

    pub fn jail(&self) -> PathBuf {
        self.path.join("jail")
    }

    /// The content of an [`Overlay`](crate::vmm::Overlay), until it is written.
    pub fn overlay(&self) -> PathBuf {
        self.path.join("overlay")
    }

    pub fn files(&self) -> Files {
        Files {
            devices: self.path.join("devices"),
            changes: self.path.join("changes"),
            console: self.path.join("console"),
            lag: self.path.join("lag"),
        }
    }

    /// Makes the directory, with the files that a VMM running as `uid` writes.
    pub fn create(&self, uid: u32, memory_bytes: u64) -> Result<()> {
        let Files { devices, changes, console, .. } = self.files();
        fs::create_dir_all(self.jail()).context("making the VM's folder")?;
        base::mark_start(&self.path)?;
        File::create(&devices)?;
        File::create(&changes)?.set_len(memory_bytes)?;
        PageHints::beside(&self.layers()).create()?;
        mkfifo(&console, Mode::S_IRUSR | Mode::S_IWUSR)?;
        [devices, changes, console].iter().try_for_each(|file| Ok(chown(file, Some(uid), None)?))
    }

    /// Records the VMM's class, since a VMM can outlive an upgrade and goes on saving in its own
    /// format.
    pub fn record_class(&self, class: &Class) -> Result<()> {
        Ok(fs::write(self.path.join("class"), class.encode_to_vec())?)
    }

    /// Absent if the VM is from a release that kept no record.
    pub fn class(&self) -> Option<Class> {
        Class::decode(&*fs::read(self.path.join("class")).ok()?).ok()
    }

    pub async fn mark_base(&self, head: Images) -> Result<()> {
        let path = self.path.clone();
        tokio::task::spawn_blocking(move || base::mark(&path, &head)).await?
    }

    pub fn has_base(&self, head: &Images) -> bool {
        base::fits(&self.path, head)
    }

    /// Stores the assignment's signed record, and marks its head as the base.
    pub async fn store_record(&self, assignment: &Assignment) -> Result<()> {
        let (path, kept) = (self.path.clone(), assignment.clone());
        tokio::task::spawn_blocking(move || record::write(&path, kept)).await??;
        self.follow_base(assignment).await
    }

    pub fn record(&self) -> Option<Assignment> {
        record::read(&self.path)
    }

    /// Removes the record of a placement that has ended, so that it is never offered.
    pub fn forget_record(&self) -> Result<()> {
        self.remove_file(record::NAME)
    }

    /// Marks the assignment's head as the base, unless it is unconfirmed. An earlier process
    /// may have left no marker, or have exited before it heard of a commit.
    pub async fn follow_base(&self, assignment: &Assignment) -> Result<()> {
        let head = assignment.head.clone().unwrap_or_default();
        if assignment.unconfirmed_in == 0 && !self.has_base(&head) {
            self.mark_base(head).await?;
        }
        Ok(())
    }

    /// Has the pager read from the assignment's head, and drops the layers of disk and memory up to
    /// the seal that the head `holds`. It needs nothing of the VM, which may have ended.
    pub async fn follow_head(
        &self,
        host: &Host,
        assignment: &Assignment,
        holds: Option<Sealed>,
    ) -> Result<()> {
        match holds {
            Some(_) => self.mark_base(assignment.head.clone().unwrap_or_default()).await?,
            None => self.follow_base(assignment).await?,
        }
        let (disk, keys) = (Snapshot::head_of(assignment)?.disk, Keys::decode(&assignment.keys)?);
        let (pager, name) = (host.pager.get().await?.client, self.pager_name());
        let rebase = async {
            // A VM from a pool or from standby was attached with other keys.
            if name != self.name {
                pager.add_keys(&name, &keys.to_vec()).await?;
            }
            pager.rebase(&name, disk, holds).await
        };
        match rebase.await {
            // A dead VM's disk keeps its layers, which do no harm over a later head.
            Err(coppice_pager::Error::NotAttached(_)) => {}
            rebased => rebased?,
        }
        if holds.is_some() {
            self.memory_layers().remove(holds).await?;
        }
        Ok(())
    }

    pub async fn store_steps(&self, items: Vec<Step>) -> Result<()> {
        let path = self.path.clone();
        Ok(tokio::task::spawn_blocking(move || steps::write(&path, items)).await??)
    }

    pub fn append_step(&self, step: Step) -> Result<()> {
        Ok(steps::append(&self.path, step)?)
    }

    pub fn steps(&self) -> Vec<Step> {
        steps::read(&self.path)
    }

    /// When the disk was last written, in nanoseconds since 1970, or `None` if a committed snapshot
    /// holds every write. A layer's files are made by its first write, and deleted at its commit.
    pub fn last_disk_write(&self) -> Option<u64> {
        let files = fs::read_dir(self.layers()).ok()?.flatten();
        let latest = files.flat_map(|file| file.metadata()?.modified()).max()?;
        latest.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().try_into().ok()
    }

    /// A memory file for a guest that boots.
    pub fn blank_memory(&self, bytes: u64, uid: u32) -> Result<PathBuf> {
        let path = self.path.join("blank");
        File::create(&path)?.set_len(bytes)?;
        chown(&path, Some(uid), None)?;
        Ok(path)
    }

    /// Notes that the VMM is about to be asked for its changed pages, which it then forgets. If a
    /// note is there already, the answer to an earlier request may have been lost.
    ///
    /// The file needs no sync, since a host crash ends the VM too.
    pub fn begin_save(&self) -> Result<Pages> {
        match File::create_new(self.path.join("saving")) {
            Ok(_) => Ok(Pages::Changed),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(Pages::All),
            Err(error) => Err(error).context("journaling a snapshot"),
        }
    }

    pub fn end_save(&self) -> Result<()> {
        Ok(fs::remove_file(self.path.join("saving"))?)
    }

    /// Notes that the guest cannot answer. Without the note, a flush only waits for it in vain.
    pub fn mark_paused(&self) {
        _ = File::create(self.path.join(PAUSED));
    }

    pub fn unmark_paused(&self) -> Result<()> {
        self.remove_file(PAUSED)
    }

    fn remove_file(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.path.join(name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn is_paused(&self) -> bool {
        self.path.join(PAUSED).exists()
    }

    /// Ends the VM and frees all that it held but its disk.
    pub async fn stop_vm(&self, host: &Host) -> Result<()> {
        self.kill(host).await?;
        let entries = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries?.map(|entry| Ok(entry?.path())),
        };
        let mut paths = entries.collect::<Result<Vec<_>>>()?;
        paths.retain(|path| !OUTLAST_VM.iter().any(|it| path.ends_with(it)));
        unlink::remove(paths).await
    }

    /// Ends the VM and deletes its directory.
    pub async fn remove(&self, host: &Host) -> Result<()> {
        self.kill(host).await?;
        self.delete().await
    }

    /// Kills the VMM and detaches it from the daemons. It keeps the files, and needs no reply from
    /// the VMM.
    async fn kill(&self, host: &Host) -> Result<()> {
        let cgroup = self.cgroup();
        cgroup.kill();
        // A killed VMM cannot exit while it waits for a page. Detaching ends that wait.
        if let Err(error) = host.pager.detach(&self.pager_name()).await {
            tracing::error!(vm = self.name, "keeping a disk's unflushed writes: {error:#}");
        }
        if let Err(error) = host.gateway.detach(&self.name).await {
            tracing::error!(vm = self.name, "ending its connections: {error:#}");
        }
        if let Err(error) = super::mounts::sync(host, &self.name).await {
            // The server goes on trying after the detach.
            tracing::warn!(vm = self.name, "committing what it closed on a volume: {error:#}");
        }
        if let Err(error) = host.volumes.detach(&self.name).await {
            tracing::error!(vm = self.name, "closing its volumes: {error:#}");
        }
        cgroup.remove().await
    }

    async fn delete(&self) -> Result<()> {
        // Remove the link first. After a crash its target then belongs to no sandbox, and the next
        // start removes it.
        unlink::remove(vec![self.path.clone(), self.path.with_file_name(self.pager_name())]).await
    }

    /// As [`Self::remove`], for a caller who can do nothing about a failure. The sweep at the
    /// worker's next start tries again.
    pub async fn discard(&self, host: &Host) {
        if let Err(error) = self.remove(host).await {
            tracing::error!(vm = self.name, "removing a VM: {error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_claimed_pool_dir_belongs_to_its_sandbox() {
        let dir = tempfile::tempdir().unwrap();
        let (vms, names) = (dir.path(), |all: Vec<VmDir>| all.into_iter().map(|it| it.name));
        let [taken, spare] = [VmDir::pooled(vms), VmDir::pooled(vms)];
        for dir in [&taken, &spare] {
            fs::create_dir_all(dir.layers()).unwrap();
        }
        let sandbox = VmDir::new(vms, "sb1-1".into());
        sandbox.link_to(&taken).unwrap();

        assert!(sandbox.layers().exists());
        assert_eq!(sandbox.pager_name(), taken.name);
        assert!(names(VmDir::unclaimed(vms).unwrap()).eq([spare.name()]));
        sandbox.delete().await.unwrap();
        assert!(names(VmDir::all(vms).unwrap()).eq([spare.name()]));
    }

    #[tokio::test]
    async fn a_standby_vms_dir_belongs_to_its_latest_placement_alone() {
        for first in ["sb1-1", "pool-1"] {
            let vms = tempfile::tempdir().unwrap();
            let dir = |name: &str| VmDir::new(vms.path(), name.into());
            let listed = || {
                let dirs = VmDir::all_but_linked_to(vms.path()).unwrap();
                Vec::from_iter(dirs.into_iter().map(|it| it.name))
            };
            fs::create_dir_all(dir(first).layers()).unwrap();
            if dir(first).is_pooled() {
                dir("sb1-1").link_to(&dir(first)).unwrap();
            }
            for (from, to) in [("sb1-1", "sb1-2"), ("sb1-2", "sb1-3")] {
                dir(from).hand_over(&PlacementId::from_name(to)).unwrap();
                assert_eq!(listed(), [to]);
                assert_eq!(dir(to).pager_name(), first);
                assert!(VmDir::unclaimed(vms.path()).unwrap().is_empty());
            }
            dir("sb1-3").delete().await.unwrap();
            assert!(VmDir::all(vms.path()).unwrap().is_empty());
        }
    }

    #[test]
    fn a_vms_class_outlives_its_worker() {
        let vms = tempfile::tempdir().unwrap();
        let dir = || VmDir::new(vms.path(), "vm".into());
        fs::create_dir(dir().path).unwrap();
        assert_eq!(dir().class(), None);
        let class = Class { format: "6.0".into(), ..Class::default() };
        dir().record_class(&class).unwrap();
        assert_eq!(dir().class(), Some(class));
    }

    #[test]
    fn an_unfinished_save_makes_the_next_one_full() {
        let vms = tempfile::tempdir().unwrap();
        let dir = VmDir::new(vms.path(), "vm".into());
        fs::create_dir(&dir.path).unwrap();

        assert_eq!(dir.begin_save().unwrap(), Pages::Changed);
        assert_eq!(dir.begin_save().unwrap(), Pages::All);
        assert_eq!(dir.begin_save().unwrap(), Pages::All);
        dir.end_save().unwrap();
        assert_eq!(dir.begin_save().unwrap(), Pages::Changed);
    }
}
