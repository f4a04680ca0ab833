//! Files and directories, in and out.

use std::io::{self, Read};

use anyhow::Result;
use coppice_client::{Code, Upload, api::GuestPath};
use futures::{StreamExt, TryStreamExt, stream};
use tar::{Archive, Builder, EntryType, Header};

use crate::{
    fixtures::{
        DROP_CACHES, MIB, assert_mentions, assert_refused, assert_same, random_bytes,
        with_bounded_memory,
    },
    test_env::TestEnv,
};

cases! {
    a_file_goes_in_and_comes_out_unchanged.brief(),
    an_upload_takes_a_user_and_a_mode,
    a_broken_upload_leaves_the_old_file,
    what_is_not_a_regular_file_is_refused,
    what_a_rename_would_change_is_written_in_place,
    an_archive_keeps_modes_and_symlinks_both_ways,
    an_archive_cannot_write_outside_its_folder,
    a_large_file_streams_through_flat_memory.alone().full(),
}

async fn a_file_goes_in_and_comes_out_unchanged(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    for (path, content) in [("/new/a b&é#.bin", random_bytes(2 * MIB + 1)), ("empty", Vec::new())]
    {
        guest.write(path, &content).await?;
        guest.sh(DROP_CACHES).await?;
        assert_same(path, &guest.read(path).await?, &content);
        api.remove_file(&guest, path).await?;
        assert_refused(api.read_file(&guest, path).await, Code::NotFound);
    }
    Ok(())
}

async fn an_upload_takes_a_user_and_a_mode(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let path = GuestPath::new("bin/hello").user("user").mode(0o750);
    t.api().write_file(&guest, path, "#!/bin/sh\necho hello\n").await?;
    let seen = guest.sh("cd /home/user/bin; stat -c %U .; stat -c '%U %a' hello; ./hello").await?;
    assert_eq!(seen, "user\nuser 750\nhello");
    Ok(())
}

