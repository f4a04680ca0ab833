//! Metrics and logs, from a sandbox's history. Neither wakes the sandbox.

use axum::{Json, extract::State};
use coppice_proto::{
    Code, Result,
    api::{Map, Metrics, NetworkOutcome, Page, Timestamp},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::errors::is_not_running;
use crate::{
    service::{Caller, SandboxRef, Services, invalid},
    web::{
        ApiResult, AppState, AuthedQuery, FromQuery, Path, Permission, QueryParams, ScopedRouter,
    },
};

/// A client that asks for metrics up to now has read its clock a moment ago, and rounded it down.
const SLACK_S: i64 = 5;
const LOG_ENTRIES: usize = 1000;
/// From the least severe.
const LEVELS: [&str; 4] = ["debug", "info", "warn", "error"];

pub fn routes() -> ScopedRouter {
    ScopedRouter::new()
        .get("/sandboxes/{id}/metrics", Permission::Read, metrics)
        .get("/sandboxes/{id}/logs", Permission::Read, old_logs)
        .get("/v2/sandboxes/{id}/logs", Permission::Read, logs)
}

/// In seconds since 1970.
struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

impl FromQuery for Period {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self { start: fields.optional("start")?, end: fields.optional("end")? })
    }
}

async fn metrics(
    State(services): State<AppState>,
    Path(id): Path<SandboxRef>,
    AuthedQuery(caller, Period { start, end }): AuthedQuery<Period>,
) -> ApiResult<Json<Vec<Value>>> {
    let seconds = |at: Timestamp| (at.unix_ms() / 1000).cast_signed();
    let end = end.filter(|&end| end < seconds(Timestamp::now()) - SLACK_S);
    let period = start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX);
    let samples = match services.histories.metrics(&caller, &id).await {
        // During an upgrade, a sandbox on an older worker has only its guest's present figures.
        Err(error) if error.code == Code::AgentTooOld => {
            vec![services.sandboxes.metrics(&caller, &id).await?]
        }
        series => or_empty(series)?.into_iter().map(Metrics::from).collect(),
    };
    let describe = |usage: Metrics| {
        let at = usage.sampled_at.unwrap_or_else(Timestamp::now);
        period.contains(&seconds(at)).then(|| {
            json!({
                "timestamp": at,
                "timestampUnix": seconds(at),
                "cpuCount": usage.vcpus,
                "cpuUsedPct": usage.cpu_percent,
                "memUsed": usage.memory_used_bytes,
                "memTotal": usage.memory_bytes,
                "memCache": usage.memory_cache_bytes,
                "diskUsed": usage.disk_used_bytes,
                "diskTotal": usage.disk_bytes,
            })
        })
    };
    Ok(Json(samples.into_iter().filter_map(describe).collect()))
}

/// A sandbox that is not running may have no history, which is no error to E2B's clients.
fn or_empty<T>(page: Result<Page<T>>) -> Result<Vec<T>> {
    let items = page.map(|page| page.items);
    items.or_else(|error| if is_not_running(&error) { Ok(Vec::new()) } else { Err(error) })
}

#[derive(Serialize)]
struct Entry {
    timestamp: Timestamp,
    level: &'static str,
    message: String,
    fields: Map,
}

struct ListParams {
    /// In milliseconds since 1970.
    from: Option<u64>,
    backward: bool,
    limit: usize,
    levels: &'static [&'static str],
    search: String,
}

impl FromQuery for ListParams {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let backward = match fields.optional::<String>("direction")?.as_deref() {
            None | Some("forward") => false,
            Some("backward") => true,
            Some(_) => return Err(invalid("`direction` is forward or backward")),
        };
        let least = fields.optional::<String>("level")?;
        let least = least.map_or(Some(0), |least| LEVELS.iter().position(|level| *level == least));
        Ok(Self {
            from: fields.optional("cursor")?.or(fields.optional("start")?),
            backward,
            limit: fields.optional("limit")?.unwrap_or(LOG_ENTRIES),
            levels: &LEVELS
                [least.ok_or_else(|| invalid("`level` is debug, info, warn or error"))?..],
            search: fields.optional("search")?.unwrap_or_default(),
        })
    }
}

async fn logs(
    State(services): State<AppState>,
    Path(id): Path<SandboxRef>,
    AuthedQuery(caller, params): AuthedQuery<ListParams>,
) -> ApiResult<Json<Value>> {
    Ok(Json(json!({"logs": params.read(&services, &caller, &id).await?})))
}

async fn old_logs(
    State(services): State<AppState>,
    Path(id): Path<SandboxRef>,
    AuthedQuery(caller, params): AuthedQuery<ListParams>,
) -> ApiResult<Json<Value>> {
    let entries = params.read(&services, &caller, &id).await?;
    let line =
        |entry: &Entry| json!({"timestamp": entry.timestamp, "line": json!(entry).to_string()});
    Ok(Json(json!({"logs": Vec::from_iter(entries.iter().map(line)), "logEntries": entries})))
}

impl ListParams {
    async fn read(
        &self,
        services: &Services,
        caller: &Caller,
        id: &SandboxRef,
    ) -> Result<Vec<Entry>> {
        let mut entries = entries(services, caller, id).await?;
        entries.retain(|entry| {
            let at = entry.timestamp.unix_ms();
            self.from.is_none_or(|from| if self.backward { at <= from } else { at >= from })
                && self.levels.contains(&entry.level)
                && entry.message.contains(&self.search)
        });
        entries.sort_by_key(|entry| entry.timestamp);
        if self.backward {
            entries.reverse();
        }
        entries.truncate(self.limit);
        Ok(entries)
    }
}

/// The log's entries: the sandbox's creation, its commands and its failed connections.
async fn entries(services: &Services, caller: &Caller, id: &SandboxRef) -> Result<Vec<Entry>> {
    let sandbox = services.sandboxes.get(caller, id).await?;
    let entry = |timestamp, level, message| Entry { timestamp, level, message, fields: Map::new() };
    let created = Timestamp::from_unix_ms(sandbox.created_unix_ms);
    let mut entries = vec![entry(created, "info", format!("created from {}", sandbox.template))];
    let id = SandboxRef::from(&sandbox);
    let commands = match services.histories.commands(caller, &id).await {
        Err(error) if error.code == Code::AgentTooOld => services.commands.list(caller, &id).await,
        commands => commands,
    };
    for command in or_empty(commands)? {
        let exit_code = command.exit_code.map(|code| ("exit_code".to_owned(), code.to_string()));
        let fields = [("pid".to_owned(), command.pid.to_string())].into_iter().chain(exit_code);
        let started = entry(command.started_at, "info", format!("ran {}", command.argv.join(" ")));
        entries.push(Entry { fields: fields.collect(), ..started });
    }
    let traffic = or_empty(services.histories.network_log(caller, &id).await)?;
    for record in traffic.into_iter().filter(|record| record.outcome != NetworkOutcome::Allowed) {
        let message = format!("{} {}: {}", record.outcome, record.host, record.detail);
        entries.push(entry(record.first_at, "warn", message));
    }
    Ok(entries)
}
