//! A build's status, with the log lines that the client has not seen yet.

use axum::{Json, extract::State};
use coppice_proto::{
    Result,
    api::{BuildLine, BuildLineKind, BuildState},
};
use serde_json::{Value, json};

use super::{dockerfile::step_at, names};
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
    let build_id = names::build_id(&uuid)?.into();
    let BuildLog { build, mut lines } =
        services.templates.build_log(&caller, build_id, from).await?;
    lines.truncate(limit);
    let mut response = json!({
        "templateID": id,
        "buildID": uuid,
        "status": of(&build.state),
        "logs": Vec::from_iter(lines.iter().map(|line| &line.text)),
        "logEntries": Vec::from_iter(lines.iter().map(entry)),
    });
    if let Some(error) = build.error {
        let whole = services.templates.build_log(&caller, build.id, 0).await?;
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
    if let Some(number) = line.line {
        entry["step"] = step_name(number).into();
    }
    entry
}

/// Names the failed step, which the client maps to a line of its user's program.
fn reason(message: &str, log: &[BuildLine]) -> Value {
    // The client has never seen the Dockerfile.
    if let Some((line, rest)) = at_line(message) {
        let step = step_name(line);
        return json!({"message": format!("step {step}{rest}"), "step": step});
    }
    let steps: Vec<_> = log.iter().filter(|line| line.kind == BuildLineKind::Step).collect();
    let step = match steps.last().and_then(|step| step.line) {
        Some(line) => step_name(line),
        None if steps.iter().any(|step| step.line.is_some()) => "finalize".into(),
        None => "base".into(),
    };
    json!({"message": message, "step": step})
}

/// The line of the Dockerfile that an error names, and what it says after that.
fn at_line(message: &str) -> Option<(u32, &str)> {
    let (before, after) = message.split_once(" of the Dockerfile")?;
    let (start, number) = before.rsplit_once("line ")?;
    // Past the first line comes a command's own output.
    Some((number.parse().ok()?, after)).filter(|_| !start.contains('\n'))
}

fn step_name(line: u32) -> String {
    match step_at(line) {
        0 => "base".into(),
        step => step.to_string(),
    }
}
