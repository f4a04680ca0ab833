use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::{FileExt, symlink},
};

use coppice_proto::{
    agent::{DESCRIPTION_BYTES, Extent, entry},
    limits::CHUNK_BYTES,
};

use super::*;
use crate::testing::TestDisk;

type Answer<T> = coppice_proto::Result<T>;

fn at(path: &str) -> PathRequest {
    PathRequest { path: path.into(), ..PathRequest::default() }
}

/// Makes each file with its path as its content, or a symlink for `path -> target`.
fn disk_of(options: &str, paths: &[&str]) -> TestDisk {
    TestDisk::with_size(16, options, |tree| {
        for spec in paths {
            let (path, target) = spec.split_once(" -> ").unwrap_or((spec, ""));
            fs::create_dir_all(tree.join(path).parent().unwrap()).unwrap();
            match target {
                "" => fs::write(tree.join(path), path).unwrap(),
                _ => symlink(target, tree.join(path)).unwrap(),
            }
        }
    })
}

fn messages(
    call: impl FnOnce(&mut dyn FnMut(Data) -> io::Result<()>) -> Answer<()>,
) -> Answer<Vec<Data>> {
    let mut messages = Vec::new();
    call(&mut |data| {
        messages.push(data);
        Ok(())
    })?;
    Ok(messages)
}

fn joined(messages: &[Data]) -> Vec<u8> {
    messages.iter().map(|data| &data.bytes[..]).collect::<Vec<_>>().concat()
}

fn read(files: &Files, request: &PathRequest) -> Answer<String> {
    let messages = messages(|send| files.read_file(request, send))?;
    Ok(String::from_utf8(joined(&messages)).unwrap())
}

fn range(files: &Files, path: &str, offset: Option<u64>, length: Option<u64>) -> Answer<Vec<Data>> {
    messages(|send| files.read_range(&RangeRequest { file: Some(at(path)), offset, length }, send))
}

/// Each entry's name, with its content or its target.
fn archive(files: &Files, path: &str) -> Answer<Vec<(Vec<u8>, Vec<u8>)>> {
    let tar = joined(&messages(|send| files.read_archive(&at(path), send))?);
    assert!(tar.len().is_multiple_of(512) && tar.ends_with(&[0; 1024]));
    let mut archive = tar::Archive::new(&tar[..]);
    let entries = archive.entries().unwrap().map(|entry| {
        let mut entry = entry.unwrap();
        let mut content = entry.link_name_bytes().unwrap_or_default().into_owned();
        entry.read_to_end(&mut content).unwrap();
        (entry.path_bytes().into_owned(), content)
    });
    Ok(entries.collect())
}

fn page(files: &Files, path: &str, depth: u32, limit: u32, after: &[u8]) -> Answer<Listing> {
    files.list(&ListRequest { folder: Some(at(path)), depth, limit, after: after.to_vec().into() })
}

fn list(files: &Files, path: &str, depth: u32, limit: u32) -> Answer<Vec<String>> {
    let (mut paths, mut after) = (Vec::new(), Vec::new());
    loop {
        let listing = page(files, path, depth, limit, &after)?;
        assert!(listing.encoded_len() <= DESCRIPTION_BYTES);
        paths.extend(listing.entries.into_iter().map(|entry| entry.path));
        if listing.next.is_empty() {
            return Ok(paths);
        }
        after = listing.next.into();
    }
}

#[track_caller]
fn assert_fails<T>(answer: Answer<T>, code: Code, words: &str) {
    let error = answer.err().expect("it fails");
    assert!(error.code == code && error.message.contains(words), "{error:?}");
}

