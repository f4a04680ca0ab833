use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt},
    },
    path::Path,
};

use parking_lot::Mutex;

use super::*;
use crate::{files::Files, testing::TestDisk};

fn find(filesystem: &Filesystem, path: &str) -> Result<Inode> {
    Ok(Files::new(filesystem.clone()).resolve(path.as_bytes(), false)?.inode)
}

fn content(filesystem: &Filesystem, file: &Inode) -> Vec<u8> {
    let mut bytes = vec![0xAA; to_usize(file.size) + 7];
    let length = filesystem.read_at(file, 0, &mut bytes).unwrap();
    bytes.truncate(length);
    bytes
}

fn read(filesystem: &Filesystem, path: &str) -> Vec<u8> {
    content(filesystem, &find(filesystem, path).unwrap())
}

fn first_block(filesystem: &Filesystem, inode: &Inode) -> u64 {
    filesystem.physical_block(inode, 0).unwrap().unwrap()
}

fn assert_same_tree(filesystem: &Filesystem, inode: &Inode, source: &Path) {
    let metadata = source.symlink_metadata().unwrap();
    if inode.number != ROOT {
        assert_eq!((inode.mode, inode.uid), (metadata.mode() & 0o7777, metadata.uid()));
        assert_eq!(inode.modified.seconds, metadata.mtime(), "{source:?}");
    }
    if metadata.is_symlink() {
        let target = fs::read_link(source).unwrap();
        assert_eq!(filesystem.read_link(inode).unwrap(), target.as_os_str().as_bytes());
    } else if metadata.is_file() {
        assert!(content(filesystem, inode) == fs::read(source).unwrap(), "{source:?}");
    } else {
        let entries = filesystem.entries(inode).unwrap().map(Result::unwrap);
        let entries: Vec<_> = entries.filter(|entry| entry.name != b"lost+found").collect();
        assert_eq!(entries.len(), fs::read_dir(source).unwrap().count(), "{source:?}");
        for entry in entries {
            assert_eq!(filesystem.lookup(inode, &entry.name).unwrap(), Some(entry.inode));
            let child = filesystem.inode(entry.inode).unwrap();
            if child.kind == Kind::Directory {
                assert_eq!(filesystem.parent(&child).unwrap(), inode.number);
            }
            let name = std::ffi::OsStr::from_bytes(&entry.name);
            assert_same_tree(filesystem, &child, &source.join(name));
        }
    }
}

/// Notes which frames of 64 KiB are read.
struct Metered {
    file: File,
    frames: Mutex<BTreeSet<u64>>,
}

impl Metered {
    fn new(disk: &TestDisk) -> Arc<Self> {
        Arc::new(Self { file: File::open(disk.path()).unwrap(), frames: Mutex::default() })
    }
}

impl Image for Metered {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.frames.lock().extend(offset >> 16..(offset + buffer.len() as u64).div_ceil(1 << 16));
        Image::read_exact_at(&self.file, buffer, offset)
    }
}

#[test]
fn every_format_reads_as_the_tree_that_it_was_made_from() {
    for options in [
        "",
        "-O ^metadata_csum,^64bit,^flex_bg,uninit_bg",
        "-O metadata_csum_seed,large_dir,ea_inode,fast_commit",
        "-O ^extent,^64bit,^filetype -b 1024 -I 128",
        "-O inline_data",
        "-O bigalloc -C 16384",
        "-O meta_bg,^resize_inode,^flex_bg -b 1024 -g 256 -N 512 -I 1024 -E desc_size=512",
    ] {
        println!("{options}");
        let disk = TestDisk::sample(options);
        let filesystem = disk.open();
        assert_eq!(filesystem.may_be_behind(), None);
        assert_same_tree(&filesystem, &filesystem.root().unwrap(), disk.tree());
        let attributes = filesystem.attributes(&find(&filesystem, "/home/ada/notes").unwrap());
        let sizes = attributes.unwrap().into_iter().map(|it| (it.name, it.value.len()));
        assert_eq!(Vec::from_iter(sizes), [(b"user.large".into(), 300), (b"user.small".into(), 1)]);
    }
}

