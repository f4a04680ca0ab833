//! Templates, and the builds that make their versions.

use std::time::{Duration, SystemTime};

use std::{collections::BTreeMap, fmt};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Map, Network, Reason, Timestamp};
use crate::{
    Code, Error,
    cluster::{self, Argv, build, build_line, disk_spec},
    limits,
};

/// What sandboxes start from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Template {
    pub name: String,
    /// Whether a version of it is in the store. A built-in one is built by its first create.
    pub built: bool,
    /// What a build or a first boot is doing now.
    pub progress: Option<String>,
    /// This and the other two sizes are those of a sandbox that asks for none.
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// Every tenant has it, and none can change it.
    #[serde(default)]
    pub built_in: bool,
    /// The build that each of its tags leads to.
    #[serde(default)]
    pub tags: Map,
}

/// Builds a version of a template, from one of `image`, `archive`, `dockerfile` and `template`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct BuildTemplate {
    /// An image in a registry. With `archive`, one of the images in that.
    pub image: Option<String>,
    /// A build file that holds an OCI layout, or what `docker save` wrote.
    pub archive: Option<String>,
    /// A Dockerfile's text.
    pub dockerfile: Option<String>,
    /// Another template, as `NAME`, `NAME:TAG` or `NAME@BUILD`.
    pub template: Option<String>,
    /// The build files that `COPY` reads. Each is a tar, laid over those before it. One that is
    /// given as `NAME/` is unpacked in a folder of that name.
    pub context: Vec<String>,
    /// The values of `ARG`s.
    pub args: Map,
    /// The stage to build, in place of the last.
    pub target: Option<String>,
    /// The secrets of `RUN --mount=type=secret`, by id. None of them is stored.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, BuildSecret>,
    /// How to reach each registry, by its name in an image's. None of it is stored.
    pub registries: BTreeMap<String, Registry>,
    /// Repeat every step, even those whose results are kept.
    pub no_cache: bool,
    /// The tags that lead to the new version once it is ready. With none, `latest` does.
    pub tags: Vec<String>,
    /// This and the other two sizes are the build's, and those of a sandbox that asks for none.
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// What the steps and the start command may reach. Left out, that is `public`.
    pub network: Option<Network>,
    /// In place of `ENTRYPOINT` and `CMD`. An empty list starts nothing.
    pub start: Option<Program>,
    pub ready: Option<Readiness>,
    /// For the whole build. Left out, an hour.
    pub timeout_s: Option<u32>,
}

/// A script for `/bin/sh`, or a program and its arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
pub enum Program {
    Shell(String),
    Argv(Vec<String>),
}

/// The value of a build secret: text, or any bytes in base64.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or an object with a string `base64`")]
pub enum BuildSecret {
    Text(String),
    Binary { base64: String },
}

/// When a template's start command counts as warm. All that is given must hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Readiness {
    /// It is run until it succeeds.
    pub command: Option<Program>,
    /// It must take a TCP connection.
    pub port: Option<u16>,
    /// Left out, 120.
    pub timeout_s: Option<u32>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Registry {
    pub username: Option<String>,
    #[serde(deserialize_with = "super::secret::unquoted_if_any")]
    pub password: Option<String>,
    /// Speak to it without TLS.
    pub plain_http: bool,
}

open_enum! {
    /// Where a build stands.
    BuildState {
        Building = "building",
        Ready = "ready",
        Failed = "failed",
    }
}

/// One attempt at a template. Once it is ready, it is a version of that template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Build {
    pub id: String,
    pub template: String,
    pub state: BuildState,
    /// Why it failed.
    pub error: Option<Reason>,
    /// The tags that lead to it now.
    pub tags: Vec<String>,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub created_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

open_enum! {
    /// Who wrote a line of a build's log.
    BuildLineKind {
        /// A step begins.
        Step = "step",
        Note = "note",
        Stdout = "stdout",
        Stderr = "stderr",
    }
}

/// A line of a build's log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct BuildLine {
    pub at: Timestamp,
    pub kind: BuildLineKind,
    pub text: String,
    /// Of a step, its line in the Dockerfile.
    pub line: Option<u32>,
    /// Of a step, its number in a build through E2B's API. Only that API shows it.
    #[serde(skip)]
    pub step: Option<u32>,
}