#[test]
fn stat_describes_a_symlink_and_what_it_leads_to() {
    let disk = TestDisk::sample("");
    disk.debugfs(
        "cd /home/ada\nsif notes uid 1000\nsif notes gid 77\nsif notes mode 0104750
         sif notes mtime_lo 1700000000\nsif notes mtime_extra 1000000000\nea_rm notes user.large
         ea_set notes trusted.hidden 1\nsymlink dangling nowhere",
    );
    let files = disk.files();
    let notes = Entry {
        path: "/home/ada/notes".into(),
        kind: entry::Kind::File.into(),
        size: 100,
        mode: 0o4750,
        uid: 1000,
        gid: 77,
        owner: "ada".into(),
        group: "77".into(),
        modified_unix_ms: 1_700_000_000_250,
        attributes: [("small".into(), "1".into())].into(),
        ..Entry::default()
    };
    assert_eq!(files.stat(&at("/home/ada/./notes/")).unwrap(), notes);
    assert_eq!(files.stat(&at("/home/long/notes")).unwrap().path, "/home/long/notes");
    let short = files.stat(&at("/home/short")).unwrap();
    assert_eq!((short.kind(), short.size), (entry::Kind::Symlink, 9));
    let link = short.link.unwrap();
    assert_eq!((&*link.target, *link.resolved.unwrap()), ("ada/notes", notes));
    assert_eq!(files.stat(&at("/home/ada/dangling")).unwrap().link.unwrap().resolved, None);
}

#[test]
fn relative_paths_follow_the_user_and_the_templates_defaults() {
    let disk = TestDisk::sample("");
    let locate = |path: &str, user: &str| {
        let request = PathRequest { user: user.into(), ..at(path) };
        disk.files().locate(&request).map(|path| String::from_utf8(path).unwrap())
    };
    for (path, user, expected) in [
        ("a", "", "/root/a"),
        ("~", "ada", "/home/ada"),
        ("~a", "1000:staff", "/home/ada/~a"),
        ("a", "?ada", "/home/ada/a"),
        ("a", "?eve", "/root/a"),
        ("a", "4242", "/a"),
    ] {
        assert_eq!(locate(path, user).unwrap(), expected);
    }
    assert_fails(locate("/a", "eve"), Code::InvalidRequest, "no user `eve`");
    assert_fails(locate("/a", "ada:ops"), Code::InvalidRequest, "no group `ops`");
    assert_fails(locate("", ""), Code::InvalidRequest, "`path` is empty");

    let defaults = Defaults { user: "ada".into(), workdir: "/app".into(), ..Defaults::default() };
    fs::write(disk.tree().join("defaults"), defaults.encode_to_vec()).unwrap();
    disk.debugfs("mkdir proc\ncd proc\nwrite defaults coppice-defaults");
    assert_eq!(locate("a", "root").unwrap(), "/app/a");
    assert_eq!(locate("~/a", "").unwrap(), "/home/ada/a");
    assert_eq!(locate("~/a", "?root").unwrap(), "/home/ada/a");
}

#[test]
fn paths_resolve_as_in_the_guest() {
    let links = ["up -> ../../a", "abs -> /a/b", "loop -> loop", "slash -> a/b/file/"];
    let disk = disk_of("", &[&["a/b/file", "a/other"], &links[..]].concat());
    disk.debugfs("mknod fifo p");
    let files = disk.files();
    assert_eq!(read(&files, &at("/up/b/file")).unwrap(), "a/b/file");
    assert_eq!(read(&files, &at("/abs/../other")).unwrap(), "a/other");
    assert_fails(read(&files, &at("/a/none")), Code::NotFound, "cannot read `/a/none`: No such");
    for (path, words) in [
        ("/loop", "Too many levels"),
        ("/slash", "Not a directory"),
        ("/a/other/x", "Not a directory"),
        ("/a", "it is a folder"),
        ("/fifo", "it is a FIFO"),
        ("/a\0b", "NUL"),
        (&format!("/{}", "n".repeat(256)), "too long"),
    ] {
        assert_fails(read(&files, &at(path)), Code::InvalidRequest, words);
    }
    assert_fails(archive(&files, "/a/other"), Code::InvalidRequest, "not a folder");
    assert_fails(list(&files, "/a/other", 1, 1), Code::InvalidRequest, "Not a directory");
}