#[test]
fn deep_maps_are_read_from_any_offset() {
    for options in ["-b 1024", "-b 1024 -O ^extent,^64bit"] {
        // This takes two levels of extent blocks, or all three trees of indirect blocks.
        let offsets = || (0..400_u64).map(|index| index * index * 600 + index * 4096 + 1020);
        let disk = TestDisk::with_size(16, options, |tree| {
            let file = File::create(tree.join("file")).unwrap();
            offsets().for_each(|offset| file.write_all_at(&offset.to_be_bytes(), offset).unwrap());
        });
        let filesystem = disk.open();
        let file = find(&filesystem, "/file").unwrap();
        for offset in offsets() {
            let mut bytes = [0xAA; 16];
            assert_eq!(filesystem.read_at(&file, offset - 8, &mut bytes).unwrap(), 16);
            assert_eq!(u128::from_be_bytes(bytes), u128::from(offset), "{options}");
        }
        let extents = filesystem.extents(&file, 0).collect::<Result<Vec<_>>>().unwrap();
        assert!(extents.is_sorted_by(|left, right| left.end() <= right.logical));
        let mapping = filesystem.mapping_blocks(&file).unwrap().len() as u64;
        let sectors = 2 * (mapping + extents.iter().map(|extent| extent.length).sum::<u64>());
        assert!(disk.debugfs("stat /file").contains(&format!("Blockcount: {sectors}\n")));
    }
}

#[test]
fn an_index_finds_each_name_in_a_few_blocks() {
    let names = || (0..700).map(|index| format!("{index}é{}", "x".repeat(index % 250)));
    let original = TestDisk::with_size(16, "-b 1024", |tree| {
        names().for_each(|name| fs::write(tree.join(name), "").unwrap());
        (0..150).for_each(|index| fs::write(tree.join(format!("{index:0250}")), "").unwrap());
    });
    // Another hash is not wrong, only slower.
    for (setting, budget) in [("flags 1", 12), ("flags 2", 12), ("def_hash_version tea", 1000)] {
        let disk = original.copy();
        disk.debugfs(&format!("ssv {setting}"));
        disk.index_directories();
        assert!(disk.debugfs("htree /").contains("Indirect levels: 1"));
        let filesystem = disk.open();
        let root = filesystem.root().unwrap();
        let lookup = |name: &str| filesystem.with_budget(budget).lookup(&root, name.as_bytes());
        for name in names().step_by(if budget > 12 { 100 } else { 3 }) {
            assert!(lookup(&name).unwrap().is_some(), "{setting}: {name}");
        }
        assert_eq!(lookup("missing").unwrap(), None);
    }
}

#[test]
fn unwritten_extents_and_blocks_past_the_size_do_not_show() {
    let disk = TestDisk::new("", |tree| {
        fs::write(tree.join("cut"), [b'c'; 9000]).unwrap();
        fs::write(tree.join("reserved"), "").unwrap();
        fs::write(tree.join("unlinked"), "still open").unwrap();
    });
    let orphan = find(&disk.open(), "/unlinked").unwrap().number;
    disk.debugfs(&format!(
        "fallocate /reserved 0 3\nsif /reserved size 10000\nzap_block -f /reserved -p 0x55 1
         sif /cut size 5\nunlink /unlinked\nsif <{orphan}> links_count 0\nssv last_orphan {orphan}"
    ));
    let filesystem = disk.open();
    let reserved = find(&filesystem, "/reserved").unwrap();
    let extent = filesystem.extents(&reserved, 0).next().unwrap().unwrap();
    assert!(extent.unwritten && filesystem.block(extent.physical + 1).unwrap()[0] == 0x55);
    assert_eq!(read(&filesystem, "/reserved"), [0; 10000]);
    assert_eq!(read(&filesystem, "/cut"), b"ccccc");
    assert!(filesystem.inode_if_used(orphan).unwrap().is_none());
    assert_eq!(filesystem.orphan(orphan).unwrap().unwrap().size, 10);
    assert!(filesystem.orphan(reserved.number).unwrap().is_none());
    disk.debugfs(&format!("freei <{orphan}>"));
    assert!(disk.open().orphan(orphan).unwrap().is_none());
}

