//! A report as one HTML file, which has no script and asks for nothing else.

mod chart;
mod charts;
mod html;

use self::html::Html;
use crate::{
    ramp::Limit,
    report::{Cause, Report, Severity, Stage},
    show::{bytes, count, counted, mebibytes, millis, number, percent, ratio, seconds},
};

const HEAD: &str = "<!doctype html><html lang=en><meta charset=utf-8>\
    <meta http-equiv=Content-Security-Policy \
    content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\
    <meta name=viewport content='width=device-width, initial-scale=1'>\
    <link rel=icon href='data:,'>";
const UNMEASURED: &str = "–";

impl Report {
    pub fn page(&self) -> String {
        let mut html = Html(format!("{HEAD}<style>{}</style>", include_str!("style.css")));
        html.text("title", format!("{}: a Coppice load test", self.scenario));
        html.within("main", |html| {
            self.summary(html);
            self.tiles(html);
            self.ramp(html);
            self.comparison_section(html);
            self.latency(html);
            self.section(html, "Over time", |html| {
                html.within("div class=charts", |html| {
                    charts::throughput(html, self);
                    charts::latencies(html, self);
                });
            });
            self.failures(html);
            self.costs(html);
            self.conditions_in_full(html);
        });
        html.0 + "</html>\n"
    }

    fn section(&self, html: &mut Html, title: &str, content: impl FnOnce(&mut Html)) {
        html.within("section", |html| {
            html.within("h2", |html| {
                html.words(title);
                self.mark(html);
            });
            content(html);
        });
    }

    fn mark(&self, html: &mut Html) {
        self.setting.figures.mark().into_iter().for_each(|it| html.text("small class=mark", it));
    }

    fn summary(&self, html: &mut Html) {
        html.within("header", |html| {
            let kind = if self.knee.is_some() { "ramp" } else { "load test" };
            html.note(format!("Coppice {kind} · {} · {}", self.url, self.started_at));
            html.text("h1", &self.scenario);
            html.text("p", &self.description);
            html.note(format!(
                "VMM: {} · Hardware: {}",
                self.setting.vmm(),
                self.setting.hardware()
            ));
        });
        html.within("section", |html| {
            html.within("ul class=findings", |html| {
                for finding in self.findings() {
                    let tag = match finding.severity {
                        Severity::Good => "li class=good",
                        Severity::Caution => "li class=caution",
                        Severity::Bad => "li class=bad",
                    };
                    html.text(tag, finding.text);
                }
            });
            html.note(format!("The target: {}.", self.target));
        });
    }

    fn tiles(&self, html: &mut Html) {
        let (stage, target) = (self.main_stage(), &self.target);
        let rate = |rate| format!("{}/s", number(rate));
        let load = match (&self.knee, stage.rate) {
            (Some(knee), _) => ("Highest rate held", knee.held.map(rate)),
            (None, Some(offered)) => ("Arrivals", Some(rate(offered))),
            (None, None) => ("Arrivals at once", Some(count(stage.arrivals))),
        };
        let tiles = [
            load,
            (
                &format!("{} p{}", target.operation, target.percentile),
                stage.latency_ms(target).map(millis),
            ),
            ("Failed", Some(percent(stage.failed_share()))),
            ("CPU per sandbox", stage.cpu_s().map(|s| millis(s * 1000.0))),
            ("Memory per VM", self.memory.map(|it| mebibytes(it.mib))),
            ("Per snapshot", stage.snapshot_bytes().map(bytes)),
        ];
        html.within("div class=tiles", |html| {
            for (name, value) in tiles {
                html.within("div class=tile", |html| {
                    html.text("span", name);
                    html.text("b", value.as_deref().unwrap_or(UNMEASURED));
                    match value {
                        Some(_) => self.mark(html),
                        None => html.text("span", "none measured"),
                    }
                });
            }
        });
    }

