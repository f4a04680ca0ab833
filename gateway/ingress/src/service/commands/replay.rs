//! A command's events, as its sandbox's history has them.

use std::vec;

use coppice_proto::{
    Code, Error, Result,
    agent::{Event, event::Kind},
    api::{Command, Exit},
};

use super::events::{CommandEvent, EventId};
use crate::service::{
    agents::{unavailable_reason, untrusted},
    history::ReplayedCommand,
};

pub struct Replay {
    pub(super) command: Command,
    pub(super) id: EventId,
    output: vec::IntoIter<Event>,
    /// The last event, or why there is none yet.
    end: Result<Exit>,
}

impl Replay {
    pub fn new(
        ReplayedCommand { sandbox, command, output }: ReplayedCommand,
        position: u64,
    ) -> Self {
        let still_runs = || -> Error {
            let message = format!("command {} is still running; follow it again", command.id);
            unavailable_reason(&sandbox).unwrap_or(Code::Unavailable.because(message))
        };
        let end = command.exit().ok_or_else(still_runs);
        let id = EventId { generation: sandbox.generation, position };
        Self { command, id, output: output.into_iter(), end }
    }

    pub fn next(&mut self) -> Result<CommandEvent> {
        let Some(Event { position, kind }) = self.output.next() else {
            let exit = self.end.clone()?;
            self.id.position = self.command.output_bytes.saturating_add(1);
            return Ok(CommandEvent::Exit(exit));
        };
        self.id.position = position;
        match kind {
            Some(Kind::Stdout(bytes)) => untrusted::output(bytes).map(CommandEvent::Stdout),
            Some(Kind::Stderr(bytes)) => untrusted::output(bytes).map(CommandEvent::Stderr),
            Some(Kind::Gap(bytes)) => Ok(CommandEvent::Gap(bytes)),
            _ => Err(untrusted::protocol_violation("a stray event")),
        }
    }
}
