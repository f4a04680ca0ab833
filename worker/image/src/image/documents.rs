//! The JSON that describes an image, in the fields that OCI's and Docker's formats share. Writers
//! put `null` for what is empty, so nearly everything is optional.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use serde::{Deserialize, de::DeserializeOwned};

use crate::{Digest, Error, Result, error::invalid, limits::SETTINGS_BYTES};

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| invalid!("its {what} is malformed: {:.200}", error.to_string()))
}

/// An image's manifest, or an index of them.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    schema_version: u32,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
    pub manifests: Option<Vec<Descriptor>>,
}

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }

    fn name(&self) -> String {
        format!("{:.20}/{:.20}", self.os, self.architecture)
    }
}

impl Manifest {
    pub fn for_this_platform(&self) -> Result<&Descriptor> {
        if self.schema_version != 2 {
            let version = self.schema_version;
            return Err(invalid!("its manifest is of schema {version}; push it with a newer tool"));
        }
        let entries = self.manifests.iter().flatten();
        let usable =
            entries.clone().filter(|it| it.platform.as_ref().is_none_or(Platform::is_ours));
        // The lowest variant runs on every worker.
        let lowest_variant = usable.min_by_key(|it| match &it.platform {
            Some(platform) => (false, platform.variant.as_deref()),
            None => (true, None),
        });
        lowest_variant.ok_or_else(|| {
            let others = entries.filter_map(|it| it.platform.as_ref().map(Platform::name));
            let others = others.take(16).collect::<Vec<_>>().join(", ");
            Error::NotFound(format!("it has no image for linux/amd64, only for [{others}]"))
        })
    }
}

impl Descriptor {
    /// Drops the fields that may be large.
    pub fn bare(self) -> Self {
        Self { platform: None, annotations: None, ..self }
    }

    pub fn verify(&self, mut content: impl Read) -> Result<()> {
        let mut hasher = self.digest.hasher();
        self.verify_size(io::copy(&mut content, &mut hasher)?)?;
        self.digest.verify(hasher)
    }

    pub fn verify_size(&self, size: u64) -> Result<()> {
        if size == self.size {
            return Ok(());
        }
        Err(invalid!("{} is not of the {} bytes that its manifest says", self.digest, self.size))
    }
}

/// How an image's commands are to be run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub env: BTreeMap<String, String>,
    /// Empty means root.
    pub user: String,
    /// Empty means that the image sets none.
    pub workdir: String,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Empty means `/bin/sh -c`.
    pub shell: Vec<String>,
    /// The `ONBUILD` instructions, for a Dockerfile that builds on this image.
    pub on_build: Vec<String>,
}

impl Settings {
    /// What a container of the image would run. It may be nothing.
    pub fn start_command(&self) -> Vec<String> {
        [&self.entrypoint[..], &self.cmd].concat()
    }

    /// The size in memory, where even an empty string takes room.
    fn bytes(&self) -> usize {
        let lists =
            [&self.entrypoint, &self.cmd, &self.shell, &self.on_build].into_iter().flatten();
        let variables = self.env.keys().chain(self.env.values());
        let texts = lists.chain(variables).chain([&self.user, &self.workdir]);
        texts.map(|text| size_of::<String>() + text.len()).sum()
    }
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Execution>,
    rootfs: Option<RootFs>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

impl Config {
    /// The settings, and the digest of each layer's plain tar.
    pub fn check(self) -> Result<(Settings, Vec<Digest>)> {
        let rootfs = self.rootfs.ok_or_else(|| invalid!("it is not a container image"))?;
        if !self.platform.is_ours() {
            return Err(invalid!("it is for {}, not linux/amd64", self.platform.name()));
        }
        let given = self.config.unwrap_or_default();
        let pairs = given.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let settings = Settings {
            env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            user: given.user.unwrap_or_default(),
            workdir: given.working_dir.unwrap_or_default(),
            entrypoint: given.entrypoint.unwrap_or_default(),
            cmd: given.cmd.unwrap_or_default(),
            shell: given.shell.unwrap_or_default(),
            on_build: given.on_build.unwrap_or_default(),
        };
        if settings.bytes() > SETTINGS_BYTES {
            let limit = SETTINGS_BYTES >> 10;
            return Err(Error::TooLarge(format!("its variables and commands exceed {limit} KiB")));
        }
        Ok((settings, rootfs.diff_ids.unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_command_of_many_empty_words_is_too_large() {
        let check = |words| {
            let config = json!({"Cmd": vec![""; words]});
            let all =
                json!({"os": "linux", "architecture": "amd64", "rootfs": {}, "config": config});
            parse::<Config>(all.to_string().as_bytes(), "config")?.check()
        };
        assert!(check(1000).is_ok() && matches!(check(30_000), Err(Error::TooLarge(_))));
    }
}
