//! Turns Debian's kernel package into what both VMMs boot: an ELF kernel, and an initrd that holds
//! the agent and the modules.

use std::{
    fs,
    io::{Cursor, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use coppice_proto::agent::{INITRD_RUNTIME_DIR, MODULE_LIST, ON_DEMAND_MODULES};
use cpio::NewcBuilder;

use crate::sys::{oom, programs};

pub const ELF: &str = "vmlinux";

/// The guest loads these and their dependencies when it boots.
pub const MODULES: [&str; 8] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    // The root filesystem chooses its checksum code when it is mounted.
    "crc32c_intel",
    // Programs look for these in `/proc/filesystems` or `/dev` before they use them.
    "loop",
    "overlay",
    "tun",
];

/// Where the recipe leaves the modules that load on demand.
const ON_DEMAND_DIR: &str = "on-demand/lib/modules";

/// Adds the ELF kernel to the recipe's directory, and the modules, named so as to sort in load
/// order.
pub fn unpack(dir: &Path) -> Result<()> {
    let image = fs::read(dir.join("vmlinuz"))?;
    let payload = payload(&image).context("the kernel is not a bzImage")?;
    fs::write(dir.join(ELF), zstd::decode_all(payload).context("unpacking the kernel")?)?;

    let release =
        fs::read_dir(dir.join("lib/modules"))?.next().context("there are no modules")??;
    let mut modprobe = Command::new(programs::find("modprobe")?);
    // `modprobe` is a link to `kmod`, which picks its behaviour by `argv[0]`.
    modprobe.arg0("modprobe");
    modprobe.args(["--config", "/dev/null", "--show-depends", "--dirname"]).arg(dir);
    modprobe.arg("--set-version").arg(release.file_name()).arg("--all").args(MODULES);
    let plan = String::from_utf8(output(&mut modprobe)?)?;

    fs::create_dir(dir.join("modules"))?;
    let mut seen = Vec::new();
    for path in plan.lines().filter_map(|line| line.trim().strip_prefix("insmod ")) {
        if !seen.contains(&path) {
            let name = Path::new(path).file_stem().unwrap_or_default().display();
            let module = output(Command::new("xz").args(["--decompress", "--stdout", path]))?;
            fs::write(dir.join(format!("modules/{:02}-{name}", seen.len())), module)?;
            seen.push(path);
        }
    }
    Ok(())
}

/// The compressed kernel inside a bzImage, by the x86 boot protocol's header.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at| usize::try_from(u32::from_le_bytes(*image.get(at..)?.first_chunk()?)).ok();
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + word(0x248)?;
    // The unpacked length is appended to the stream.
    image.get(start..)?.get(..word(0x24c)?.checked_sub(4)?)
}

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = oom::with_raised_oom_score(command).output();
    let output = output.with_context(|| format!("running {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {complaint}");
    Ok(output.stdout)
}

/// Builds the initrd from a directory that [`unpack`] has prepared.
pub fn initrd(dir: &Path, agent: &[u8]) -> Result<Vec<u8>> {
    let directory = |name: &str| (NewcBuilder::new(name).mode(0o040_755), Cursor::default());
    let file = |name: &str, data| (NewcBuilder::new(name).mode(0o100_755), Cursor::new(data));
    let console = NewcBuilder::new("dev/console").mode(0o020_600).rdev_major(5).rdev_minor(1);
    let mut entries = vec![directory("dev"), (console, Cursor::default()), directory("modules")];
    entries.push(file("init", agent.to_vec()));

    let mut modules = fs::read_dir(dir.join("modules"))?.collect::<Result<Vec<_>, _>>()?;
    modules.sort_by_key(fs::DirEntry::file_name);
    let mut list = Vec::new();
    for module in modules {
        let name = format!("modules/{}", module.file_name().display());
        writeln!(list, "/{name}")?;
        entries.push(file(&name, fs::read(module.path())?));
    }
    entries.push(file(MODULE_LIST.trim_start_matches('/'), list));

    let runtime_dir = INITRD_RUNTIME_DIR.trim_start_matches('/');
    entries.push(directory(runtime_dir));
    let mut pending = vec![(format!("{runtime_dir}/{ON_DEMAND_MODULES}"), dir.join(ON_DEMAND_DIR))];
    while let Some((name, path)) = pending.pop() {
        if !path.is_dir() {
            entries.push(file(&name, fs::read(path)?));
            continue;
        }
        entries.push(directory(&name));
        for child in fs::read_dir(path)? {
            let child = child?;
            pending.push((format!("{name}/{}", child.file_name().display()), child.path()));
        }
    }
    Ok(cpio::write_cpio(entries.into_iter(), Vec::new())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_payload_is_found_by_the_header_and_never_out_of_bounds() {
        let mut image = vec![0; 1024];
        image[0x1f1] = 1;
        image[0x248] = 2;
        image[0x24c] = 7;
        image.extend(b"..elfSIZE");
        assert_eq!(payload(&image), Some(&b"elf"[..]));
        assert_eq!(payload(&image[..1027]), None);
        assert_eq!(payload(&[]), None);
    }
}
