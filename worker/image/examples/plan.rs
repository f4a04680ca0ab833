//! Prints what a directory's Dockerfile would do, with every image taken to be empty.
//!
//! `cargo run -p coppice-image --example plan FOLDER`

use std::{collections::BTreeMap, env, fs, path::PathBuf, process::ExitCode};

use coppice_image::{Base, Budget, Context, Ignore, Plan, Recipe, Result, Settings, pack};

fn main() -> ExitCode {
    let dir = env::args_os().nth(1).map_or_else(|| ".".into(), PathBuf::from);
    match plan(dir) {
        Ok(Plan { steps, settings, notes, .. }) => {
            steps.iter().for_each(|step| println!("{:.19} {:?}", step.key, step.action));
            notes.iter().for_each(|note| println!("{note}"));
            println!("{settings:?}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn plan(dir: PathBuf) -> Result<Plan> {
    let dockerfile = dir.join("Dockerfile");
    let recipe = Recipe::dockerfile(&fs::read(&dockerfile)?, BTreeMap::new(), None)?;
    let mut tar = Vec::new();
    pack(&dir, &Ignore::find(&dir, &dockerfile)?, &Budget::default(), &mut tar)?;
    let context = Context::read([("".into(), &tar[..])], &env::temp_dir(), &Budget::default())?;
    let empty = Base::Image { layers: Vec::new(), settings: Settings::default() };
    let bases = recipe.sources().map(|source| (source.clone(), empty.clone())).collect();
    Plan::new(&recipe, &bases, &context, "")
}
