//! The commands that have yet to end, for a front that knows them by pid.

use std::time::Duration;

use bytes::Bytes;
use coppice_proto::{
    Result,
    agent::{ListCommandsRequest, NOTE_BYTES},
    api::Command,
    limits::{ENDED_COMMANDS, RUNNING_COMMANDS},
};

use super::{Caller, EventId, Operations, distrust};

pub struct Running {
    pub command: Command,
    /// What it was started with. The guest can have changed it.
    pub note: Bytes,
    /// Following from here yields only what it prints from now on.
    pub present: EventId,
}

impl Operations {
    /// All of them, or the one with this pid. Oldest first.
    pub async fn running_commands(
        &self,
        caller: &Caller,
        sandbox: &str,
        pid: Option<u32>,
    ) -> Result<Vec<Running>> {
        let list = self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
            let request = workspace.request(ListCommandsRequest { running: true, pid });
            let list = distrust::answer(workspace.client().list_commands(request).await)?;
            Ok((list.items, workspace.placement.sandbox.generation))
        });
        let (mut items, generation) = list.await?;
        if items.len() > RUNNING_COMMANDS + ENDED_COMMANDS
            || items.iter().any(|item| item.note.len() > NOTE_BYTES)
        {
            return Err(distrust::nonsense("an oversized list of commands"));
        }
        // An agent of protocol 1 lists them all.
        items.retain(|item| item.exit.is_none() && pid.is_none_or(|pid| pid == item.pid));
        let running = items.into_iter().map(|item| {
            let (note, position) = (item.note.clone(), item.output_bytes);
            let command = distrust::command(item, None)?;
            Ok(Running { command, note, present: EventId { generation, position } })
        });
        running.collect()
    }
}
