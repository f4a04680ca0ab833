//! What the fuzz targets and the property tests run on arbitrary bytes.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::PathBuf,
    sync::LazyLock,
};

use crate::{Base, Budget, Context, Digest, Error, Ignore, Location, Plan, Recipe, Settings};

/// The text before and after each flag, pattern or URL that has a parser of its own. Random bytes
/// would seldom spell these.
const POSITIONS: [(&str, &str); 12] = [
    ("RUN --mount=", " x"),
    ("RUN --mount=type=tmpfs,dst=/t,size=", " x"),
    ("RUN --mount=type=secret,", " x"),
    ("COPY --chmod=", " . /"),
    ("COPY --exclude=", " . /"),
    ("COPY --parents ", " /"),
    ("ADD https://a/", " /"),
    ("ADD https://a/b.git", " /"),
    ("ADD --checksum=", " https://a/b /"),
    ("ENV B=${A", "}"),
    ("ENV B=${A/", "/x}"),
    ("ONBUILD ", "\nFROM s"),
];

/// Patterns and modes are applied only if there are files.
static CONTEXT: LazyLock<Context> = LazyLock::new(|| {
    let read = || -> crate::Result<Context> {
        let mut tar = tar::Builder::new(Vec::new());
        for name in ["A", "s/A", "s/é/0.s"] {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(0);
            tar.append_data(&mut header, name, io::empty())?;
        }
        let tar = tar.into_inner()?;
        Context::read([(PathBuf::new(), &tar[..])], &std::env::temp_dir(), &Budget::default())
    };
    read().expect("the sample context is valid")
});

/// As [`dockerfile`], with the bytes as one argument. The first byte chooses which.
pub fn dockerfile_argument(bytes: &[u8]) {
    let Some((&choice, argument)) = bytes.split_first() else { return };
    let (before, after) = POSITIONS[usize::from(choice) % POSITIONS.len()];
    let start = format!("FROM a AS s\nENV A=aé/b.c\n{before}");
    dockerfile(&[start.as_bytes(), argument, after.as_bytes()].concat());
}

/// Any input must give a valid plan, or an error with a line number that exists.
pub fn dockerfile(bytes: &[u8]) {
    let planned = Recipe::dockerfile(bytes, BTreeMap::new(), None).and_then(|recipe| {
        let base = Base::Image { layers: vec![Digest::of(b"")], settings: Settings::default() };
        let bases = recipe.sources().map(|source| (source.clone(), base.clone())).collect();
        Plan::new(&recipe, &bases, &CONTEXT, "")
    });
    match planned {
        Ok(plan) => {
            let mut made = BTreeSet::new();
            for step in &plan.steps {
                assert!(step.needs().all(|key| made.contains(key)), "{step:?} comes too early");
                assert!(made.insert(&step.key), "{step:?} comes twice");
                for (files, to) in step.inputs() {
                    // It may refuse a file's name, but must not panic.
                    _ = CONTEXT.write(files, to, &Budget::default(), io::sink());
                }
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