    fn ramp(&self, html: &mut Html) {
        let (Some(knee), target) = (&self.knee, &self.target) else { return };
        let row = |stage: &Stage| {
            let held = (!stage.cut_short).then(|| stage.holds(target));
            let cells = [
                format!("{}/s", number(stage.effective_rate())),
                count(stage.arrivals),
                count(stage.failed),
                stage.latency_ms(target).map_or(UNMEASURED.into(), millis),
                held.map_or("cut short", |held| if held { "held" } else { "missed" }).into(),
            ];
            (held, cells)
        };
        self.section(html, "The knee", |html| {
            html.within("div class=charts", |html| charts::knee(html, self));
            let latency = format!("{} p{}", target.operation, target.percentile);
            let header = ["Rate, as tried", "Arrivals", "Failed", &latency, "Target"];
            html.table("table", header, self.stages.iter().map(row));
            if let Some(limit @ Limit { evidence, unseen, .. }) = &knee.limit {
                html.text("h3", limit);
                html.within("ul", |html| evidence.iter().for_each(|line| html.text("li", line)));
                html.note(format!("Not seen: {}.", unseen.join("; ")));
            }
        });
    }

    fn comparison_section(&self, html: &mut Html) {
        let Some(earlier) = &self.comparison else { return };
        self.section(html, "Beside an earlier run", |html| {
            html.note(format!(
                "Run {}, of {}. Changes over a tenth are coloured.",
                earlier.run, earlier.started_at
            ));
            html.within("ul", |html| earlier.differences.iter().for_each(|it| html.text("li", it)));
            let rows = earlier.changes.iter().map(|change| (change.is_better(), change.cells()));
            html.table("table", ["Figure", "Earlier", "Now", "Change"], rows);
        });
    }

    fn latency(&self, html: &mut Html) {
        let stage = self.main_stage();
        let at =
            self.knee.as_ref().map(|_| format!(" at {} a second", number(stage.effective_rate())));
        self.section(html, &format!("Latency{}", at.unwrap_or_default()), |html| {
            html.within("div class=table-and-chart", |html| {
                let header = ["Operation", "Done", "Failed", "p50", "p90", "p99", "Max"];
                html.table("table", header, stage.operations.iter().map(|it| (None, it.cells())));
                charts::percentiles(html, stage);
            });
            html.note(
                "Each time counts from when the operation was due. Timeouts are in the \
                 percentiles, and refusals are not.",
            );
        });
    }

    fn failures(&self, html: &mut Html) {
        for (title, causes) in
            [("Errors", self.causes(|it| &it.errors)), ("Retried", self.causes(|it| &it.retried))]
        {
            let row = |it: Cause| (None, [it.cause, it.operation, count(it.count), it.example]);
            if !causes.is_empty() {
                self.section(html, title, |html| {
                    let header = ["Cause", "Operation", "Count", "The first"];
                    html.table("table class=prose", header, causes.into_iter().map(row));
                });
            }
        }
    }

