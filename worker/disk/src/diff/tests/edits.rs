//! Sound filesystems, and what changes in them.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use coppice_proto::Code;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{Disks, changed, disk_of, everything, filter, listing, summary, write};
use crate::{
    Image,
    ext4::{Filesystem, Kind},
    files::Files,
    testing::{TestDisk, program, run},
};

/// They sort on both sides of a slash.
const NAMES: [&str; 7] = ["a", "a-", "a.b", "a.b.c", "a0", "b", "z"];

/// Makes a few random edits. One may fail for those before it, and `e2fsck` then repairs what
/// debugfs leaves to its user: link counts, `..` and lost files.
fn edit_at_random(disk: &TestDisk, random: &mut StdRng) {
    let listed = listing(&disk.open()).unwrap();
    let paths = |wanted: &dyn Fn(Kind) -> bool| {
        let paths = listed.iter().filter(|(_, it)| wanted(it.kind));
        let paths = paths.map(|(path, _)| String::from_utf8(path.clone()).unwrap());
        Vec::from_iter(paths.filter(|path| path != "/" && !path.starts_with("/lost+found")))
    };
    let directories = paths(&|kind| kind == Kind::Directory);
    let (files, any) = (paths(&|kind| kind == Kind::File), paths(&|_| true));
    let (mut commands, mut made) = (Vec::new(), HashSet::new());
    for index in 0..random.random_range(1..8) {
        let mut pick = |paths: &[String]| paths.choose(random).cloned().unwrap_or_default();
        let (parent, file, path) = (pick(&directories), pick(&files), pick(&any));
        let new = format!("{parent}/{}", NAMES.choose(random).unwrap());
        let is_free = !listed.contains_key(new.as_bytes()) && made.insert(new.clone());
        let source = disk.tree().join(index.to_string());
        let size = *[0, 9, 9, 5000, 20_000].choose(random).unwrap();
        fs::write(&source, vec![random.random_range(1..3u8); size]).unwrap();
        let (source, byte) = (source.display(), random.random_range(1..200));
        let overwrite = format!("zap_block -f {file} -o 3 -l 1 -p {byte} 0");
        let is_stored = listed.get(file.as_bytes()).is_some_and(|it| it.content.len() > 200);
        commands.push(match random.random_range(0..15) {
            0 | 1 if is_free => format!("write {source} {new}"),
            2 if is_free => format!("mkdir {new}"),
            3 if is_free => format!("symlink {new} {}", "t".repeat(byte)),
            4 if is_free && !file.is_empty() => format!("ln {file} {new}"),
            5 | 6 if is_free && !new.starts_with(&path) => {
                format!("ln {path} {new}\nunlink {path}")
            }
            7 => format!("rm {file}"),
            8 => format!("rm {file}\nwrite {source} {file}"),
            9 => format!("rm {file}\nmkdir {file}"),
            10 => format!("sif {path} uid {}", byte % 3),
            11 if is_stored => overwrite,
            12 | 13 if is_stored => format!("{overwrite}\nsif {file} ctime @{byte}"),
            _ => format!("sif {path} mtime @{byte}"),
        });
    }
    disk.debugfs(&commands.join("\n"));
    run(program("e2fsck").arg("-fy").arg(disk.path()), 1);

    // Linux sets the times of a directory that it changes, and debugfs does not.
    let time = random.random_range(1..1_000_000);
    let directories = listing(&disk.open()).unwrap().into_iter();
    let directories = directories.filter(|(_, it)| it.kind == Kind::Directory);
    let touches =
        directories.map(|(path, _)| format!("sif {} ctime @{time}\n", path.escape_ascii()));
    disk.debugfs(&String::from_iter(touches));
}

#[test]
fn random_edits_give_the_same_diff_as_two_full_listings() {
    let (mut pruned, mut walked) = (0, 0);
    for (seed, options) in (0..).zip(["", "-O inline_data", "-b 1024", "-O ^extent,^64bit"]) {
        let mut random = StdRng::seed_from_u64(seed);
        let first = TestDisk::with_size(16, options, |root| {
            for (index, top) in NAMES.iter().enumerate() {
                write(root, format!("{top}/a/b"), vec![1; 3000 * index]);
                write(root, format!("{top}/a.b"), vec![2; 5000]);
            }
            fs::hard_link(root.join("a/a.b"), root.join("z/a/z")).unwrap();
        });
        let mut disk = first.copy();
        for round in 0..12 {
            let next = disk.copy();
            edit_at_random(&next, &mut random);
            for disks in [Disks::new(&disk, &next), Disks::new(&next, &first)] {
                let limit = *[2, 7, 1000].choose(&mut random).unwrap();
                let found = summary(disks.entries(&everything(), limit).unwrap());
                assert_eq!(found, disks.expected().unwrap(), "seed {seed}, round {round}");
                *if disks.is_pruned() { &mut pruned } else { &mut walked } += 1;
            }
            disk = next;
        }
    }
    assert!(pruned > 30 && walked > 3, "{pruned} were pruned, and {walked} not");
}