#[test]
fn what_the_guest_mounts_is_not_on_the_disk() {
    let covered = ["dev/shm/old", "etc/hostname", "run/pid", "sys/old"];
    let shown = ["device", "etc/hosts", "var/run -> ../run", "var/shm -> /dev/shm"];
    let disk = disk_of("", &[covered, shown].concat());
    let files = disk.files();
    for (path, mount) in [
        ("/dev/shm/old", "`/dev/shm` is not on the disk"),
        ("/var/shm/new", "`/dev/shm` is not"),
        ("/dev/null", "`/dev` is not"),
        ("/proc/coppice-defaults", "`/proc` is not"),
        ("/etc/../sys", "`/sys` is not"),
        ("/etc/hostname", "`/etc/hostname` is not"),
        ("/var/run/pid", "`/run` is not"),
    ] {
        assert_fails(read(&files, &at(path)), Code::NotOnDisk, mount);
        assert_fails(files.stat(&at(path)), Code::NotOnDisk, mount);
    }
    let all = "dev device etc etc/hosts lost+found run sys var var/run var/shm";
    let names = archive(&files, "/").unwrap().into_iter().map(|(name, _)| name);
    assert_eq!(names.collect::<Vec<_>>().join(&b' '), all.as_bytes());
    assert_eq!(list(&files, "/", 9, 1).unwrap().join(" "), format!("/{}", all.replace(' ', " /")));

    disk.debugfs("mkdir proc\ncd proc\nwrite /dev/null coppice-defaults");
    assert_eq!(read(&disk.files(), &at("/var/run/pid")).unwrap(), "run/pid");
}

#[test]
fn files_and_ranges_come_in_the_agents_messages() {
    let content: Vec<u8> = (0..300_000_u32).flat_map(u32::to_le_bytes).collect();
    let disk = TestDisk::with_size(16, "", |tree| {
        fs::write(tree.join("file"), &content).unwrap();
        fs::write(tree.join("empty"), "").unwrap();
    });
    disk.debugfs("sif file mode 0100640\nsif empty mode 0100600");
    let files = disk.files();
    let whole = messages(|send| files.read_file(&at("/file"), send)).unwrap();
    assert!(joined(&whole) == content && whole.iter().all(|it| it.bytes.len() <= CHUNK_BYTES));
    assert_eq!((whole[0].mode, whole[0].extent, whole[1].mode), (Some(0o640), None, None));
    let empty = Data { mode: Some(0o600), ..Data::default() };
    assert_eq!(range(&files, "/empty", Some(3), None).unwrap(), [empty]);

    let file_size = content.len() as u64;
    for (asked, (offset, length)) in [
        ((Some(4090), Some(1_100_000)), (4090, 1_100_000)),
        ((None, Some(10)), (file_size - 10, 10)),
        ((Some(file_size - 1), Some(u64::MAX)), (file_size - 1, 1)),
        ((Some(u64::MAX), None), (file_size, 0)),
    ] {
        let part = range(&files, "/file", asked.0, asked.1).unwrap();
        assert_eq!(part[0].extent, Some(Extent { offset, length, file_size }));
        assert!(joined(&part) == content[to_usize(offset)..][..to_usize(length)]);
    }

    let mut calls = 0;
    let refused = files.read_file(&at("/file"), |_| {
        calls += 1;
        Err(io::ErrorKind::BrokenPipe.into())
    });
    assert!(refused.is_err() && calls == 1);
}

