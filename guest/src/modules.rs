//! Loads the kernel's modules on demand, whatever the image holds.
//!
//! The modules come in the initrd and stay in memory, so a snapshot holds the ones that match its
//! kernel. When the kernel wants one, it runs this binary under the name `modprobe`.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use coppice_proto::agent::{INITRD_RUNTIME_DIR, ON_DEMAND_MODULES};
use nix::{
    errno::Errno,
    kmod::{ModuleInitFlags, finit_module},
    sys::stat::{Mode, SFlag, makedev, mknod},
};

use crate::init::{RUNTIME_DIR, bind};

const HELPER: &str = "modprobe";
const IMAGES_MODPROBE: [&str; 4] =
    ["/sbin/modprobe", "/usr/sbin/modprobe", "/bin/modprobe", "/usr/bin/modprobe"];
/// With this flag the kernel unpacks the file itself.
const COMPRESSED_FILE: ModuleInitFlags = ModuleInitFlags::from_bits_retain(4);

/// Call it while the initrd is still the root.
pub fn link_helper() -> io::Result<()> {
    fs::hard_link("/init", Path::new(INITRD_RUNTIME_DIR).join(HELPER))
}

/// Has the kernel call the helper, and makes the devices whose first use loads their module.
pub fn enable() -> io::Result<()> {
    fs::write("/proc/sys/kernel/modprobe", format!("{RUNTIME_DIR}/{HELPER}"))?;
    let devices = fs::read_to_string(dir()?.join("modules.devname"))?;
    for (name, major, minor) in devices.lines().filter_map(character_device) {
        let path = Path::new("/dev").join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        match mknod(&path, SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, makedev(major, minor)) {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

pub fn image_has_modprobe() -> bool {
    IMAGES_MODPROBE.iter().any(|program| Path::new(program).exists())
}

/// Shows the modules where the image's own `modprobe` looks for them.
pub fn mount_for_image() -> io::Result<()> {
    let dir = dir()?;
    let target = Path::new("/lib/modules").join(dir.file_name().unwrap_or_default());
    fs::create_dir_all(&target)?;
    bind(&dir, &target)
}

pub fn is_modprobe() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(HELPER))
}

/// The kernel passes `-q -- NAME`. Legacy iptables runs the kernel's helper itself, with `NAME -q`.
/// Both read only the exit status.
pub fn modprobe() -> ExitCode {
    let mut arguments = env::args_os().skip(1).filter_map(|argument| argument.into_string().ok());
    let name = arguments.find(|argument| !argument.starts_with('-')).unwrap_or_default();
    match load(&name) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) | Err(_) => ExitCode::FAILURE,
    }
}

/// Returns whether any module goes by this name or alias.
fn load(name: &str) -> io::Result<bool> {
    let dir = dir()?;
    let read = |index: &str| fs::read_to_string(dir.join(index));
    let (aliases, dependencies) = (read("modules.alias")?, read("modules.dep")?);
    let files = files_for(name, &aliases, &dependencies);
    for file in &files {
        // The kernel would unpack a module before it noticed that it has it.
        let state = fs::read_to_string(format!("/sys/module/{}/initstate", module_name(file)));
        if state.is_ok_and(|state| state.trim() == "live") {
            continue;
        }
        match finit_module(File::open(dir.join(file))?, c"", COMPRESSED_FILE) {
            // A module for a CPU feature refuses to load where the feature is missing.
            Ok(()) | Err(Errno::EEXIST | Errno::ENODEV) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(!files.is_empty())
}

/// The directory that is named after the kernel's release.
fn dir() -> io::Result<PathBuf> {
    let mut releases = fs::read_dir(Path::new(RUNTIME_DIR).join(ON_DEMAND_MODULES))?;
    Ok(releases.next().ok_or(io::ErrorKind::NotFound)??.path())
}

/// The files to load for a name or an alias, in order, by the two indexes that `depmod` writes.
fn files_for<'a>(name: &str, aliases: &str, dependencies: &'a str) -> Vec<&'a str> {
    let name = canonical(name);
    let mut modules = vec![name.clone()];
    for line in aliases.lines() {
        let alias = line.strip_prefix("alias ").and_then(|rest| rest.split_once(' '));
        let Some((pattern, module)) = alias else { continue };
        // Only the aliases of hardware have a wildcard anywhere but at their end.
        let pattern = canonical(pattern);
        if pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start)) {
            modules.push(canonical(module));
        }
    }
    let entries = dependencies.lines().filter_map(|line| line.split_once(':'));
    let wanted = entries.filter(|(file, _)| modules.contains(&module_name(file)));
    wanted.flat_map(|(file, needed)| needed.split_whitespace().rev().chain([file])).collect()
}

fn module_name(file: &str) -> String {
    canonical(file.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or(file))
}

/// To the kernel, a dash in a module's name is the same as an underscore.
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

/// Reads a line of `modules.devname`, such as `dm_mod mapper/control c10:236`.
fn character_device(line: &str) -> Option<(&str, u64, u64)> {
    let mut words = line.split(' ').skip(1);
    let (name, numbers) = (words.next()?, words.next()?);
    let (major, minor) = numbers.strip_prefix('c')?.split_once(':')?;
    Some((name, major.parse().ok()?, minor.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_or_an_alias_loads_its_module_after_all_that_it_needs() {
        let aliases = "# Aliases\nalias rtnl-link-bridge bridge\nalias block-major-7-* loop\n";
        let dependencies = "net/bridge.ko.xz: net/stp.ko.xz net/llc.ko.xz\n\
                            block/loop.ko.xz:\nmd/dm-mod.ko.xz:\n";
        let files = |name| files_for(name, aliases, dependencies);
        assert_eq!(
            files("rtnl-link-bridge"),
            ["net/llc.ko.xz", "net/stp.ko.xz", "net/bridge.ko.xz"]
        );
        assert_eq!(files("block-major-7-0"), ["block/loop.ko.xz"]);
        assert_eq!(files("dm_mod"), ["md/dm-mod.ko.xz"]);
        assert!(files("rtnl-link").is_empty() && files("").is_empty());
    }

    #[test]
    fn a_device_is_read_from_its_line_and_a_comment_is_not() {
        let device = character_device("dm_mod mapper/control c10:236");
        assert_eq!(device, Some(("mapper/control", 10, 236)));
        assert_eq!(character_device("# Device nodes to trigger on-demand loading."), None);
    }
}
