//! Breaks an operation's latency down by component, using the spans of its trace.

mod critical_path;

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, TcpListener},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use coppice_tests::{
    Dev, DevOptions,
    fleet::{Collector, Span},
};
use reqwest::Method;
use serde_json::{Value, json};

use self::critical_path::Shares;
use crate::{
    earlier,
    figure::{Figure, Measurement, Target},
    groups::first_command::{discard, plain_sandbox},
    sampling::{millis, percentile, samples},
    servers::Servers,
};

const OPERATIONS: [&str; 4] = ["create", "suspend", "resume", "branch"];
const OWNERS: [&str; 4] = ["coppice", "store", "vmm", "guest"];
/// Coppice's time outside every phase: the calls between the client and each role.
const CALLS: &str = "coppice.calls";

/// Each request as the span of its client, in which the cluster's spans lie.
type Requests = Vec<Span>;

pub async fn breakdown(_: &Servers) -> Result<Measurement> {
    let mut builds = vec![TracedDev::start(DevOptions::default().seeded()).await?];
    if earlier::is_baseline() {
        builds.push(TracedDev::start(earlier::dev_options()?).await?);
    }
    let rounds = samples(30, 5);
    for _ in 0..rounds {
        for build in &mut builds {
            build.requests.extend(run_lifecycle(&build.dev).await?);
        }
    }
    let mut figures = builds.remove(0).finish().await?;
    let (baselines, source) = match builds.pop() {
        Some(build) => {
            (build.finish().await?, "the build that --baseline names, in turn with ours")
        }
        None => (Vec::new(), "none, since --baseline names no build"),
    };
    for figure in &mut figures {
        figure.baseline = baselines.iter().find(|it| it.name == figure.name).map(|it| it.ours);
        if figure.baseline.is_some() && figure.name.ends_with(", coppice") {
            figure.target = Some(Target::RatioAtMost(0.5));
        }
    }
    Ok(Measurement {
        method: format!(
            "From each request to its answer, on `coppice dev` with a folder for its store and \
             standby off. Each moment counts for the span that the answer was waiting on. The \
             VMM's and the guest's spans include their waits for pages. Medians of {rounds}, so \
             the parts need not add up. Baseline: {source}."
        ),
        figures,
    })
}

/// A `coppice dev`, the collector of its spans, and the requests that count.
struct TracedDev {
    dev: Arc<Dev>,
    collector: Collector,
    requests: Requests,
}

impl TracedDev {
    async fn start(options: DevOptions) -> Result<Self> {
        let collector = Collector::start(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?)?;
        let options = options.env("COPPICE_OTLP_ENDPOINT", &collector.url);
        let dev = Dev::start(options.env("COPPICE_TRACE_SAMPLE_RATIO", 0)).await?;
        // The first prepares the template.
        run_lifecycle(&dev).await?;
        Ok(Self { dev, collector, requests: Requests::new() })
    }

    async fn finish(self) -> Result<Vec<Figure>> {
        // It sends its last spans as it stops.
        self.dev.close().await?;
        let (spans, mut figures) = (self.collector.spans(), Vec::new());
        for operation in OPERATIONS {
            let own = self.requests.iter().filter(|request| request.name == operation);
            let shares = Vec::from_iter(own.map(|request| critical_path::shares(request, &spans)));
            let reached_the_vmm = |it: &Shares| it.keys().any(|name| name.starts_with("vmm."));
            ensure!(shares.iter().all(reached_the_vmm), "the trace of a {operation} lacks the VMM");
            figures.extend(summarise(operation, &shares));
        }
        Ok(figures)
    }
}

async fn run_lifecycle(dev: &Arc<Dev>) -> Result<Requests> {
    let (create, made) = call(dev, "create", "", serde_json::to_value(plain_sandbox())?).await?;
    let guest = dev.guest(made["id"].as_str().context("a sandbox has an id")?);
    let path = |verb: &str| format!("/{}/{verb}", &*guest);
    guest.write("/root/work", &[b'x'; 16 << 10]).await?;
    let (suspend, _) = call(dev, "suspend", &path("suspend"), Value::Null).await?;
    guest.wait_released().await?;
    let (resume, _) = call(dev, "resume", &path("resume"), json!({})).await?;
    guest.write("/root/work", &[b'y'; 16 << 10]).await?;
    let (branch, made) = call(dev, "branch", &path("branch"), json!({"count": 1})).await?;
    let copy = dev.guest(made["items"][0]["id"].as_str().context("a branch has a copy")?);
    for guest in [copy, guest] {
        discard(dev, &guest).await?;
    }
    Ok(vec![create, suspend, resume, branch])
}

async fn call(dev: &Dev, name: &str, path: &str, body: Value) -> Result<(Span, Value)> {
    let (trace, id) =
        (hex::encode(rand::random::<[u8; 16]>()), hex::encode(rand::random::<[u8; 8]>()));
    let request = dev.http(Method::POST, &format!("/v1/sandboxes{path}"));
    let request = request.header("traceparent", format!("00-{trace}-{id}-01"));
    let began = SystemTime::UNIX_EPOCH.elapsed()?;
    let response = if body.is_null() { request } else { request.json(&body) }.send().await?;
    ensure!(response.status().is_success(), "{name}: {}", response.text().await?);
    let answer = response.json().await?;
    let time = began..SystemTime::UNIX_EPOCH.elapsed()?;
    Ok((Span { trace, id, name: name.into(), time, ..Span::default() }, answer))
}

/// The whole, and then each owner's part with its phases below it.
fn summarise(operation: &str, samples: &[Shares]) -> Vec<Figure> {
    let phase = |span: &str| match span.split_once('.') {
        Some((owner, _)) if OWNERS.contains(&owner) => span.to_owned(),
        _ => CALLS.to_owned(),
    };
    let mut parts = BTreeMap::<String, Vec<Duration>>::new();
    for (nth, shares) in samples.iter().enumerate() {
        for (span, time) in shares {
            let phase = phase(span);
            let owner = phase.split('.').next().unwrap_or_default().to_owned();
            for part in ["all".to_owned(), owner, phase] {
                parts.entry(part).or_insert_with(|| vec![Duration::ZERO; samples.len()])[nth] +=
                    *time;
            }
        }
    }
    let figure = |(part, mut times): (String, Vec<Duration>)| {
        times.sort();
        Figure::new(format!("{operation}, {part}"), "ms", millis(percentile(&times, 50)))
    };
    parts.into_iter().map(figure).collect()
}
