//! `template build`: uploads what a build reads, starts it, and shows its log.

mod secret;

use std::{
    fs::{self, File},
    io::{self, BufWriter, IsTerminal, Seek, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use coppice_client::{
    BuildEvent, Client, Code,
    api::{BuildLineKind, BuildTemplate, Program, Readiness},
};
use coppice_image::{Budget, Ignore, ONBUILD_NEEDS_CONTEXT, Recipe, pack};
use futures::TryStreamExt;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use self::secret::Secret;
use super::{
    attach::signaled,
    copy::{CHUNK_BYTES, with_progress},
    network::Policy,
    options::Size,
    terminal::Interrupts,
};
use crate::{output, progress, units};

#[derive(Args)]
pub struct Build {
    #[arg(value_name = "NAME[:TAG]")]
    name: String,
    /// The directory with the Dockerfile, and the files that it copies [default: .]
    #[arg(conflicts_with = "other")]
    dir: Option<PathBuf>,
    /// The Dockerfile [default: DIR/Dockerfile, or DIR/Containerfile]
    #[arg(short, long, conflicts_with = "other")]
    file: Option<PathBuf>,
    /// The value of an ARG; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = units::pair, conflicts_with = "other")]
    build_arg: Vec<(String, String)>,
    /// The Dockerfile stage to build, instead of the last one
    #[arg(long, value_name = "STAGE", conflicts_with = "other")]
    target: Option<String>,
    /// A secret for `RUN --mount=type=secret`, from a file or with env=VARIABLE; may be repeated
    #[arg(long, value_name = "id=ID,src=FILE", value_parser = Secret::parse, conflicts_with = "other")]
    secret: Vec<Secret>,
    #[command(flatten)]
    other: OtherSource,
    /// Another tag for the new version; may be repeated
    #[arg(short, long)]
    tag: Vec<String>,
    /// Log in to a registry, reading the password from the next line of stdin; may be repeated
    #[arg(long, value_name = "HOST=USER", value_parser = units::pair)]
    login: Vec<(String, String)>,
    /// Send the server no login from Docker's config.json or its credential helpers
    #[arg(long)]
    no_docker_config: bool,
    /// A registry that has no TLS; may be repeated
    #[arg(long, value_name = "HOST")]
    plain_http: Vec<String>,
    /// Run every step again, ignoring the build cache
    #[arg(long)]
    no_cache: bool,
    /// Fail the build after this long [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    timeout: Option<u32>,
    /// Return as soon as the build has begun
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    startup: Startup,
    #[command(flatten, next_help_heading = "What the steps may reach [default: --allow public]")]
    policy: Policy,
}

#[derive(Args)]
#[group(id = "other")]
struct OtherSource {
    /// Build from an image in a registry, with no Dockerfile. With --archive, this selects one of
    /// the archive's images
    #[arg(long)]
    image: Option<String>,
    /// Build from a `docker save` archive, or from an OCI layout as a directory or a tar
    #[arg(long, value_name = "PATH")]
    archive: Option<PathBuf>,
    /// Build from another template
    #[arg(long, value_name = "TEMPLATE", conflicts_with_all = ["image", "archive"])]
    from: Option<String>,
}

#[derive(Args)]
struct Startup {
    /// The start command: a script that is running in every new sandbox
    /// [default: ENTRYPOINT and CMD]
    #[arg(long, value_name = "SCRIPT")]
    start: Option<String>,
    /// Run no start command
    #[arg(long, conflicts_with = "start")]
    no_start: bool,
    /// Snapshot the template only once this script succeeds
    #[arg(long, value_name = "SCRIPT")]
    ready: Option<String>,
    /// Snapshot the template only once this port accepts connections
    #[arg(long, value_name = "PORT")]
    ready_port: Option<u16>,
    /// The timeout for those readiness checks [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    ready_timeout: Option<u32>,
}

impl Build {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let (template, detach) = (self.template().to_owned(), self.detach);
        let uses_docker_config = !self.no_docker_config;
        let (mut request, mut unsent) = self.into_request(client).await?;
        if uses_docker_config {
            super::docker_logins::add_to(&mut request).await;
        }
        let mut interrupts = Interrupts::catch()?;
        let id = loop {
            let id = client.start_build(&template, &request).await?.id;
            if detach {
                break id;
            }
            let failure = match interrupts.race(follow(client, &id, &mut io::stderr())).await {
                Ok(Ok(())) => break id,
                Ok(Err(failure)) => failure,
                Err(signal) => {
                    output::note("cancelling the build; the steps that it finished are kept");
                    interrupts.race(client.cancel_build(&id)).await.ok().transpose()?;
                    return Ok(signaled(signal).into());
                }
            };
            let is_wanted = failure.to_string().contains(ONBUILD_NEEDS_CONTEXT);
            let context = unsent.take().filter(|_| is_wanted).ok_or(failure)?;
            output::note("the base's ONBUILD instructions read the directory, so it is sent now");
            match interrupts.race(context.upload(client)).await {
                Ok(name) => request.context.push(name?),
                Err(signal) => return Ok(signaled(signal).into()),
            }
        };
        output::line(format_args!("{template}@{id}")).map(|()| ExitCode::SUCCESS)
    }

    fn template(&self) -> &str {
        self.name.split_once(':').map_or(&self.name, |(name, _)| name)
    }

    /// Also returns the context, if the Dockerfile itself does not read it.
    async fn into_request(self, client: &Client) -> Result<(BuildTemplate, Option<ContextDir>)> {
        let mut request = BuildTemplate::default();
        request.tags = self.tag;
        request.tags.extend(self.name.split_once(':').map(|(_, tag)| tag.to_owned()));
        (request.vcpus, request.memory_mib) = (self.size.vcpus, self.size.memory);
        (request.disk_mib, request.timeout_s) = (self.size.disk, self.timeout);
        (request.no_cache, request.network) = (self.no_cache, self.policy.into_network()?);
        (request.start, request.ready) = self.startup.into_parts();
        for (host, username) in self.login {
            let registry = request.registries.entry(host).or_default();
            (registry.username, registry.password) = (Some(username), Some(password()?));
        }
        for secret in &self.secret {
            request = request.secret(&secret.id, secret.read()?);
        }
        for host in self.plain_http {
            request.registries.entry(host).or_default().plain_http = true;
        }

        let (OtherSource { image, archive, from }, mut unsent) = (self.other, None);
        if let Some(path) = archive {
            request.archive = Some(upload(client, path, Ignore::default()).await?);
        } else if image.is_none() && from.is_none() {
            let dir = self.dir.unwrap_or_else(|| ".".into());
            let path = self.file.map_or_else(|| dockerfile_in(&dir), Ok)?;
            let text =
                fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            (request.args, request.target) = (self.build_arg.into_iter().collect(), self.target);
            // The Dockerfile is parsed here so that a mistake is found before a large directory is
            // sent.
            let recipe =
                Recipe::dockerfile(&text, request.args.clone(), request.target.as_deref())?;
            let context = ContextDir { dir, dockerfile: path };
            if recipe.reads_the_context() {
                request.context.push(context.upload(client).await?);
            } else {
                unsent = Some(context);
            }
            request.dockerfile = Some(String::from_utf8_lossy(&text).into());
        }
        (request.image, request.template) = (image, from);
        Ok((request, unsent))
    }
}

struct ContextDir {
    dir: PathBuf,
    dockerfile: PathBuf,
}

impl ContextDir {
    async fn upload(self, client: &Client) -> Result<String> {
        let ignore = Ignore::find(&self.dir, &self.dockerfile)?;
        upload(client, self.dir, ignore).await
    }
}

impl Startup {
    fn into_parts(self) -> (Option<Program>, Option<Readiness>) {
        let nothing = self.no_start.then(|| Program::Argv(Vec::new()));
        let mut ready = Readiness::default();
        ready.command = self.ready.map(Program::Shell);
        (ready.port, ready.timeout_s) = (self.ready_port, self.ready_timeout);
        let ready = Some(ready).filter(|ready| *ready != Readiness::default());
        (self.start.map(Program::Shell).or(nothing), ready)
    }
}

/// Prints a build's log to its end, and fails if the build does.
pub async fn follow(client: &Client, id: &str, out: &mut impl Write) -> Result<()> {
    let mut events = client.follow_build(id).await?;
    while let Some(event) = events.try_next().await? {
        match event {
            BuildEvent::Line(line) => {
                let indent = if line.kind == BuildLineKind::Step { "" } else { "  " };
                let text = output::escape(&line.text.replace('\t', "    "));
                writeln!(out, "{indent}{text}").map_err(output::write_failed)?;
            }
            BuildEvent::End(build) => {
                if let Some(error) = build.error {
                    bail!("{}", error.message);
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn dockerfile_in(dir: &Path) -> Result<PathBuf> {
    let mut paths =
        ["Dockerfile", "Containerfile", "dockerfile"].map(|it| dir.join(it)).into_iter();
    paths.find(|path| path.exists()).with_context(|| {
        format!("{} has no Dockerfile; give --file, --image, --archive or --from", dir.display())
    })
}

fn password() -> Result<String> {
    ensure!(!io::stdin().is_terminal(), "a terminal would show the password; pipe it in");
    let line = io::stdin().lines().next().context("standard input has no line for a --login")??;
    Ok(coppice_proto::text::strip_bom(&line).into())
}

/// Uploads a tar or a directory as a build file, unless the server already has it, and returns its
/// name.
async fn upload(client: &Client, path: PathBuf, ignore: Ignore) -> Result<String> {
    let reading = format!("reading {}", path.display());
    let read = spawn_blocking(move || {
        let mut tar = if path.is_dir() {
            let tar = tempfile::tempfile()?;
            pack(&path, &ignore, &Budget::default(), BufWriter::new(&tar))?;
            tar
        } else {
            File::open(&path)?
        };
        tar.rewind()?;
        let name = format!("blake3:{}", blake3::Hasher::new().update_reader(&tar)?.finalize());
        tar.rewind()?;
        anyhow::Ok((name, tar.metadata()?.len(), tar))
    });
    let (name, size, tar) = progress::during(&reading, read).await?.context(reading)?;
    match client.build_file(&name).await {
        Ok(file) if file.will_last() => {}
        Err(error) if error.code() != Some(Code::NotFound) => return Err(error.into()),
        _ => {
            let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(tar), CHUNK_BYTES);
            client.put_build_file(&name, with_progress(chunks, Some(size))).await?;
        }
    }
    Ok(name)
}
