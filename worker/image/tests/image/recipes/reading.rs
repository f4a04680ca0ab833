use proptest::{collection::vec, prelude::*, sample::select};

use super::*;

fn argv(items: &[&str]) -> Program {
    Program::Argv(items.iter().map(|&item| item.into()).collect())
}

#[test]
fn commands_reach_the_shell_as_docker_would_pass_them() {
    for (written, command) in [
        ("run  echo $A 'b'  # c", "echo $A 'b'  # c"),
        ("RUN a \\\n  # note\n\n  && b \\  \n c", "a   && b  c"),
        ("RUN echo \\\\\nLABEL a=b", "echo \\\\"),
        ("RUN a \\", "a"),
        ("RUN [ -f x ] && y", "[ -f x ] && y"),
        ("RUN <<EOF\n# kept\na \\\n\nEOF", "# kept\na \\\n\n"),
        ("RUN <<-'END'\n\ta\n\tEND", "a\n"),
        ("RUN cat <<A >a && cat << \"B\"\n1\nA\n2\nB", "cat <<A >a && cat << \"B\"\n1\nA\n2\nB"),
        ("RUN echo '<<A' $(( 1 << 4 )) <<<x", "echo '<<A' $(( 1 << 4 )) <<<x"),
    ] {
        let text = format!("FROM a\n{written}\n");
        for text in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text] {
            assert_eq!(last_run(&plan(&text)).program, argv(&["/bin/sh", "-c", command]), "{text}");
        }
    }
    for (text, program) in [
        ("FROM a\nRUN [\"x\", \\\n \"$y\"]", argv(&["x", "$y"])),
        ("FROM a\nSHELL [\"bash\", \"-ec\"]\nRUN x", argv(&["bash", "-ec", "x"])),
        ("FROM a\nRUN <<E\n#!/bin/awk\nx\nE", Program::Script("#!/bin/awk\nx\n".into())),
        (
            "# syntax=docker/dockerfile:1\n#escape = `\nFROM a\nRUN a\\ `\nb",
            argv(&["/bin/sh", "-c", "a\\ b"]),
        ),
        ("# note\n# escape=`\nFROM a\nRUN a \\\nb", argv(&["/bin/sh", "-c", "a b"])),
    ] {
        assert_eq!(last_run(&plan(text)).program, program, "{text}");
    }
}

