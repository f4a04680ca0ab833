//! How `cp` and `file` name what holds their files.
//!
//! A volume is always written `volume/NAME`. A bare name never means one, since a command that was
//! meant for a sandbox that has expired could then change a volume of the same name.

use std::str::FromStr;

use anyhow::{Result, ensure};
use coppice_client::{Client, Source};

use super::reference::Reference;

pub const VOLUME_PREFIX: &str = "volume/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// A sandbox, a snapshot or a step.
    Disk(Reference),
    /// `VOLUME` or `VOLUME@VERSION`.
    Volume(String),
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix(VOLUME_PREFIX) {
            Some("") => Err(format!("expected a volume's name, as in {VOLUME_PREFIX}data")),
            Some(volume) => Ok(Self::Volume(volume.into())),
            None => text.parse().map(Self::Disk),
        }
    }
}

impl Location {
    /// For a command that changes files.
    pub fn writable(&self) -> Result<Source> {
        match self {
            Self::Disk(reference) => reference.sandbox().map(Source::sandbox),
            Self::Volume(volume) => {
                ensure!(!volume.contains('@'), "{volume} is a version, which never changes");
                Ok(Source::volume(volume))
            }
        }
    }

    /// Calls `read` with what this means.
    pub async fn read<T>(
        &self,
        client: &Client,
        read: impl AsyncFn(&Source) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Disk(reference) => reference.read(client, read).await,
            Self::Volume(volume) => read(&Source::volume(volume)).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_and_a_volume_can_be_changed_but_no_step_or_version() {
        let writable = |text: &str| text.parse::<Location>().ok()?.writable().ok();
        assert_eq!(writable("volume"), Some(Source::sandbox("volume")));
        assert_eq!(writable("volume/data"), Some(Source::volume("data")));
        assert_eq!(["box@7", "volume/data@7", "volume/"].map(writable), [None, None, None]);
    }
}
