//! A cgroup for each command, which holds its descendants whatever sessions they start.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use nix::sys::uio::pread;
use parking_lot::Mutex;
use tokio::io::Interest;

use super::{
    budget::{Budget, number_in},
    stdio::register,
};

const ROOT: &str = "/sys/fs/cgroup";
/// It holds all commands' cgroups. Its limits leave the agent room to answer.
pub const COMMANDS_CGROUP: &str = "/sys/fs/cgroup/commands";

/// Makes the commands' cgroups.
pub struct Cgroups {
    parent: Mutex<PathBuf>,
    tasks_each: usize,
    made: AtomicU64,
    /// A cgroup that is created ahead of need, so that a command does not wait for it.
    spare: Mutex<Option<Cgroup>>,
}

impl Cgroups {
    pub fn create(budget: &Budget) -> io::Result<Self> {
        let path = PathBuf::from(COMMANDS_CGROUP);
        // With `cpu`, all commands together weigh as much as the agent.
        fs::write(Path::new(ROOT).join("cgroup.subtree_control"), "+cpu +memory +pids")?;
        fs::create_dir(&path)?;
        fs::write(path.join("cgroup.subtree_control"), "+memory +pids")?;
        fs::write(path.join("memory.max"), budget.memory_bytes.to_string())?;
        fs::write(path.join("pids.max"), budget.tasks.to_string())?;
        // A lower limit for each command means that after a fork bomb, another command can still
        // start.
        let tasks_each = budget.tasks - budget.tasks / 8;
        let (parent, made) = (Mutex::new(path), AtomicU64::new(0));
        let cgroups = Self { parent, tasks_each, made, spare: Mutex::new(None) };
        *cgroups.spare.lock() = Some(cgroups.make()?);
        Ok(cgroups)
    }

    /// The parent of new commands' cgroups.
    pub fn parent(&self) -> PathBuf {
        self.parent.lock().clone()
    }

    /// Gives later commands a parent of their own, so that the page cache which they add can be
    /// told from the template's.
    pub fn separate_from_template(&self) -> io::Result<()> {
        let parent = Path::new(COMMANDS_CGROUP).join("sandbox");
        fs::create_dir_all(&parent)?;
        fs::write(parent.join("cgroup.subtree_control"), "+memory +pids")?;
        *self.parent.lock() = parent;
        *self.spare.lock() = Some(self.make()?);
        Ok(())
    }

    pub fn take(&self) -> io::Result<Cgroup> {
        self.spare.lock().take().map_or_else(|| self.make(), Ok)
    }

    pub fn refill_spare(&self) {
        let mut spare = self.spare.lock();
        if spare.is_none() {
            *spare = self.make().ok();
        }
    }

    fn make(&self) -> io::Result<Cgroup> {
        let path = self.parent().join(self.made.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&path)?;
        let cgroup = Cgroup { dir: File::open(&path)?, path };
        fs::write(cgroup.path.join("pids.max"), self.tasks_each.to_string())?;
        Ok(cgroup)
    }
}

/// One command's cgroup. It is removed on drop, if it is empty.
pub struct Cgroup {
    path: PathBuf,
    pub dir: File,
}

impl Cgroup {
    pub fn kill(&self) -> io::Result<()> {
        fs::write(self.path.join("cgroup.kill"), "1")
    }

    pub fn saw_oom_kill(&self) -> bool {
        number_in(self.path.join("memory.events"), "oom_kill ").is_ok_and(|kills| kills > 0)
    }

    /// Waits until no process is left.
    pub async fn emptied(&self) -> io::Result<()> {
        let events = File::open(self.path.join("cgroup.events"))?;
        let events = register(events.into(), Interest::PRIORITY)?;
        loop {
            let mut text = [0; 64];
            pread(&events, &mut text, 0)?;
            if text.starts_with(b"populated 0") {
                return Ok(());
            }
            events.ready(Interest::PRIORITY).await?.clear_ready();
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if fs::remove_dir(&self.path).is_err() {
            // The command made cgroups of its own. Parents come before their children here.
            let mut tree = vec![self.path.clone()];
            let mut listed = 0;
            while let Some(children) = tree.get(listed).map(fs::read_dir) {
                let children = children.into_iter().flatten().flatten().map(|child| child.path());
                tree.extend(children.filter(|child| child.is_dir()));
                listed += 1;
            }
            for cgroup in tree.iter().rev() {
                let _ = fs::remove_dir(cgroup);
            }
        }
    }
}
