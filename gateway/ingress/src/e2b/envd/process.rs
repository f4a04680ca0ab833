//! `process.Process`. A process is a command, known by its pid or its tag for as long as it runs.
//!
//! Protobuf's JSON leaves out whatever is zero or empty, so no field of a request is required.

use std::sync::Arc;

use async_stream::try_stream;
use axum::{Json, Router, response::Response, routing::post};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use bytes::Bytes;
use coppice_proto::{
    Code, Error, Result,
    agent::{Argv, NOTE_BYTES, START_COMMAND, run_request::Program},
    api::{Exit, ExitReason, MAX_STDIN_BYTES, Map, Signal, TerminalSize},
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    EnvdContext,
    connect::{Call, Unary, deadline_exceeded},
};
use crate::{
    e2b::identity_env,
    ports::PortProxy,
    service::{CommandEvent, CommandSpec, CommandStream, RunningCommand, invalid},
    web::ApiResult,
};

pub fn routes() -> Router<Arc<PortProxy>> {
    Router::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(connect))
        .route("/process.Process/List", post(list))
        .route("/process.Process/SendInput", post(send_input))
        .route("/process.Process/StreamInput", post(stream_input))
        .route("/process.Process/CloseStdin", post(close_stdin))
        .route("/process.Process/Update", post(update))
        .route("/process.Process/SendSignal", post(send_signal))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Start {
    process: ProcessConfig,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ProcessConfig {
    cmd: String,
    args: Vec<String>,
    envs: Map,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

/// A client whose own terminal has no size gets the usual one.
impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        let or = |given, usual| if given == 0 { usual } else { given };
        Self { cols: or(size.cols, 80), rows: or(size.rows, 24) }
    }
}

/// What E2B's protocol reports about a process and Coppice's agent does not track. The agent stores
/// it as the command's opaque note.
#[derive(Default, Serialize, Deserialize)]
struct ProcessMetadata {
    tag: Option<String>,
    cwd: Option<String>,
    envs: Map,
    on_terminal: bool,
}

impl ProcessMetadata {
    /// A command that the native API started has none.
    fn of(running: &RunningCommand) -> Self {
        serde_json::from_slice(&running.note).unwrap_or_default()
    }

    /// The variables are only informational, and are left out if they do not fit.
    fn encode(self) -> Result<Bytes> {
        match json!(self).to_string() {
            text if text.len() <= NOTE_BYTES => Ok(text.into()),
            _ if !self.envs.is_empty() => Self { envs: Map::new(), ..self }.encode(),
            _ => Err(invalid(format!("`tag` and `cwd` are over {NOTE_BYTES} bytes together"))),
        }
    }
}

