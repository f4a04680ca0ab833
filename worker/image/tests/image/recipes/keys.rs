use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt};

use super::*;

const APP: &str = "FROM a AS tools
COPY tool.c .
RUN compile
FROM unused AS other
RUN never
FROM ab
COPY list .
RUN install
COPY --from=TOOLS /out/* /bin/
COPY src src
CMD serve";

const FILES: [&str; 4] = ["tool.c=1", "list=2", "src/main=3", "README=4"];

/// The lines that run, with all of `before` cached.
fn repeated(before: &Plan, after: &Plan) -> Vec<usize> {
    let cached: BTreeSet<_> = before.steps.iter().map(|step| &step.key).collect();
    let lines = after.remaining(|key| cached.contains(key)).into_iter().map(|step| {
        let Some(Location::Line(line)) = step.location else { panic!("{step:?} has no line") };
        line
    });
    lines.collect()
}

#[test]
fn a_rebuild_repeats_only_what_changed() {
    let before = plan_in(APP, &context(&FILES)).unwrap();
    for (file, lines) in [
        ("README=new", &[][..]),
        ("src/main=new", &[10]),
        ("src/empty/", &[10]),
        ("list=new", &[7, 8, 9, 10]),
        ("tool.c=new", &[2, 3, 9, 10]),
    ] {
        let after = plan_in(APP, &context(&[&FILES[..], &[file]].concat())).unwrap();
        assert_eq!(repeated(&before, &after), lines, "{file}");
    }
    for (old, new, lines) in [
        ("CMD serve", "CMD other\nLABEL a=b\nENV LATE=1", &[][..]),
        ("RUN never", "RUN changed", &[]),
        ("RUN install", "run   install", &[]),
        ("RUN install", "ENV A=1\nRUN install", &[9, 10, 11]),
        ("RUN install", "USER ada\nRUN install", &[9, 10, 11]),
        ("COPY src", "COPY --chown=1 src", &[10]),
        ("COPY src", "COPY --chmod=700 src", &[10]),
        ("FROM ab", "FROM ac", &[6, 7, 8, 9, 10]),
    ] {
        let after = plan_in(&APP.replace(old, new), &context(&FILES)).unwrap();
        assert_eq!(repeated(&before, &after), lines, "{new}");
    }
    assert!(before.remaining(|key| *key == before.result).is_empty());
}

#[test]
fn only_the_stages_that_the_target_needs_are_looked_up() {
    let sources = |target| {
        let recipe = Recipe::dockerfile(APP.as_bytes(), BTreeMap::new(), target)?;
        Result::Ok(recipe.sources().map(Source::to_string).collect::<Vec<_>>())
    };
    assert_eq!(sources(None).unwrap(), ["a", "ab"]);
    assert_eq!(sources(Some("other")).unwrap(), ["unused"]);
    assert_fails::<_, coppice_image::Error>(sources(Some("absent")), "no stage called `absent`");
}

#[test]
fn equal_beginnings_share_their_keys_within_a_scope() {
    let keys = |name: &str, scope| {
        let source = Source::Image(name.into());
        let bases = [(source.clone(), base(&source))].into();
        let plan = Plan::new(&Recipe::of(source), &bases, &Context::EMPTY, scope).unwrap();
        plan.steps.into_iter().map(|step| step.key).collect::<BTreeSet<_>>()
    };
    let shared = |other| keys("abc", "one").intersection(&other).count();
    assert_eq!([keys("abd", "one"), keys("bc", "one"), keys("abc", "two")].map(shared), [3, 1, 0]);
    assert!(keys("abc", "tenant").contains(&plan("FROM abc").result));
}

#[test]
fn a_template_or_an_image_can_be_built_on_or_copied_from() {
    let plan = plan("FROM template://base:v2\nCOPY --from=x /tool /bin/");
    let base = Action::Template(Source::Template("base:v2".into()));
    assert_eq!((&plan.steps[0].action, &plan.steps[0].parent), (&base, &None));
    let taken = Files::Built { step: plan.steps[2].key.clone(), pattern: "/tool".into() };
    assert_eq!(copies(&plan)[0].0, &taken);
    assert_eq!(plan.remaining(|_| false).len(), 4);
}

/// A change to these keys empties every tenant's build cache.
#[test]
fn an_ordinary_dockerfile_has_the_keys_of_release_0043ee2() {
    let text = "FROM a AS tools\nARG V=1\nRUN make\nFROM a\nENV E=2\nWORKDIR /app\n\
        COPY --chown=7 --chmod=640 list .\nCOPY --from=tools /out /bin/\nUSER 7\nRUN [\"install\"]";
    let files = dir(&["list=1"]);
    fs::set_permissions(files.path().join("list"), fs::Permissions::from_mode(0o644)).unwrap();
    let plan = plan_in(text, &context_of(files.path())).unwrap();
    let starts: Vec<_> = plan.steps.iter().map(|step| &step.key.as_str()[7..23]).collect();
    let expected = [
        "21fe5ece5b79a409",
        "22b33544fc1f74af",
        "fd686bdb87b8e832",
        "29286ac99ec4f7e3",
        "736a6068db5d154a",
        "d900cc97a8f0a7ac",
        "db495a2d178ea48f",
    ];
    assert_eq!(starts, expected);
}
