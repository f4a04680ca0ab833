//! Gives an image what its programs need in a sandbox.
//!
//! A file is added only for a program that the image has, so that its tree stays as a container
//! would see it. A command may install such a program, so the check is repeated before each
//! command. It costs a few calls to `stat`, unless something has changed.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::Context;
use coppice_proto::agent::EGRESS_ROOT_FILE;
use parking_lot::Mutex;

use crate::{
    defaults,
    files::replace_file,
    host_files,
    init::warn,
    modules,
    trust::{self, FileUser, java, nss},
    user::User,
};

/// The variables that a stock `/etc/profile` overwrites, each with the one that carries a command's
/// own value to `login_shell.sh`.
pub const SAVED_VARIABLES: [(&str, &str); 2] =
    [("PATH", "COPPICE_PATH"), ("PAGER", "COPPICE_PAGER")];
pub const LOGIN_SCRIPT: &str = include_str!("login_shell.sh");
/// It sorts first, so that the image's other scripts add to the right `PATH`.
const LOGIN_FILE: &str = "/etc/profile.d/00-coppice.sh";
const SUDO_FILE: &str = "/etc/sudoers.d/coppice";
const MAX_SEEN: usize = 1024;

/// This is empty until [`start`], so tests that run commands leave their machine alone.
static SETUP: Mutex<Option<Setup>> = Mutex::new(None);

#[derive(Default)]
struct Setup {
    /// The files that were acted on, as they were afterwards.
    seen: HashMap<PathBuf, Version>,
    is_building: bool,
    /// Whether the modules are still to be mounted, should the image get a `modprobe`.
    awaits_modprobe: bool,
}

/// A file's inode, size and time of modification.
type Version = (u64, u64, i64, i64);

/// Call it once the guest has a name. A build's VM gets only what its steps need.
pub fn start(is_building: bool) {
    *SETUP.lock() = Some(Setup { is_building, awaits_modprobe: !is_building, ..Setup::default() });
    if !is_building {
        report(host_files::mount().context("cannot mount /etc/hosts and /etc/hostname"));
        // This fails if the image has one.
        _ = symlink("/proc/mounts", "/etc/mtab");
    }
}

/// A failure only warns, since a command must still run on a full or damaged disk.
pub fn before_command(user: &User, env: &BTreeMap<String, String>, cwd: &Path) {
    let mut setup = SETUP.lock();
    let Some(setup) = setup.as_mut() else { return };
    setup.on_change("/etc/profile".as_ref(), |_| {
        let export = |(name, file)| format!("export {name}=\"${{{name}-{file}}}\"\n");
        let exports = trust::VARIABLES.map(export).concat();
        install(LOGIN_FILE, &format!("{LOGIN_SCRIPT}{exports}"), 0o644)
    });
    setup.on_change("/etc/sudoers".as_ref(), |_| {
        let names = trust::VARIABLES.map(|(name, _)| name).join(" ");
        install(SUDO_FILE, &format!("Defaults env_keep += \"{names}\"\n"), 0o440)
    });
    if setup.awaits_modprobe && modules::image_has_modprobe() {
        setup.awaits_modprobe = false;
        report(modules::mount_for_image().context("cannot mount the kernel's modules"));
    }
    setup.extend_trust(user, env, cwd);
}

/// Does ahead of time what a template's first command would otherwise do in every sandbox.
pub fn for_template(user: &User) {
    let mut env = defaults::current().env.clone();
    env.entry("HOME".into()).or_insert_with(|| user.home.to_string_lossy().into_owned());
    before_command(user, &env, &user.resolve(""));
}

impl Setup {
    /// Adds the egress root to the stores that neither the system's bundle nor a variable covers.
    fn extend_trust(&mut self, user: &User, env: &BTreeMap<String, String>, cwd: &Path) {
        // An image's own variable overrides the agent's. In a build, it comes with each step.
        let template = defaults::current();
        let of_image = if self.is_building { env } else { &template.env };
        let bundles = trust::VARIABLES.map(|(name, _)| of_image.get(name));
        for bundle in bundles.into_iter().flatten().filter(|path| *path != EGRESS_ROOT_FILE) {
            self.on_change(bundle.as_ref(), trust::add_to_bundle);
        }
        for store in java::stores(env) {
            self.on_change(&store, |store| java::add(store, &trust::egress_root()?));
        }
        if !nss::is_installed() {
            return;
        }
        self.on_change(EGRESS_ROOT_FILE.as_ref(), |_| nss::write_database(&trust::egress_root()?));
        // Root's home is for `sudo`. A `HOME` from a request or a build step may be a project's
        // directory, so it gets nothing.
        let root = [(Path::new("/root"), (0, 0))];
        let own = [Some(user.home.as_path()), template.env.get("HOME").map(Path::new)];
        let own = own.into_iter().flatten().map(|home| (home, (user.uid, user.gid)));
        for (home, ids) in root.into_iter().chain(own) {
            // The step may need its directory empty, as `git clone URL .` does.
            if self.is_building && home == cwd && is_empty_dir(home) {
                continue;
            }
            self.on_change(home, |home| {
                let found = fs::metadata(home)?;
                // A home that root owns may be one that anyone can write to, such as `/tmp`.
                let (uid, gid) = if found.uid() == 0 { ids } else { (found.uid(), found.gid()) };
                let _owner = FileUser::assume(uid, gid);
                nss::register(home)
            });
        }
    }

    /// Acts on a file that exists, unless it is as it was after the last time.
    fn on_change(&mut self, path: &Path, act: impl FnOnce(&Path) -> io::Result<()>) {
        let Some(found) = version(path) else { return };
        if self.seen.get(path) == Some(&found) {
            return;
        }
        report(act(path).with_context(|| format!("cannot do the setup for {}", path.display())));
        if self.seen.len() >= MAX_SEEN {
            self.seen.clear();
        }
        self.seen.insert(path.to_owned(), version(path).unwrap_or(found));
    }
}

fn is_empty_dir(path: &Path) -> bool {
    fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

fn version(path: &Path) -> Option<Version> {
    let found = fs::metadata(path).ok()?;
    Some((found.ino(), found.len(), found.mtime(), found.mtime_nsec()))
}

/// It writes nothing if the file has that content.
fn install(path: &str, content: &str, mode: u32) -> io::Result<()> {
    let path = Path::new(path);
    if path.is_file() && fs::read(path)? == content.as_bytes() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    replace_file(path, content.as_bytes(), mode)
}

fn report(outcome: anyhow::Result<()>) {
    if let Err(error) = outcome {
        warn(&error);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_acted_on_once_it_exists_and_again_only_if_another_changes_it() {
        let (dir, mut setup) = (tempfile::tempdir().unwrap(), Setup::default());
        let path = dir.path().join("store");
        let append = |path: &Path| fs::write(path, fs::read_to_string(path)? + "+");
        setup.on_change(&path, append);
        assert!(!path.exists());
        for content in ["first", "replaced"] {
            fs::write(&path, content).unwrap();
            setup.on_change(&path, append);
            setup.on_change(&path, append);
            assert_eq!(fs::read_to_string(&path).unwrap(), format!("{content}+"));
        }
    }
}