/// A tar that was uploaded for builds to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct BuildFile {
    pub name: String,
    pub bytes: u64,
    /// Each build that reads it puts this off.
    pub expires_at: Timestamp,
}

/// Makes a tag, or moves it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SetTag {
    /// The id of one of the template's ready builds, or another of its tags.
    pub target: String,
}

impl BuildTemplate {
    setters! {
        into image: String;
        into archive: String;
        into dockerfile: String;
        into template: String;
        entry arg in args;
        into target: String;
        vcpus: u32;
        memory_mib: u32;
        disk_mib: u32;
        network: Network;
        into start: Program;
        ready: Readiness;
        timeout_s: u32;
    }

    #[must_use]
    pub fn context(mut self, file: impl Into<String>) -> Self {
        self.context.push(file.into());
        self
    }

    #[must_use]
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.tags.push(tag.into());
        self
    }

    #[must_use]
    pub fn registry(mut self, host: impl Into<String>, registry: Registry) -> Self {
        self.registries.insert(host.into(), registry);
        self
    }

    #[must_use]
    pub fn secret(mut self, id: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        self.secrets.insert(id.into(), BuildSecret::new(value));
        self
    }

    fn take_source(&mut self) -> Result<disk_spec::Source, Error> {
        use disk_spec::{Archive, Dockerfile, Source};
        let invalid = |why| Err(Code::InvalidRequest.because(why));
        let has_options =
            !self.context.is_empty() || !self.args.is_empty() || self.target.is_some();
        let (image, archive) = (self.image.take(), self.archive.take());
        Ok(match (self.dockerfile.take(), self.template.take(), image, archive) {
            (Some(text), None, None, None) => Source::Dockerfile(Dockerfile {
                text,
                args: std::mem::take(&mut self.args),
                target: self.target.take(),
                context: std::mem::take(&mut self.context),
            }),
            (None, ..) if has_options => {
                return invalid("`context`, `args` and `target` need a `dockerfile`");
            }
            (None, ..) if !self.secrets.is_empty() => {
                return invalid("`secrets` need a `dockerfile`");
            }
            (None, Some(template), None, None) => Source::Template(template),
            (None, None, image, Some(file)) => Source::Archive(Archive { file, image }),
            (None, None, Some(image), None) => Source::Image(image),
            _ => return invalid("give one of `image`, `archive`, `dockerfile` and `template`"),
        })
    }
}

impl Readiness {
    setters! {
        into command: Program;
        port: u16;
        timeout_s: u32;
    }
}

impl Registry {
    setters! {
        into username: String;
        into password: String;
    }
}

impl BuildSecret {
    pub fn new(value: impl AsRef<[u8]>) -> Self {
        Self::Binary { base64: STANDARD.encode(value) }
    }

    fn decode(self, id: &str) -> Result<cluster::BuildSecret, Error> {
        let value = match self {
            Self::Text(text) => text.into_bytes(),
            // The decoder's own error would quote a part of the value.
            Self::Binary { base64 } => STANDARD.decode(base64).map_err(|_| {
                Code::InvalidRequest.because(format!("the secret {id:.80?} is not valid base64"))
            })?,
        };
        Ok(cluster::BuildSecret { value: value.into() })
    }
}

impl fmt::Debug for BuildSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BuildSecret").finish_non_exhaustive()
    }
}

impl SetTag {
    pub fn new(target: impl Into<String>) -> Self {
        Self { target: target.into() }
    }
}

impl Program {
    fn into_argv(self) -> Vec<String> {
        match self {
            Self::Shell(script) => vec!["/bin/sh".into(), "-c".into(), script],
            Self::Argv(argv) => argv,
        }
    }
}

impl From<&str> for Program {
    fn from(script: &str) -> Self {
        Self::Shell(script.into())
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("username", &self.username).finish_non_exhaustive()
    }
}

/// All but the template's name and the build's id.
impl TryFrom<BuildTemplate> for cluster::StartBuildRequest {
    type Error = Error;