#[test]
fn inodes_have_wide_owners_times_and_device_numbers() {
    let disk = TestDisk::new("", |_| {});
    disk.debugfs(
        "mknod small c 1 3\nmknod wide b 259 300\nsif wide uid 70000\nsif wide gid 80000
         sif wide mtime_lo 5\nsif wide mtime_extra 29",
    );
    let filesystem = disk.open();
    let [small, wide] = ["/small", "/wide"].map(|path| find(&filesystem, path).unwrap());
    assert_eq!((small.kind, small.device), (Kind::CharDevice, (1, 3)));
    assert_eq!((wide.kind, wide.device), (Kind::BlockDevice, (259, 300)));
    assert_eq!((wide.uid, wide.gid), (70_000, 80_000));
    assert_eq!(wide.modified, Time { seconds: (1 << 32) + 5, nanoseconds: 7 });
}

#[test]
fn an_attribute_can_have_an_inode_of_its_own() {
    let disk = TestDisk::new("-O ea_inode", |tree| fs::write(tree.join("v"), [7; 4096]).unwrap());
    disk.debugfs("ea_set -f v /v user.large");
    let filesystem = disk.open();
    let attributes = filesystem.attributes(&find(&filesystem, "/v").unwrap()).unwrap();
    assert_eq!(attributes, [Attribute { name: b"user.large".into(), value: vec![7; 4096].into() }]);
}

#[test]
fn a_small_file_costs_a_few_frames() {
    let disk = TestDisk::with_size(1024, "", |tree| {
        fs::create_dir_all(tree.join("home/user/project")).unwrap();
        fs::write(tree.join("home/user/project/main.py"), "print()").unwrap();
    });
    // A mounted filesystem whose journal has been checkpointed.
    disk.debugfs("feature needs_recovery");
    let image = Metered::new(&disk);
    let filesystem = Filesystem::open(image.clone()).unwrap();
    assert_eq!(read(&filesystem, "/home/user/project/main.py"), b"print()");
    assert_eq!(filesystem.may_be_behind(), None);
    assert!(image.frames.lock().len() <= 8, "{:?}", image.frames.lock());
}

#[test]
fn what_cannot_be_read_is_named() {
    let open = |bytes: Vec<u8>| Filesystem::open(bytes).err().unwrap().to_string();
    assert!(open(Vec::new()).contains("disk size"));
    assert!(open(vec![0; 1 << 20]).contains("no ext4 superblock"));
    let disk = TestDisk::with_size(16, "", |tree| fs::write(tree.join("file"), "x").unwrap());
    assert!(open(disk.bytes()[..8 << 20].to_vec()).contains("block count"));
    let mut unknown = disk.bytes();
    unknown[1024 + 0x63] = 0x40;
    assert!(open(unknown).contains("features 0x40000000"));

    disk.debugfs("sif /file flags 0x80800");
    let filesystem = disk.open();
    let error = filesystem.read_at(&find(&filesystem, "/file").unwrap(), 0, &mut [0]).unwrap_err();
    assert!(error.to_string().contains("encrypted"), "{error}");
}

#[test]
fn an_extent_tree_that_points_at_itself_is_corrupt() {
    let disk = TestDisk::sample("-O ^metadata_csum");
    let filesystem = disk.open();
    let file = find(&filesystem, "/home/ada/sparse").unwrap();
    let [leaf] = filesystem.mapping_blocks(&file).unwrap()[..] else { panic!("it has one leaf") };
    let mut bytes = disk.bytes();
    bytes[to_usize(leaf * 4096)..][..60].copy_from_slice(file.block_field());
    let error = Filesystem::open(bytes).unwrap().read_at(&file, 0, &mut [0]).unwrap_err();
    assert!(error.to_string().contains("invalid extent tree"), "{error}");
}

