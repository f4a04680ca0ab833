//! `/etc/hosts` and `/etc/hostname`, which name the sandbox.
//!
//! The name changes with every create and branch, and neither should write to the disk. So both
//! files are in memory, and are mounted over the image's own as a container runtime does it. What
//! a user changes in `/etc/hosts` is copied to the covered file at each sync, for the next boot.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use coppice_proto::agent::USER_LINK;
use nix::mount::{MntFlags, umount2};
use parking_lot::Mutex;

use crate::{
    files::open_regular,
    init::{RUNTIME_DIR, bind},
};

const HOSTS: &str = "/etc/hosts";
const HOSTNAME: &str = "/etc/hostname";
const LOCALHOST: &[u8] = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// Ends the one line of `/etc/hosts` that the agent writes.
const MARK: &str = " # This sandbox\n";
const MAX_NAMES: usize = 8;
const MAX_HOSTS_BYTES: u64 = 8 << 20;

/// The guest's names, oldest first. A process that started before a restore may remember one.
static NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// This has a lock of its own, so that a sync which waits for the disk holds up no activation.
static COVERED: Mutex<Option<CoveredHosts>> = Mutex::new(None);

/// The disk's own `/etc/hosts`.
struct CoveredHosts {
    file: File,
    /// What the file in memory held at the last save, less the agent's line.
    saved: Vec<u8>,
}

/// Gives the guest a new name. It touches only memory.
pub fn set_name(name: &str) -> io::Result<()> {
    let mut names = NAMES.lock();
    if names.last().is_some_and(|last| last == name) {
        return Ok(());
    }
    remember(&mut names, name);
    overwrite(&in_memory(HOSTNAME), format!("{name}\n").as_bytes())?;
    overwrite(&in_memory(HOSTS), &with_names(&read_hosts()?, &names))
}

/// Mounts both files, unless they are mounted.
pub fn mount() -> io::Result<()> {
    let mut covered = COVERED.lock();
    if covered.is_some() {
        return Ok(());
    }
    let file = open_mount_point(HOSTS)?;
    let saved = with_localhost(without_names(&read(&file)?));
    overwrite(&in_memory(HOSTS), &with_names(&saved, &NAMES.lock()))?;
    bind(&in_memory(HOSTS), HOSTS.as_ref())?;
    *covered = Some(CoveredHosts { file, saved });
    open_mount_point(HOSTNAME)?;
    bind(&in_memory(HOSTNAME), HOSTNAME.as_ref())
}

/// Uncovers the image's own files, which a build's next step may replace.
pub fn unmount() {
    if COVERED.lock().take().is_some() {
        for path in [HOSTS, HOSTNAME] {
            // The step's command may have unmounted it already.
            _ = umount2(path, MntFlags::MNT_DETACH);
        }
    }
}

/// Whether this is the `/etc/hosts` that is in memory.
pub fn is_hosts(file: &Metadata) -> bool {
    let hosts = fs::metadata(in_memory(HOSTS));
    hosts.is_ok_and(|hosts| (hosts.dev(), hosts.ino()) == (file.dev(), file.ino()))
}

/// Puts the user's changes to `/etc/hosts` on the disk.
pub fn save() -> io::Result<()> {
    let mut covered = COVERED.lock();
    let Some(CoveredHosts { file, saved }) = &mut *covered else { return Ok(()) };
    let current = without_names(&read_hosts()?);
    if current != *saved {
        overwrite(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref(), &current)?;
        file.sync_all()?;
        *saved = current;
    }
    Ok(())
}

fn in_memory(path: &str) -> PathBuf {
    Path::new(RUNTIME_DIR).join(path.trim_start_matches("/etc/"))
}

fn open_mount_point(path: &str) -> io::Result<File> {
    if !Path::new(path).is_file() {
        // It may be a symlink that leads nowhere.
        _ = fs::remove_file(path);
        fs::create_dir_all("/etc")?;
        File::create_new(path)?;
    }
    open_regular(path.as_ref())
}

fn read_hosts() -> io::Result<Vec<u8>> {
    match open_regular(&in_memory(HOSTS)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        file => read(&file?),
    }
}

fn read(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(MAX_HOSTS_BYTES).read_to_end(&mut bytes)? as u64 == MAX_HOSTS_BYTES {
        let why = format!("{HOSTS} has reached its limit of {} MiB", MAX_HOSTS_BYTES >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    Ok(bytes)
}

/// The file is never empty meanwhile, as a running program may be reading it.
fn overwrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)
}

/// The first name is always kept, since the template's start command has seen it.
fn remember(names: &mut Vec<String>, name: &str) {
    names.retain(|known| known != name);
    names.push(name.to_owned());
    if names.len() > MAX_NAMES {
        names.remove(1);
    }
}

fn lines(hosts: &[u8]) -> impl Iterator<Item = &[u8]> {
    hosts.split_inclusive(|&byte| byte == b'\n')
}

fn without_names(hosts: &[u8]) -> Vec<u8> {
    lines(hosts).filter(|line| !line.ends_with(MARK.as_bytes())).collect::<Vec<_>>().concat()
}

/// The current name comes first, so that a reverse lookup gives it.
fn with_names(hosts: &[u8], names: &[String]) -> Vec<u8> {
    let names: Vec<_> = names.iter().rev().map(String::as_str).collect();
    let line = format!("{}\t{}{MARK}", USER_LINK.guest_ip, names.join(" "));
    [ended(without_names(hosts)), line.into_bytes()].concat()
}

fn with_localhost(hosts: Vec<u8>) -> Vec<u8> {
    let names_it = |line: &[u8]| {
        let entry = line.split(|&byte| byte == b'#').next().unwrap_or_default();
        entry.split(u8::is_ascii_whitespace).any(|word| word == b"localhost")
    };
    let has_it = lines(&hosts).any(names_it);
    ended(if has_it { hosts } else { [LOCALHOST, &hosts[..]].concat() })
}

fn ended(mut text: Vec<u8>) -> Vec<u8> {
    if text.last().is_some_and(|&last| last != b'\n') {
        text.push(b'\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_only_the_agents_line() {
        let mut names = vec!["base".to_owned()];
        let first = with_names(b"169.254.40.2 mine\n", &names);
        remember(&mut names, "oak");
        let second = with_names(&[&first[..], b"10.0.0.1 db"].concat(), &names);
        let users = "169.254.40.2 mine\n10.0.0.1 db\n";
        assert_eq!(second, format!("{users}169.254.40.2\toak base{MARK}").as_bytes());
        assert_eq!(without_names(&second), users.as_bytes());
    }

    #[test]
    fn the_first_name_and_the_latest_ones_are_kept() {
        let mut names = Vec::new();
        (0..20).for_each(|number| remember(&mut names, &number.to_string()));
        assert_eq!(names, ["0", "13", "14", "15", "16", "17", "18", "19"]);
    }

    #[test]
    fn localhost_is_added_only_if_it_is_missing() {
        assert_eq!(with_localhost(Vec::new()), LOCALHOST);
        let added = with_localhost(b"# localhost".to_vec());
        assert_eq!(added, [LOCALHOST, b"# localhost\n"].concat());
        assert_eq!(with_localhost(b"127.0.0.1 localhost".to_vec()), b"127.0.0.1 localhost\n");
    }
}
