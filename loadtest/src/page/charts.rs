//! The charts of a report.

use super::{
    chart::{Axis, Chart, GREY, Line, RED, Scale},
    html::Html,
};
use crate::{
    report::{Operation, Report, Sample, Stage, TimeBucket},
    scenario::operation::{CHECK, CREATE, DELETE, MARK},
    show::{millis, number, percent, ratio},
};

const TIME: Axis = Axis { label: |s| format!("{} s", number(s)), scale: Scale::Linear(0.0) };
const LATENCY: Axis = Axis { label: millis, scale: Scale::Log };
const RATE: Axis = Axis { label: |it| format!("{}/s", number(it)), scale: Scale::Linear(0.0) };
const COUNT: Axis = Axis { label: number, scale: Scale::Whole(1.0) };
const SHARE: Axis = Axis { label: percent, scale: Scale::Linear(1.0) };

type Runs = Vec<Vec<(f64, f64)>>;

pub fn knee(html: &mut Html, Report { stages, target, .. }: &Report) {
    let mut stages = Vec::from_iter(stages.iter().filter(|stage| !stage.cut_short));
    stages.sort_by(|a, b| a.effective_rate().total_cmp(&b.effective_rate()));
    let by_rate = |of: &dyn Fn(&Stage) -> Option<f64>| {
        vec![stages.iter().filter_map(|stage| Some((stage.effective_rate(), of(stage)?))).collect()]
    };
    let level = |value| {
        vec![vec![(0.0, value), (stages.last().map_or(0.0, |it| it.effective_rate()), value)]]
    };
    let chart = |title, y, lines| Chart { title, x: RATE, y, lines, bands: Vec::new() };
    let median = |stage: &Stage| stage.operation(&target.operation)?.percentile_ms(50.0);
    let lines = vec![
        Line::new(format!("p{}", target.percentile), 1, by_rate(&|it| it.latency_ms(target))),
        Line::new("p50", 0, by_rate(&median)),
        Line::new("target", GREY, level(target.latency_ms)).dashed(),
    ];
    chart(format!("{} against the rate", target.operation), LATENCY, lines).draw(html);
    let each_second = |count: u64, stage: &Stage| {
        Some(ratio(count as f64, stage.arrivals as f64) * stage.effective_rate())
    };
    let lines = vec![
        Line::new("completed", 2, by_rate(&|it| each_second(it.completed, it))),
        Line::new("failed", RED, by_rate(&|it| each_second(it.failed, it))),
        Line::new("offered", GREY, by_rate(&|it| it.rate)).dashed(),
    ];
    chart("Outcomes against the rate".into(), RATE, lines).draw(html);
}

/// The chart of latency by percentile. Each step of `x` adds a nine: p90, p99, p99.9.
pub fn percentiles(html: &mut Html, stage: &Stage) {
    let label = |nines: f64| format!("p{}", (1e6 - 10_f64.powf(6.0 - nines)).round() / 1e4);
    let x = Axis { label, scale: Scale::Whole(1.0) };
    let line = |(colour, operation): (usize, &Operation)| {
        let count: f64 = operation.histogram.iter().map(|(_, count)| *count as f64).sum();
        let last = count.log10().clamp(0.0, 6.0);
        let points = (0..=40).map(|step| last * f64::from(step) / 40.0).filter_map(|nines| {
            Some((nines, operation.percentile_ms(100.0 - 10_f64.powf(2.0 - nines))?))
        });
        let mut points = Vec::from_iter(points);
        points.dedup();
        Line::new(&operation.name, colour, vec![points])
    };
    let lines = stage.operations.iter().filter(|it| is_charted(it)).enumerate().map(line).collect();
    Chart { title: "By percentile".into(), x, y: LATENCY, lines, bands: Vec::new() }.draw(html);
}

