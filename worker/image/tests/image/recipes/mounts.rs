use coppice_image::{Mount, MountKind, Secret};

use super::*;

fn runs(plan: &Plan) -> Vec<&Run> {
    let runs = plan.steps.iter().filter_map(|step| match &step.action {
        Action::Run(run) => Some(run),
        _ => None,
    });
    runs.collect()
}

#[test]
fn a_step_depends_on_the_files_that_it_binds_and_on_no_others() {
    let text = "FROM a\nWORKDIR /app\nRUN --mount=type=bind,source=lock,target=lock x";
    let key = |files: &[&str]| plan_in(text, &context(files)).unwrap().result;
    assert_eq!(key(&["lock=1", "src=1"]), key(&["lock=1", "src=2"]));
    assert_ne!(key(&["lock=1"]), key(&["lock=2"]));
    assert_ne!(key(&["lock=1"]), key(&["lock/lock=1"]));

    let reads = |text: &str| {
        Recipe::dockerfile(text.as_bytes(), BTreeMap::new(), None).unwrap().reads_the_context()
    };
    assert!(reads(text) && reads("FROM a\nRUN --mount=target=/src x"));
    assert!(!reads("FROM a\nRUN --mount=type=cache,dst=/c --mount=from=b,dst=/b x"));
}

#[test]
fn a_mount_comes_after_the_one_that_it_is_inside() {
    let text = "FROM a\nARG D=src\nWORKDIR /w\nRUN --network=host \
        --mount=type=tmpfs,dst=$D/t,size=2MiB --mount=TARGET=\"/w/$D\" --mount=type=ssh \
        --mount='\"dst=/a,b c\",rw' x";
    let plan = plan(text);
    let run = last_run(&plan);
    let mounts = run.mounts.iter().map(|it| (it.target.as_str(), it.kind.clone(), it.is_read_only));
    let expected = [
        ("/a,b c", MountKind::Bind, false),
        ("/w/src", MountKind::Bind, true),
        ("/w/src/t", MountKind::Tmpfs { bytes: 2 << 20 }, false),
    ];
    assert_eq!((mounts.collect::<Vec<_>>(), run.is_offline), (expected.to_vec(), false));
}

#[test]
fn a_mount_from_a_stage_needs_that_stage() {
    let plan = plan("FROM a AS tools\nRUN make\nFROM b\nRUN --mount=from=tools,src=out,dst=/t x");
    let made = plan.steps.iter().find(|step| step.title == "RUN make").unwrap();
    let (files, _) = last_run(&plan).mounts[0].files.as_ref().unwrap();
    assert_eq!(files, &Files::Built { step: made.key.clone(), pattern: "/out".into() });
    assert!(plan.remaining(|_| false).contains(&made));
}

#[test]
fn caches_are_shared_by_id_and_removed_from_the_result_alone() {
    let plan = plan(
        "FROM a AS first\nRUN --mount=type=cache,dst=/c,sharing=locked x\n\
         RUN --mount=type=cache,dst=/d,id=/c y\nRUN --mount=type=cache,dst=/c,uid=7 z\nFROM first",
    );
    let caches: Vec<&Mount> = runs(&plan).into_iter().map(|run| &run.mounts[0]).collect();
    assert!(caches[0].kind == caches[1].kind && caches[0].kind != caches[2].kind);
    assert_eq!((caches[2].owner.as_str(), caches[2].mode), ("7:0", 0o755));
    let last = plan.steps.last().unwrap();
    assert_eq!((&last.action, &last.key), (&Action::RemoveCaches, &plan.result));

    let copied = super::plan("FROM a\nRUN --mount=type=cache,dst=/c x\nFROM b\nCOPY --from=0 a /");
    assert!(copied.steps.iter().all(|step| step.action != Action::RemoveCaches));
}

#[test]
fn a_secret_is_a_file_or_a_variable_or_both() {
    let plan = plan(
        "FROM a\nRUN --mount=type=secret,id=a --mount=type=secret,dst=/etc/b,required,uid=7 \
         --mount=type=secret,id=c,env=C --mount=type=secret,id=d,env=D,dst=/d,mode=0444 x",
    );
    let run = last_run(&plan);
    let files = run.mounts.iter().map(|it| format!("{} {} {:o}", it.target, it.owner, it.mode));
    assert_eq!(
        files.collect::<Vec<_>>(),
        ["/d 0:0 444", "/etc/b 7:0 400", "/run/secrets/a 0:0 400"]
    );
    assert!(run.secret_env.keys().eq(["C", "D"]));
    let required: Vec<_> = run.secrets().filter(|secret| secret.is_required).collect();
    assert_eq!(required, [&Secret { id: "b".into(), is_required: true }]);
}
