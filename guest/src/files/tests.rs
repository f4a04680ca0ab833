use std::{
    ffi::OsStr,
    io::Read,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink},
    },
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use coppice_proto::{
    agent::{AttributesRequest, Done, Extent, ListRequest, MoveRequest, Upload, upload},
    limits::CHUNK_BYTES,
};
use futures::{TryStreamExt, stream};
use tar::{EntryType, Header};
use tempfile::tempdir;

use super::{
    transfer::{Incoming, Outgoing, Target},
    *,
};

type Consume = fn(&Target, &mut Incoming) -> io::Result<()>;

fn request(path: &Path) -> PathRequest {
    let user = format!("{}:{}", nix::unistd::getuid(), nix::unistd::getgid());
    PathRequest { path: path.to_str().unwrap().into(), user, ..PathRequest::default() }
}

async fn get(path: &Path, produce: fn(&Path, &mut Outgoing) -> io::Result<()>) -> Result<Vec<u8>> {
    let pieces: Vec<_> = download(request(path), produce).await?.try_collect().await?;
    assert!(pieces.iter().all(|piece| piece.bytes.len() <= CHUNK_BYTES));
    Ok(pieces.iter().flat_map(|piece| piece.bytes.to_vec()).collect())
}

async fn send(path: &Path, data: &[u8], whole: bool, consume: Consume) -> Result<()> {
    let PathRequest { path, user, .. } = request(path);
    let mut parts = vec![upload::Part::Target(upload::Target { path, user, mode: None })];
    parts.extend(data.chunks(10_000).map(|piece| upload::Part::Data(piece.to_vec().into())));
    parts.extend(whole.then_some(upload::Part::End(Done {})));
    let parts = stream::iter(parts.into_iter().map(|part| Ok(Upload { part: Some(part) })));
    let replies: Vec<_> = upload(parts, consume).await?.try_collect().await?;
    assert_eq!(replies.len(), 2);
    Ok(())
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn names(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Empty entries as kind, name and link target, without the checks of the library's builder.
fn raw_tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let header = |&(kind, name, link): &(EntryType, &str, &str)| {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_mode(0o711);
        header.set_cksum();
        *header.as_bytes()
    };
    entries.iter().flat_map(header).chain([0; 1024]).collect()
}

#[tokio::test]
async fn a_file_comes_back_as_written_and_can_be_removed() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("new/parents/file");
    for data in [vec![], (0..=250).cycle().take(300_000).collect()] {
        send(&path, &data, true, write_file).await.unwrap();
        assert_eq!(get(&path, read_file).await.unwrap(), data);
    }
    assert_eq!(mode(&path), 0o644);
    remove(request(&dir.path().join("new"))).await.unwrap();
    assert_eq!(remove(request(&path)).await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn an_upload_cut_short_changes_nothing() {
    let dir = tempdir().unwrap();
    let old = dir.path().join("old");
    fs::write(&old, "before").unwrap();
    for path in [&old, &dir.path().join("new/file")] {
        send(path, b"after", false, write_file).await.unwrap_err();
    }
    assert_eq!(fs::read(&old).unwrap(), b"before");
    assert_eq!(names(dir.path()), [old]);
}

#[tokio::test]
async fn a_write_goes_through_a_symlink_and_keeps_the_mode() {
    let dir = tempdir().unwrap();
    let (file, link) = (dir.path().join("file"), dir.path().join("link"));
    symlink("file", &link).unwrap();
    send(&link, b"first", true, write_file).await.unwrap();
    set_mode(&file, 0o750);
    send(&link, b"second", true, write_file).await.unwrap();
    assert!(link.is_symlink());
    assert_eq!((fs::read(&file).unwrap(), mode(&file)), (b"second".to_vec(), 0o750));
}

#[tokio::test]
async fn a_hard_link_is_written_in_place_once_the_whole_upload_has_arrived() {
    let dir = tempdir().unwrap();
    let (file, twin) = (dir.path().join("file"), dir.path().join("twin"));
    fs::write(&file, "before").unwrap();
    set_mode(&file, 0o4750);
    fs::hard_link(&file, &twin).unwrap();
    let large: Vec<u8> = (0..=250).cycle().take(300_000).collect();
    send(&file, &large, false, write_file).await.unwrap_err();
    assert_eq!(fs::read(&twin).unwrap(), b"before");
    for data in [&large[..], &large[..64 << 10], b"short", b""] {
        send(&file, data, true, write_file).await.unwrap();
        assert!(fs::read(&twin).unwrap() == data, "{} bytes", data.len());
    }
    assert_eq!((mode(&file), names(dir.path()).len()), (0o4750, 2));
}

#[tokio::test]
async fn a_fifo_passes_an_upload_to_its_reader() {
    let dir = tempdir().unwrap();
    let fifo = dir.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let reader = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&fifo);
    send(&fifo, b"lost", false, write_file).await.unwrap_err();
    send(&fifo, b"whole", true, write_file).await.unwrap();
    let mut received = String::new();
    reader.unwrap().read_to_string(&mut received).unwrap();
    assert_eq!(received, "whole");
    assert!(fifo.metadata().unwrap().file_type().is_fifo());
}

#[tokio::test]
async fn a_directory_and_a_fifo_with_no_other_end_are_refused() {
    assert!(get("/proc/self/status".as_ref(), read_file).await.unwrap().starts_with(b"Name:"));
    let dir = tempdir().unwrap();
    let fifo = dir.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for path in [&fifo, dir.path()] {
        let read = get(path, read_file).await.unwrap_err();
        for error in [read, send(path, b"", true, write_file).await.unwrap_err()] {
            assert_eq!(error.code, Code::InvalidRequest);
            assert!(error.message.contains(path.to_str().unwrap()), "{error}");
        }
    }
}

#[tokio::test]
async fn an_archive_keeps_modes_times_and_symlinks() {
    let (from, to) = (tempdir().unwrap(), tempdir().unwrap());
    let (from, to) = (from.path(), &to.path().join("copy"));
    let (file, far) = (format!("bin/{}", "long".repeat(40)), "far/".repeat(50) + "away");
    let then = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000);
    fs::create_dir(from.join("bin")).unwrap();
    fs::write(from.join(&file), vec![7; 100_000]).unwrap();
    symlink(".//bin/", from.join("near")).unwrap();
    symlink(&far, from.join("far")).unwrap();
    let modes = [(file.as_str(), 0o4751), ("bin", 0o750)];
    for (name, mode) in modes {
        set_mode(&from.join(name), mode);
        fs::File::open(from.join(name)).unwrap().set_modified(then).unwrap();
    }

    let tar = get(from, pack).await.unwrap();
    for _ in 0..2 {
        send(to, &tar, true, unpack).await.unwrap();
    }
    for (name, expected) in modes {
        let path = to.join(name);
        assert_eq!((mode(&path), path.metadata().unwrap().modified().unwrap()), (expected, then));
    }
    assert_eq!(fs::read(to.join(file)).unwrap(), vec![7; 100_000]);
    assert_eq!(fs::read_link(to.join("near")).unwrap().as_os_str(), ".//bin/");
    assert_eq!(fs::read_link(to.join("far")).unwrap(), Path::new(&far));
}