#[test]
fn a_budget_counts_cached_blocks_too() {
    let filesystem = TestDisk::new("", |_| {}).open().with_budget(2);
    assert!(filesystem.block(0).is_ok() && filesystem.block(0).is_ok());
    assert!(matches!(filesystem.block(0), Err(Error::TooLarge(_))));
}

mod journal {
    use super::*;

    const MAGIC: [u8; 4] = [0xC0, 0x3B, 0x39, 0x98];

    /// A disk whose file `/data` is three blocks of `0`, and the number of its first block. Its
    /// tree has a block for each other digit.
    fn disk_with_data(options: &str) -> (TestDisk, u64) {
        let disk = TestDisk::with_size(16, options, |tree| {
            fs::write(tree.join("data"), [b'0'; 3 * 4096]).unwrap();
        });
        for digit in ["1", "2", "3"] {
            fs::write(disk.tree().join(digit), digit.repeat(4096)).unwrap();
        }
        let filesystem = disk.open();
        let first = first_block(&filesystem, &find(&filesystem, "/data").unwrap());
        (disk, first)
    }

    /// The first byte of each block of `/data`.
    fn digits(filesystem: &Filesystem) -> String {
        read(filesystem, "/data").chunks(4096).map(|block| char::from(block[0])).collect()
    }

    /// Where each of the journal's blocks begins.
    fn offsets(disk: &TestDisk) -> Vec<usize> {
        let filesystem = disk.open();
        let journal = filesystem.inode(filesystem.superblock().journal_inode).unwrap();
        let extents = filesystem.extents(&journal, 0).map(Result::unwrap);
        let blocks = extents.flat_map(|extent| extent.physical..extent.physical + extent.length);
        blocks.map(|block| to_usize(block * 4096)).collect()
    }

    #[test]
    fn committed_changes_show_in_every_format() {
        for (options, journal_options) in [
            ("", "-c -v 3"),
            ("", "-c -v 2"),
            ("-O ^64bit", "-c -v 2"),
            ("-O ^metadata_csum", ""),
            ("-O ^metadata_csum,^64bit,^extent -b 1024", ""),
        ] {
            let disk = TestDisk::with_size(16, options, |tree| {
                fs::write(tree.join("old"), "old").unwrap();
            });
            let source = disk.tree().join("source");
            fs::write(&source, "new").unwrap();
            let commands = format!("rm old\nmkdir dir\ncd dir\nwrite {} new", source.display());
            disk.journal(journal_options, &commands);
            let filesystem = disk.open();
            assert_eq!(filesystem.may_be_behind(), None, "{options} {journal_options}");
            assert_eq!(read(&filesystem, "/dir/new"), b"new");
            assert!(matches!(find(&filesystem, "/old"), Err(Error::NotFound)));
            assert!(filesystem.replayed_blocks().count() > 3);
        }
    }

    #[test]
    fn the_last_copy_wins_unless_it_is_revoked() {
        for options in ["", "-O ^64bit"] {
            let (disk, a) = disk_with_data(options);
            let (b, c) = (a + 1, a + 2);
            disk.debugfs(&format!(
                "jo -c\njw -b {a} 1\njw -b {b} 1\njw -b {c} 1\njw -b {a} 2\njw -r {b},{c}
                 jw -b {c} 3\njc"
            ));
            let filesystem = disk.open();
            assert_eq!((digits(&filesystem), filesystem.may_be_behind()), ("203".into(), None));
            disk.index_directories();
            assert_eq!(digits(&disk.open()), "203", "e2fsck agrees");
        }
    }