pub fn throughput(html: &mut Html, report: &Report) {
    let each_second = |of: &dyn Fn(&Operation, &TimeBucket) -> u64| -> Runs {
        let run = |stage: &Stage| {
            let length = stage.operations.iter().map(|it| it.timeline.len()).max().unwrap_or(0);
            let point = |index| {
                let counts = stage
                    .operations
                    .iter()
                    .filter_map(|it| Some(of(it, it.timeline.get(index)?) as f64));
                (middle(stage, index), ratio(counts.sum(), stage.moment_s))
            };
            (0..length).map(point).collect()
        };
        report.stages.iter().map(run).collect()
    };
    let only = |name| each_second(&|it, moment| if it.name == name { moment.succeeded } else { 0 });
    let offered = |stage: &Stage| {
        let ends = [stage.began_s, stage.began_s + stage.window_s.min(stage.took_s)];
        ends.into_iter().filter_map(|at| Some((at, stage.rate?))).collect()
    };
    let mut lines =
        vec![Line::new("creates", 0, only(CREATE)), Line::new("deletes", 2, only(DELETE))];
    if report.stages.iter().any(|stage| stage.failed > 0) {
        lines.push(Line::new("failed operations", RED, each_second(&|_, moment| moment.failed)));
    }
    lines.push(Line::new("offered", GREY, report.stages.iter().map(offered).collect()).dashed());
    over_time(report, "Throughput", RATE, lines).draw(html);

    let lines = vec![
        Line::new("arrivals under way", 0, sampled(report, |it| Some(it.in_flight as f64))),
        Line::new("VMs in the cluster", 1, sampled(report, |it| Some(it.vms? as f64))),
        Line::new("ready in the pool", 2, sampled(report, |it| it.pool_ready.map(f64::from))),
    ];
    over_time(report, "At once", COUNT, lines).draw(html);
}

pub fn latencies(html: &mut Html, report: &Report) {
    for Operation { name, .. } in report.main_stage().operations.iter().filter(|it| is_charted(it))
    {
        let runs = |of: fn(&TimeBucket) -> Option<f64>| {
            let run = |stage: &Stage| {
                let moments = stage.operation(name).into_iter().flat_map(|it| &it.timeline);
                moments
                    .enumerate()
                    .filter_map(|(at, it)| Some((middle(stage, at), of(it)?)))
                    .collect()
            };
            report.stages.iter().map(run).collect()
        };
        let mut lines = vec![
            Line::new("p50", 0, runs(|it| it.p50_ms)),
            Line::new("p99", 1, runs(|it| it.p99_ms)),
        ];
        if *name == report.target.operation {
            let level = [0.0, end(report)].map(|at| (at, report.target.latency_ms));
            lines.push(Line::new("target", GREY, vec![level.into()]).dashed());
        }
        over_time(report, &format!("Latency of {name}"), LATENCY, lines).draw(html);
    }
}

pub fn hosts(html: &mut Html, report: &Report) {
    let reserved = |it: &Sample| it.reserved_shares?.into_iter().reduce(f64::max);
    let lines = vec![
        Line::new("processors", 0, sampled(report, |it| it.cpu_share)),
        Line::new("memory", 1, sampled(report, |it| it.memory_share)),
        Line::new("disk", 4, sampled(report, |it| it.disk_share)),
        Line::new("reserved, of all on offer", 2, sampled(report, reserved)),
    ];
    over_time(report, "In use on the fullest host", SHARE, lines).draw(html);

    let used = |it: &Sample| Some(it.memory_mib? as f64);
    let all = report.stages.iter().flat_map(|stage| &stage.samples);
    let least = all.filter_map(used).reduce(f64::min).unwrap_or_default();
    let lines = vec![Line::new("all hosts", 1, sampled(report, |it| Some(used(it)? - least)))];
    let y = Axis { label: |mib| format!("{} MiB", number(mib)), scale: Scale::Whole(1.0) };
    over_time(report, "Memory in use, above the run's least", y, lines).draw(html);
}

/// The generator's own `mark` and `check` operations appear only in the table.
fn is_charted(operation: &Operation) -> bool {
    ![MARK, CHECK].contains(&operation.name.as_str())
}

fn over_time(report: &Report, title: &str, y: Axis, lines: Vec<Line>) -> Chart {
    let band = |it: &Stage| (it.began_s, it.began_s + it.took_s, (RATE.label)(it.effective_rate()));
    let bands = report.stages.iter().filter(|_| report.knee.is_some()).map(band).collect();
    Chart {
        title: title.into(),
        x: Axis { scale: Scale::Linear(end(report)), ..TIME },
        y,
        lines,
        bands,
    }
}

fn sampled(report: &Report, of: impl Fn(&Sample) -> Option<f64>) -> Runs {
    let run = |stage: &Stage| {
        stage.samples.iter().filter_map(|it| Some((stage.began_s + it.at_s, of(it)?))).collect()
    };
    report.stages.iter().map(run).collect()
}

fn middle(stage: &Stage, moment: usize) -> f64 {
    stage.began_s + ((moment as f64 + 0.5) * stage.moment_s).min(stage.took_s)
}

fn end(report: &Report) -> f64 {
    report.stages.last().map_or(0.0, |stage| stage.began_s + stage.took_s)
}