#[test]
fn pages_of_any_size_list_depth_first_and_by_name() {
    let files = disk_of("", &["t/b", "t/a.x", "t/a/z", "t/a/y/deep", "t/c -> a", "u -> t"]).files();
    for limit in [0, 1, 2, 3, 7, 1000] {
        let names = |depth| list(&files, "/u", depth, limit).unwrap().join(" ").replace("/u/", "");
        assert_eq!(names(0), "a a.x b c");
        assert_eq!(names(2), "a a/y a/z a.x b c");
        assert_eq!(names(u32::MAX), "a a/y a/y/deep a/z a.x b c");
    }
    for (after, first) in [("a/gone/x", "/t/a/y"), ("../u", "/t/a"), ("a.x/x", "/t/b")] {
        assert_eq!(page(&files, "/t", 9, 1, after.as_bytes()).unwrap().entries[0].path, first);
    }
}

#[test]
fn odd_names_are_listed_read_and_archived_exactly() {
    let long = [0xFF; 255];
    let names: [&[u8]; 5] = [b"\x1b[2J\n", b"a\\b", b"caf\xE8", b"caf\xE9", &long];
    let target = [b".//".as_slice(), &long].concat();
    let disk = TestDisk::with_size(16, "", |tree| {
        fs::create_dir(tree.join("odd")).unwrap();
        for name in names {
            fs::write(tree.join("odd").join(OsStr::from_bytes(name)), name).unwrap();
        }
        symlink(OsStr::from_bytes(&target), tree.join("odd/\x01")).unwrap();
    });
    let files = disk.files();
    let mut expected = vec![(vec![1], target)];
    expected.extend(names.map(|name| (name.to_vec(), name.to_vec())));
    assert_eq!(archive(&files, "/odd").unwrap(), expected);
    assert_eq!(list(&files, "/odd", 1, 1).unwrap().len(), 6);

    let entry = page(&files, "/odd", 1, 1, b"caf\xE8").unwrap().entries.remove(0);
    assert_eq!((&*entry.path, &entry.raw_path[..]), ("/odd/caf\u{FFFD}", &b"/odd/caf\xE9"[..]));
    let request = PathRequest { raw_path: entry.raw_path, ..PathRequest::default() };
    assert_eq!(joined(&messages(|send| files.read_file(&request, send)).unwrap()), b"caf\xE9");
}

#[test]
fn an_archive_keeps_modes_owners_and_times_and_leaves_out_devices() {
    let disk = disk_of("", &["dir/file"]);
    disk.debugfs(
        "cd dir\nmknod null c 1 3\nsif . mode 040710\nsif file mode 0104711\nsif file uid 70000
         sif file gid 5\nsif file mtime_lo 1234",
    );
    let messages = messages(|send| disk.files().read_archive(&at("/dir"), send)).unwrap();
    assert_eq!(messages[0].mode, Some(0o710));
    let tar = joined(&messages);
    let header = tar::Header::from_byte_slice(&tar[..512]);
    let fields = [header.mode().map(u64::from), header.uid(), header.gid(), header.mtime()];
    assert_eq!((fields.map(io::Result::unwrap), tar.len()), ([0o4711, 70_000, 5, 1234], 4 * 512));
}

#[test]
fn a_huge_sparse_file_is_read_in_parts_and_refused_whole() {
    let disk = TestDisk::with_size(16, "", |tree| {
        File::create(tree.join("huge")).unwrap().write_all_at(b"data", 4096).unwrap();
    });
    let size = (1_u64 << 44) - 4096;
    disk.debugfs(&format!("sif huge size {size}"));
    let files = disk.files();
    assert_eq!(files.stat(&at("/huge")).unwrap().size, size);
    assert_eq!(joined(&range(&files, "/huge", Some(4094), Some(8)).unwrap()), b"\0\0data\0\0");
    assert_eq!(joined(&range(&files, "/huge", None, Some(3)).unwrap()), [0; 3]);
    assert_fails(read(&files, &at("/huge")), Code::TooLarge, "read it in parts");
    assert_fails(archive(&files, "/"), Code::TooLarge, "at entry `huge`");
}

