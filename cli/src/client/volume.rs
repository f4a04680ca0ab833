//! `volume` and its subcommands, and the value of `--volume`.

use anyhow::Result;
use clap::{Args, Subcommand};
use coppice_client::{
    Client,
    api::{CreateVolume, OnBranch, Volume, VolumeBucket, VolumeMount},
};

use super::sandbox::delete_each;
use crate::{
    output::{self, Format, or_dash},
    units,
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a volume and print its id
    Create(Create),
    /// List volumes
    Ls(Format),
    /// Show a volume, and the sandboxes that mount it
    Get {
        volume: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete volumes, with their versions. One that a sandbox mounts is refused
    Rm {
        #[arg(required = true)]
        volumes: Vec<String>,
    },
    /// Name a volume's present content, or work with its versions
    #[command(subcommand)]
    Version(VersionCommand),
    /// Put a volume back to one of its versions, for every sandbox that mounts it
    Rollback { volume: String, version: String },
}

#[derive(Subcommand)]
pub enum VersionCommand {
    /// Name the volume's present content, which VOLUME@NAME then refers to
    Create { volume: String, name: String },
    /// List a volume's versions
    Ls {
        volume: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete versions
    Rm {
        volume: String,
        #[arg(required = true)]
        names: Vec<String>,
    },
}

#[derive(Args)]
pub struct Create {
    name: String,
    /// Start as a copy of this volume or version. That takes the same time at any size
    #[arg(long, value_name = "VOLUME[@VERSION]", conflicts_with = "bucket")]
    from: Option<String>,
    /// Keep the files as objects in a bucket of your own
    #[arg(long, value_name = "s3://BUCKET[/PREFIX]")]
    bucket: Option<String>,
    /// The secret that holds the bucket's ACCESS_KEY_ID:SECRET_ACCESS_KEY, unless it is public
    #[arg(long, value_name = "NAME", requires = "bucket")]
    secret: Option<String>,
    /// The bucket's server [default: AWS]
    #[arg(long, value_name = "URL", requires = "bucket")]
    endpoint: Option<String>,
    /// The bucket's region
    #[arg(long, requires = "bucket")]
    region: Option<String>,
    /// Put the bucket's name in front of the endpoint's host, and not in its path
    #[arg(long, requires = "endpoint")]
    virtual_hosted: bool,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create(create) => output::line(client.create_volume(&create.into()).await?.id),
            Self::Ls(format) => {
                let header = ["ID", "NAME", "SIZE", "ENTRIES", "AGE", "CHANGED", "SOURCE"];
                format.table(&client.volumes().await?, header, row)
            }
            Self::Get { volume, format } => format.record(&client.volume(&volume).await?),
            Self::Rm { volumes } => delete_each(&volumes, |it| client.delete_volume(it)).await,
            Self::Version(command) => command.run(client).await,
            Self::Rollback { volume, version } => {
                client.rollback_volume(&volume, &version).await?;
                Ok(())
            }
        }
    }
}

impl VersionCommand {
    async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { volume, name } => {
                let version = client.create_volume_version(&volume, &name).await?;
                output::line(format_args!("{volume}@{}", version.name))
            }
            Self::Ls { volume, format } => {
                let versions = client.volume_versions(&volume).await?;
                format.table(&versions, ["NAME", "SIZE", "ENTRIES", "AGE"], |it| {
                    let (size, age) =
                        (units::show_bytes(it.size_bytes), units::show_age(it.created_at));
                    [it.name.clone(), size, it.entries.to_string(), age]
                })
            }
            Self::Rm { volume, names } => {
                delete_each(&names, |name| client.delete_volume_version(&volume, name)).await
            }
        }
    }
}

impl From<Create> for CreateVolume {
    fn from(flags: Create) -> Self {
        let mut request = Self::new(flags.name);
        request.from = flags.from;
        request.bucket = flags.bucket.map(|url| {
            let mut bucket = VolumeBucket::new(url).virtual_hosted(flags.virtual_hosted);
            (bucket.endpoint, bucket.region) = (flags.endpoint, flags.region);
            bucket.secret = flags.secret;
            bucket
        });
        request
    }
}

/// Coppice does not measure a bucket that is not its own.
fn row(volume: &Volume) -> [String; 7] {
    let is_measured = volume.bucket.is_none();
    let branch = volume.made_for.as_ref().map(|sandbox| format!("branch {sandbox}"));
    let copy = volume.copied_from.as_ref().map(|source| format!("copy of {source}"));
    [
        volume.id.clone(),
        or_dash(volume.name.as_ref()),
        or_dash(is_measured.then(|| units::show_bytes(volume.size_bytes))),
        or_dash(is_measured.then_some(volume.entries)),
        units::show_age(volume.created_at),
        or_dash(is_measured.then(|| units::show_age(volume.modified_at))),
        or_dash(volume.bucket.as_ref().map(|it| it.url.clone()).or(branch).or(copy)),
    ]
}

/// Parses the value of `--volume`.
pub fn mount(text: &str) -> Result<VolumeMount, String> {
    let mut parts = text.split(':');
    let mut mount = match (parts.next(), parts.next()) {
        (Some(volume), Some(path)) if !volume.is_empty() && path.starts_with('/') => {
            if volume.contains('/') {
                return Err("a volume is no local directory; fill one with `coppice cp`".into());
            }
            VolumeMount::new(volume, path)
        }
        _ => return Err("expected a volume and an absolute path, as in data:/mnt/data".into()),
    };
    for option in parts.flat_map(|options| options.split(',')) {
        mount = match option {
            "ro" | "rw" => mount.read_only(option == "ro"),
            "copy" => mount.on_branch(OnBranch::Copy),
            "share" => mount.on_branch(OnBranch::Share),
            _ => return Err(format!("{option:?} is none of ro, rw, copy and share")),
        };
    }
    Ok(mount)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_a_volume_a_path_and_options() {
        assert_eq!(mount("data@v1:/mnt/a"), Ok(VolumeMount::new("data@v1", "/mnt/a")));
        let both = VolumeMount::new("data", "/a").read_only(true).on_branch(OnBranch::Copy);
        for text in ["data:/a:ro:copy", "data:/a:copy,ro"] {
            assert_eq!(mount(text).as_ref(), Ok(&both));
        }
        for bad in ["data", "data:a", ":/a", "./data:/a", "data:/a:readonly", "data:/a:"] {
            assert!(mount(bad).is_err(), "{bad}");
        }
    }
}
