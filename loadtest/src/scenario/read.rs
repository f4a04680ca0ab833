//! A scenario's file, all but its steps.

use std::time::Duration;

use coppice_client::api::{CreateSandbox, MAX_WAIT_S};
use coppice_proto::limits;

use super::{
    COUNT, RATE, Scenario, Target, operation, steps,
    table::{Result, TableReader},
};
use crate::arrivals::{Arrivals, Pattern};

const TIMEOUT: Duration = Duration::from_secs(60);

impl Scenario {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        // A script in a file from Windows must not reach the shell with carriage returns.
        let text = coppice_proto::text::strip_bom(text).replace("\r\n", "\n");
        let file = TableReader::parse(&text)?;
        let tables = ["description", "rounds", "arrivals", "sandbox", "limits", "target", "step"];
        file.allow_only("a scenario", &tables)?;

        let limits = file.table("limits")?;
        limits.allow_only("[limits]", &["in_flight", "timeout", "retry"])?;
        let timeout = limits.time("timeout")?.unwrap_or(TIMEOUT);
        if timeout.as_secs() > MAX_WAIT_S.into() {
            return Err(limits.error("timeout", "it may be an hour at most"));
        }
        let target = file.table("target")?;
        let rounds = file.integer("rounds", 1..=10_000)?.unwrap_or(1);
        let scenario = Self {
            name: name.into(),
            description: file.text("description")?.unwrap_or_default(),
            text: text.clone(),
            arrivals: arrivals(&file.table("arrivals")?)?,
            sandbox: sandbox(&file.table("sandbox")?)?,
            in_flight: limits.integer("in_flight", 1..=1_000_000)?.unwrap_or(1000),
            timeout,
            retry: limits.flag("retry")?.unwrap_or(false),
            target: self::target(&target)?,
            rounds,
            steps: steps::read(&file, rounds)?,
        };
        scenario.check_target().map_err(|why| target.error("operation", why))?;
        Ok(scenario)
    }

    pub fn check_target(&self) -> Result<(), String> {
        let (all, wanted) = (self.operations(), self.target.operation.as_str());
        let why = || format!("the scenario times no {wanted:?}; it times {}", all.join(", "));
        if all.contains(&wanted) { Ok(()) } else { Err(why()) }
    }
}

fn arrivals(keys: &TableReader) -> Result<Arrivals> {
    keys.allow_only("[arrivals]", &["pattern", "rate", "count", "duration"])?;
    let pattern = match keys.text("pattern")?.as_deref() {
        None | Some("random") => Pattern::Random,
        Some("even") => Pattern::Even,
        Some("burst") => Pattern::Burst,
        Some(_) => return Err(keys.error("pattern", "expected random, even or burst")),
    };
    let (rate, count) = (keys.number("rate", RATE)?, keys.integer("count", COUNT)?);
    let arrivals = Arrivals { pattern, rate, count, duration: keys.time("duration")? };
    arrivals.schedule(0).map_err(|(key, why)| keys.error(key, why))?;
    Ok(arrivals)
}

fn sandbox(keys: &TableReader) -> Result<CreateSandbox> {
    let sizes = ["template", "vcpus", "memory_mib", "disk_mib"];
    let rest = ["env", "worker_labels", "checkpoint_s", "failover", "timeline"];
    keys.allow_only("[sandbox]", &[&sizes[..], &rest].concat())?;
    let mut request = CreateSandbox::default();
    request.template = keys.text("template")?;
    request.vcpus = keys.integer("vcpus", limits::VCPUS)?;
    request.memory_mib = keys.integer("memory_mib", limits::MEMORY_MIB)?;
    request.disk_mib = keys.integer("disk_mib", limits::DISK_MIB)?;
    request.env.extend(keys.pairs("env")?);
    request.worker_labels.extend(keys.pairs("worker_labels")?);
    request.checkpoint_s = keys.integer("checkpoint_s", 1..=86_400)?.map(Some);
    request.failover = keys.flag("failover")?;
    request.timeline = keys.integer("timeline", limits::TIMELINE)?.map(Some);
    if request.memory_mib.is_some_and(|mib| mib % 2 == 1) {
        return Err(keys.error("memory_mib", "it must be even"));
    }
    Ok(request)
}

fn target(keys: &TableReader) -> Result<Target> {
    keys.allow_only("[target]", &["operation", "percentile", "latency", "errors_percent"])?;
    Ok(Target {
        operation: keys.text("operation")?.unwrap_or(operation::CREATE.into()),
        percentile: keys.number("percentile", Target::PERCENTILE)?.unwrap_or(99.0),
        latency_ms: keys.time("latency")?.map_or(2000.0, |time| time.as_secs_f64() * 1000.0),
        errors_percent: keys.number("errors_percent", Target::ERRORS_PERCENT)?.unwrap_or(1.0),
    })
}