    #[test]
    fn a_block_that_begins_with_the_magic_number_is_restored() {
        let (disk, first) = disk_with_data("-O ^metadata_csum");
        disk.debugfs(&format!("jo\njw -b {first} 1\njc"));
        let (offsets, mut bytes) = (offsets(&disk), disk.bytes());
        bytes[offsets[1] + 12 + 7] |= 1;
        bytes[offsets[2]..][..4].fill(0);
        let data = read(&Filesystem::open(bytes).unwrap(), "/data");
        assert_eq!((&data[..4], data[4]), (&MAGIC[..], b'1'));
    }

    #[test]
    fn the_log_wraps_around() {
        let (disk, first) = disk_with_data("-O ^metadata_csum");
        disk.debugfs(&format!("jo\njw -b {first} 1\njw -b {} 2\njc", first + 1));
        let (offsets, original) = (offsets(&disk), disk.bytes());
        let ring = &offsets[1..];
        for before_end in 1..6 {
            let (start, mut bytes) = (ring.len() - before_end, original.clone());
            for (index, &from) in ring.iter().enumerate() {
                let to = ring[(start + index) % ring.len()];
                bytes[to..][..4096].copy_from_slice(&original[from..][..4096]);
            }
            let start = u32::try_from(start + 1).unwrap();
            bytes[offsets[0] + 0x1C..][..4].copy_from_slice(&start.to_be_bytes());
            let filesystem = Filesystem::open(bytes).unwrap();
            assert_eq!((digits(&filesystem), filesystem.may_be_behind()), ("120".into(), None));
        }
    }

    #[test]
    fn what_is_not_replayed_is_reported() {
        let (disk, first) = disk_with_data("");
        disk.debugfs(&format!("jo -c\njw -b {first} 1\njw -b {} 2\njc", first + 1));
        let offsets = offsets(&disk);
        let with_flipped = |block: usize, offset: usize| {
            let mut bytes = disk.bytes();
            bytes[offsets[block] + offset] ^= 1;
            Filesystem::open(bytes).unwrap()
        };
        // After the superblock, each transaction is a descriptor, a copy and a commit block.
        for (block, offset, expected, why) in [
            (0, 900, "000", "damaged"),
            (1, 900, "000", "damaged"),
            (6, 900, "100", "damaged"),
            (6, 0, "100", "not committed"),
        ] {
            let filesystem = with_flipped(block, offset);
            assert_eq!(digits(&filesystem), expected);
            assert!(filesystem.may_be_behind().unwrap().contains(why));
        }
        let error = with_flipped(5, 900).block(first + 1).unwrap_err();
        assert!(error.to_string().contains("journal has a wrong checksum"), "{error}");
    }

    #[test]
    fn fast_commits_and_a_missing_journal_are_reported() {
        let (disk, first) = disk_with_data("-O ^metadata_csum");
        disk.debugfs(&format!("jo\njw -b {first} 1\njc"));
        let mut bytes = disk.bytes();
        bytes[offsets(&disk)[0] + 0x2B] |= 0x20;
        let filesystem = Filesystem::open(bytes).unwrap();
        assert_eq!(digits(&filesystem), "100");
        assert!(filesystem.may_be_behind().unwrap().contains("fast commits"));

        let disk = TestDisk::with_size(16, "-O ^has_journal", |_| {});
        assert_eq!(disk.open().may_be_behind(), None);
        disk.debugfs("ssv state 0");
        assert!(disk.open().may_be_behind().unwrap().contains("no journal"));
    }

    #[test]
    fn a_log_that_cannot_be_fetched_is_an_error_and_not_an_older_disk() {
        struct Failing(Vec<u8>, usize);
        impl Image for Failing {
            fn size(&self) -> u64 {
                self.0.size()
            }

            fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
                if to_usize(offset) == self.1 {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                self.0.read_exact_at(buffer, offset)
            }
        }
        let (disk, first) = disk_with_data("");
        disk.debugfs(&format!("jo -c\njw -b {first} 1\njc"));
        let opened = Filesystem::open(Failing(disk.bytes(), offsets(&disk)[3]));
        assert!(matches!(opened, Err(Error::Io(_))));
    }
}
