//! Runs `workload.py`, which makes a guest touch a known amount of data.

use anyhow::{Result, bail};
use coppice_client::{
    EventKind, Events,
    api::{CreateSandbox, RunCommand},
};
use coppice_tests::{Guest, within};
use futures::TryStreamExt;

use crate::{groups::first_command::plain_sandbox, sampling::scaled};

/// What [`Workload::File`] writes.
pub const FILE: &str = "/root/data";
pub const SMALLEST_MIB: u32 = 4;

/// 192 MiB is 201 MB.
pub fn size_mib() -> u32 {
    scaled(192, 8)
}

/// It has no checkpoints, since one would upload part of the data before it is measured.
pub fn sandbox() -> CreateSandbox {
    plain_sandbox().checkpoint_s(None)
}

#[derive(Clone, Copy)]
pub enum Workload {
    Memory,
    File,
    Template,
}

/// A workload that is done, but whose process still holds its memory.
pub struct Holding<'a> {
    guest: &'a Guest,
    events: Events,
}

impl Workload {
    pub async fn run(self, guest: &Guest, mib: u32) -> Result<()> {
        self.hold(guest, mib).await?.exit().await
    }

    pub async fn hold(self, guest: &Guest, mib: u32) -> Result<Holding<'_>> {
        let kind = match self {
            Self::Memory => "memory",
            Self::File => "file",
            Self::Template => "template",
        };
        let (script, mib) = (include_str!("workload.py"), mib.to_string());
        let request = RunCommand::argv(["python3", "-ISc", script, kind, &mib]).stdin_open(true);
        let mut events = guest.api().stream(guest, &request).await?;
        match within(300, "the workload", events.try_next()).await??.map(|event| event.kind) {
            Some(EventKind::Stdout(_)) => Ok(Holding { guest, events }),
            other => bail!("the {kind} workload failed with {other:?}"),
        }
    }
}

impl Holding<'_> {
    pub async fn exit(self) -> Result<()> {
        self.guest.api().close_stdin(self.guest, &self.events.command().id).await?;
        self.events.finish().await?;
        Ok(())
    }
}