#[tokio::test]
async fn an_archive_cannot_reach_outside_its_directory() {
    use EntryType::{Directory, Link, Regular, Symlink};
    for entries in [
        &[(Regular, "../outside/new", "")][..],
        &[(Symlink, "door", "../outside"), (Regular, "door/new", "")],
        &[(Symlink, "door", "../outside"), (Directory, "door", "")],
        &[(Link, "twin", "../outside/file")],
    ] {
        let dir = tempdir().unwrap();
        let outside = dir.path().join("outside");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("file"), "").unwrap();
        let before = mode(&outside);
        let error = send(&dir.path().join("in"), &raw_tar(entries), true, unpack).await;
        assert_eq!(error.unwrap_err().code, Code::InvalidRequest);
        assert_eq!((names(&outside), mode(&outside)), (vec![outside.join("file")], before));
    }
}

#[tokio::test]
async fn a_bad_archive_is_refused_and_leaves_no_directory() {
    let mut endless_name = Header::new_gnu();
    endless_name.set_entry_type(EntryType::GNULongName);
    endless_name.set_size(1 << 32);
    endless_name.set_cksum();
    let endless_name = [endless_name.as_bytes(), &vec![b'x'; 2 << 20][..]].concat();
    let dir = tempdir().unwrap();
    for (tar, cause) in [(vec![b'x'; 2000], "not a whole tar"), (endless_name, "1 MiB")] {
        let error = send(&dir.path().join("in"), &tar, true, unpack).await.unwrap_err();
        assert!(error.code == Code::InvalidRequest && error.message.contains(cause), "{error}");
    }
    assert!(names(dir.path()).is_empty());
}

