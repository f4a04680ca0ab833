//! Templates from container images: in a registry, in an archive, and hostile ones.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use coppice_client::{Code, api::RunCommand};
use coppice_proto::agent::TRUST_BUNDLE;
use coppice_tests::{
    Settings,
    images::{ImageBuilder, REGISTRY},
    internet::{HOST, NetEvent, OPENED, PRIVATE},
};
use tar::{Builder, EntryType, Header};

use crate::{
    building,
    egress::{A, allowing},
    fixtures::{MIB, assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    a_private_image_for_many_platforms_is_pulled_and_its_layers_shared.isolated().qemu_only().full(),
    a_pull_reaches_no_address_that_a_guest_could_not.isolated(),
    an_image_with_no_shell_works_from_an_oci_layout.isolated().qemu_only(),
    layers_make_the_tree_that_a_container_would_see.qemu_only(),
    a_layer_that_is_false_or_too_large_is_refused_and_not_kept.full().qemu_only(),
    a_debian_image_runs_containers_and_serves_ssh.full().qemu_only(),
}

const IMAGE: &str = r#"FROM scratch
COPY root /
COPY large /large
ENV GREETING="hello there"
USER app
WORKDIR /work
CMD ["httpd", "-f", "-p", "8080"]
"#;

async fn a_private_image_for_many_platforms_is_pulled_and_its_layers_shared(
    t: &TestEnv,
) -> Result<()> {
    let images = ImageBuilder::new()?;
    let _registry = images.registry(t.internet()).await?;
    images.write("Dockerfile", IMAGE)?;
    images.write("arm", "FROM scratch\nCOPY arm /\n")?;
    images.write("more", "FROM one\nCOPY more /\nCMD []\n")?;
    images
        .sh("busybox_root root; head -c 24M /dev/urandom > large
             buildah bud -q -f arm --platform linux/arm64 --manifest all .
             buildah bud -q --layers --tag one --manifest all .
             buildah bud -q --layers -f more --tag two .
             push manifest push --all all team/app:1; push push two team/app:2")
        .await?;
    let login = format!("{REGISTRY}=ada");
    let pull = async |name: &str, tag: &str, password: &str| {
        let image = format!("{REGISTRY}/team/app:{tag}");
        building::run(t.builder(&[name, "--image", &image, "--login", &login]), password).await
    };
    assert_mentions(
        &pull("one", "1", "wrong\n").await?.1.log,
        "check the name and the credentials",
    );
    assert_mentions(&pull("one", "absent", "sesame\n").await?.1.log, "404");
    let (succeeded, one) = pull("one", "1", "sesame\r\n").await?;
    ensure!(succeeded, "{}", one.log);

    let guest = t.sandbox_of("one").await?;
    let facts = "echo $GREETING, $(whoami) $PWD $(ls /run) $(wget -qO- localhost:8080/x 2>&1 | wc -l) \
                 $(head -1 $SSL_CERT_FILE) $(cat /etc/resolv.conf) $(sha256sum < /large)";
    let digest = images.sh("sha256sum < large").await?.replace("  ", " ");
    let expected = "hello there, app /work app 1 its own authorities nameserver 169.254.40.1";
    assert_eq!(guest.sh(facts).await?, format!("{expected} {}", digest.trim()));
    assert_mentions(&guest.sh("ps").await?, "httpd -f");

    let (succeeded, two) = pull("two", "2", "sesame\n").await?;
    ensure!(succeeded, "{}", two.log);
    let layers = two.taken().into_iter().filter_map(|step| step.split_once(", layer "));
    assert!(layers.map(|(_, number)| number).eq(["3"]), "{}", two.log);
    assert!(!std::fs::read_to_string(t.log())?.contains("sesame"));
    Ok(())
}

async fn a_pull_reaches_no_address_that_a_guest_could_not(t: &TestEnv) -> Result<()> {
    let internet = t.internet();
    let pull = async |host: &str| {
        let log = t.fail_to_build(&["pulled", "--image", &format!("{host}/app")]).await?;
        let mut arrivals = internet.take_events();
        arrivals.retain(|arrival| matches!(arrival, NetEvent::Connection(..)));
        anyhow::Ok((log, arrivals))
    };
    internet.point("private.example.test", PRIVATE);
    let hosts = [
        ("private.example.test".into(), "private"),
        (PRIVATE.to_string(), "private"),
        ("127.0.0.1:443".into(), "loopback"),
        (HOST.to_string(), "the platform's own"),
    ];
    for (host, why) in hosts {
        let (log, arrivals) = pull(&host).await?;
        assert!(log.contains("may not be reached") && log.contains(why), "{log}");
        assert_eq!(arrivals, []);
    }
    // What answers there is a web server, and no registry.
    internet.point("private.example.test", OPENED);
    let (log, arrivals) = pull("private.example.test").await?;
    assert_mentions(&log, "manifest");
    // One connection carries the manifest's `HEAD`, and one its `GET`.
    assert_eq!(arrivals, [443; 2].map(|port| NetEvent::Connection(OPENED.into(), port)));
    Ok(())
}

async fn an_image_with_no_shell_works_from_an_oci_layout(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    images
        .write("Dockerfile", "FROM scratch\nCOPY root /\nUSER 65532\nENTRYPOINT [\"/sleep\"]\n")?;
    images
        .sh("take root sleep /sleep; take root printenv /opt/printenv; take root curl /opt/curl
             buildah bud -q --env PATH=/opt --tag bare .; buildah push -q bare oci:layout")
        .await?;
    let built = t.build(&["bare", "--archive", &images.arg("layout")]).await?;
    assert_mentions(&built.log, "ended with status 1; going on without it");

    let (api, guest) = (t.api(), t.sandbox_of("bare").await?);
    let printed = api.run(&guest, &RunCommand::argv(["printenv", "PATH", "USER"])).await?;
    assert_eq!(printed.stdout, "/opt\n65532\n");
    assert_mentions(
        &assert_refused(guest.run("true").await, Code::ProgramNotFound).message,
        "give `argv`",
    );
    let hosts = String::from_utf8(guest.read("/etc/hosts").await?)?;
    assert!(hosts.contains(guest.id()) && hosts.contains("localhost"), "{hosts}");
    let bundle = String::from_utf8(guest.read(TRUST_BUNDLE).await?)?;
    assert!(bundle.matches("BEGIN CERTIFICATE").count() > 100, "the public roots are missing");
    // The image had no bundle, and a real client reads all of this one to find the egress root.
    api.set_network(&guest, &allowing([A])).await?;
    let got = api.run(&guest, &RunCommand::argv(["curl", "-sS", &format!("https://{A}")])).await?;
    assert_eq!((&*got.stdout, &*got.stderr), ("hello", ""));
    // It has no program that would need any of these.
    for path in ["/etc/profile.d", "/etc/sudoers.d", "/lib/modules", "/root/.pki"] {
        assert_refused(api.stat(&guest, path).await, Code::NotFound);
    }
    guest.write("/tmp/note", b"kept").await?;
    guest.suspend().await?;
    guest.resume().await?;
    assert_eq!(guest.read("/tmp/note").await?, b"kept");
    Ok(())
}

/// Each entry is a name, as hostile as need be, and its kind with its content or target.
fn layer(images: &ImageBuilder, file: &str, entries: &[(&str, EntryType, &str)]) -> Result<()> {
    let mut tar = Builder::new(File::create(images.path(file))?);
    for &(name, kind, text) in entries {
        let (mut header, is_file) = (Header::new_ustar(), kind == EntryType::Regular);
        let content = if is_file { text } else { "" };
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(if is_file { "" } else { text })?;
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o4750);
        header.set_uid(7);
        header.set_gid(8);
        header.set_cksum();
        tar.append_pax_extensions(is_file.then_some(("SCHILY.xattr.user.note", text.as_bytes())))?;
        tar.append(&header, content.as_bytes())?;
    }
    Ok(tar.finish()?)
}

async fn layers_make_the_tree_that_a_container_would_see(t: &TestEnv) -> Result<()> {
    use EntryType::{Link, Regular, Symlink};
    let images = ImageBuilder::new()?;
    let outside = images.arg("outside");
    let lower = [
        ("t/gone", Regular, "1"),
        ("t/emptied/old", Regular, "2"),
        ("t/kept", Regular, "3"),
        ("t/twin", Link, "t/kept"),
        ("t/away", Symlink, &outside),
        (&format!("{}/made", &outside[1..]), Regular, "4"),
    ];
    let upper = [
        ("t/.wh.gone", Regular, ""),
        ("t/emptied/new", Regular, "5"),
        ("t/emptied/.wh..wh..opq", Regular, ""),
        ("t/away/through", Regular, "6"),
        ("../../../t/climbed", Regular, "7"),
    ];
    layer(&images, "lower", &lower)?;
    layer(&images, "upper", &upper)?;
    images
        .sh("mkdir outside; busybox_root root; take root tar /gnu-tar
         tar -C root -czf system .; saved image system lower upper")
        .await?;
    t.build(&["layers", "--archive", &images.arg("image")]).await?;

    let guest = t.sandbox_of("layers").await?;
    let tree = format!("cd /t; echo * emptied/*; stat -c '%h %a %u %g' twin; ls {outside}");
    let expected = "away climbed emptied kept twin emptied/new\n2 4750 7 8\nmade\nthrough";
    assert_eq!(guest.sh(&tree).await?, expected);
    guest.sh("/gnu-tar --xattrs -c /t/kept | grep -a user.note=3").await?;
    assert_eq!(images.sh("ls outside").await?, "");
    Ok(())
}

async fn a_layer_that_is_false_or_too_large_is_refused_and_not_kept(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    layer(&images, "layer", &[("promised", EntryType::Regular, "true")])?;
    layer(&images, "forgery", &[("forged", EntryType::Regular, "false")])?;
    images
        .sh("saved true layer; cp forgery layer; tar -cf false manifest.json config layer")
        .await?;
    let log = t.fail_to_build(&["hostile", "--archive", &images.arg("false")]).await?;
    assert_mentions(&log, "layer 1 of 1: its digest is");
    t.build(&["hostile", "--archive", &images.arg("true")]).await?;
    let guest = t.sandbox_of("hostile").await?;
    assert_eq!(guest.read("/promised").await?, b"true");
    assert_refused(t.api().stat(&guest, "/forged").await, Code::NotFound);

    // Nothing follows the end of a tar but padding, which no guest would refuse.
    images.write("end", vec![0; MIB])?;
    images
        .sh("gzip end; for _ in $(seq 2100); do cat end.gz; done > bomb; saved large bomb")
        .await?;
    let log =
        t.fail_to_build(&["hostile", "--archive", &images.arg("large"), "--disk", "1G"]).await?;
    assert_mentions(&log, "exceeds the limit of 2147483648 unpacked bytes");
    Ok(())
}

async fn a_debian_image_runs_containers_and_serves_ssh(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    images.write(
        "Dockerfile",
        "FROM scratch\nADD debian.tar /\nCOPY key.pub /root/.ssh/authorized_keys\n",
    )?;
    images
        .sh("mmdebstrap -q --variant=apt --include=podman,crun,netavark,iptables,openssh-server \
             bookworm debian.tar ${COPPICE_DEBIAN_MIRROR:-}
             ssh-keygen -qt ed25519 -N '' -f key
             busybox_root root; tar -C root -cf inner.tar .
             buildah bud -q --tag debian .; buildah push -q debian docker-archive:image")
        .await?;
    let start = ["--start", "mkdir -p /run/sshd && exec /usr/sbin/sshd -D", "--ready-port", "22"];
    t.build(&[&["debian", "--archive", &images.arg("image")], &start[..]].concat()).await?;

    let guest = t.sandbox_of("debian").await?;
    guest.write("/inner.tar", &std::fs::read(images.path("inner.tar"))?).await?;
    guest.sh("podman import -q /inner.tar inner").await?;
    let inside = guest.sh("podman run --rm inner sh -c 'echo $$ $(ls /sys/class/net)'").await?;
    assert_eq!(inside, "1 eth0 lo");

    let binary = Settings::get().binary.display();
    let mut ssh = tokio::process::Command::new("ssh");
    let client = t.cli(&[]);
    ssh.envs(client.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
    ssh.args([
        "-F",
        "none",
        "-i",
        &images.arg("key"),
        "-oStrictHostKeyChecking=no",
        "-oBatchMode=yes",
    ]);
    ssh.arg(format!("-oUserKnownHostsFile={}", images.arg("known")));
    ssh.arg(format!("-oProxyCommand={binary} forward %h 22 --stdio"));
    let output = ssh.args([&format!("root@{}", guest.id()), "uname -n"]).output().await;
    let output = output.context("running ssh")?;
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), guest.id(), "{output:?}");
    Ok(())
}
