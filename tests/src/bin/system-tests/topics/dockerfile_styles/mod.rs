//! Dockerfiles in the styles that people use. Each is built by Coppice and by buildah, and the two
//! results must have the same files and configuration.
//!
//! The base is BusyBox, and `tool.sh` stands in for its package managers. Where Debian's buildah
//! lacks BuildKit's syntax or departs from its behaviour, a paragraph spells out BuildKit's meaning
//! in lines that start with `# buildah: `. buildah is given those lines in place of that paragraph.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::api::RunCommand;
use coppice_tests::images::ImageBuilder;
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::test_env::TestEnv;

macro_rules! styles {
    ($($name:ident,)*) => {
        $(async fn $name(t: &TestEnv) -> Result<()> {
            let dockerfile = include_str!(concat!(stringify!($name), ".Dockerfile"));
            compare(t, stringify!($name), dockerfile).await
        })*

        cases! { $($name.qemu_only().full(),)* }
    };
}

styles! {
    apt_with_caches,
    conda_environment,
    dev_container,
    dev_container_feature,
    entrypoint_script,
    go_on_scratch,
    go_with_mounts,
    java_with_maven,
    micromamba_tarball,
    node_application,
    node_from_tarball,
    node_monorepo,
    older_syntax,
    onbuild_base,
    pip_private_index,
    pip_requirements,
    playwright_browsers,
    python_version_argument,
    rust_cached_target,
    rust_chef,
    stage_chosen_by_argument,
    static_site,
    swe_bench_instance,
    terminal_task,
    uv_project,
    uv_two_stages,
}

const BASE: &str = "styles-base";
const FOR_BUILDAH: &str = "# buildah: ";

/// Prints `PATH|FACTS` for every file, and then the digest of each regular file.
const LIST_FILES: &str = r#"cd /
all() { find . \( -path ./proc -o -path ./sys -o -path ./dev -o -path ./run \) -prune -o "$@"; }
all -exec stat -c "%n|%A %u:%g %N" {} +
all -type f -exec md5sum {} + | sed -E "s/^([^ ]+)  (.*)/\2|\1/"
"#;
const IDENTIFY: &str = "echo $(id -u):$(id -g) in $(pwd)";
/// A failure quotes this many of the files that differ.
const SHOWN_FILES: usize = 8;

type Facts = BTreeMap<String, String>;

/// What an image or a template gives a process.
struct Outcome {
    /// Each path's type, mode, owner, link target and digest.
    files: Facts,
    env: Facts,
    /// The user, the group and the working directory.
    identity: String,
}

/// What Coppice adds to every image, such as `/etc/resolv.conf` and its CA's certificate. It is
/// found by comparing the base with itself.
struct Additions {
    files: BTreeSet<String>,
    variables: BTreeSet<String>,
}

async fn compare(t: &TestEnv, name: &str, dockerfile: &str) -> Result<()> {
    static ADDITIONS: OnceCell<Additions> = OnceCell::const_new();
    let images = ImageBuilder::new()?;
    images.write("tool.sh", include_str!("tool.sh"))?;
    images.sh(include_str!("prepare.sh")).await?;
    let additions = ADDITIONS.get_or_try_init(|| build_base(t, &images)).await?;

    images.write("theirs", for_buildah(dockerfile))?;
    images
        .sh("TMPDIR=$PWD buildah bud -q --isolation chroot --format docker --pull-never \
             --build-arg BASE=localhost/base --build-arg VERSION=1.2.3 --secret id=token,src=token \
             -f \"$PWD/theirs\" --tag result context")
        .await?;
    let (expected, start_command) = of_buildah(&images, "result").await?;

    images.write("ours", dockerfile)?;
    let (template, base) = (format!("style-{name}"), format!("BASE=template://{BASE}"));
    let (context, file) = (images.arg("context"), images.arg("ours"));
    let secret = format!("id=token,src={}", images.arg("token"));
    let mut arguments = vec![template.as_str(), &context, "--file", &file, "--secret", &secret];
    arguments.extend(["--build-arg", base.as_str(), "--build-arg", "VERSION=1.2.3"]);
    let built = t.build(&arguments).await?;
    let found = of_coppice(t, &template).await?;

    let files = report(&found.files, &expected.files, &additions.files);
    let variables = report(&found.env, &expected.env, &additions.variables);
    if !files.is_empty() || !variables.is_empty() {
        let paths = differences(&found.files, &expected.files);
        let script = show(paths.difference(&additions.files).take(SHOWN_FILES));
        let command = RunCommand::argv(["/bin/sh", "-c", script.as_str()]).user("root");
        let ours = t.api().run(&t.sandbox_of(&template).await?, &command).await?.stdout;
        let theirs = images.sh(&in_root_of("result", &script)).await?;
        bail!("it differs from buildah's:{files}{variables}\nours:\n{ours}\nits:\n{theirs}");
    }
    assert_eq!(found.identity, expected.identity);
    let started = built.log.lines().find_map(|line| line.strip_prefix("starting "));
    assert_eq!(started.unwrap_or_default(), start_command.join(" "));
    Ok(t.api().delete_template(&template).await?)
}

