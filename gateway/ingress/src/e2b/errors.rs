//! Errors in the formats that E2B's clients read. The clients recognize some errors by their
//! message.

use axum::{Json, response::Response};
use coppice_proto::{Code, Error};
use http::{StatusCode, Uri};
use serde_json::{Value, json};

use crate::web::render_error;

/// The native API's advice, and the same in the terms of E2B's SDKs. The first match counts.
const ADVICE_REWRITES: [(&str, &str); 5] = [
    (
        "suspend the sandbox and resume it with `disk_only`",
        r#"pause the sandbox and connect to it with `on_resume="reboot"`"#,
    ),
    (
        "resume it with `disk_only`, roll it back or delete it",
        r#"connect to it with `on_resume="reboot"`, or kill it"#,
    ),
    ("resume it with disk_only", r#"connect to it with `on_resume="reboot"`"#),
    ("only with disk_only", r#"only with `on_resume="reboot"`"#),
    ("; resume it first", "; connect to it first"),
];

/// The error for a sandbox that was deleted or never existed.
pub fn missing(sandbox: &str) -> Error {
    Code::SandboxFailed.because(format!("there is no sandbox {sandbox}"))
}

/// Whether it says that the sandbox is not running.
pub fn is_not_running(error: &Error) -> bool {
    matches!(error.code, Code::SandboxPaused | Code::SandboxSuspended | Code::SandboxFailed)
}

pub async fn render_control(uri: Uri, mut response: Response) -> Response {
    let Some(error) = response.extensions_mut().remove::<Error>() else { return response };
    let mut error = with_sdk_advice(error);
    match error.code {
        // Harbor retries a full quota only if it sees this text. Waiting would never free a
        // snapshot or a volume.
        Code::QuotaExceeded
            if !["/snapshots", "/volumes"].iter().any(|it| uri.path().ends_with(it)) =>
        {
            error
                .message
                .insert_str(0, "you have reached the maximum number of concurrent sandboxes: ");
        }
        Code::InvalidRequest if error.message.starts_with("labels") => {
            error.message = error.message.replacen("labels", "metadata", 1);
        }
        _ => {}
    }
    let status = response.status().as_u16();
    render_error(response, error, |Error { code, message }| {
        Json(json!({"code": status, "message": message, "error_code": code.name()}))
    })
}

/// Renders the error of a request to envd or to a port.
pub async fn render_sandbox(mut response: Response) -> Response {
    let Some(error) = response.extensions_mut().remove::<Error>() else { return response };
    let (status, error) = to_e2b_error(response.status(), error);
    *response.status_mut() = status;
    render_error(response, error, |error| {
        Json(json!({"code": status.as_u16(), "message": error.message}))
    })
}

/// Renders the error of a Connect call that fails before any stream begins.
pub async fn render_connect(mut response: Response) -> Response {
    let Some(error) = response.extensions_mut().remove::<Error>() else { return response };
    *response.status_mut() = to_e2b_error(response.status(), error.clone()).0;
    render_error(response, error, |error| Json(connect_error(error)))
}

pub fn connect_error(error: Error) -> Value {
    let (_, Error { code, message }) = to_e2b_error(StatusCode::OK, error);
    let code = match (code, code.http_status()) {
        (Code::NameTaken, _) => "already_exists",
        (Code::HistoryChanged, _) => "aborted",
        (Code::SandboxPaused | Code::SandboxSuspended | Code::SandboxFailed, _) => "unavailable",
        (_, 400) => "invalid_argument",
        (_, 401) => "unauthenticated",
        (_, 403) => "permission_denied",
        (_, 404) => "not_found",
        (_, 405) => "unimplemented",
        (_, 408) => "deadline_exceeded",
        (_, 409) => "failed_precondition",
        (_, 413 | 429 | 507) => "resource_exhausted",
        (_, 502 | 503) => "unavailable",
        _ => "internal",
    };
    json!({"code": code, "message": message})
}

/// The error for a stream whose sandbox crashed. It is not `unavailable`, which clients treat as a
/// timeout.
pub fn crash_error(error: Error) -> Value {
    json!({"code": "aborted", "message": with_sdk_advice(error).message})
}

fn with_sdk_advice(error: Error) -> Error {
    match ADVICE_REWRITES.iter().find(|(ours, _)| error.message.contains(ours)) {
        Some((ours, theirs)) => error.code.because(error.message.replacen(ours, theirs, 1)),
        None => error,
    }
}

fn to_e2b_error(status: StatusCode, error: Error) -> (StatusCode, Error) {
    let error = with_sdk_advice(error);
    let prefixed = |words: &str| error.code.because(format!("{words}: {error}"));
    match error.code {
        _ if is_not_running(&error) => {
            (StatusCode::BAD_GATEWAY, prefixed("The sandbox was not found"))
        }
        Code::PortClosed => (status, prefixed("The sandbox is running but port is not open")),
        // The agent has no code for this, and the ones in old snapshots never will.
        Code::InvalidRequest if error.message.starts_with("there is no user ") => {
            (StatusCode::UNAUTHORIZED, Error { code: Code::Unauthorized, ..error })
        }
        _ => (status, error),
    }
}
