//! Disks for tests, which e2fsprogs makes and changes.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{ext4::Filesystem, files::Files};

/// As a guest's disk is made, but with a smaller journal.
const OPTIONS: &str = "-q -t ext4 -b 4096 -I 256 -m 0 -E lazy_itable_init=1,nodiscard";

/// The formats to fuzz. A fuzzer cannot guess checksums, so most have none.
pub const CHECKED_FORMAT: &str = "-O metadata_csum";
pub const UNCHECKED_FORMATS: [&str; 2] = [
    "-O ^metadata_csum,inline_data,ea_inode",
    "-O ^metadata_csum,^extent,^64bit,^resize_inode,meta_bg -b 1024",
];

pub struct TestDisk {
    dir: TempDir,
    image: PathBuf,
    tree: PathBuf,
}

impl TestDisk {
    /// A disk of 64 MiB that holds what `fill` puts in a directory. `options` are for `mke2fs`.
    pub fn new(options: &str, fill: impl FnOnce(&Path)) -> Self {
        Self::with_size(64, options, fill)
    }

    pub fn with_size(mib: u64, options: &str, fill: impl FnOnce(&Path)) -> Self {
        let disk = Self::empty();
        fill(&disk.tree);
        File::create(&disk.image).unwrap().set_len(mib << 20).unwrap();
        let mut mke2fs = program("mke2fs");
        mke2fs.args(OPTIONS.split(' ')).args(options.split_whitespace());
        run(mke2fs.arg("-d").arg(&disk.tree).arg(&disk.image), 0);
        disk
    }

    /// A small disk with one of each structure: an extent tree, an indexed directory, symlinks of
    /// both forms, and attributes in both places.
    pub fn sample(options: &str) -> Self {
        let disk = Self::with_size(16, options, |tree| {
            for dir in ["etc", "home/ada/empty", "many"] {
                fs::create_dir_all(tree.join(dir)).unwrap();
            }
            let passwd = "root:x:0:0::/root:/bin/sh\nada:x:1000:1001::/home/ada:\n";
            fs::write(tree.join("etc/passwd"), passwd).unwrap();
            fs::write(tree.join("etc/group"), "root:x:0:\nstaff:x:1001:\n").unwrap();
            fs::write(tree.join("home/ada/notes"), "0123456789".repeat(10)).unwrap();
            let sparse = File::create(tree.join("home/ada/sparse")).unwrap();
            for index in 0..12_u64 {
                sparse.write_all_at(&[b'a'; 5000], index * index * 3000 + index * 8192).unwrap();
            }
            for index in 0..24 {
                fs::write(tree.join(format!("many/{index:0200}")), "").unwrap();
            }
            symlink("ada/notes", tree.join("home/short")).unwrap();
            symlink(format!("/home/{}ada", "./".repeat(60)), tree.join("home/long")).unwrap();
        });
        let (notes, large) = ("/home/ada/notes", "v".repeat(300));
        disk.debugfs(&format!("ea_set {notes} user.small 1\nea_set {notes} user.large {large}"));
        disk.index_directories();
        disk
    }

    /// The sample, with a transaction in its journal.
    pub fn for_fuzzing(options: &str) -> Self {
        let disk = Self::sample(options);
        disk.journal("-c", "mkdir new\ncd new\nsymlink link ../etc");
        disk
    }

    /// Makes the changes of some `debugfs` commands in the journal alone, as one transaction, and
    /// returns a disk that has them in place. `options` are for `journal_open`.
    pub fn journal(&self, options: &str, commands: &str) -> Self {
        let changed = self.copy();
        changed.debugfs(commands);
        let size = usize::try_from(self.open().superblock().block_size).unwrap();
        let (before, after) = (self.bytes(), changed.bytes());
        let pairs = before.chunks(size).zip(after.chunks(size)).enumerate();
        let (numbers, blocks): (Vec<_>, Vec<_>) = (pairs.filter(|(_, (old, new))| old != new))
            .map(|(number, (_, new))| (number.to_string(), new))
            .unzip();
        let copies = self.dir.path().join("copies");
        fs::write(&copies, blocks.concat()).unwrap();
        self.debugfs(&format!(
            "jo {options}\njw -b {} {}\njc",
            numbers.join(","),
            copies.display()
        ));
        changed
    }

    /// Another disk with the same image, and an empty tree.
    pub fn copy(&self) -> Self {
        let copy = Self::empty();
        run(Command::new("cp").arg("--sparse=always").arg(&self.image).arg(&copy.image), 0);
        copy
    }

    /// Runs commands, one a line, and returns what they print. They find local files in the tree.
    pub fn debugfs(&self, commands: &str) -> String {
        let script = self.dir.path().join("script");
        fs::write(&script, commands).unwrap();
        let mut debugfs = program("debugfs");
        run(debugfs.current_dir(&self.tree).args(["-w", "-f"]).arg(script).arg(&self.image), 0)
    }

    /// Gives each directory of more than a block an index, as a kernel would have. It also replays
    /// the journal.
    pub fn index_directories(&self) {
        // The status 1 means that it changed the filesystem.
        run(program("e2fsck").arg("-fyD").arg(&self.image), 1);
    }

    pub fn path(&self) -> &Path {
        &self.image
    }

    /// The directory that the disk was made from.
    pub fn tree(&self) -> &Path {
        &self.tree
    }

    pub fn bytes(&self) -> Vec<u8> {
        fs::read(&self.image).unwrap()
    }

    pub fn open(&self) -> Filesystem {
        Filesystem::open(File::open(&self.image).unwrap()).unwrap()
    }

    pub fn files(&self) -> Files {
        Files::new(self.open())
    }

    fn empty() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (image, tree) = (dir.path().join("image"), dir.path().join("tree"));
        fs::create_dir(&tree).unwrap();
        Self { dir, image, tree }
    }
}

/// An ordinary user's `PATH` leaves out the directories that hold e2fsprogs.
pub fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default()));
    command
}

pub fn run(command: &mut Command, worst_status: i32) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.code().is_some_and(|code| code <= worst_status),
        "{command:?}: {printed}"
    );
    printed
}
