//! The parts of a Dockerfile that need a VM: mounts, secrets, `ONBUILD`, and `ADD` from the network.

use std::{fs, net::Ipv4Addr};

use anyhow::{Context, Result};
use coppice_client::api::SetSecret;
use coppice_tests::{host, images::ImageBuilder};
use futures::TryStreamExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::{
    egress::{A, B},
    fixtures::assert_mentions,
    search::Search,
    test_env::TestEnv,
};

cases! {
    a_step_sees_its_mounts_and_the_template_keeps_none_of_them,
    a_build_secret_is_in_no_block_of_the_disk.full(),
    a_required_secret_is_asked_for_before_any_step,
    a_cache_reaches_a_step_that_is_repeated_and_a_new_secret_repeats_none.full(),
    a_templates_onbuild_instructions_run_in_the_next_build.full(),
    add_fetches_a_file_and_a_repository_with_the_policys_credentials.isolated().qemu_only().full(),
    add_names_a_refused_host_a_wrong_checksum_and_a_huge_file.isolated().full(),
}

const MOUNTS: &str = r#"FROM template://base
WORKDIR /app
RUN --mount=type=cache,target=/root/.cache/uv \
    --mount=type=bind,source=lock,target=uv.lock --mount=type=tmpfs,target=/scratch \
    --mount=type=secret,id=token --mount=type=secret,id=token,env=TOKEN \
    --mount=type=secret,id=absent --mount=type=ssh \
    set -e; cp uv.lock copy; cp uv.lock /root/.cache/uv/; touch /scratch/file; \
    if echo more >>uv.lock; then exit 1; fi; \
    echo "seen: $(ls /run/secrets) $(cat /run/secrets/token) $TOKEN ${#TOKEN}"
"#;

async fn a_step_sees_its_mounts_and_the_template_keeps_none_of_them(t: &TestEnv) -> Result<()> {
    let (images, token) = (ImageBuilder::new()?, format!("{:032x}", rand::random::<u128>()));
    images.write("context/Dockerfile", MOUNTS)?;
    images.write("context/lock", "pinned")?;
    images.write("token", &token)?;
    let secret = format!("id=token,src={}", images.arg("token"));
    let built = t.build(&["mounts", &images.arg("context"), "--secret", &secret]).await?;
    assert_mentions(&built.log, "  seen: token **** **** 32\n");

    let guest = t.sandbox_of("mounts").await?;
    let left = "mount --bind / /mnt; echo $(ls -A /app) $(cat copy) \
                $(ls -d /root/.cache/uv /scratch /run/secrets /mnt/proc/.coppice-mounts)";
    assert_eq!(guest.sh(left).await?, "copy pinned");
    for file in host::files_under(&t.path("scheduler")).into_iter().chain([t.log()]) {
        // The scheduler is running, and may have replaced a file since it was listed.
        let bytes = fs::read(&file).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains(&token), "{}", file.display());
    }
    Ok(())
}

async fn a_build_secret_is_in_no_block_of_the_disk(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    let words = [(); 5].map(|()| format!("{:032x}", rand::random::<u128>()));
    // `sync` puts whatever is on the disk during the step into a block.
    let dockerfile = "FROM template://base\n\
        RUN --mount=type=secret,id=key,required --mount=type=secret,id=key,env=KEY \
        --mount=target=/ro --mount=source=work,target=/rw,rw --mount=type=cache,target=/cache \
        cp /ro/plain /copy && cp /ro/cached /cache && grep -q $KEY /run/secrets/key && \
        cp /ro/.env /scratch && sync && rm /rw/deleted /scratch";
    images.write("context/Dockerfile", dockerfile)?;
    let names = ["context/plain", "key", "context/.env", "context/work/deleted", "context/cached"];
    for (name, word) in names.into_iter().zip(&words) {
        images.write(name, word)?;
    }
    let secret = format!("id=key,src={}", images.arg("key"));
    t.build(&["searched", &images.arg("context"), "--secret", &secret]).await?;

    let snapshot = t.sandbox_of("searched").await?.snapshot().await?;
    let (mut disk, mut download) = (Search::new(&words), t.api().export_disk(&snapshot.id).await?);
    while let Some(piece) = download.try_next().await? {
        disk.feed(&piece);
    }
    // The file that the step copied shows that the search can find something.
    assert_eq!(disk.found, [&words[0]]);
    Ok(t.api().delete_snapshot(&snapshot.id).await?)
}

async fn a_required_secret_is_asked_for_before_any_step(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    let dockerfile = "FROM template://base\nRUN true\nRUN --mount=type=secret,id=key,required true";
    images.write("Dockerfile", dockerfile)?;
    let log = t.fail_to_build(&["secretless", &images.arg("")]).await?;
    assert_mentions(&log, "line 3 of the Dockerfile: the secret `key` is required");
    assert!(!log.contains("[1/"), "{log}");
    Ok(())
}

