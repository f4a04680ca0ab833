use super::*;

fn titles(plan: &Plan) -> Vec<&str> {
    let steps = plan.steps.iter().filter(|step| !step.title.starts_with("FROM"));
    steps.map(|step| step.title.as_str()).collect()
}

/// Only the image `a` has the triggers.
fn bases(recipe: &Recipe, triggers: &[&str]) -> BTreeMap<Source, Base> {
    let with_triggers = |source: &Source| {
        let mut base = base(source);
        if let (Base::Image { settings, .. }, true) = (&mut base, source.to_string() == "a") {
            settings.on_build = triggers.iter().map(|&text| text.into()).collect();
        }
        (source.clone(), base)
    };
    recipe.sources().map(with_triggers).collect()
}

#[test]
fn a_stages_triggers_run_in_its_child_and_no_further() {
    let parent = "FROM a AS parent\nONBUILD ENV A=$A!\nonbuild run <<E\nx\nE\n";
    assert_eq!(plan(parent).settings.on_build, ["ENV A=$A!", "run <<E\nx\nE"]);
    let plan = plan(&format!("{parent}FROM parent AS child\nRUN y\nFROM child"));
    assert_eq!(titles(&plan), ["ONBUILD RUN <<E", "RUN y"]);
    assert_eq!((plan.settings.env["A"].as_str(), plan.settings.on_build.len()), ("!", 0));
}

#[test]
fn an_images_triggers_may_read_the_context_and_other_stages() {
    let triggers = ["COPY file /", "COPY --from=tools /t /"];
    let text = b"FROM b AS tools\nRUN make\nFROM a\nRUN last";
    let mut recipe = Recipe::dockerfile(text, BTreeMap::new(), None).unwrap();
    assert!(!recipe.reads_the_context() && recipe.sources().count() == 1);
    recipe.add_triggers(&bases(&recipe, &triggers)).unwrap();
    assert!(recipe.reads_the_context() && recipe.sources().count() == 2);

    let plan_with =
        |files: &[&str]| Plan::new(&recipe, &bases(&recipe, &triggers), &context(files), "");
    let expected =
        ["RUN make", "ONBUILD COPY file /", "ONBUILD COPY --from=tools /t /", "RUN last"];
    assert_eq!(titles(&plan_with(&["file=1"]).unwrap()), expected);
    assert_fails(plan_with(&[]), "line 3 of the Dockerfile: `ONBUILD COPY file /`: `file` is not");
}

#[test]
fn a_template_of_an_image_keeps_its_triggers_and_a_bad_one_is_named() {
    let recipe = Recipe::of(Source::Image("a".into()));
    let plan = Plan::new(&recipe, &bases(&recipe, &["RUN x"]), &Context::EMPTY, "").unwrap();
    assert_eq!((titles(&plan).len(), plan.settings.on_build.join(" ")), (0, "RUN x".into()));

    for trigger in ["", "RUN a\nRUN b", "RUN <<E", "FROM b", "NONSENSE"] {
        let mut recipe = Recipe::dockerfile(b"\nFROM a", BTreeMap::new(), None).unwrap();
        let added = recipe.add_triggers(&bases(&recipe, &[trigger]));
        assert_fails(added, "line 2 of the Dockerfile: `ONBUILD ");
    }
}
