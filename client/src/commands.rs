//! Commands.

use bytes::Bytes;
use coppice_proto::api::{
    Command, CommandResult, MAX_STDIN_BYTES, MAX_WAIT_S, Page, RunCommand, SendSignal, Signal,
    TerminalSize,
};

use crate::{Client, Events, Result, request::Request};

const FROM_HISTORY: [(&str, bool); 1] = [("history", true)];

impl Client {
    /// Runs a command, and returns its output once it ends. If the request's `wait_s` passes first,
    /// or an hour where it has none, the command runs on and its state says so.
    pub async fn run(&self, sandbox: &str, request: &RunCommand) -> Result<CommandResult> {
        self.launch(sandbox, request, request.wait_s.or(Some(MAX_WAIT_S)))?.send_json().await
    }

    /// Starts a command in the background.
    pub async fn start(&self, sandbox: &str, request: &RunCommand) -> Result<Command> {
        self.launch(sandbox, request, None)?.send_json().await
    }

    /// Starts a command and follows it. Dropping the stream leaves the command running.
    pub async fn stream(&self, sandbox: &str, request: &RunCommand) -> Result<Events> {
        Events::open(self, sandbox, self.launch(sandbox, request, None)?).await
    }

    /// Follows a command from the start of its output.
    pub async fn events(&self, sandbox: &str, command: &str) -> Result<Events> {
        Events::open(self, sandbox, self.follow(sandbox, command, None)?).await
    }

    /// Follows a command from just after the event with this id.
    pub async fn events_after(&self, sandbox: &str, command: &str, event: &str) -> Result<Events> {
        Events::open(self, sandbox, self.follow(sandbox, command, Some(event))?).await
    }

    /// The running commands, and the ended ones that the sandbox remembers.
    pub async fn commands(&self, sandbox: &str) -> Result<Vec<Command>> {
        Ok(self.get(&["sandboxes", sandbox, "commands"])?.send_json::<Page<_>>().await?.items)
    }

    /// The commands in a sandbox's history, which also has those that a rollback undid. It works in
    /// any state, and wakes nothing.
    pub async fn command_history(&self, sandbox: &str) -> Result<Vec<Command>> {
        let request = self.get(&["sandboxes", sandbox, "commands"])?.query(&FROM_HISTORY);
        Ok(request.send_json::<Page<_>>().await?.items)
    }

    /// As [`Self::events`], for a command of [`Self::command_history`].
    pub async fn replay(&self, sandbox: &str, command: &str) -> Result<Events> {
        let (client, sandbox) = (self.clone(), sandbox.to_owned());
        let follow = move |id: &str| Ok(client.follow(&sandbox, id, None)?.query(&FROM_HISTORY));
        Events::open_with(follow(command)?, follow).await
    }

    pub async fn command(&self, sandbox: &str, command: &str) -> Result<Command> {
        self.get(&["sandboxes", sandbox, "commands", command])?.send_json().await
    }

    /// Returns the command once it has ended or `wait_s` has passed.
    pub async fn wait(&self, sandbox: &str, command: &str, wait_s: u32) -> Result<Command> {
        let request = self.get(&["sandboxes", sandbox, "commands", command])?;
        request.query(&[("wait_s", wait_s)]).send_json().await
    }

    /// Writes to a command that has `stdin_open` or a terminal, in as many requests as it takes.
    pub async fn write_stdin(
        &self,
        sandbox: &str,
        command: &str,
        data: impl Into<Bytes>,
    ) -> Result<()> {
        let data = data.into();
        for (index, chunk) in data.chunks(MAX_STDIN_BYTES).enumerate() {
            // Each chunk is a request of its own, and so needs a key of its own.
            let client = match &self.idempotency_key {
                Some(key) if index > 0 => &self.idempotent(format!("{key}.{index}")),
                _ => self,
            };
            client
                .command_action(sandbox, command, "stdin")?
                .body(data.slice_ref(chunk))
                .send()
                .await?;
        }
        Ok(())
    }

    pub async fn close_stdin(&self, sandbox: &str, command: &str) -> Result<()> {
        self.command_action(sandbox, command, "stdin")?.query(&[("close", true)]).send().await
    }

    /// Sends a signal, given by number or by a name such as `"TERM"`.
    pub async fn signal(
        &self,
        sandbox: &str,
        command: &str,
        signal: impl Into<Signal>,
    ) -> Result<()> {
        self.command_action(sandbox, command, "signal")?.json(&SendSignal::new(signal)).send().await
    }

    pub async fn resize(&self, sandbox: &str, command: &str, size: TerminalSize) -> Result<()> {
        self.command_action(sandbox, command, "resize")?.json(&size).send().await
    }

    pub(crate) fn follow(
        &self,
        sandbox: &str,
        command: &str,
        after: Option<&str>,
    ) -> Result<Request> {
        let request = self.get(&["sandboxes", sandbox, "commands", command, "events"])?;
        Ok(match after {
            Some(event) => request.header("last-event-id", event),
            None => request,
        })
    }

    fn launch(&self, sandbox: &str, request: &RunCommand, wait_s: Option<u32>) -> Result<Request> {
        let mut request = request.clone();
        request.wait_s = wait_s;
        Ok(self.post(&["sandboxes", sandbox, "commands"])?.json(&request))
    }

    fn command_action(&self, sandbox: &str, command: &str, action: &str) -> Result<Request> {
        self.post(&["sandboxes", sandbox, "commands", command, action])
    }
}
