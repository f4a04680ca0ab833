//! `/v1/sandboxes/{sandbox}/commands`

use axum::{
    Extension, Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use coppice_proto::{
    Result,
    agent::{Argv, run_request::Program},
    api::{Command, CommandResult, MAX_STDIN_BYTES, Page, RunCommand, SendSignal, TerminalSize},
};
use http::{HeaderMap, StatusCode};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{files::Binary, sse};
use crate::{
    service::{CommandSpec, SandboxRef, command_id, invalid},
    web::{Answer, Asked, Fields, FromQuery, Path, RequestId, Sent, Shared, idempotency, whole},
};

pub fn routes() -> OpenApiRouter<Shared> {
    OpenApiRouter::new()
        .routes(routes!(run_command, list_commands))
        .routes(routes!(get_command))
        .routes(routes!(follow_command))
        .routes(routes!(write_stdin))
        .routes(routes!(signal_command))
        .routes(routes!(resize_terminal))
}

struct WaitSeconds(u32);
struct Close(bool);

impl FromQuery for WaitSeconds {
    fn take(fields: &mut Fields) -> Result<Self> {
        Ok(Self(fields.optional("wait_s")?.unwrap_or(0)))
    }
}

impl FromQuery for Close {
    fn take(fields: &mut Fields) -> Result<Self> {
        Ok(Self(fields.optional("close")?.unwrap_or(false)))
    }
}

/// Run a command
///
/// It answers at once; or with the output, given `wait_s`; or with the command's events, given
/// `Accept: text/event-stream`. In each case the command outlives the connection.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands", tag = "commands",
    params(("sandbox" = String, Path)), request_body = RunCommand,
    responses(
        (status = 201, description = "It has started.", body = Command),
        (
            status = 200, description = "It has ended or `wait_s` has passed; or its events.",
            content((CommandResult = "application/json"), (String = "text/event-stream")),
        ),
    ),
)]
async fn run_command(
    State(services): State<Shared>,
    Path(sandbox): Path<SandboxRef>,
    Extension(id): Extension<RequestId>,
    headers: HeaderMap,
    Sent(caller, asked): Sent<RunCommand>,
) -> Answer<Response> {
    Ok(match (sse::is_wanted(&headers), asked.wait_s) {
        (false, None) => {
            let command = services.commands.start(&caller, &sandbox, spec(asked)?).await?;
            (StatusCode::CREATED, Json(command)).into_response()
        }
        (false, Some(wait_s)) => {
            Json(services.commands.run(&caller, &sandbox, spec(asked)?, wait_s).await?)
                .into_response()
        }
        (true, None) => {
            let events = services.commands.stream(&caller, &sandbox, spec(asked)?).await?;
            sse::send(events, id, services.limits.keep_alive)
        }
        (true, Some(_)) => {
            let message = "give `wait_s` or `Accept: text/event-stream`, not both";
            return Err(invalid(message).into());
        }
    })
}

fn spec(asked: RunCommand) -> Result<CommandSpec> {
    let program = match (asked.command, asked.argv) {
        (Some(script), None) => Program::Shell(script),
        (None, Some(items)) => Program::Argv(Argv { items }),
        _ => return Err(invalid("give exactly one of `command` and `argv`")),
    };
    Ok(CommandSpec {
        program,
        cwd: asked.cwd,
        env: asked.env,
        user: asked.user,
        timeout_s: asked.timeout_s,
        stdin: asked.stdin.unwrap_or_default().into(),
        stdin_open: asked.stdin_open.unwrap_or(false),
        pty: asked.pty,
        keep_awake: asked.keep_awake.unwrap_or(true),
        note: Bytes::new(),
    })
}

/// List a sandbox's commands
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands", tag = "commands",
    params(("sandbox" = String, Path)),
    responses((status = 200, description = "Oldest first.", body = Page<Command>)),
)]
async fn list_commands(
    State(services): State<Shared>,
    Path(sandbox): Path<SandboxRef>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Page<Command>>> {
    Ok(Json(services.commands.list(&caller, &sandbox).await?))
}

/// Get a command, or wait for it to end
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands/{command}", tag = "commands",
    params(
        ("sandbox" = String, Path),
        ("command" = String, Path),
        ("wait_s" = Option<u32>, Query, description = "Wait up to this long for it to end."),
    ),
    responses((status = 200, description = "The command, without its output.", body = Command)),
)]
async fn get_command(
    State(services): State<Shared>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    Asked(caller, WaitSeconds(wait_s)): Asked<WaitSeconds>,
) -> Answer<Json<Command>> {
    Ok(Json(services.commands.get(&caller, &sandbox, &command_id(&command)?, wait_s).await?))
}

/// Follow a command's events
///
/// First `start` (a Command); then `stdout` and `stderr` (Output) and `gap` (Gap); last `exit`
/// (Exit). If the last is `error` (ErrorBody), reconnect with `Last-Event-ID`.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands/{command}/events", tag = "commands",
    params(
        ("sandbox" = String, Path),
        ("command" = String, Path),
        ("Last-Event-ID" = Option<String>, Header, description = "Begin after this event."),
    ),
    responses((
        status = 200, description = "Server-sent events.",
        body = String, content_type = "text/event-stream",
    )),
)]
async fn follow_command(
    State(services): State<Shared>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    Extension(id): Extension<RequestId>,
    headers: HeaderMap,
    Asked(caller, ()): Asked,
) -> Answer<Response> {
    let after = sse::last_id(&headers)?;
    let events = services.commands.follow(&caller, &sandbox, &command_id(&command)?, after).await?;
    Ok(sse::send(events, id, services.limits.keep_alive))
}

/// Write to a command's standard input
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/stdin", tag = "commands",
    params(
        ("sandbox" = String, Path),
        ("command" = String, Path),
        ("close" = Option<bool>, Query, description = "Close it after these bytes."),
    ),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 204, description = "It is written.")),
)]
async fn write_stdin(
    State(services): State<Shared>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    Asked(caller, Close(close)): Asked<Close>,
    request: Request,
) -> Answer<StatusCode> {
    let (head, body) = request.into_parts();
    let data = whole(body, MAX_STDIN_BYTES, services.limits.body_stall).await?;
    let caller = caller.with_idempotency(idempotency(&services, &head, &|| data.clone())?);
    services
        .commands
        .write_stdin(&caller, &sandbox, &command_id(&command)?, data.into(), close)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Send a signal to a command
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/signal", tag = "commands",
    params(("sandbox" = String, Path), ("command" = String, Path)), request_body = SendSignal,
    responses((status = 204, description = "It is sent.")),
)]
async fn signal_command(
    State(services): State<Shared>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    Sent(caller, asked): Sent<SendSignal>,
) -> Answer<StatusCode> {
    services.commands.signal(&caller, &sandbox, &command_id(&command)?, &asked.signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a command's terminal
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/resize", tag = "commands",
    params(("sandbox" = String, Path), ("command" = String, Path)), request_body = TerminalSize,
    responses((status = 204, description = "It is resized.")),
)]
async fn resize_terminal(
    State(services): State<Shared>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    Sent(caller, size): Sent<TerminalSize>,
) -> Answer<StatusCode> {
    services.commands.resize(&caller, &sandbox, &command_id(&command)?, size).await?;
    Ok(StatusCode::NO_CONTENT)
}