async fn a_broken_upload_leaves_the_old_file(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    guest.write("/work/file", b"old").await?;
    let (break_off, broken) = tokio::sync::oneshot::channel::<()>();
    let rest = stream::once(async move {
        _ = broken.await;
        Err(io::Error::other("the client gave up"))
    });
    let body = Upload::from_stream(stream::iter([Ok(random_bytes(MIB).into())]).chain(rest));

    let (upload, midway) = tokio::join!(api.write_file(&guest, "/work/file", body), async {
        guest.until("[ $(du -sk /work | cut -f1) -gt 256 ]").await?;
        let midway = guest.read("/work/file").await;
        drop(break_off);
        midway
    });
    assert!(upload.is_err());
    assert_same("the file during the upload", &midway?, b"old");
    guest.until(r#"[ "$(ls -A /work)" = file ]"#).await?;
    assert_same("the file afterwards", &guest.read("/work/file").await?, b"old");
    Ok(())
}

async fn what_is_not_a_regular_file_is_refused(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    guest.sh("mkfifo /tmp/fifo").await?;
    for path in ["/etc", "/tmp/fifo", "/dev/zero"] {
        let error = assert_refused(api.read_file(&guest, path).await, Code::InvalidRequest);
        assert_mentions(&error.message, path);
    }
    for path in ["/etc", "/tmp/fifo"] {
        assert_refused(api.write_file(&guest, path, "x").await, Code::InvalidRequest);
    }
    let error = assert_refused(api.read_archive(&guest, "/absent").await, Code::NotFound);
    assert_mentions(&error.message, "/absent");
    assert_refused(
        api.write_archive(&guest, "/tmp/out", random_bytes(2048)).await,
        Code::InvalidRequest,
    );
    Ok(())
}

async fn what_a_rename_would_change_is_written_in_place(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    guest.sh("cd /tmp; echo old >source; : >bound; mount --bind source bound; mkfifo fifo").await?;
    // It is more than a FIFO holds, so the agent must wait for the reader.
    let content = random_bytes(300_000);
    guest.write("/tmp/bound", &content).await?;
    assert_same("the mount's source", &guest.read("/tmp/source").await?, &content);
    let mut tar = Builder::new(Vec::new());
    tar.append_data(&mut header(EntryType::Regular, 0o640, 2), "bound", &b"hi"[..])?;
    api.write_archive(&guest, "/tmp", tar.into_inner()?).await?;
    assert_eq!(guest.read("/tmp/source").await?, b"hi");

    let reader = guest.start("exec 3<>/tmp/fifo; : >/tmp/open; head -c 300000 <&3").await?;
    guest.until("[ -e /tmp/open ]").await?;
    guest.write("/tmp/fifo", &content).await?;
    assert_same("what the FIFO gave", &guest.finish(&reader).await?.stdout, &content);

    guest.start("cd /tmp; cp /bin/sleep nap; ln nap twin; exec ./nap 3000").await?;
    guest.until("pgrep -x nap").await?;
    guest.write("/tmp/nap", b"replaced").await?;
    guest.sh("cmp /bin/sleep /tmp/twin && grep -q replaced /tmp/nap").await?;

    guest.write("/dev/null", b"dropped").await?;
    assert_refused(api.write_file(&guest, "/dev/full", "x").await, Code::DiskFull);
    guest.write("/proc/sys/vm/swappiness", b"7").await?;
    let facts = "[ -c /dev/null -a -p /tmp/fifo ] && cat /proc/sys/vm/swappiness";
    assert_eq!(guest.sh(facts).await?, "7");
    Ok(())
}

async fn an_archive_keeps_modes_and_symlinks_both_ways(t: &TestEnv) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let mut tar = Builder::new(Vec::new());
    tar.append_data(&mut header(EntryType::Regular, 0o751, 2), "sub/run", &b"hi"[..])?;
    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), "link", "sub/run")?;
    api.write_archive(&guest, "/work", tar.into_inner()?).await?;
    assert_eq!(guest.sh("cd /work; stat -c %a sub/run; readlink link").await?, "751\nsub/run");

    let back = api.read_archive(&guest, "/work").await?.bytes().await?;
    let mut found = Vec::new();
    for entry in Archive::new(&back[..]).entries()? {
        let (mut entry, mut content) = (entry?, String::new());
        entry.read_to_string(&mut content)?;
        let (path, mode) = (entry.path()?.display().to_string(), entry.header().mode()? & 0o7777);
        match entry.link_name()? {
            Some(target) => found.push(format!("{path} -> {}", target.display())),
            None if content.is_empty() => {}
            None => found.push(format!("{path} {mode:o} {content}")),
        }
    }
    found.sort();
    assert_eq!(found, ["link -> sub/run", "sub/run 751 hi"]);
    Ok(())
}

async fn an_archive_cannot_write_outside_its_folder(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let mut tar = Builder::new(Vec::new());
    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), "out", "/tmp")?;
    tar.append_data(&mut header(EntryType::Regular, 0o644, 0), "out/escaped", io::empty())?;
    assert_refused(
        t.api().write_archive(&guest, "/work", tar.into_inner()?).await,
        Code::InvalidRequest,
    );
    guest.sh("[ ! -e /tmp/escaped ]").await.map(drop)
}

async fn a_large_file_streams_through_flat_memory(t: &TestEnv) -> Result<()> {
    const FILE_MIB: usize = 80;
    let (api, guest, piece) = (t.api(), t.sandbox().await?, random_bytes(MIB));
    let pieces = stream::repeat(piece.into()).take(FILE_MIB).map(Ok);
    let received = with_bounded_memory(t, 48, async {
        api.write_file(&guest, "/root/large", Upload::from_stream(pieces)).await?;
        let download = api.read_file(&guest, "/root/large").await?;
        Ok(download.try_fold(0, async |sum, piece| Ok(sum + piece.len())).await?)
    });
    assert_eq!(received.await?, FILE_MIB * MIB);
    Ok(())
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1);
    header
}