#[tokio::test]
async fn a_range_is_cut_to_the_file() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("digits");
    fs::write(&path, "0123456789").unwrap();
    for (offset, length, start, text) in [
        (Some(2), Some(3), 2, "234"),
        (Some(8), Some(u64::MAX), 8, "89"),
        (Some(u64::MAX), None, 10, ""),
        (None, Some(4), 6, "6789"),
        (None, Some(40), 0, "0123456789"),
    ] {
        let range = move |path: &Path, out: &mut Outgoing| read_range(path, offset, length, out);
        let pieces: Vec<_> =
            download(request(&path), range).await.unwrap().try_collect().await.unwrap();
        let extent = Extent { offset: start, length: text.len() as u64, file_size: 10 };
        assert_eq!((pieces[0].extent, &pieces[0].bytes[..]), (Some(extent), text.as_bytes()));
    }
}

#[tokio::test]
async fn pages_of_any_size_make_up_the_same_list() {
    let dir = tempdir().unwrap();
    fs::create_dir_all(dir.path().join("a/b/deep")).unwrap();
    for name in [&b"a/z"[..], b"a-", b"b\xfe", b"b\xff"] {
        fs::write(dir.path().join(OsStr::from_bytes(name)), "").unwrap();
    }
    symlink("a", dir.path().join("link")).unwrap();
    for limit in 1..=8 {
        let (mut paths, mut after) = (Vec::new(), Bytes::new());
        loop {
            let dir = Some(request(dir.path()));
            let page = list(ListRequest { folder: dir, depth: 2, after, limit }).await.unwrap();
            assert!((1..=limit as usize).contains(&page.entries.len()));
            paths.extend(page.entries.into_iter().map(|entry| PathBuf::from(entry.path)));
            after = page.next;
            if after.is_empty() {
                break;
            }
        }
        let expected = ["a", "a/b", "a/z", "a-", "b\u{fffd}", "b\u{fffd}", "link"];
        assert_eq!(paths, expected.map(|name| dir.path().join(name)));
    }
}

#[tokio::test]
async fn a_symlink_is_described_with_what_it_leads_to() {
    let dir = tempdir().unwrap();
    let (file, link) = (dir.path().join("file"), dir.path().join("link"));
    symlink("file", &link).unwrap();
    assert_eq!(stat(request(&link)).await.unwrap().link.unwrap().resolved, None);
    fs::write(&file, "four").unwrap();
    let attributes = [("colour".to_owned(), Bytes::from("red"))].into();
    let change = AttributesRequest { file: Some(request(&link)), attributes };
    let link = set_attributes(change.clone()).await.unwrap().link.unwrap();
    let end = link.resolved.unwrap();
    assert_eq!((&*link.target, end.size, end.attributes), ("file", 4, change.attributes));
}

#[tokio::test]
async fn a_directory_is_made_once_and_never_over_a_file() {
    let dir = tempdir().unwrap();
    let (new, file) = (dir.path().join("a/b"), dir.path().join("file"));
    for made in [true, false] {
        assert_eq!(create_dir(request(&new)).await.unwrap().made, made);
    }
    fs::write(&file, "").unwrap();
    assert_eq!(create_dir(request(&file)).await.unwrap_err().code, Code::Conflict);
}

#[tokio::test]
async fn a_move_replaces_only_when_told_to_and_leaves_nothing_if_it_fails() {
    let dir = tempdir().unwrap();
    let at = |name: &str| dir.path().join(name);
    let moved = async |from, to, overwrite| {
        let (source, destination) = (Some(request(&at(from))), request(&at(to)).path);
        rename(MoveRequest { source, destination, overwrite }).await.map_err(|error| error.code)
    };
    fs::write(at("a"), "first").unwrap();
    fs::write(at("b"), "second").unwrap();
    assert_eq!(moved("a", "new/c", false).await.unwrap().size, 5);
    assert_eq!(moved("b", "new/c", false).await, Err(Code::Conflict));
    assert_eq!(moved("b", "new/c", true).await.unwrap().size, 6);
    assert_eq!(moved("b", "other/c", true).await, Err(Code::NotFound));
    assert_eq!(moved("new", "new/in/side", true).await, Err(Code::InvalidRequest));
    assert_eq!((names(dir.path()), names(&at("new"))), (vec![at("new")], vec![at("new/c")]));
}
