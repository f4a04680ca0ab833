//! Templates from Dockerfiles and from other templates: their steps, versions and start commands.

use std::process::Stdio;

use anyhow::{Context, Result};
use coppice_client::{
    BuildEvent, Code,
    api::{BuildState, BuildTemplate, Readiness, RunCommand, SetPool},
};
use coppice_tests::{images::ImageBuilder, until};
use futures::TryStreamExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use reqwest::Method;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    egress::{A, B},
    fixtures::{assert_mentions, assert_refused},
    test_env::{MEMORY_MIB, TestEnv},
};

cases! {
    a_dockerfile_as_people_write_it_gives_a_warm_server,
    a_build_from_a_template_is_served_warm_and_from_a_pool.full(),
    a_rebuild_repeats_what_changed_and_a_failure_leaves_the_last_version.full(),
    steps_reach_only_what_their_policy_allows.isolated(),
    a_start_command_that_fails_or_is_never_ready_fails_its_build.full(),
    logs_stream_and_an_interrupt_cancels_the_build.alone().full(),
    mistakes_are_named_with_their_line_before_any_step,
}

async fn a_dockerfile_as_people_write_it_gives_a_warm_server(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    let from_windows = include_str!("templates.Dockerfile").replace('\n', "\r\n");
    images.write("Dockerfile", format!("\u{feff}{from_windows}"))?;
    images.write(".dockerignore", "**/*.log\r\n")?;
    for (name, text) in
        [("parts/a", "A"), ("parts/b.log", "B"), ("parts/c", "C"), ("page.txt", "hi")]
    {
        images.write(name, text)?;
    }
    let options = ["--build-arg", "WORD=care", "--ready-port", "8000"];
    let built = t.build(&[&["site", &images.arg("")], &options[..]].concat()).await?;
    assert_mentions(&built.log, "  made with care");

    let guest = t.create(&t.small().template("site").public_ports([8000])).await?;
    let page = t.anonymous(Method::GET, "/page.txt");
    let page = page.header("host", format!("8000-{}.localhost", guest.id())).send().await?;
    assert_eq!(page.text().await?, "hi");
    let facts = "echo $(greet) $(whoami) $PWD $(cat joined sum) $(stat -c %U sum) [$WORD] \
                 $(wc -l < /run/app/starts) $(pgrep -c sleep) $(ls /parts 2>/dev/null)";
    assert_eq!(guest.sh(facts).await?, "hello there user /srv/app AC5050 user [] 1 0");
    guest.write("note", b"mine").await?;
    assert_eq!(guest.sh("stat -c %U /srv/app/note").await?, "user");
    let as_root = RunCommand::shell("echo $USER $GREETING").user("root").env("GREETING", "bye");
    assert_eq!(t.api().run(&guest, &as_root).await?.stdout, "root bye\n");
    // Only the template's `PATH` leads to this program, and Debian's /etc/profile replaces that.
    assert_eq!(guest.sh("bash -lc greet").await?, "hello there");

    guest.suspend().await?;
    guest.resume_disk_only().await?;
    guest.until("curl -sf localhost:8000/note").await?;
    assert_eq!(guest.sh(facts).await?, "hello there user /srv/app AC5050 user [] 2 0");
    Ok(())
}

async fn a_build_from_a_template_is_served_warm_and_from_a_pool(t: &TestEnv) -> Result<()> {
    let api = t.api();
    let request = BuildTemplate::default()
        .dockerfile("FROM template://base\nRUN echo built > /proof\nENV WHO=template")
        .memory_mib(MEMORY_MIB)
        .start("cat /proc/sys/kernel/random/uuid > /dev/shm/warm; exec sleep infinity")
        .ready(Readiness::default().command("test -s /dev/shm/warm").timeout_s(1200));
    let build = api.wait_for_build(&api.start_build("warm", &request).await?.id).await?;
    assert_eq!((build.state, &build.error), (BuildState::Ready, &None));

    let facts = "echo $(cat /proof /dev/shm/warm) $WHO $(pgrep -c sleep)";
    let first = t.sandbox_of("warm").await?.sh(facts).await?;
    assert!(first.starts_with("built ") && first.ends_with(" template 1"), "{first}");
    api.set_pool("warm", &SetPool::target(1)).await?;
    let is_ready = |pool: &coppice_client::api::Pool| pool.template == "warm" && pool.ready == 1;
    until("a pooled VM", async || Ok(api.pools().await?.iter().any(is_ready))).await?;
    let pooled = t.sandbox_of("warm").await?;

    api.delete_template("warm").await?;
    assert_refused(api.create_sandbox(&t.small().template("warm")).await, Code::NotFound);
    pooled.suspend().await?;
    assert_eq!(pooled.resume().await?.template_build, Some(build.id));
    assert_eq!(pooled.sh(facts).await?, first);
    Ok(())
}

