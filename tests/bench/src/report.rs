//! The table, which is printed as the figures come, and the JSON file.

use std::{fs, num::NonZero, path::Path, thread};

use anyhow::{Context, Result};
use coppice_tests::{Settings, host::status_field};
use serde_json::json;

use crate::{
    figure::{Figure, Measurement},
    groups::{Bench, Subject},
    sampling::is_quick,
};

const WIDTH: usize = 100;

pub struct Report {
    /// The figures so far, each under its full name with any "emulated" or "quick" label.
    figures: Vec<Figure>,
}

impl Report {
    pub fn begin() -> Result<Self> {
        println!("Machine: {}", machine()?);
        if Settings::get().in_lab {
            println!("VMM:     Firecracker in the lab VM, where the host is emulated as well");
        } else if is_emulated() {
            println!("VMM:     QEMU, emulated: guest code runs about 20 times slower than on KVM");
        } else {
            println!("VMM:     Firecracker on KVM");
        }
        if cfg!(debug_assertions) {
            println!("Build:   debug, so the times say nothing of a release");
        }
        if is_quick() {
            println!("Quick:   few samples of little data, so these are not measurements");
        }
        Ok(Self { figures: Vec::new() })
    }

    pub fn add(&mut self, bench: &Bench, Measurement { method, figures }: Measurement) {
        let emulated = Settings::get().in_lab || bench.subject == Subject::Guests && is_emulated();
        let marks = [(emulated, " (emulated)"), (is_quick(), " (quick)")];
        let marks: String = marks.iter().filter(|(on, _)| *on).map(|(_, mark)| *mark).collect();
        println!("\n{}{marks}", bench.name);
        print_wrapped(&method);
        print_row(["", "ours", "baseline", "", "ratio", "target", ""]);
        for figure in figures {
            let number = |value: Option<f64>, places: usize| {
                value.map_or("-".into(), |value| format!("{value:.places$}"))
            };
            print_row([
                &figure.name,
                &number(Some(figure.ours), 2),
                &number(figure.baseline, 2),
                figure.unit,
                &number(figure.ratio(), 3),
                &figure.target.map(|target| target.to_string()).unwrap_or_default(),
                figure.met().map_or("", |met| if met { "met" } else { "MISSED" }),
            ]);
            let name = format!("{}: {}{marks}", bench.name, figure.name);
            self.figures.push(Figure { name, ..figure });
        }
    }

    pub fn end(self, json: Option<&Path>) -> Result<()> {
        let with = |verdict| self.figures.iter().filter(move |it| it.met() == Some(verdict));
        println!("\nTargets: {} met, {} missed", with(true).count(), with(false).count());
        with(false).for_each(|figure| println!("  MISSED {}", figure.name));

        let Some(path) = json else { return Ok(()) };
        let entry = |figure: &Figure| {
            json!({
                "name": figure.name,
                "ours": figure.ours,
                "baseline": figure.baseline,
                "unit": figure.unit,
                "ratio": figure.ratio(),
                "target": figure.target.map(|target| target.to_string()),
                "met": figure.met(),
            })
        };
        let list = serde_json::to_string_pretty(&Vec::from_iter(self.figures.iter().map(entry)))?;
        fs::write(path, list + "\n").with_context(|| format!("writing {}", path.display()))
    }
}

fn is_emulated() -> bool {
    Settings::get().vmm == "qemu"
}

fn machine() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or("an unnamed processor", |(_, model)| model);
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let gib = status_field(Path::new("/proc/meminfo"), "MemTotal")?.parse::<u64>()? >> 20;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let load = fs::read_to_string("/proc/loadavg")?;
    let load = load.split(' ').next().unwrap_or_default();
    Ok(format!("{model}, {cores} cores, {gib} GiB, Linux {}, load {load}", kernel.trim()))
}

fn print_row([name, ours, baseline, unit, ratio, target, verdict]: [&str; 7]) {
    let row =
        format!("  {name:<34}{ours:>10}{baseline:>10} {unit:<6}{ratio:>7}  {target:<15}{verdict}");
    println!("{}", row.trim_end());
}

fn print_wrapped(text: &str) {
    let mut line = String::new();
    for word in text.split_whitespace() {
        if line.len() + word.len() + 2 > WIDTH {
            println!(" {}", std::mem::take(&mut line));
        }
        line.extend([" ", word]);
    }
    println!(" {line}");
}
