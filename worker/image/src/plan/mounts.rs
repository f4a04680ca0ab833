//! Reads the options of `RUN --mount`.

use std::collections::BTreeMap;

use coppice_proto::agent::MOUNT_UPLOAD_DIR;

use super::{Files, Mount, MountKind, Placement, Planner, Secret, stage::State};
use crate::{
    Digest, Result,
    archive::normalize,
    digest::Hasher,
    dockerfile::{Expander, MountFlag, boolean},
    error::invalid,
};

/// What the mounts of one `RUN` add to its step.
#[derive(Default)]
pub(super) struct Mounts {
    pub list: Vec<Mount>,
    pub secret_env: BTreeMap<String, Secret>,
    /// The digests of the files that they take from the context.
    pub content: String,
}

/// A mount's options, with their variables expanded.
#[derive(Default)]
struct Options {
    kind: String,
    source: String,
    target: String,
    id: String,
    env: Option<String>,
    is_read_only: Option<bool>,
    is_required: bool,
    bytes: u64,
    mode: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
}

impl Planner<'_> {
    pub(super) fn mounts(
        &mut self,
        state: &State,
        stage: usize,
        flags: &[MountFlag],
    ) -> Result<Mounts> {
        let mut mounts = Mounts::default();
        for flag in flags {
            let options = Options::read(flag, self.expander(state))?;
            let from = match flag.origin() {
                Some(name) => Some(self.resolve(&self.recipe.copy_source(stage, name)?)?.0),
                None => None,
            };
            self.add_mount(&mut mounts, state, &options, from.as_ref())?;
        }
        mounts.list.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(mounts)
    }

    fn add_mount(
        &self,
        mounts: &mut Mounts,
        state: &State,
        options: &Options,
        from: Option<&Digest>,
    ) -> Result<()> {
        let Options { source, target, .. } = options;
        let mut mount = Mount {
            target: if target.is_empty() { String::new() } else { state.absolute(target) },
            kind: MountKind::Bind,
            is_read_only: options.is_read_only.unwrap_or(false),
            owner: String::new(),
            mode: 0,
            files: None,
        };
        let mut files = from.map(|step| Files::built(step, source));
        match options.kind.as_str() {
            "bind" => {
                mount.is_read_only = options.is_read_only.unwrap_or(true);
                if files.is_none() {
                    let path = normalize(source.as_ref());
                    files = Some(Files::Context(vec![path]));
                }
            }
            "cache" => {
                // Docker gives it to root. The step's user can do all that works there, and more.
                mount.owner = options.owner().unwrap_or_else(|| state.settings.user.clone());
                mount.mode = options.mode.unwrap_or(0o755);
                mount.kind = MountKind::Cache(options.cache_name(&mount.target, from));
            }
            "tmpfs" => mount.kind = MountKind::Tmpfs { bytes: options.bytes },
            "secret" => {
                let secret = options.secret()?;
                if let Some(name) = &options.env {
                    let name = if name.is_empty() { &secret.id } else { name };
                    mounts.secret_env.insert(name.clone(), secret.clone());
                    if target.is_empty() {
                        return self.cost.spend_retained(name.len() + secret.id.len());
                    }
                } else if target.is_empty() {
                    mount.target = format!("/run/secrets/{}", last_part(&secret.id));
                }
                self.cost.spend_retained(secret.id.len())?;
                mount.owner = options.owner().unwrap_or_else(|| "0:0".into());
                (mount.mode, mount.is_read_only) = (options.mode.unwrap_or(0o400), true);
                mount.kind = MountKind::Secret(secret);
            }
            "ssh" if options.is_required => {
                return Err(invalid!("a build has no SSH agent; mount the key as a secret"));
            }
            "ssh" => return Ok(()),
            kind => {
                return Err(invalid!(
                    "a mount's type is bind, cache, tmpfs, secret or ssh, not `{kind:.40}`"
                ));
            }
        }
        if matches!(mount.target.as_str(), "" | "/") {
            return Err(invalid!("a {} mount needs a target other than /", options.kind));
        }
        if let Some(files) = files {
            let to = Placement {
                destination: format!("{MOUNT_UPLOAD_DIR}/{}", mounts.list.len()),
                is_folder: matches!(&files, Files::Context(it) if self.context.is_folder(&it[0])),
                ..Placement::default()
            };
            let content = self.content(&files, &to.filter)?;
            mounts.content.push_str(content.as_ref().map_or("", Digest::as_str));
            mount.files = Some((files, to));
        }
        self.cost.spend_retained(size_of::<Mount>() + mount.target.len() + source.len())?;
        mounts.list.push(mount);
        Ok(())
    }
}

