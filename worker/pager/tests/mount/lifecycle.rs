use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use coppice_pager::{Attach, Error, Pager};
use coppice_storage::ImageRef;
use futures::future::try_join_all;
use nix::mount::{MsFlags, mount};
use tokio::process::Command;

use crate::{
    host::{Host, pager_command},
    until,
};

const DISK: &ImageRef = &ImageRef::zeros(8192);

pub async fn attach_and_detach_are_idempotent(host: Host) {
    let attach = |_| host.pager.attach(host.request("vm", Some(DISK), DISK));
    let mut attached = try_join_all((0..8).map(attach)).await.unwrap();
    attached.dedup();
    assert_eq!(attached.len(), 1);
    assert_eq!(host.pager.attachments().await.unwrap(), ["vm"]);
    assert_eq!(fs::read(&attached[0].disk).unwrap(), [0; 8192]);

    try_join_all((0..8).map(|_| host.pager.detach("vm"))).await.unwrap();
    assert!(host.pager.attachments().await.unwrap().is_empty());
    assert!(host.path("vm").is_dir());
    until(async || !attached[0].disk.exists()).await;
}

pub async fn bad_requests_are_refused_with_their_cause(host: Host) {
    let good = host.request("vm", None, DISK);
    host.pager.attach(good.clone()).await.unwrap();
    let other = host.request("other", None, DISK);
    for (bad, cause) in [
        (Attach { name: "../up".into(), ..other.clone() }, "a name is"),
        (Attach { name: String::new(), ..other.clone() }, "a name is"),
        (Attach { layers: "here".into(), ..other.clone() }, "absolute"),
        (Attach { layers: good.layers.clone(), ..other.clone() }, "vm is using"),
        (Attach { layers: host.path("socket"), ..other.clone() }, "cannot open the layers"),
        (Attach { disk: ImageRef::zeros(512), ..other.clone() }, "whole 4 KiB pages"),
        (Attach { memory: Some(DISK.clone()), ..good }, "other memory"),
    ] {
        let error = host.pager.attach(bad).await.unwrap_err();
        assert!(!error.is_gone() && error.to_string().contains(cause), "{error}");
    }
    assert!(matches!(host.pager.seal("other").await, Err(Error::NotAttached(_))));

    host.pager.attach(other).await.unwrap();
    let foreign = Some(host.pager.seal("other").await.unwrap());
    assert!(matches!(host.pager.rebase("vm", DISK.clone(), foreign).await, Err(Error::Invalid(_))));
    let longer = host.pager.rebase("vm", DISK.grown(1 << 20), None).await;
    assert!(matches!(longer, Err(Error::Invalid(_))));
}

pub async fn only_a_bind_mount_lets_another_user_in(host: Host) {
    let disk = host.pager.attach(host.request("vm", None, DISK)).await.unwrap().disk;
    let jailed = host.path("jailed");
    fs::set_permissions(host.path(""), Permissions::from_mode(0o755)).unwrap();
    File::create(&jailed).unwrap();
    mount(Some(&disk), &jailed, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();

    let writes = async |path: &Path| {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"echo hello 1<>"$0""#]).arg(path).uid(61_234).gid(61_234);
        shell.output().await.unwrap().status.success()
    };
    assert!(!writes(&disk).await);
    assert!(writes(&jailed).await);
    assert!(fs::read(&disk).unwrap().starts_with(b"hello\n\0"));
}

pub async fn a_retired_pager_serves_until_the_last_detach_and_leaves_nothing(mut host: Host) {
    let disk = host.disk("vm", DISK).await;
    host.pager.retire().await.unwrap();
    disk.sync_all().unwrap();
    host.pager.seal("vm").await.unwrap();
    host.pager.detach("vm").await.unwrap();

    assert!(host.first_holder.wait().await.unwrap().success());
    assert_eq!(fs::read_dir(host.path("mount")).unwrap().count(), 0);
    let names = fs::read_dir(host.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_str().unwrap().starts_with("socket")).count(), 0);
    host.pager.released().await;
    assert!(host.pager.attachments().await.unwrap_err().is_gone());
    assert!(Pager::connect(&host.path("socket")).await.unwrap_err().is_gone());

    host.restart().await;
    host.pager.retire().await.unwrap();
    assert!(host.first_holder.wait().await.unwrap().success());
}

pub async fn a_second_pager_leaves_a_live_one_alone(host: Host) {
    let disk = host.disk("vm", DISK).await;
    let second = pager_command(&host.path("")).output().await.unwrap();
    assert!(String::from_utf8(second.stderr).unwrap().contains("another pager has it"));
    disk.sync_all().unwrap();
    let again = Pager::connect(&host.path("socket")).await.unwrap();
    assert_eq!(again.attachments().await.unwrap(), ["vm"]);
}