async fn start(mut call: Call) -> ApiResult<Response> {
    let events = async {
        let Start { process: ProcessConfig { cmd, args, envs, cwd }, pty, tag, stdin } =
            call.single_message().await?;
        let (context, on_terminal) = (&call.context, pty.is_some());
        let seconds = call.timeout.map(|timeout| timeout.as_millis().div_ceil(1000));
        let spec = CommandSpec {
            program: Program::Argv(Argv { items: [cmd].into_iter().chain(args).collect() }),
            cwd: cwd.clone().filter(|cwd| !cwd.is_empty()),
            env: identity_env(context.record()).into_iter().chain(envs.clone()).collect(),
            user: Some(context.user.clone()),
            timeout_s: seconds.map(|seconds| seconds.try_into().unwrap_or(u32::MAX)),
            stdin: Bytes::new(),
            stdin_open: stdin != Some(false),
            pty: pty.map(Into::into),
            keep_awake: true,
            note: ProcessMetadata { tag, cwd, envs, on_terminal }.encode()?,
        };
        let events = context.services.commands.stream(&context.caller, context.sandbox(), spec);
        Ok(messages(events.await?, on_terminal))
    };
    let events = events.await;
    call.respond(events, keepalive())
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Target {
    process: Selector,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

async fn connect(mut call: Call) -> ApiResult<Response> {
    let events = async {
        let Target { process } = call.single_message().await?;
        let context = &call.context;
        let running = find(context, &process).await?;
        let (id, end_of_output) = (&running.id, Some(running.end_of_output));
        let events =
            context.services.commands.follow(&context.caller, context.sandbox(), id, end_of_output);
        Ok(messages(events.await?, ProcessMetadata::of(&running).on_terminal))
    };
    let events = events.await;
    call.respond(events, keepalive())
}

fn messages(mut events: CommandStream, on_terminal: bool) -> BoxStream<'static, Result<Value>> {
    let data = |name: &str, bytes: &[u8]| json!({"event": {"data": {name: BASE64_STANDARD.encode(bytes)}}});
    let (stdout, stderr) = if on_terminal { ("pty", "pty") } else { ("stdout", "stderr") };
    let messages = try_stream! {
        yield json!({"event": {"start": {"pid": events.command().pid}}});
        let exit = loop {
            match events.next().await? {
                CommandEvent::Stdout(bytes) => yield data(stdout, &bytes),
                CommandEvent::Stderr(bytes) => yield data(stderr, &bytes),
                // The protocol has no event for dropped output, and the loss must not go
                // unreported.
                CommandEvent::Gap(bytes) => {
                    let notice = format!("\n[coppice: {bytes} bytes of unread output were dropped]\n");
                    yield data(stderr, notice.as_bytes());
                }
                CommandEvent::Exit(exit) => break exit,
            }
        };
        let end = events.close().map_or_else(|| end(exit), Err)?;
        yield json!({"event": {"end": end}});
    };
    messages.boxed()
}

fn end(Exit { exit_code, signal, reason, .. }: Exit) -> Result<Value> {
    let status = match (reason, exit_code, signal) {
        (ExitReason::Lost, ..) => {
            return Err(Code::SandboxFailed.because("it ended under a command"));
        }
        (ExitReason::Timeout, ..) => return Err(deadline_exceeded()),
        (ExitReason::Oom, ..) => "killed for want of memory".to_owned(),
        (_, Some(code), _) => format!("exit status {code}"),
        (_, None, Some(9)) => "signal: killed".to_owned(),
        (_, None, Some(15)) => "signal: terminated".to_owned(),
        (_, None, signal) => format!("signal: {}", signal.unwrap_or_default()),
    };
    let error = Some(&status).filter(|_| exit_code != Some(0));
    let (exited, exit_code) = (exit_code.is_some(), exit_code.unwrap_or(-1));
    Ok(json!({"exitCode": exit_code, "exited": exited, "error": error, "status": status}))
}

fn keepalive() -> Value {
    json!({"event": {"keepalive": {}}})
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Empty {}

async fn list(Unary(context, Empty {}): Unary<Empty>) -> ApiResult<Json<Value>> {
    let all = running(&context, None).await?;
    let view = |running: &RunningCommand| {
        let ProcessMetadata { tag, cwd, envs, .. } = ProcessMetadata::of(running);
        let (cmd, args) = running.command.argv.split_first().unzip();
        let config = json!({"cmd": cmd, "args": args, "envs": envs, "cwd": cwd});
        json!({"pid": running.command.pid, "tag": tag, "config": config})
    };
    Ok(Json(json!({"processes": Vec::from_iter(all.iter().map(view))})))
}

/// The input, in base64. A command has one input, whether the client calls it `stdin` or `pty`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SendInput {
    process: Selector,
    input: Input,
}

async fn send_input(Unary(context, body): Unary<SendInput>) -> ApiResult<Json<Value>> {
    write(&context, &find(&context, &body.process).await?, body.input).await?;
    Ok(Json(json!({})))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamInput {
    start: Option<Target>,
    data: Option<InputData>,
    #[serde(rename = "keepalive")]
    _keepalive: Option<Empty>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct InputData {
    input: Input,
}

async fn stream_input(mut call: Call) -> ApiResult<Response> {
    let done = async {
        let mut target = None;
        while let Some(StreamInput { start, data, .. }) = call.next().await? {
            if let Some(Target { process }) = start {
                target = Some(find(&call.context, &process).await?);
            }
            if let Some(InputData { input }) = data {
                let target = target.as_ref().ok_or_else(|| invalid("`start` must come first"))?;
                write(&call.context, target, input).await?;
            }
        }
        Ok(stream::iter([Ok(json!({}))]).boxed())
    };
    let done = done.await;
    call.respond(done, json!({}))
}

async fn write(context: &EnvdContext, running: &RunningCommand, input: Input) -> Result<()> {
    let text = input.stdin.or(input.pty).unwrap_or_default();
    // Protobuf's JSON allows either alphabet, with or without padding.
    let text = text.trim_end_matches('=').replace('-', "+").replace('_', "/");
    let bytes =
        BASE64_STANDARD_NO_PAD.decode(text).map_err(|_| invalid("`input` is not base64"))?;
    let (EnvdContext { services, caller, .. }, id) = (context, &running.id);
    for chunk in bytes.chunks(MAX_STDIN_BYTES).map(Bytes::copy_from_slice) {
        services.commands.write_stdin(caller, context.sandbox(), id, chunk, false).await?;
    }
    Ok(())
}

async fn close_stdin(Unary(context, Target { process }): Unary<Target>) -> ApiResult<Json<Value>> {
    let id = find(&context, &process).await?.id;
    context
        .services
        .commands
        .write_stdin(&context.caller, context.sandbox(), &id, Bytes::new(), true)
        .await?;
    Ok(Json(json!({})))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Update {
    process: Selector,
    pty: Option<Pty>,
}

async fn update(Unary(context, body): Unary<Update>) -> ApiResult<Json<Value>> {
    let id = find(&context, &body.process).await?.id;
    if let Some(pty) = body.pty {
        context
            .services
            .commands
            .resize(&context.caller, context.sandbox(), &id, pty.into())
            .await?;
    }
    Ok(Json(json!({})))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SendSignal {
    process: Selector,
    signal: Option<Signal>,
}

async fn send_signal(Unary(context, body): Unary<SendSignal>) -> ApiResult<Json<Value>> {
    let mut signal = body.signal.ok_or_else(|| invalid("`signal` must name a signal"))?;
    if let Signal::Name(name) = &mut signal {
        *name = name.trim_start_matches("SIGNAL_").to_owned();
    }
    let id = find(&context, &body.process).await?.id;
    match context.services.commands.signal(&context.caller, context.sandbox(), &id, &signal).await {
        // The process has ended since it was found.
        Err(error) if error.code == Code::Conflict => {
            Err(Error { code: Code::NotFound, ..error }.into())
        }
        sent => Ok(sent.map(|()| Json(json!({})))?),
    }
}

/// Leaves out the template's start command, so that a client that kills every listed process does
/// not kill it.
async fn running(context: &EnvdContext, pid: Option<u32>) -> Result<Vec<RunningCommand>> {
    let mut all =
        context.services.commands.list_running(&context.caller, context.sandbox(), pid).await?;
    all.retain(|running| running.command.id != START_COMMAND);
    Ok(all)
}

async fn find(context: &EnvdContext, selector: &Selector) -> Result<RunningCommand> {
    let (found, description) = match (selector.pid, &selector.tag) {
        (Some(pid), None) => (running(context, Some(pid)).await?.pop(), format!("pid {pid}")),
        (None, Some(tag)) => {
            let has_tag = |it: &RunningCommand| ProcessMetadata::of(it).tag.as_ref() == Some(tag);
            (running(context, None).await?.into_iter().find(has_tag), format!("tag {tag:.80?}"))
        }
        _ => return Err(invalid("`process` must have either a `pid` or a `tag`")),
    };
    found.ok_or_else(|| {
        Code::NotFound.because(format!("no process with the {description} is running"))
    })
}
