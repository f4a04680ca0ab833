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
    web::{
        ApiResult, AppState, AuthedJson, AuthedQuery, FromQuery, Path, QueryParams, RequestId,
        idempotency, read_body,
    },
};

pub fn routes() -> OpenApiRouter<AppState> {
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
struct FromHistory(bool);

impl FromQuery for WaitSeconds {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self(fields.optional("wait_s")?.unwrap_or(0)))
    }
}

impl FromQuery for Close {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self(fields.optional("close")?.unwrap_or(false)))
    }
}

impl FromQuery for FromHistory {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self(fields.optional("history")?.unwrap_or(false)))
    }
}

/// Run a command
///
/// It answers at once; or with the output, given `wait_s`; or with the command's events, given
/// `Accept: text/event-stream`. In each case the command outlives the connection.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands", tag = "commands",
    params(("sandbox" = String, Path)), request_body = RunCommand,
    security(("key" = ["use"])),
    responses(
        (status = 201, description = "It has started.", body = Command),
        (
            status = 200, description = "It has ended or `wait_s` has passed; or its events.",
            content((CommandResult = "application/json"), (String = "text/event-stream")),
        ),
    ),
)]
async fn run_command(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    Extension(id): Extension<RequestId>,
    headers: HeaderMap,
    AuthedJson(caller, body): AuthedJson<RunCommand>,
) -> ApiResult<Response> {
    Ok(match (sse::is_requested(&headers), body.wait_s) {
        (false, None) => {
            let command = services.commands.start(&caller, &sandbox, spec(body)?).await?;
            (StatusCode::CREATED, Json(command)).into_response()
        }
        (false, Some(wait_s)) => {
            Json(services.commands.run(&caller, &sandbox, spec(body)?, wait_s).await?)
                .into_response()
        }
        (true, None) => {
            let events = services.commands.stream(&caller, &sandbox, spec(body)?).await?;
            sse::send(events, id, services.limits.keep_alive)
        }
        (true, Some(_)) => {
            let message = "give `wait_s` or `Accept: text/event-stream`, not both";
            return Err(invalid(message).into());
        }
    })
}

fn spec(body: RunCommand) -> Result<CommandSpec> {
    let program = match (body.command, body.argv) {
        (Some(script), None) => Program::Shell(script),
        (None, Some(items)) => Program::Argv(Argv { items }),
        _ => return Err(invalid("give exactly one of `command` and `argv`")),
    };
    Ok(CommandSpec {
        program,
        cwd: body.cwd,
        env: body.env,
        user: body.user,
        timeout_s: body.timeout_s,
        stdin: body.stdin.unwrap_or_default().into(),
        stdin_open: body.stdin_open.unwrap_or(false),
        pty: body.pty,
        keep_awake: body.keep_awake.unwrap_or(true),
        note: Bytes::new(),
    })
}

/// List a sandbox's commands
///
/// They come from its history if it stays suspended, has failed, or was deleted with `history_s`.
/// The history also has the commands that a rollback undid.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands", tag = "commands",
    params(
        ("sandbox" = String, Path),
        ("history" = Option<bool>, Query, description = "Read the history, and wake nothing."),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "Oldest first.", body = Page<Command>)),
)]
async fn list_commands(
    State(services): State<AppState>,
    Path(sandbox): Path<SandboxRef>,
    AuthedQuery(caller, FromHistory(from_history)): AuthedQuery<FromHistory>,
) -> ApiResult<Json<Page<Command>>> {
    Ok(Json(match from_history {
        true => services.histories.commands(&caller, &sandbox).await?,
        false => services.commands.list(&caller, &sandbox).await?,
    }))
}

/// Get a command, or wait for it to end
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands/{command}", tag = "commands",
    params(
        ("sandbox" = String, Path),
        ("command" = String, Path),
        ("wait_s" = Option<u32>, Query, description = "Wait up to this long for it to end."),
        ("history" = Option<bool>, Query, description = "Read the history, and wake nothing."),
    ),
    security(("key" = ["read"])),
    responses((status = 200, description = "The command, without its output.", body = Command)),
)]
async fn get_command(
    State(services): State<AppState>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    AuthedQuery(caller, query): AuthedQuery<(WaitSeconds, FromHistory)>,
) -> ApiResult<Json<Command>> {
    let ((WaitSeconds(wait_s), FromHistory(from_history)), id) = (query, command_id(&command)?);
    Ok(Json(match (from_history, wait_s) {
        (false, _) => services.commands.get(&caller, &sandbox, &id, wait_s).await?,
        (true, 0) => services.histories.command(&caller, &sandbox, &id).await?,
        (true, _) => return Err(invalid("give `wait_s` or `history`, not both").into()),
    }))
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
        ("history" = Option<bool>, Query, description = "Read the history, and wake nothing."),
        ("Last-Event-ID" = Option<String>, Header, description = "Begin after this event."),
    ),
    security(("key" = ["read"])),
    responses((
        status = 200, description = "Server-sent events.",
        body = String, content_type = "text/event-stream",
    )),
)]
async fn follow_command(
    State(services): State<AppState>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    Extension(id): Extension<RequestId>,
    headers: HeaderMap,
    AuthedQuery(caller, FromHistory(from_history)): AuthedQuery<FromHistory>,
) -> ApiResult<Response> {
    let (after, command) = (sse::last_command_event(&headers)?, command_id(&command)?);
    let events = match from_history {
        true => services.commands.replay(&caller, &sandbox, &command, after).await?,
        false => services.commands.follow(&caller, &sandbox, &command, after).await?,
    };
    Ok(sse::send(events, id, services.limits.keep_alive))
}

/// Write to a command's stdin
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/stdin", tag = "commands",
    params(
        ("sandbox" = String, Path),
        ("command" = String, Path),
        ("close" = Option<bool>, Query, description = "Close it after these bytes."),
    ),
    request_body(content = Binary, content_type = "application/octet-stream"),
    security(("key" = ["use"])),
    responses((status = 204, description = "It is written.")),
)]
async fn write_stdin(
    State(services): State<AppState>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    AuthedQuery(caller, Close(close)): AuthedQuery<Close>,
    request: Request,
) -> ApiResult<StatusCode> {
    let (head, body) = request.into_parts();
    let data = read_body(body, MAX_STDIN_BYTES, services.limits.body_idle_timeout).await?;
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
    security(("key" = ["use"])),
    responses((status = 204, description = "It is sent.")),
)]
async fn signal_command(
    State(services): State<AppState>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    AuthedJson(caller, body): AuthedJson<SendSignal>,
) -> ApiResult<StatusCode> {
    services.commands.signal(&caller, &sandbox, &command_id(&command)?, &body.signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a command's terminal
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/resize", tag = "commands",
    params(("sandbox" = String, Path), ("command" = String, Path)), request_body = TerminalSize,
    security(("key" = ["use"])),
    responses((status = 204, description = "It is resized.")),
)]
async fn resize_terminal(
    State(services): State<AppState>,
    Path((sandbox, command)): Path<(SandboxRef, String)>,
    AuthedJson(caller, size): AuthedJson<TerminalSize>,
) -> ApiResult<StatusCode> {
    services.commands.resize(&caller, &sandbox, &command_id(&command)?, size).await?;
    Ok(StatusCode::NO_CONTENT)
}
