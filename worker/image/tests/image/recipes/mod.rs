//! Dockerfiles and contexts, by the plans that come of them.

mod contexts;
mod downloads;
mod keys;
mod mounts;
mod reading;
mod steps;
mod triggers;

use std::{collections::BTreeMap, path::Path};

use coppice_image::{
    Action, Base, Budget, Context, Digest, Files, Ignore, Location, Placement, Plan, Program,
    Recipe, Result, Run, Settings, Source, pack,
};

use crate::{assert_fails, dir, listing, seeded};

/// An image has a layer for each letter of its name.
fn base(source: &Source) -> Base {
    let env = [("PATH".into(), "/bin".into())].into();
    let settings = Settings { env, cmd: vec!["sh".into()], ..Settings::default() };
    match source {
        Source::Image(name) => {
            Base::Image { layers: name.bytes().map(|it| Digest::of(&[it])).collect(), settings }
        }
        Source::Template(name) => Base::Template { version: name.clone(), settings },
    }
}

fn plan_recipe(recipe: &Recipe, context: &Context) -> Result<Plan> {
    let bases = recipe.sources().map(|source| (source.clone(), base(source))).collect();
    Plan::new(recipe, &bases, context, "tenant")
}

fn plan_in(text: &str, context: &Context) -> Result<Plan> {
    plan_recipe(&Recipe::dockerfile(text.as_bytes(), BTreeMap::new(), None)?, context)
}

fn plan(text: &str) -> Plan {
    plan_in(text, &Context::EMPTY).unwrap()
}

fn packed(dir: &Path, ignore: &str) -> Vec<u8> {
    let mut tar = Vec::new();
    pack(dir, &Ignore::parse(ignore.as_bytes()).unwrap(), &Budget::default(), &mut tar).unwrap();
    tar
}

fn context_of(dir: &Path) -> Context {
    let tar = packed(dir, "");
    Context::read([("".into(), &tar[..])], &std::env::temp_dir(), &Budget::default()).unwrap()
}

fn context(entries: &[&str]) -> Context {
    context_of(dir(entries).path())
}

fn last_run(plan: &Plan) -> &Run {
    match &plan.steps.last().unwrap().action {
        Action::Run(run) => run,
        other => panic!("the last step is {other:?}"),
    }
}

fn copies(plan: &Plan) -> Vec<(&Files, &Placement)> {
    let copies = plan.steps.iter().filter_map(|step| match &step.action {
        Action::Copy { files, to } => Some((files, to)),
        _ => None,
    });
    copies.collect()
}