    fn try_from(mut asked: BuildTemplate) -> Result<Self, Error> {
        let source = Some(asked.take_source()?);
        let registries = asked.registries.into_iter().map(|(host, registry)| {
            let Registry { username, password, plain_http } = registry;
            (host, cluster::Registry { username, password, plain_http })
        });
        let mut secrets = BTreeMap::new();
        for (id, secret) in asked.secrets {
            let secret = secret.decode(&id)?;
            secrets.insert(id, secret);
        }
        let BuildTemplate { no_cache, vcpus, memory_mib, disk_mib, .. } = asked;
        let network = asked.network.unwrap_or_else(|| Network::default().allow("public"));
        Ok(Self {
            tags: asked.tags,
            disk_spec: Some(cluster::DiskSpec {
                source,
                registries: registries.collect(),
                no_cache,
                secrets,
            }),
            size: Some(cluster::SizeChoice { vcpus, memory_mib, disk_mib }),
            network: Some(network.try_into()?),
            start: asked.start.map(|start| Argv { items: start.into_argv() }),
            ready: asked.ready.map(|ready| cluster::Readiness {
                command: ready.command.map(Program::into_argv).unwrap_or_default(),
                port: ready.port.map(u32::from),
                timeout_s: ready.timeout_s.unwrap_or(limits::DEFAULT_READY_S),
            }),
            timeout_s: asked.timeout_s.unwrap_or(limits::DEFAULT_BUILD_S),
            ..Self::default()
        })
    }
}

impl From<cluster::Template> for Template {
    fn from(record: cluster::Template) -> Self {
        let cluster::Size { vcpus, memory_mib, disk_mib } = record.default_size.unwrap_or_default();
        let cluster::Template { name, built, progress, built_in, tags, .. } = record;
        Self { name, built, progress, vcpus, memory_mib, disk_mib, built_in, tags }
    }
}

impl From<cluster::Build> for Build {
    fn from(record: cluster::Build) -> Self {
        let cluster::Size { vcpus, memory_mib, disk_mib } = record.size.unwrap_or_default();
        Self {
            state: match record.state() {
                build::State::Building => BuildState::Building,
                build::State::Ready => BuildState::Ready,
                build::State::Failed => BuildState::Failed,
            },
            id: record.id,
            template: record.template,
            error: record.error.map(Into::into),
            tags: record.tags,
            vcpus,
            memory_mib,
            disk_mib,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
            ended_at: record.ended_unix_ms.map(Timestamp::from_unix_ms),
        }
    }
}

impl From<cluster::BuildLine> for BuildLine {
    fn from(record: cluster::BuildLine) -> Self {
        let kind = match record.kind() {
            build_line::Kind::Step => BuildLineKind::Step,
            build_line::Kind::Note => BuildLineKind::Note,
            build_line::Kind::Stdout => BuildLineKind::Stdout,
            build_line::Kind::Stderr => BuildLineKind::Stderr,
        };
        let at = Timestamp::from_unix_ms(record.at_unix_ms);
        Self { at, kind, text: record.text, line: record.line, step: record.step }
    }
}

impl From<cluster::BuildFile> for BuildFile {
    fn from(cluster::BuildFile { name, bytes, expires_unix_ms }: cluster::BuildFile) -> Self {
        Self { name, bytes, expires_at: Timestamp::from_unix_ms(expires_unix_ms) }
    }
}

impl BuildFile {
    /// Whether it is sure to be there still when a build's other files have been sent.
    pub fn will_last(&self) -> bool {
        SystemTime::from(self.expires_at) > SystemTime::now() + Duration::from_secs(3600)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_secret_arrives_whole_and_is_never_shown() {
        let mut asked = BuildTemplate::default().dockerfile("FROM a").secret("key", b"\xff\0");
        asked.secrets.insert("word".into(), BuildSecret::Text("sesame".into()));
        let request = cluster::StartBuildRequest::try_from(asked.clone()).unwrap();
        assert!(!format!("{asked:?} {request:?}").contains("sesame"));
        let secrets = request.disk_spec.unwrap().secrets;
        assert_eq!(secrets["key"].value, b"\xff\0"[..]);
        assert_eq!(secrets["word"].value, "sesame");

        asked.secrets.insert("bad".into(), BuildSecret::Binary { base64: "sesame!".into() });
        let error = cluster::StartBuildRequest::try_from(asked).unwrap_err();
        assert_eq!(error.message, r#"the secret "bad" is not valid base64"#);
    }
}