#[test]
fn an_overwrite_is_found_under_every_name_even_if_its_inode_is_untouched() {
    let disk = TestDisk::with_size(16, "", |root| {
        write(root, "a/one", "old");
        write(root, "z/y/other", "old");
        fs::hard_link(root.join("a/one"), root.join("z/y/two")).unwrap();
    });
    let overwrite = "zap_block -f /a/one -l 1 -p 65 0";
    for (commands, is_pruned) in
        [(overwrite.to_owned(), false), (format!("{overwrite}\nsif /a/one ctime @1"), true)]
    {
        let disks = Disks::edited(&disk, &commands);
        assert_eq!(disks.is_pruned(), is_pruned);
        assert_eq!(disks.summary(&everything()), "~/a/one ~/z/y/two");
        assert_eq!(disks.summary(&filter("/z", &[])), "~/z/y/two");
    }
}

#[test]
fn a_write_to_a_file_that_was_deleted_while_open_needs_no_full_walk() {
    let disk = disk_of("", &["open"]);
    let number = disk.files().resolve(b"/open", false).unwrap().inode.number;
    disk.debugfs(&format!("unlink /open\nsif <{number}> links_count 0"));
    let write = format!("zap_block -f <{number}> -l 1 -p 65 0\nsif <{number}> ctime @1");
    let disks = Disks::edited(&disk, &write);
    assert!(disks.is_pruned());
    assert_eq!(disks.summary(&everything()), "");
}

#[test]
fn other_times_and_a_rewrite_with_the_same_bytes_are_no_change() {
    let disk = disk_of("", &["a/touched", "a/rewritten"]);
    let source = disk.tree().join("a/rewritten");
    let rewrite = format!("write {} /a/new\nrm /a/rewritten", source.display());
    let rename = "ln /a/new /a/rewritten\nunlink /a/new";
    let disks = Disks::edited(&disk, &format!("sif /a/touched mtime @1\n{rewrite}\n{rename}"));
    assert_eq!(disks.summary(&everything()), "");
}

#[test]
fn an_entry_says_what_changed_and_the_count_leaves_out_directories() {
    let disk = disk_of("", &["file"]);
    disk.debugfs("symlink /link old\nsif /file mode 0100644");
    let edits = "sif /file mode 0104755\nsif / gid 7\nrm /link\nsymlink /link new\nmkdir /made";
    let disks = Disks::edited(&disk, edits);
    let entries = disks.entries(&everything(), 1).unwrap();
    let [root, file, link, made] = &entries[..] else { panic!("{entries:?}") };
    assert_eq!((&*root.path, root.after.as_ref().unwrap().gid), ("/", 7));
    let modes = [&file.before, &file.after].map(|it| it.as_ref().unwrap().mode);
    assert_eq!((modes, file.size, file.content_changed), ([0o644, 0o4755], 4, false));
    let targets = [&link.before, &link.after].map(|it| it.as_ref().unwrap().target());
    assert_eq!((targets, link.content_changed), (["old", "new"], true));
    assert_eq!((&made.before, made.size), (&None, 0));
    assert_eq!(disks.differ().count(&everything()).unwrap().files, 2);
}

#[test]
fn unrelated_filesystems_are_compared_by_their_files() {
    let from = disk_of("-b 1024", &["same", "gone/file", "kind"]);
    let to = TestDisk::with_size(32, "", |root| {
        write(root, "same", "same");
        write(root, "kind/file", "");
        write(root, OsStr::from_bytes(b"odd\n\xff"), "");
    });
    let disks = Disks::new(&from, &to);
    let found = summary(disks.entries(&everything(), 1).unwrap());
    assert_eq!(found, r"-/gone -/gone/file ~/kind +/kind/file +/odd\n\xff");
}

