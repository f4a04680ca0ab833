//! What the fuzz targets and the property tests run on arbitrary bytes.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Base, Context, Digest, Error, Ignore, Location, Plan, Recipe, Settings};

/// Any input must give a valid plan, or an error with a line number that exists.
pub fn dockerfile(bytes: &[u8]) {
    let planned = Recipe::dockerfile(bytes, BTreeMap::new(), None).and_then(|recipe| {
        let base = Base::Image { layers: vec![Digest::of(b"")], settings: Settings::default() };
        let bases = recipe.sources().map(|source| (source.clone(), base.clone())).collect();
        Plan::new(&recipe, &bases, &Context::EMPTY, "")
    });
    match planned {
        Ok(plan) => {
            let mut made = BTreeSet::new();
            for step in &plan.steps {
                assert!(step.needs().all(|key| made.contains(key)), "{step:?} comes too early");
                assert!(made.insert(&step.key), "{step:?} comes twice");
            }
            assert!(made.contains(&plan.result));
        }
        Err(Error::Instruction { location: Location::Line(line), .. }) => {
            assert!((1..=bytes.split(|&byte| byte == b'\n').count()).contains(&line));
        }
        Err(error) => assert!(error.to_string().starts_with("the Dockerfile "), "{error}"),
    }
}

pub fn dockerignore(bytes: &[u8]) {
    if let Ok(ignore) = Ignore::parse(bytes) {
        assert!(!ignore.excludes("".as_ref()), "the context itself is excluded");
        ignore.excludes("src/a/main.rs".as_ref());
    }
}