async fn a_cache_reaches_a_step_that_is_repeated_and_a_new_secret_repeats_none(
    t: &TestEnv,
) -> Result<()> {
    let images = ImageBuilder::new()?;
    let build = async |word: &str| {
        let dockerfile = format!(
            "FROM template://base\n\
             RUN --mount=type=cache,target=/c --mount=type=secret,id=key,required echo kept >/c/f\n\
             RUN --mount=type=cache,target=/c echo {word} $(cat /c/f) >/result"
        );
        images.write("Dockerfile", dockerfile)?;
        images.write("key", word)?;
        let secret = format!("id=key,src={}", images.arg("key"));
        t.build(&["cached", &images.arg(""), "--secret", &secret]).await
    };
    assert_eq!(build("first").await?.taken().len(), 4);
    let second = build("second").await?;
    assert!(matches!(second.taken()[..], [_, "removing the cache mounts"]), "{}", second.log);
    assert_eq!(t.sandbox_of("cached").await?.sh("cat /result").await?, "second kept");
    Ok(())
}

async fn a_templates_onbuild_instructions_run_in_the_next_build(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    let parent = "FROM template://base\nONBUILD COPY list /app/\n\
                  ONBUILD COPY --from=template://base /etc/debian_version /app/";
    images.write("parent/Dockerfile", parent)?;
    images.write("child/Dockerfile", "FROM template://onbuild-parent\n")?;
    images.write("child/list", "the child's")?;
    t.build(&["onbuild-parent", &images.arg("parent")]).await?;
    let child = t.build(&["onbuild-child", &images.arg("child")]).await?;
    assert_mentions(&child.log, "ONBUILD COPY list /app/");
    let guest = t.sandbox_of("onbuild-child").await?;
    let listed = guest.sh("echo $(ls /app) $(cat /app/list)").await?;
    assert_eq!(listed, "debian_version list the child's");
    Ok(())
}

async fn add_fetches_a_file_and_a_repository_with_the_policys_credentials(
    t: &TestEnv,
) -> Result<()> {
    let (images, internet) = (ImageBuilder::new()?, t.internet());
    internet
        .publish(
            "rm -rf repo; git init -q repo; mkdir repo/docs; echo guide >repo/docs/page
             git -C repo add .
             git -C repo -c user.name=n -c user.email=e -c commit.gpgsign=false commit -qm first
             git -C repo tag v1; printf sesame >password
             echo one >news; printf pinned >pinned; tar -C repo -cJf docs.txz docs",
        )
        .await?;
    let digest = images.sh("printf pinned | sha256sum | cut -d' ' -f1").await?;
    let dockerfile = format!(
        "FROM template://base\nADD --checksum=sha256:{} https://{A}/files/pinned /got/\n\
         ADD --unpack https://{A}/files/docs.txz /got/unpacked\n\
         ADD --keep-git-dir https://{A}/git/repo.git#v1 /got/repo\n\
         ADD https://{A}/git/repo.git#v1:docs /got/docs\n\
         ADD --chmod=644 https://{A}/files/news /got/latest",
        digest.trim()
    );
    images.write("Dockerfile", dockerfile)?;
    t.api().set_secret("KEY", &SetSecret::new("sesame", [A])).await?;
    let (dir, login) = (images.arg(""), format!("{A}=git:${{secret.KEY}}"));
    let arguments = ["added", dir.as_str(), "--allow", A, "--basic-auth", login.as_str()];
    t.build(&arguments).await?;

    internet.publish("echo two >news").await?;
    internet.take_events();
    let again = t.build(&arguments).await?;
    assert_eq!(
        again.taken().last(),
        Some(&&*format!("ADD --chmod=644 https://{A}/files/news /got/latest"))
    );
    assert!(!again.taken().iter().any(|step| step.contains("unpack")), "{}", again.log);
    assert!(!internet.requests().iter().any(|request| request.url.ends_with("pinned")));

    let facts = "cd /got; echo $(cat pinned latest unpacked/docs/page docs/page) \
                 $(stat -c %a pinned latest) $(ls -A docs) $(git -C repo describe --tags)";
    let guest = t.sandbox_of("added").await?;
    assert_eq!(guest.sh(facts).await?, "pinnedtwo guide guide 600 644 page v1");
    Ok(())
}

async fn add_names_a_refused_host_a_wrong_checksum_and_a_huge_file(t: &TestEnv) -> Result<()> {
    let (images, with_port) = (ImageBuilder::new()?, format!("{A}:8099"));
    let fail = async |arguments: String| {
        images.write("Dockerfile", format!("FROM scratch\nADD {arguments} /file"))?;
        t.fail_to_build(&["unadded", &images.arg(""), "--allow", A, "--allow", &with_port]).await
    };
    let log = fail(format!("https://{B}/file")).await?;
    assert_mentions(&log, &format!("{B} was refused"));
    assert_mentions(&log, "line 2 of the Dockerfile");
    assert_eq!(t.internet().requests(), []);

    let wrong = format!("sha256:{}", "0".repeat(64));
    let log = fail(format!("--checksum={wrong} https://{A}/file")).await?;
    assert_mentions(&log, &format!("not {wrong}"));

    // This test is in the isolated network's namespace.
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 8099)).await?;
    let server = tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await?;
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n") {
            request.push(stream.read_u8().await?);
        }
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\nx").await?;
        anyhow::Ok(stream)
    });
    let log = fail(format!("http://{with_port}/huge")).await?;
    assert_mentions(&log, "give the build more disk_mib");
    server.await?.map(drop).context("serving the huge file")
}
