//! A scenario's file, all but its steps.

use std::time::Duration;

use coppice_client::api::{CreateSandbox, MAX_WAIT_S};
use coppice_proto::limits;

use super::{
    COUNT, RATE, Scenario, Target,
    keys::{Keys, Result},
    operation, steps,
};
use crate::arrivals::{Arrivals, Pattern};

const TIMEOUT: Duration = Duration::from_secs(60);

impl Scenario {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        // A script in a file from Windows must not reach the shell with carriage returns.
        let text = coppice_proto::text::strip_bom(text).replace("\r\n", "\n");
        let file = Keys::parse(&text)?;
        let tables = ["description", "rounds", "arrivals", "sandbox", "limits", "target", "step"];
        file.only("a scenario", &tables)?;

        let limits = file.table("limits")?;
        limits.only("[limits]", &["in_flight", "timeout", "retry"])?;
        let timeout = limits.time("timeout")?.unwrap_or(TIMEOUT);
        if timeout.as_secs() > MAX_WAIT_S.into() {
            return Err(limits.mistake("timeout", "it may be an hour at most"));
        }
        let target = file.table("target")?;
        let rounds = file.whole("rounds", 1..=10_000)?.unwrap_or(1);
        let scenario = Self {
            name: name.into(),
            description: file.text("description")?.unwrap_or_default(),
            text: text.clone(),
            arrivals: arrivals(&file.table("arrivals")?)?,
            sandbox: sandbox(&file.table("sandbox")?)?,
            in_flight: limits.whole("in_flight", 1..=1_000_000)?.unwrap_or(1000),
            timeout,
            retry: limits.flag("retry")?.unwrap_or(false),
            target: self::target(&target)?,
            rounds,
            steps: steps::read(&file, rounds)?,
        };
        scenario.check_target().map_err(|why| target.mistake("operation", why))?;
        Ok(scenario)
    }

    pub fn check_target(&self) -> Result<(), String> {
        let (all, wanted) = (self.operations(), self.target.operation.as_str());
        let why = || format!("the scenario times no {wanted:?}; it times {}", all.join(", "));
        if all.contains(&wanted) { Ok(()) } else { Err(why()) }
    }
}

fn arrivals(keys: &Keys) -> Result<Arrivals> {
    keys.only("[arrivals]", &["pattern", "rate", "count", "duration"])?;
    let pattern = match keys.text("pattern")?.as_deref() {
        None | Some("random") => Pattern::Random,
        Some("even") => Pattern::Even,
        Some("burst") => Pattern::Burst,
        Some(_) => return Err(keys.mistake("pattern", "expected random, even or burst")),
    };
    let (rate, count) = (keys.number("rate", RATE)?, keys.whole("count", COUNT)?);
    let arrivals = Arrivals { pattern, rate, count, duration: keys.time("duration")? };
    arrivals.schedule(0).map_err(|(key, why)| keys.mistake(key, why))?;
    Ok(arrivals)
}

fn sandbox(keys: &Keys) -> Result<CreateSandbox> {
    let sizes = ["template", "vcpus", "memory_mib", "disk_mib"];
    let rest = ["env", "worker_labels", "checkpoint_s", "failover"];
    keys.only("[sandbox]", &[sizes, rest].concat())?;
    let mut request = CreateSandbox::default();
    request.template = keys.text("template")?;
    request.vcpus = keys.whole("vcpus", limits::VCPUS)?;
    request.memory_mib = keys.whole("memory_mib", limits::MEMORY_MIB)?;
    request.disk_mib = keys.whole("disk_mib", limits::DISK_MIB)?;
    request.env.extend(keys.pairs("env")?);
    request.worker_labels.extend(keys.pairs("worker_labels")?);
    request.checkpoint_s = keys.whole("checkpoint_s", 1..=86_400)?.map(Some);
    request.failover = keys.flag("failover")?;
    if request.memory_mib.is_some_and(|mib| mib % 2 == 1) {
        return Err(keys.mistake("memory_mib", "it must be even"));
    }
    Ok(request)
}

fn target(keys: &Keys) -> Result<Target> {
    keys.only("[target]", &["operation", "percentile", "latency", "errors_percent"])?;
    Ok(Target {
        operation: keys.text("operation")?.unwrap_or(operation::CREATE.into()),
        percentile: keys.number("percentile", Target::PERCENTILE)?.unwrap_or(99.0),
        latency_ms: keys.time("latency")?.map_or(2000.0, |time| time.as_secs_f64() * 1000.0),
        errors_percent: keys.number("errors_percent", Target::ERRORS_PERCENT)?.unwrap_or(1.0),
    })
}
