//! A build's status, with the log lines that the client has not seen yet.

use axum::{Json, extract::State};
use coppice_proto::{
    Result,
    api::{BuildLine, BuildLineKind, BuildState},
};
use serde_json::{Value, json};

use super::names;
use crate::{
    service::BuildLog,
    web::{ApiResult, AppState, AuthedQuery, FromQuery, Path, QueryParams},
};

pub struct Window {
    from: u64,
    limit: usize,
}

impl FromQuery for Window {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self {
            from: fields.optional("logsOffset")?.unwrap_or(0),
            limit: fields.optional("limit")?.unwrap_or(usize::MAX),
        })
    }
}

pub async fn read(
    State(services): State<AppState>,
    Path((id, uuid)): Path<(String, String)>,
    AuthedQuery(caller, Window { from, limit }): AuthedQuery<Window>,
) -> ApiResult<Json<Value>> {
    let build_id = names::build_id(&uuid)?;
    let BuildLog { build, mut lines } =
        services.templates.build_log(&caller, &build_id, from).await?;
    lines.truncate(limit);
    let mut response = json!({
        "templateID": id,
        "buildID": uuid,
        "status": of(&build.state),
        "logs": Vec::from_iter(lines.iter().map(|line| &line.text)),
        "logEntries": Vec::from_iter(lines.iter().map(entry)),
    });
    if let Some(error) = build.error {
        let whole = services.templates.build_log(&caller, &build_id, 0).await?;
        response["reason"] = reason(&error.message, &whole.lines);
    }
    Ok(Json(response))
}

pub fn of(state: &BuildState) -> &'static str {
    match state {
        BuildState::Ready => "ready",
        BuildState::Failed => "error",
        _ => "building",
    }
}

fn entry(line: &BuildLine) -> Value {
    let level = if line.kind == BuildLineKind::Stderr { "warn" } else { "info" };
    let mut entry = json!({"timestamp": line.at, "level": level, "message": line.text});
    if let Some(number) = line.step {
        entry["step"] = step_name(number).into();
    }
    entry
}

/// Names the failed step, which the client maps to a line of its user's program.
fn reason(message: &str, log: &[BuildLine]) -> Value {
    if let Some((number, rest)) = step_in(message) {
        let step = step_name(number);
        return json!({"message": format!("step {step}{rest}"), "step": step});
    }
    let steps: Vec<_> = log.iter().filter(|line| line.kind == BuildLineKind::Step).collect();
    let step = match steps.last().and_then(|line| line.step) {
        Some(number) => step_name(number),
        None if steps.iter().any(|line| line.step.is_some()) => "finalize".into(),
        None => "base".into(),
    };
    json!({"message": message, "step": step})
}

/// If a worker's error begins with a step, returns its number and the rest of the message.
fn step_in(message: &str) -> Option<(u32, &str)> {
    let after = message.strip_prefix("the build failed: step ")?;
    let (number, rest) = after.split_at(after.find([',', ':'])?);
    Some((number.parse().ok()?, rest))
}

fn step_name(number: u32) -> String {
    if number == 0 { "base".into() } else { number.to_string() }
}