#[test]
fn a_grown_filesystem_differs_only_by_its_files() {
    let from = disk_of("-g 1024", &["a/kept", "a/gone"]);
    let to = from.copy();
    run(program("resize2fs").arg("-f").arg(to.path()).arg("40M"), 0);
    to.debugfs("rm /a/gone");
    assert_eq!(Disks::new(&from, &to).summary(&everything()), "-/a/gone");
    assert_eq!(Disks::new(&to, &from).summary(&everything()), "+/a/gone");
}

#[test]
fn a_change_that_is_only_in_the_journal_is_found() {
    let from = disk_of("", &["a/file"]);
    let file = from.files().resolve(b"/a/file", false).unwrap().inode;
    let block = from.open().extents(&file, 0).next().unwrap().unwrap().physical;
    let [one, two] = ["1", "2"].map(|text| {
        let (disk, source) = (from.copy(), from.tree().join(text));
        fs::write(&source, text.repeat(4096)).unwrap();
        disk.debugfs(&format!("jo\njw -b {block} {}\njc", source.display()));
        disk
    });
    for (from, to) in [(&from, &one), (&one, &from), (&one, &two)] {
        assert_eq!(Disks::new(from, to).summary(&everything()), "~/a/file");
    }
    assert_eq!(Disks::new(&one, &one).summary(&everything()), "");
}

#[test]
fn filters_select_paths() {
    let added = ["w/a.pyc", "w/build/x", "w/src/build", "w/src/gen/x", "wx", "[w]/src/gen/x"];
    let (from, to) = (disk_of("", &["w/src/old"]), disk_of("", &added));
    to.debugfs("symlink /link w");
    let disks = Disks::new(&from, &to);
    for (path, exclude, expected) in [
        ("/w", &["*.pyc", "build", "gen"][..], "-/w/src/old"),
        ("/w/", &["build/", "src/gen", "/w/*/old", "?.*"], "+/w/src/build"),
        ("/[w]", &["src/**/x"], "+/[w] +/[w]/src +/[w]/src/gen"),
        ("/w/src/old", &[], "-/w/src/old"),
        ("/link/build", &[], "+/link/build +/link/build/x"),
    ] {
        assert_eq!(disks.summary(&filter(path, exclude)), expected, "{path} {exclude:?}");
    }
    for (path, exclude, code) in [
        ("/nowhere", &[][..], Code::NotFound),
        ("/dev/shm", &[], Code::NotOnDisk),
        ("/w", &["["], Code::InvalidRequest),
        ("/w", &["!a"], Code::InvalidRequest),
        ("/w", &[""], Code::InvalidRequest),
        ("/w", &["a"; 65], Code::InvalidRequest),
    ] {
        assert_eq!(disks.entries(&filter(path, exclude), 0).unwrap_err().code, code, "{path}");
    }
}

struct Counted(Vec<u8>, Arc<AtomicUsize>);

impl Image for Counted {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.1.fetch_add(buffer.len(), Ordering::Relaxed);
        self.0.read_exact_at(buffer, offset)
    }
}

/// How much a diff of three modified files reads, if each directory has 10 files.
fn bytes_read(directories: usize, directories_first: bool) -> usize {
    let from = TestDisk::with_size(32, "-N 5000", |_| {});
    let make = |at| format!("mkdir /{at}\n");
    let fill = |at| String::from_iter((0..10).map(|it| format!("symlink /{at}/{it} target\n")));
    from.debugfs(&if directories_first {
        String::from_iter((0..directories).map(make).chain((0..directories).map(fill)))
    } else {
        String::from_iter((0..directories).flat_map(|at| [make(at), fill(at)]))
    });
    let to = from.copy();
    let edits = [5, 7, 9].map(|tenths| format!("sif /{}/3 uid 1", directories * tenths / 10));
    to.debugfs(&edits.join("\n"));

    let (count, images) = (Arc::new(AtomicUsize::new(0)), [from.bytes(), to.bytes()]);
    let changed = changed(&images[0], &images[1]);
    let [from, to] =
        images.map(|it| Files::new(Filesystem::open(Counted(it, count.clone())).unwrap()));
    assert_eq!(Disks { from, to, changed }.entries(&everything(), 0).unwrap().len(), 3);
    count.load(Ordering::Relaxed)
}

#[test]
fn little_of_a_large_tree_is_read() {
    // A walk would read a block for each of the 400 directories, and 275 of inodes, on both disks.
    let (in_order, directories_first) = (bytes_read(400, false), bytes_read(400, true));
    assert!(in_order <= 2 * bytes_read(40, false), "{in_order}");
    assert!(directories_first < 200 * 4096, "{directories_first}");
}