impl Options {
    fn read(flag: &MountFlag, expander: Expander) -> Result<Self> {
        let mut options = Self { kind: "bind".into(), ..Self::default() };
        for (name, value) in &flag.0 {
            let value = value.as_deref().map(|value| expander.word(value)).transpose()?;
            options.set(name, value)?;
        }
        for (name, _) in &flag.0 {
            let kinds: &[&str] = match name.as_str() {
                "from" => &["bind", "cache"],
                "size" => &["tmpfs"],
                "sharing" => &["cache"],
                "required" => &["secret", "ssh"],
                "mode" | "uid" | "gid" => &["cache", "secret", "ssh"],
                _ => continue,
            };
            if !kinds.contains(&options.kind.as_str()) {
                return Err(invalid!("a {:.40} mount has no option `{name}`", options.kind));
            }
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: Option<String>) -> Result<()> {
        let switch = || boolean(name, value.as_deref().unwrap_or_default());
        let text = || value.clone().ok_or_else(|| invalid!("write {name}=VALUE in --mount"));
        let number = |radix: u32| -> Result<u32> {
            u32::from_str_radix(&text()?, radix).map_err(|_| invalid!("`{name}` takes a number"))
        };
        match name {
            "type" => self.kind = text()?.to_ascii_lowercase(),
            "source" | "src" => self.source = text()?,
            "target" | "dst" | "destination" => self.target = text()?,
            "id" => self.id = text()?,
            "env" => self.env = Some(text()?),
            "readonly" | "ro" => self.is_read_only = Some(switch()?),
            "readwrite" | "rw" => self.is_read_only = Some(!switch()?),
            "required" => self.is_required = switch()?,
            "size" => self.bytes = size(&text()?)?,
            "mode" => self.mode = Some(number(8)? & 0o7777),
            "uid" => self.uid = Some(number(10)?),
            "gid" => self.gid = Some(number(10)?),
            // The caller reads `from`. Steps run one at a time, so `sharing` changes nothing.
            "from" | "sharing" => _ = text()?,
            _ => return Err(invalid!("--mount has no option `{name:.80}`")),
        }
        Ok(())
    }

    fn owner(&self) -> Option<String> {
        let owner = format!("{}:{}", self.uid.unwrap_or(0), self.gid.unwrap_or(0));
        self.uid.or(self.gid).map(|_| owner)
    }

    /// As in BuildKit, mounts with one id share a cache only if they would also create it alike.
    fn cache_name(&self, target: &str, from: Option<&Digest>) -> Digest {
        let mut hasher = Hasher::default();
        hasher.field(if self.id.is_empty() { target } else { &self.id });
        hasher.list(from.map(Digest::as_str)).field(&self.source);
        hasher.list(self.owner()).list(self.mode.map(u32::to_le_bytes));
        hasher.finish()
    }

    fn secret(&self) -> Result<Secret> {
        let names = [self.source.as_str(), self.id.as_str(), last_part(&self.target)];
        let id = names.into_iter().find(|name| !name.is_empty());
        let id = id.ok_or_else(|| invalid!("a secret mount needs an id or a target"))?;
        Ok(Secret { id: id.into(), is_required: self.is_required })
    }
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Reads a size such as `64m` or `1GiB`. Every unit is a power of 1,024.
fn size(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let digits = lower.trim_end_matches(|it: char| !it.is_ascii_digit());
    let unit = lower[digits.len()..].trim_end_matches(['i', 'b']);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit);
    let number = digits.parse::<u64>().ok().zip(power);
    let bytes = number.and_then(|(number, power)| number.checked_mul(1 << (10 * power)));
    bytes.ok_or_else(|| {
        invalid!("`size` takes a whole number and a unit such as 64m, not `{text:.40}`")
    })
}
