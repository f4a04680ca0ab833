//! Volumes through the API and the command line, mostly with no sandbox. `mounts` has what a guest
//! sees.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result};
use coppice_client::{
    Client, Code, Source, Upload,
    api::{CreateChildKey, CreateKey, CreateVolume, MoveFile, VolumeMount},
};
use futures::stream;
use tempfile::TempDir;

use super::cli::{coppice, outcome};
use crate::{
    fixtures::{MIB, assert_mentions, assert_refused, assert_same, random_bytes},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    files_go_in_and_out_and_versions_and_copies_keep_theirs,
    a_volume_is_for_its_tenant_within_its_quota_and_the_keys_that_it_was_granted_to,
    the_command_line_fills_versions_and_empties_a_volume,
    run_leaves_its_results_in_a_volume_and_a_mounted_one_cannot_be_deleted.full(),
}

/// Tests share a tenant, and a name is unique in it.
fn unique(prefix: &str) -> String {
    format!("{prefix}{:08x}", rand::random::<u32>())
}

async fn read(api: &Client, volume: &str, path: &str) -> coppice_client::Result<Vec<u8>> {
    api.read_file(Source::volume(volume), path).await?.bytes().await
}

async fn files_go_in_and_out_and_versions_and_copies_keep_theirs(t: &TestEnv) -> Result<()> {
    let (api, name, content) = (t.api(), unique("files"), random_bytes(5 * MIB + 7));
    let (volume, first) = (Source::volume(&name), format!("{name}@first"));
    api.create_volume(&CreateVolume::new(&name)).await?;
    assert_refused(api.create_volume(&CreateVolume::new(&name)).await, Code::NameTaken);
    api.write_file(&volume, "/a/b/data", content.clone()).await?;
    let range = api.read_range(&volume, "/a/b/data", MIB as u64 - 3, Some(70_000)).await?;
    assert_same("a range", &range.bytes().await?, &content[MIB - 3..][..70_000]);
    let version = api.create_volume_version(&name, "first").await?;
    assert_eq!((version.size_bytes, version.entries), (content.len() as u64, 3));

    let broken = [Ok("half".into()), Err(std::io::Error::other("it broke off"))];
    let upload = Upload::from_stream(stream::iter(broken));
    assert!(api.write_file(&volume, "/a/b/data", upload).await.is_err());
    api.move_file(&volume, &MoveFile::new("/a/b/data", "/moved")).await?;
    assert_same("the moved file", &read(&api, &name, "/moved").await?, &content);
    api.remove_file(&volume, "/a").await?;
    let listed = api.list_folder(&volume, "/", 3).await?;
    assert_eq!(Vec::from_iter(listed.iter().map(|entry| &*entry.path)), ["/moved"]);
    assert!(api.write_file(Source::volume(&first), "/new", "no").await.is_err());

    let copy = api.create_volume(&CreateVolume::new(unique("copy")).from(&first)).await?.id;
    api.write_file(Source::volume(&copy), "/own", "mine").await?;
    api.rollback_volume(&name, "first").await?;
    for path in ["/moved", "/own"] {
        assert_refused(read(&api, &name, path).await, Code::NotFound);
    }
    assert_same("the file that was put back", &read(&api, &name, "/a/b/data").await?, &content);

    api.delete_volume(&name).await?;
    assert_refused(read(&api, &first, "/a/b/data").await, Code::NotFound);
    assert_same("the copy's file", &read(&api, &copy, "/a/b/data").await?, &content);
    Ok(api.delete_volume(&copy).await?)
}