#[test]
fn variables_expand_as_in_docker() {
    for (written, value) in [
        ("X=$V/${V}x$UNSET$", "a.b.c/a.b.cx$"),
        ("X two  words", "two  words"),
        (r#"X="a \"$V\" \n"'$V'\ \$V"#, r#"a "a.b.c" \n$V $V"#),
        ("X=${E:-d},${E-d},${UNSET-d},${V:-d}", "d,,d,a.b.c"),
        ("X=${E:+d},${E+d},${UNSET+d},${V:+${V}!}", ",d,,a.b.c!"),
        ("X=${V#*.},${V##*.},${V%.*},${V%%.*},${V#z}", "b.c,c,a.b,a,a.b.c"),
        ("X=${V/./-},${V//./-},${V//.}", "a-b.c,a-b-c,abc"),
        ("X=${V/.*./-},${V//?./_},${V//*/x},${V/z*/x}", "a-c,__c,x,a.b.c"),
        ("X=${V#[a]},${V%\\*},${V#a\\.},${V//b/$V}", "a.b.c,a.b.c,b.c,a.a.b.c.c"),
        ("X=${PATH//\\//-},${PATH##*/},${V/b/'$0'}", "-bin,bin,a.$0.c"),
        ("V=new X=$V", "a.b.c"),
        ("X=/opt:$PATH", "/opt:/bin"),
        ("X=größe=大", "größe=大"),
    ] {
        let plan = plan(&format!("FROM a\nENV V=a.b.c E=\nENV {written}"));
        assert_eq!(plan.settings.env["X"], value, "{written}");
    }
}

#[test]
fn arguments_reach_the_build_but_not_the_template() {
    let text = "ARG BASE=a HIDDEN=1 SHARED=2\nFROM --platform=$BUILDPLATFORM $BASE\n\
        ARG SHARED GIVEN=no TARGETARCH\nENV BOTH=env\nARG BOTH=arg\nUSER u$SHARED\n\
        WORKDIR /x\nWORKDIR ../y z\nRUN --network=none true";
    let args = [("BASE", "b"), ("GIVEN", "yes"), ("TYPO", ""), ("no_proxy", "x")];
    let args = args.map(|(name, value)| (name.into(), value.into())).into();
    let recipe = Recipe::dockerfile(text.as_bytes(), args, None).unwrap();
    assert!(recipe.sources().eq([&Source::Image("b".into())]));
    let plan = plan_recipe(&recipe, &Context::EMPTY).unwrap();
    let run = last_run(&plan);
    let env: Vec<_> = run.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(env.join(" "), "BOTH=arg GIVEN=yes PATH=/bin SHARED=2 TARGETARCH=amd64 no_proxy=x");
    assert_eq!((&*run.user, &*run.workdir, run.is_offline), ("u2", "/y z", true));
    assert!(plan.settings.env.keys().eq(["BOTH", "PATH"]));
    assert_eq!(plan.notes, ["no ARG takes the argument `TYPO`"]);
}

#[test]
fn the_later_of_an_arg_and_an_env_wins_during_the_build() {
    for (text, in_the_step, in_the_template) in [
        ("ENV V=env\nARG V=arg", "arg", "env"),
        ("ARG V=arg\nENV V=env", "env", "env"),
        ("ENV V=env\nARG V", "env", "env"),
        ("ENV V=env\nARG V=arg\nENV V=$V!", "arg!", "arg!"),
        ("ENV V=env\nARG V=arg\nFROM first", "env", "env"),
    ] {
        let plan = plan(&format!("FROM a AS first\n{text}\nRUN x"));
        assert_eq!(last_run(&plan).env["V"], in_the_step, "{text}");
        assert_eq!(plan.settings.env["V"], in_the_template, "{text}");
    }
    assert_eq!(last_run(&plan("FROM a\nARG PATH=/opt\nRUN x")).env["PATH"], "/opt");
}

#[test]
fn a_stage_that_is_not_reached_refuses_nothing() {
    let text = "FROM --platform=linux/arm64 a AS other\nRUN --device=gpu x\nCOPY absent /\n\
        ENV A=${B:?}\nNONSENSE\nFROM b AS twice\nENV A=1\nFROM twice AS twice\nRUN x";
    assert_eq!(last_run(&plan(text)).env["A"], "1");
    let text = text.replace("--platform=linux/arm64", "");
    let reached = Recipe::dockerfile(text.as_bytes(), BTreeMap::new(), Some("other"));
    assert_fails(reached, "line 2 of the Dockerfile: RUN --device=gpu is not supported");
}

#[test]
fn targetstage_names_the_stage_that_is_built() {
    let text = "FROM a AS dev\nARG TARGETSTAGE\nRUN x\nFROM dev AS Live\nFROM live";
    for (target, name) in [(Some("dev"), "dev"), (Some("live"), "live"), (None, "default")] {
        let recipe = Recipe::dockerfile(text.as_bytes(), BTreeMap::new(), target).unwrap();
        let plan = plan_recipe(&recipe, &Context::EMPTY).unwrap();
        assert_eq!(last_run(&plan).env["TARGETSTAGE"], name);
    }
}

#[test]
fn an_entrypoint_drops_only_an_inherited_cmd() {
    for (text, command) in [
        ("LABEL a=b\nEXPOSE 80\nVOLUME /v\nHEALTHCHECK --interval=1s CMD x", &["sh"][..]),
        ("ENTRYPOINT [\"e\"]", &["e"]),
        ("CMD [\"c\"]\nENTRYPOINT [\"e\"]", &["e", "c"]),
        ("CMD serve $PORT", &["/bin/sh", "-c", "serve $PORT"]),
        ("CMD []", &[]),
    ] {
        assert_eq!(plan(&format!("FROM a\n{text}")).settings.start_command(), command);
    }
}

#[test]
fn what_cannot_be_honoured_is_an_error_with_its_line() {
    let nested = format!("ENV A={}{}", "${A:-".repeat(17), "}".repeat(17));
    for (written, cause) in [
        ("apt-get install x", "`APT-GET` is no instruction"),
        ("ONBUILD from x", "ONBUILD cannot take FROM"),
        ("RUN", "RUN needs a command"),
        ("RUN --mount=type=ssh,required \\\n x", "a build has no SSH agent"),
        ("RUN --mount=type=nfs,dst=/a x", "a mount's type is bind, cache, tmpfs, secret or ssh"),
        ("RUN --mount=type=cache x", "a cache mount needs a target"),
        ("RUN --mount=target=. x", "a bind mount needs a target other than /"),
        ("RUN --mount=type=secret x", "a secret mount needs an id or a target"),
        ("RUN --mount=source=absent,dst=/a x", "`absent` is not in the build context"),
        ("RUN --mount=dst=/a,uid=1 x", "a bind mount has no option `uid`"),
        ("RUN --mount=taget=/a x", "--mount has no option `taget`"),
        ("RUN --mount=type=tmpfs,dst=/a,size=big x", "`size` takes a whole number"),
        ("RUN --mount=from=first,dst=/a x", "the stage `first` must come before this one"),
        ("RUN --network=bridge x", "RUN --network=bridge is not supported"),
        ("RUN <<EOF\nx\n EOF", "no line that is exactly `EOF`"),
        ("CMD [1]", "a JSON list may hold only strings"),
        ("SHELL bash -c", "SHELL takes a JSON list"),
        ("ENV A", "`A` has no value"),
        ("ENV A=b c", "`c` has no value"),
        ("ENV A=\"b", "a closing \" is missing"),
        ("ENV A=${B", "a closing } is missing"),
        ("ENV A=${B:1:2}", "`${B…}` has a modifier that is not supported"),
        ("ENV A=${B:?needed}", "`B` is not set: needed"),
        (&nested, "variables nest more than 16 deep"),
        ("COPY a", "COPY needs a source and then a destination"),
        ("COPY absent /", "`absent` is not in the build context"),
        ("COPY ['a', 'b']", "the list is not JSON"),
        ("COPY --parents a/b c", "`a/b` is not in the build context"),
        ("COPY --parents=maybe a b", "`parents` takes true or false"),
        ("COPY --exclude=[a . /", "`[a` is not a pattern"),
        ("ADD --parents a b", "ADD --parents is not supported"),
        ("COPY --chmod=u+y . /", "--chmod takes a mode such as 755 or u+x"),
        ("COPY --from=0 a b", "the stage `0` must come before this one"),
        ("COPY --from=$A a b", "--from takes no variable"),
        ("COPY https://example.test/a /", "COPY takes only local files"),
        ("ADD file:///etc/passwd /", "ADD takes http, https and git URLs, not file"),
        ("ADD git@example.test:a.git /", "a build has no SSH agent"),
        ("ADD https:// /", "the URL is malformed"),
        ("ADD --checksum=md5:0 https://example.test/a /", "`md5:0` is not a SHA-256"),
        ("ADD --checksum=v1 https://example.test/a.git /", "a repository's checksum is a commit's"),
        ("ADD --checksum=0 . /", "--checksum is for a URL or a git repository"),
        ("ADD --checksum=0 a b /", "--checksum takes one source"),
        ("FROM --platform=linux/arm64 a", "sandboxes are linux/amd64, not linux/arm64"),
        ("FROM $UNSET", "`$UNSET` is empty"),
        ("RUN a\0", "it is not UTF-8 text"),
    ] {
        let outcome = plan_in(&format!("FROM a AS first\n\n{written}"), &Context::EMPTY);
        assert_fails(outcome, &format!("line 3 of the Dockerfile: {cause}"));
    }
    for (text, cause) in [
        ("# empty".into(), "has no FROM"),
        ("RUN x".into(), "line 1 of the Dockerfile: only ARG may come before FROM"),
        ("#".repeat(300_000), "exceeds 256 KiB"),
        ("FROM a\n".repeat(1001), "line 1001 of the Dockerfile"),
        (format!("FROM a\nENV A=x\n{}", "ENV A=$A$A\n".repeat(40)), "128 KiB"),
        (format!("FROM a\nENV A={}\nENV{}", "x".repeat(9999), " B=$A".repeat(9999)), "too much"),
    ] {
        assert_fails(plan_in(&text, &Context::EMPTY), cause);
    }
}

const FRAGMENTS: &[&str] = &[
    "\nFROM a",
    "\nFROM ",
    "\nRUN ",
    "\nCOPY ",
    "\nADD ",
    "\nENV ",
    "\nENV A=",
    "\nARG ",
    "\nCMD ",
    "\nONBUILD ",
    "RUN ",
    "\nFROM s",
    "\nWORKDIR ",
    "\nE\n",
    " AS s",
    "--from=",
    "--chmod=",
    "--parents ",
    "\nADD https://a/",
    ".git",
    "?ref=",
    " /",
    "--exclude=",
    "/./",
    "+x",
    "!",
    "--mount=type=cache,dst=",
    "\nRUN --mount=dst=/a,",
    "type=secret,",
    "type=tmpfs,size=",
    "from=",
    "env=",
    ",",
    "<<E",
    "<<-",
    "s",
    "0",
    "A",
    "é",
    " ",
    ".",
    "/",
    "*",
    "[",
    "]",
    "\"",
    "'",
    "\\",
    "\\\n",
    "#",
    "%",
    "=",
    "$",
    "${A",
    ":-",
    "}",
    "\r",
];

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_text_is_planned_or_refused(fragments in vec(select(FRAGMENTS), 0..14)) {
        let text = fragments.concat();
        coppice_image::fuzzing::dockerfile(format!("FROM a AS s\nENV A=aé\nENV B={text}").as_bytes());
        coppice_image::fuzzing::dockerfile(format!("FROM a\nCOPY {text}").as_bytes());
        coppice_image::fuzzing::dockerignore(text.as_bytes());
    }

    #[test]
    fn any_argument_is_planned_or_refused(
        position in any::<u8>(),
        fragments in vec(select(FRAGMENTS), 0..5),
    ) {
        let bytes = [vec![position], fragments.concat().into_bytes()].concat();
        coppice_image::fuzzing::dockerfile_argument(&bytes);
    }

    #[test]
    fn a_quoted_value_stays_text(value in "[^\r\n\0]{0,20}") {
        let escaped = value.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$");
        let plan = plan(&format!("FROM a\nENV A=\"{escaped}\" B=1"));
        prop_assert_eq!(&plan.settings.env["A"], &value);
    }
}
