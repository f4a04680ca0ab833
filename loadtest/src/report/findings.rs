//! A report in a few sentences, for the terminal and the top of the page.

use super::{Report, Stage, cause};
use crate::show::{counted, number, percent, ratio, seconds};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Good,
    Caution,
    Bad,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub severity: Severity,
    pub text: String,
}

impl Report {
    pub fn findings(&self) -> Vec<Finding> {
        let mut all = vec![self.outcome()];
        all.extend(self.correctness_findings());
        all.extend(self.warnings().into_iter().map(|text| (Severity::Caution, text)));
        all.into_iter().map(|(severity, text)| Finding { severity, text }).collect()
    }

    fn outcome(&self) -> (Severity, String) {
        let (stage, target) = (self.main_stage(), &self.target);
        let Some(knee) = &self.knee else {
            let (severity, verb) = match stage.holds(target) {
                _ if stage.cut_short => (Severity::Caution, "not put to the test"),
                true => (Severity::Good, "held"),
                false => (Severity::Bad, "missed"),
            };
            return (severity, format!("The target was {verb}: {}.", stage.score(target)));
        };
        let rate = |rate| format!("{} arrivals a second", number(rate));
        let (severity, text) = match (knee.held, knee.missed) {
            (Some(held), Some(missed)) => (
                Severity::Good,
                format!("The knee is at {}; {} missed.", rate(held), number(missed)),
            ),
            (Some(held), None) => (
                Severity::Good,
                format!("Every rate held, up to {}. The knee is higher.", rate(held)),
            ),
            (None, Some(missed)) => {
                (Severity::Bad, format!("No rate held, down to {}.", rate(missed)))
            }
            (None, None) => (Severity::Caution, "No stage was finished.".into()),
        };
        (severity, knee.limit.iter().fold(text, |text, limit| format!("{text} {limit}")))
    }

    fn correctness_findings(&self) -> Vec<(Severity, String)> {
        let mut all = Vec::new();
        let errors = || self.stages.iter().flat_map(|stage| &stage.errors);
        for (cause, what) in [
            (cause::LOST, "Something acknowledged was lost"),
            (cause::WRONG, "A result was wrong"),
            (cause::UNVERIFIED, "Whether anything was lost could not be found out"),
        ] {
            if let Some(first) = errors().find(|it| it.cause == cause) {
                let times = counted(self.errors(cause), "sandbox");
                all.push((
                    Severity::Bad,
                    format!("{what}, in {times}. The first: {}", first.example),
                ));
            }
        }
        if let Some(first) = self.strays.first() {
            let strays = counted(self.strays.len() as u64, "sandbox");
            let why = "A delete was lost, or a create had two effects";
            all.push((
                Severity::Bad,
                format!("{why}: {strays} turned up at the end. The first: {first}"),
            ));
        }
        all.extend(self.unlisted.iter().map(|why| {
            (Severity::Bad, format!("It is not known whether sandboxes were left over: {why}."))
        }));
        if all.is_empty() {
            let checks = counted(self.stages.iter().map(|stage| stage.checks).sum(), "check");
            all.push((Severity::Good, format!("{checks} found nothing wrong, and nothing lost.")));
        }
        all.extend(self.unswept.iter().map(|why| {
            let remedy = format!("`coppice loadtest clean {}` tries again", self.run);
            (Severity::Bad, format!("What the run made could not be removed: {why}. {remedy}."))
        }));
        all
    }

    fn warnings(&self) -> Vec<String> {
        let mut all = Vec::from_iter(self.setting.figures.warning().map(String::from));
        if self.interrupted {
            all.push("The run was interrupted, so these are the figures of a part.".into());
        }
        let strained = |stage: &&Stage| !stage.generator_limits().is_empty();
        if let Some(stage) = self.stages.iter().find(strained) {
            let at = stage.rate.map(|rate| format!(" at {} a second", number(rate)));
            let (at, signs) = (at.unwrap_or_default(), stage.generator_limits().join(", and "));
            all.push(format!("The generator was itself a limit{at}: {signs}."));
        }
        let busy = self.setting.fleet.as_ref().and_then(|fleet| fleet.idle_cpu_share);
        if let Some(busy) = busy.filter(|busy| *busy > 0.2) {
            let busy = percent(busy);
            all.push(format!("The workers' hosts were {busy} busy before the run began."));
        }
        if self.setting.fleet.is_none() {
            all.push(
                "The key is no admin's, so the workers' hardware and load were not seen.".into(),
            );
        }
        let Stage { usage, window_s, .. } = self.main_stage();
        let life = ratio(usage.vm_s, usage.sandboxes as f64);
        if self.knee.is_some() && life * 2.0 > *window_s {
            all.push(format!(
                "A sandbox lived {}, and a stage lasted only {}. Longer ones may miss sooner.",
                seconds(life),
                seconds(*window_s)
            ));
        }
        all
    }
}