    fn costs(&self, html: &mut Html) {
        let stage @ Stage { usage, .. } = self.main_stage();
        let unknown = |why: &str| match self.setting.fleet {
            Some(_) => format!("not measured: {why}"),
            None => "not measured, as that needs an admin key".into(),
        };
        let memory = self.memory.map(|it| {
            let [mib, error] = [it.mib, it.standard_error_mib].map(mebibytes);
            format!("{mib} ± {error} for each further VM, from {}", counted(it.readings, "reading"))
        });
        let cpu = stage
            .cpu_s()
            .map(|s| format!("{}, beyond the hosts' use before the run", millis(s * 1000.0)));
        let facts = [
            ("Time with a VM", seconds(ratio(usage.vm_s, usage.sandboxes as f64))),
            (
                "Processor time",
                cpu.unwrap_or_else(|| unknown("it did not stand out from the hosts' other work")),
            ),
            (
                "Memory on the host",
                memory.unwrap_or_else(|| unknown("it was lost in the noise; try more sandboxes")),
            ),
            (
                "Memory in the guest",
                usage.guest_memory_mib.map_or("not measured".into(), |it| {
                    format!("{}, by its own count", mebibytes(it))
                }),
            ),
        ];
        self.section(html, "What a sandbox costs", |html| {
            html.facts(facts);
            let rows = usage.saves.iter().map(|(step, saves)| {
                let mean = |all: u64| bytes(ratio(all as f64, saves.count as f64));
                let (changed, uploaded) = (mean(saves.changed_bytes), mean(saves.uploaded_bytes));
                (
                    None,
                    [
                        step.clone(),
                        count(saves.count),
                        changed,
                        uploaded,
                        bytes(saves.largest_bytes as f64),
                    ],
                )
            });
            if !usage.saves.is_empty() {
                let header = [
                    "Snapshots, by step",
                    "Count",
                    "Mean changed",
                    "Mean uploaded",
                    "Most uploaded",
                ];
                html.table("table", header, rows);
            }
            html.within("div class=charts", |html| charts::hosts(html, self));
        });
    }

    fn conditions_in_full(&self, html: &mut Html) {
        let (setting, strain) = (&self.setting, self.main_stage().generator);
        let cluster = setting.fleet.as_ref().map(|fleet| {
            let releases = Vec::from_iter(fleet.releases.iter().cloned()).join(" and ");
            let (schedulers, workers) =
                (counted(fleet.schedulers, "scheduler"), counted(fleet.workers, "worker"));
            ("Cluster", format!("{schedulers} and {workers}, of release {releases}"))
        });
        let generator = format!(
            "Release {}, with {}{}. It took {} of them, and its timers were {} late at p99",
            self.release,
            counted(setting.generator_cpus.into(), "processor"),
            if setting.generator_on_a_worker { " on a worker's host" } else { "" },
            percent(strain.cpu_share),
            millis(strain.late_p99_ms)
        );
        let facts = [
            ("VMM", setting.vmm()),
            ("Hardware", setting.hardware()),
            ("Sandbox", setting.sandbox.to_string()),
            ("Warm pool", if setting.pool == 0 { "none".into() } else { setting.pool.to_string() }),
            ("Generator", generator),
            ("Run", format!("{}, with the seed {}", self.run, self.seed)),
        ];
        html.within("section", |html| {
            html.text("h2", "The setting");
            html.facts(cluster.into_iter().chain(facts));
            html.within("details", |html| {
                html.text("summary", "The scenario's file, before any flags");
                html.text("pre", &self.scenario_text);
            });
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::report::{Cause, GuestKind, samples};

    #[test]
    fn no_text_of_a_users_or_a_servers_becomes_markup() {
        const TEXT: &str = "'\"></title></pre></svg><script>\u{202e}";
        let mut report = samples::report();
        let text = || TEXT.to_owned();
        (report.scenario, report.description, report.scenario_text) = (text(), text(), text());
        (report.url, report.run, report.target.operation) = (text(), text(), text());
        report.setting.sandbox.template = text();
        report.setting.fleet.as_mut().unwrap().hosts[0].cpu_model = text();
        report.stages[0].operations[0].name = text();
        report.stages[0].errors =
            vec![Cause { cause: text(), operation: text(), count: 1, example: text() }];
        report.compare_with(&samples::report());
        let page = report.page();
        assert!(page.matches("&#60;script&#62;").count() > 12);
        assert!(!page.contains("<script") && !page.contains('\u{202e}') && !page.contains("'\">"));
    }

    #[test]
    fn only_emulated_and_simulated_figures_are_marked() {
        let mut report = samples::report();
        assert!(!report.page().contains("class=mark"));
        for (figures, word) in
            [(GuestKind::Emulated, "emulated"), (GuestKind::Simulated, "simulated")]
        {
            report.setting.figures = figures;
            assert!(report.page().matches(&format!("class=mark>{word}<")).count() >= 8);
        }
    }
}