async fn a_rebuild_repeats_what_changed_and_a_failure_leaves_the_last_version(
    t: &TestEnv,
) -> Result<()> {
    let images = ImageBuilder::new()?;
    let dockerfile = "FROM template://base\nRUN date +%N > /once\nCOPY step /\nRUN sh /step\n";
    images.write("Dockerfile", dockerfile)?;
    images.write("step", "echo 1 > /version")?;
    let arguments = ["steps", &images.arg("")];
    let first = t.build(&arguments).await?;
    let old = t.sandbox_of("steps").await?;
    images.write("unused", "no step reads this")?;
    let same = t.build(&arguments).await?;
    assert!(same.taken().is_empty() && !same.log.contains("booting"), "{}", same.log);

    images.write("step", "echo 'no such thing' >&2; exit 3")?;
    let log = t.fail_to_build(&arguments).await?;
    assert_mentions(&log, "line 4 of the Dockerfile, `RUN sh /step`: it ended with status 3");
    assert!(log.ends_with("no such thing\n"), "{log}");
    assert_eq!(t.sandbox_of("steps").await?.sh("cat /version").await?, "1");

    images.write("step", "echo 2 > /version")?;
    assert_eq!(t.build(&arguments).await?.taken(), ["COPY step /", "RUN sh /step"]);
    let (new, once) = (t.sandbox_of("steps").await?, old.sh("cat /once").await?);
    assert_eq!(new.sh("cat /once /version").await?, format!("{once}\n2"));
    old.suspend().await?;
    let record = old.resume().await?;
    assert_eq!(format!("{}@{}", record.template, record.template_build.unwrap()), first.version);
    assert_eq!(old.sh("cat /version").await?, "1");

    assert!(t.cli(&["template", "tag", &same.version, "stable"]).status().await?.success());
    let listed = String::from_utf8(t.cli(&["template", "builds", "steps"]).output().await?.stdout)?;
    let states =
        listed.lines().map(|row| ["latest", "failed", "stable"].map(|it| row.contains(it)));
    let expected = [[true, false, false], [false, true, false], [false, false, true]];
    assert!(states.skip(1).take(3).eq(expected), "{listed}");
    Ok(())
}

async fn steps_reach_only_what_their_policy_allows(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    let dockerfile = format!(
        "FROM template://base\nRUN curl -f https://{A}/one\n\
         RUN --network=none ! curl -f https://{A}/two\nRUN curl -f https://{B}/three\n"
    );
    images.write("Dockerfile", dockerfile)?;
    let log = t.fail_to_build(&["reach", &images.arg(""), "--allow", A]).await?;
    assert_mentions(&log, "line 4 of the Dockerfile");
    assert_mentions(&log, &format!("{B} was refused"));
    let requests = t.internet().requests();
    assert!(requests.iter().map(|it| &it.url).eq([&format!("https://{A}/one")]), "{requests:?}");
    Ok(())
}

async fn a_start_command_that_fails_or_is_never_ready_fails_its_build(t: &TestEnv) -> Result<()> {
    let from_base = |rest: &[&'static str]| [&["starts", "--from", "base"], rest].concat();
    let crash = from_base(&["--start", "echo 'no config' >&2; exit 9", "--ready-port", "80"]);
    let log = t.fail_to_build(&crash).await?;
    assert_mentions(&log, "the start command ended with status 9");
    assert!(log.ends_with("no config\n"), "{log}");

    let deaf = from_base(&["--start", "sleep 999", "--ready-port", "80", "--ready-timeout", "2"]);
    let log = t.fail_to_build(&deaf).await?;
    assert_mentions(&log, "not ready within 2 s");
    assert_mentions(&log, "port 80");
    assert_refused(t.api().create_sandbox(&t.small().template("starts")).await, Code::NotFound);
    Ok(())
}

async fn logs_stream_and_an_interrupt_cancels_the_build(t: &TestEnv) -> Result<()> {
    let (api, images) = (t.api(), ImageBuilder::new()?);
    images.write("Dockerfile", "FROM template://base\nRUN printf 'so\\033[2Jfar\\n'; sleep 999")?;
    let mut cli = t.builder(&["slow", &images.arg("")]).stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(cli.stderr.take().context("it has no output")?).lines();
    while lines.next_line().await?.context("the log ended")? != r"  so\u{1b}[2Jfar" {}
    assert_mentions(&api.template("slow").await?.progress.unwrap_or_default(), "RUN printf");

    kill(Pid::from_raw(cli.id().context("it has ended")?.try_into()?), Signal::SIGINT)?;
    assert_eq!(cli.wait().await?.code(), Some(130));
    until("the build's VM to go", async || Ok(t.vms().is_empty())).await?;
    let id = &api.builds("slow").await?[0].id;
    let events: Vec<_> = api.follow_build(id).await?.try_collect().await?;
    let [.., BuildEvent::Line(line), BuildEvent::End(end)] = &events[..] else {
        panic!("{events:?}")
    };
    assert_eq!(line.text, "so\u{1b}[2Jfar");
    assert_mentions(&end.error.as_ref().context("it did not fail")?.message, "cancelled");
    Ok(())
}

async fn mistakes_are_named_with_their_line_before_any_step(t: &TestEnv) -> Result<()> {
    let (api, images) = (t.api(), ImageBuilder::new()?);
    let mistakes = [
        ("FROM template://base\n\nRUN --mount=type=ssh,required true", "line 3"),
        ("FROM template://base\nCOPY absent /", "line 2 of the Dockerfile: `absent` is not in"),
        ("FROM template://absent", "there is no template absent"),
    ];
    for (dockerfile, cause) in mistakes {
        images.write("Dockerfile", dockerfile)?;
        let log = t.fail_to_build(&["wrong", &images.arg("")]).await?;
        assert!(log.contains(cause) && !log.contains("[1/"), "{log}");
    }

    let both = BuildTemplate::default().image("debian").template("base");
    assert_mentions(
        &assert_refused(api.start_build("wrong", &both).await, Code::InvalidRequest).message,
        "one of",
    );
    api.put_build_file("no-tar", vec![b'x'; 2000]).await?;
    let request = BuildTemplate::default().dockerfile("FROM scratch").context("no-tar");
    let error = api.wait_for_build(&api.start_build("wrong", &request).await?.id).await?.error;
    assert_mentions(&error.context("it did not fail")?.message, "it is not a whole tar");
    Ok(())
}
