use coppice_proto::cluster::{
    Argv, Instruction, Steps,
    instruction::{CopyFiles, Kind, Variable, Variables},
    steps,
};

use super::*;

/// Plans the instructions on a template, as steps 1, 2 and so on.
fn plan_steps(kinds: Vec<Kind>, context: &Context) -> Result<Plan> {
    let numbered = |(step, kind)| Instruction { step, title: "a title".into(), kind: Some(kind) };
    let steps = Steps {
        base: Some(steps::Base::Template("base".into())),
        instructions: (1..).zip(kinds).map(numbered).collect(),
        context: Vec::new(),
    };
    plan_recipe(&Recipe::steps(&steps)?, context)
}

fn copy(source: &str, destination: &str, mode: &str) -> Kind {
    Kind::Copy(CopyFiles {
        source: source.into(),
        destination: destination.into(),
        owner: "o'neil".into(),
        mode: Some(mode.into()),
    })
}

#[test]
fn only_the_values_of_variables_are_expanded() {
    let value = "$PATH:${NONE:-C:\\x\"} 'a' \"b\" \\c\n".into();
    let kinds = vec![
        Kind::Env(Variables { items: vec![Variable { name: "A".into(), value }] }),
        copy("$PATH", "/\"$PATH\"/", "755"),
        Kind::User("$PATH".into()),
        Kind::Workdir(r"/a\b $PATH".into()),
        Kind::Run(Argv { items: vec!["$PATH".into()] }),
    ];
    let plan = plan_steps(kinds, &context(&["$PATH=1"])).unwrap();

    let (files, to) = copies(&plan)[0];
    assert_eq!(files, &Files::Context(vec!["$PATH".into()]));
    assert_eq!((&*to.destination, &*to.owner, to.mode), ("/\"$PATH\"", "o'neil", Some(0o755)));
    let Run { program, env, user, workdir, .. } = last_run(&plan);
    assert_eq!(program, &Program::Argv(vec!["$PATH".into()]));
    assert_eq!((&**user, &**workdir), ("$PATH", r"/a\b $PATH"));
    assert_eq!(env["A"], "/bin:C:\\x\" 'a' \"b\" \\c\n");
    let locations = Vec::from_iter(plan.steps.iter().map(|step| step.location.unwrap()));
    assert_eq!(locations, [0, 2, 4, 5].map(Location::Step));
}

#[test]
fn an_error_names_its_step() {
    let kinds = vec![Kind::User("root".into()), copy("a", "/", "rwx")];
    let error = plan_steps(kinds, &context(&["a=1"])).unwrap_err().to_string();
    assert!(error.starts_with("step 2: --chmod takes a mode"), "{error}");
}