/// A disk whose `/dir` has these names, of at most 8 bytes each, all for one empty file.
fn disk_with_entries(names: impl Iterator<Item = String>) -> TestDisk {
    let disk = TestDisk::new("-O ^metadata_csum", |tree| fs::write(tree.join("file"), "").unwrap());
    let file = disk.files().resolve(b"/file", false).unwrap().inode.number;
    let mut bytes = Vec::new();
    for name in names {
        bytes.extend_from_slice(&file.to_le_bytes());
        bytes.extend_from_slice(&[16, 0, name.len().try_into().unwrap(), 1]);
        bytes.extend_from_slice(name.as_bytes());
        bytes.resize(bytes.len().next_multiple_of(16), 0);
    }
    while !bytes.len().is_multiple_of(4096) {
        bytes.extend_from_slice(&[0, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    }
    fs::write(disk.tree().join("entries"), bytes).unwrap();
    disk.debugfs("write entries dir\nsif dir mode 040755");
    disk
}

#[test]
fn a_million_entries_are_listed_a_page_at_a_time() {
    let names = (0..1_000_000_u64).map(|index| (1_000_000 + index * 7919 % 1_000_000).to_string());
    let files = disk_with_entries(names).files();
    let listing = page(&files, "/dir", 1, 1000, b"1499999").unwrap();
    let expected = (1_500_000..1_501_000).map(|name| format!("/dir/{name}"));
    assert!(listing.entries.iter().map(|entry| entry.path.clone()).eq(expected));
    assert_eq!(listing.next, "1500999");
}

#[test]
fn a_walk_in_small_batches_misses_nothing() {
    let files = TestDisk::sample("").files();
    let walk = |batch| {
        let root = files.resolve(b"/", true).unwrap();
        let mut walk = walk::Walk::new(&files, root, usize::MAX, batch).unwrap();
        let found = std::iter::from_fn(|| walk.next(files.filesystem()).unwrap());
        found.map(|it| it.path).collect::<Vec<_>>()
    };
    assert_eq!(walk(1000).len(), 36);
    assert!([1, 2, 24].into_iter().all(|batch| walk(batch) == walk(1000)));
}

#[test]
fn names_that_could_lead_out_of_an_archive_are_corrupt() {
    for (names, words) in [
        (["a", "../b"], "invalid entry"),
        (["a", "b\0"], "invalid entry"),
        (["a", ""], "invalid entry"),
        (["a", "a"], "a name twice"),
    ] {
        let files = disk_with_entries(names.into_iter().map(String::from)).files();
        assert_fails(archive(&files, "/"), Code::DiskUnreadable, words);
        assert_fails(list(&files, "/dir", 1, 9), Code::DiskUnreadable, words);
        assert_eq!(read(&files, &at("/file")).unwrap(), "");
    }
}

#[test]
fn a_directory_inside_itself_is_corrupt() {
    let disk = disk_of("", &["a/b/file"]);
    disk.debugfs("ln /a /a/b/again");
    let files = disk.files();
    assert_fails(archive(&files, "/"), Code::DiskUnreadable, "one name, at entry `a/b/again`");
    assert_fails(list(&files, "/", 32, 1), Code::DiskUnreadable, "more than one name");
    assert_eq!(read(&files, &at("/a/b/again/b/file")).unwrap(), "a/b/file");
}

#[test]
fn a_directory_too_large_or_too_deep_is_refused() {
    let disk = disk_of("", &["wide/file"]);
    let deeper = format!("mkdir {0}\ncd {0}\n", "d".repeat(200)).repeat(21);
    disk.debugfs(&format!("sif wide size 0x7ffff000\nmkdir deep\ncd deep\n{deeper}"));
    let files = disk.files();
    assert_fails(list(&files, "/wide", 1, 1), Code::TooLarge, "more than 1 GiB");
    assert_fails(archive(&files, "/deep"), Code::TooLarge, "longer than 4095 bytes");
    assert_eq!(list(&files, "/deep", 32, 1000).unwrap().len(), 21);
}
