//! `/v1/sandboxes/{sandbox}/commands`

use axum::{
    Extension, Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use coppice_proto::{
    Result,
    api::{Command, CommandResult, MAX_STDIN_BYTES, Page, RunCommand, SendSignal, TerminalSize},
};
use http::{HeaderMap, StatusCode};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Answer, Shared,
    envelope::RequestId,
    extract::{self, Asked, Path, Sent},
    files::Binary,
    query::{Fields, FromQuery},
    sse,
};
use crate::operations::invalid;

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
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Extension(id): Extension<RequestId>,
    headers: HeaderMap,
    Sent(caller, asked): Sent<RunCommand>,
) -> Answer<Response> {
    Ok(match (sse::is_wanted(&headers), asked.wait_s) {
        (false, None) => {
            let command = operations.start(&caller, &sandbox, asked).await?;
            (StatusCode::CREATED, Json(command)).into_response()
        }
        (false, Some(wait_s)) => {
            Json(operations.run(&caller, &sandbox, asked, wait_s).await?).into_response()
        }
        (true, None) => {
            let events = operations.stream(&caller, &sandbox, asked).await?;
            sse::send(events, id, operations.limits.keep_alive)
        }
        (true, Some(_)) => {
            let message = "give `wait_s` or `Accept: text/event-stream`, not both";
            return Err(invalid(message).into());
        }
    })
}

/// List a sandbox's commands
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands", tag = "commands",
    params(("sandbox" = String, Path)),
    responses((status = 200, description = "Oldest first.", body = Page<Command>)),
)]
async fn list_commands(
    State(operations): State<Shared>,
    Path(sandbox): Path<String>,
    Asked(caller, ()): Asked,
) -> Answer<Json<Page<Command>>> {
    Ok(Json(operations.commands(&caller, &sandbox).await?))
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
    State(operations): State<Shared>,
    Path((sandbox, command)): Path<(String, String)>,
    Asked(caller, WaitSeconds(wait_s)): Asked<WaitSeconds>,
) -> Answer<Json<Command>> {
    Ok(Json(operations.command(&caller, &sandbox, &command, wait_s).await?))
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
    State(operations): State<Shared>,
    Path((sandbox, command)): Path<(String, String)>,
    Extension(id): Extension<RequestId>,
    headers: HeaderMap,
    Asked(caller, ()): Asked,
) -> Answer<Response> {
    let events = operations.follow(&caller, &sandbox, &command, sse::last_id(&headers)?).await?;
    Ok(sse::send(events, id, operations.limits.keep_alive))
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
    State(operations): State<Shared>,
    Path((sandbox, command)): Path<(String, String)>,
    Asked(caller, Close(close)): Asked<Close>,
    request: Request,
) -> Answer<StatusCode> {
    let (head, body) = request.into_parts();
    let data = extract::whole(body, MAX_STDIN_BYTES, operations.limits.body_stall).await?;
    let caller = caller.with_idempotency(extract::idempotency(&operations, &head, || &data)?);
    operations.write_stdin(&caller, &sandbox, &command, data.into(), close).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Send a signal to a command
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/signal", tag = "commands",
    params(("sandbox" = String, Path), ("command" = String, Path)), request_body = SendSignal,
    responses((status = 204, description = "It is sent.")),
)]
async fn signal_command(
    State(operations): State<Shared>,
    Path((sandbox, command)): Path<(String, String)>,
    Sent(caller, asked): Sent<SendSignal>,
) -> Answer<StatusCode> {
    operations.signal(&caller, &sandbox, &command, &asked.signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a command's terminal
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/resize", tag = "commands",
    params(("sandbox" = String, Path), ("command" = String, Path)), request_body = TerminalSize,
    responses((status = 204, description = "It is resized.")),
)]
async fn resize_terminal(
    State(operations): State<Shared>,
    Path((sandbox, command)): Path<(String, String)>,
    Sent(caller, size): Sent<TerminalSize>,
) -> Answer<StatusCode> {
    operations.resize(&caller, &sandbox, &command, size).await?;
    Ok(StatusCode::NO_CONTENT)
}