async fn a_volume_is_for_its_tenant_within_its_quota_and_the_keys_that_it_was_granted_to(
    t: &TestEnv,
) -> Result<()> {
    let (stranger, tenant) = (t.api(), unique("volumes"));
    let client = |secret: &str| Client::new(stranger.url().as_str(), secret);
    coppice(t, &["tenant", "set", &tenant, "--volume-bytes", "1M"]).await?;
    let owner = client(&stranger.create_key(&CreateKey::default().tenant(&tenant)).await?.secret)?;
    let id = owner.create_volume(&CreateVolume::new("data")).await?.id;
    owner.create_volume(&CreateVolume::new("private")).await?;
    let (volume, content) = (Source::volume("data"), random_bytes(600_000));
    owner.write_file(&volume, "/first", content.clone()).await?;
    assert_eq!(owner.own_tenant().await?.usage.volume_bytes, 600_000 + 512);

    assert!(owner.write_file(&volume, "/second", content.clone()).await.is_err());
    assert_refused(owner.stat(&volume, "/second").await, Code::NotFound);
    let copy = CreateVolume::new("copy").from("data");
    assert_refused(owner.create_volume(&copy).await, Code::QuotaExceeded);

    assert_refused(read(&stranger, &id, "/first").await, Code::NotFound);
    assert_refused(stranger.delete_volume(&id).await, Code::NotFound);
    let mount = t.small().volume(VolumeMount::new(&id, "/data"));
    assert_refused(stranger.create_sandbox(&mount).await, Code::NotFound);

    let granted = owner.create_child_key(&CreateChildKey::default().volume("data:ro")).await?;
    let reader = client(&granted.secret)?;
    assert_same("the granted file", &read(&reader, "data", "/first").await?, &content);
    assert_eq!(Vec::from_iter(reader.volumes().await?.into_iter().map(|it| it.id)), [id]);
    assert_refused(reader.remove_file(&volume, "/first").await, Code::Forbidden);
    assert_refused(reader.stat(Source::volume("private"), "/").await, Code::NotFound);

    owner.delete_volume("private").await?;
    owner.delete_volume("data").await?;
    assert_eq!(owner.own_tenant().await?.usage.volume_bytes, 0);
    Ok(())
}

async fn the_command_line_fills_versions_and_empties_a_volume(t: &TestEnv) -> Result<()> {
    let (name, dir) = (unique("cli"), TempDir::new()?);
    let local = dir.path().to_str().context("the directory's name is not UTF-8")?;
    let run = async |line: String| coppice(t, &Vec::from_iter(line.split(' '))).await;
    let tool = dir.path().join("project/bin/tool");
    fs::create_dir_all(dir.path().join("project/bin"))?;
    fs::write(&tool, "first")?;
    fs::set_permissions(&tool, fs::Permissions::from_mode(0o700))?;
    std::os::unix::fs::symlink("bin/tool", dir.path().join("project/link"))?;

    let id = run(format!("volume create {name}")).await?;
    run(format!("cp {local}/project volume/{name}:")).await?;
    assert_eq!(run(format!("volume version create {name} v1")).await?, format!("{name}@v1\n"));
    fs::write(&tool, "second")?;
    run(format!("cp {local}/project/bin/tool volume/{name}:/project/bin")).await?;
    assert_eq!(run(format!("file cat volume/{name} /project/link")).await?, "second");
    assert_mentions(&run("volume ls".into()).await?, id.trim_end());

    run(format!("cp volume/{name}@v1:/project {local}/out")).await?;
    let link = dir.path().join("out/link");
    assert_eq!(fs::read_link(&link)?, Path::new("bin/tool"));
    assert_eq!(fs::read_to_string(&link)?, "first");
    assert_eq!(fs::metadata(&link)?.permissions().mode() & 0o777, 0o700);

    // A bare name means a sandbox, even if only a volume has it.
    let (status, _, error) = outcome(t, &["file", "rm", &name, "/project"]).await?;
    assert_eq!(status, 1, "{error}");
    run(format!("file rm volume/{name} /project")).await?;
    run(format!("volume rollback {name} v1")).await?;
    assert_eq!(run(format!("file cat volume/{name} /project/link")).await?, "first");
    run(format!("volume version rm {name} v1")).await?;
    assert_eq!(run(format!("volume version ls {name} --json")).await?, "[]\n");
    run(format!("volume rm {name}")).await.map(drop)
}

async fn run_leaves_its_results_in_a_volume_and_a_mounted_one_cannot_be_deleted(
    t: &TestEnv,
) -> Result<()> {
    let (api, name, memory) = (t.api(), unique("results"), MEMORY_MIB.to_string());
    api.create_volume(&CreateVolume::new(&name)).await?;
    let (mount, script) = (format!("{name}:/out"), "echo done >/out/result");
    coppice(t, &["run", "--memory", &memory, "--volume", &mount, "--", "sh", "-c", script]).await?;
    assert_eq!(read(&api, &name, "/result").await?, b"done\n");

    let guest = t.create(&t.small().volume(VolumeMount::new(&name, "/in"))).await?;
    guest.suspend().await?;
    assert_mentions(&coppice(t, &["volume", "get", &name]).await?, &guest);
    let refusal = assert_refused(api.delete_volume(&name).await, Code::Conflict);
    assert_mentions(&refusal.message, &guest);
    api.delete_sandbox(&guest).await?;
    Ok(api.delete_volume(&name).await?)
}