async fn build_base(t: &TestEnv, images: &ImageBuilder) -> Result<Additions> {
    images.sh("buildah push -q base docker-archive:base.tar").await?;
    t.build(&[BASE, "--archive", &images.arg("base.tar")]).await?;
    let (found, (expected, _)) = (of_coppice(t, BASE).await?, of_buildah(images, "base").await?);
    let files = differences(&found.files, &expected.files);
    let is_the_images = |path: &String| path.starts_with("./bin/") || path.starts_with("./var/log");
    ensure!(!files.iter().any(is_the_images), "the base itself differs: {files:?}");
    let variables = differences(&found.env, &expected.env);
    ensure!(!variables.iter().any(|name| expected.env.contains_key(name)), "{variables:?}");
    Ok(Additions { files, variables })
}

fn for_buildah(dockerfile: &str) -> String {
    let paragraphs = dockerfile.split("\n\n").map(|paragraph| {
        let lines: Vec<_> =
            paragraph.lines().filter_map(|it| it.strip_prefix(FOR_BUILDAH)).collect();
        if lines.is_empty() { paragraph.to_owned() } else { lines.join("\n") }
    });
    Vec::from_iter(paragraphs).join("\n\n")
}

/// A script that prints the start of each of these files that exists, as text.
fn show<'a>(paths: impl Iterator<Item = &'a String>) -> String {
    let paths = Vec::from_iter(paths.map(|path| format!("\"{path}\""))).join(" ");
    let print = r#"echo "== $f"; head -c 4000 "$f" | tr -c "\n -~" "?"; echo"#;
    format!(r#"cd /; for f in {paths}; do if [ -f "$f" ]; then {print}; fi; done"#)
}

/// A command that runs a script, which has no single quote, in one of buildah's containers.
fn in_root_of(container: &str, script: &str) -> String {
    format!(
        "root=$(buildah mount {container}); chroot \"$root\" /bin/env PATH=/bin sh -c '{script}'"
    )
}

/// Also returns the image's start command. It leaves a container with the image's name.
async fn of_buildah(images: &ImageBuilder, image: &str) -> Result<(Outcome, Vec<String>)> {
    images.sh(&format!("buildah from -q --pull-never --name {image} localhost/{image}")).await?;
    let files = parse(&images.sh(&in_root_of(image, LIST_FILES)).await?, '|');
    let identify = format!("buildah run --isolation chroot {image} /bin/sh -c '{IDENTIFY}'");
    let identity = images.sh(&identify).await?;

    let inspected = images.sh(&format!("buildah inspect --type image localhost/{image}")).await?;
    let inspected: Value = serde_json::from_str(&inspected)?;
    let config = inspected.pointer("/Docker/config").context("the image has no config")?;
    let list = |name: &str| -> Vec<String> {
        let items = config[name].as_array().into_iter().flatten();
        items.filter_map(Value::as_str).map(String::from).collect()
    };
    let env = parse(&list("Env").join("\n"), '=');
    Ok((Outcome { files, env, identity }, [list("Entrypoint"), list("Cmd")].concat()))
}

async fn of_coppice(t: &TestEnv, template: &str) -> Result<Outcome> {
    let guest = t.sandbox_of(template).await?;
    let run = async |command: RunCommand| -> Result<String> {
        let result = t.api().run(&guest, &command).await?;
        ensure!(result.exit_code == Some(0), "{result:?}");
        Ok(result.stdout)
    };
    let files = run(RunCommand::argv(["/bin/sh", "-c", LIST_FILES]).user("root")).await?;
    Ok(Outcome {
        files: parse(&files, '|'),
        env: parse(&run(RunCommand::argv(["/bin/env"])).await?, '='),
        identity: run(RunCommand::argv(["/bin/sh", "-c", IDENTIFY])).await?,
    })
}

/// Reads lines of a name, the separator and a value. The values of a repeated name are joined.
fn parse(lines: &str, separator: char) -> Facts {
    let mut values = Facts::new();
    for (name, value) in lines.lines().filter_map(|line| line.split_once(separator)) {
        values.entry(name.to_owned()).or_default().push_str(value);
    }
    values
}

fn differences(one: &Facts, other: &Facts) -> BTreeSet<String> {
    let names = one.keys().chain(other.keys());
    names.filter(|name| one.get(*name) != other.get(*name)).cloned().collect()
}

/// A line for each difference that is not among Coppice's additions.
fn report(found: &Facts, expected: &Facts, added: &BTreeSet<String>) -> String {
    let names = differences(found, expected).into_iter().filter(|name| !added.contains(name));
    let describe =
        |name: String| format!("\n{name}: {:?}, not {:?}", found.get(&name), expected.get(&name));
    Vec::from_iter(names.map(describe)).concat()
}
