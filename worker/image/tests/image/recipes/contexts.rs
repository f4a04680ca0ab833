use std::{fs, process::Command, time::SystemTime};

use super::*;

/// For each step, its destination and then the tar that a guest gets.
fn sent(instruction: &str, context: &Context) -> String {
    let plan = plan_in(&format!("FROM a\nENV V=1\nWORKDIR /app\n{instruction}"), context).unwrap();
    let steps = copies(&plan).into_iter().skip(1).map(|(files, to)| {
        let mut tar = Vec::new();
        context.write(files, to, &Budget::default(), &mut tar).unwrap();
        format!("{}: {}", to.destination, listing(&tar).join(" "))
    });
    steps.collect::<Vec<_>>().join("; ")
}

#[test]
fn tars_in_folders_of_their_own_do_not_mix() {
    let [one, two] = [["x=1", "y=1"], ["x=2", "z=2"]].map(|it| packed(dir(&it).path(), ""));
    let tars = [("one/".into(), &one[..]), ("two/".into(), &two[..])];
    let context = Context::read(tars, &std::env::temp_dir(), &Budget::default()).unwrap();
    assert_eq!(sent("COPY one /", &context), "/: ./ x=1 y=1");
}

#[test]
fn a_copy_sends_what_its_sources_name() {
    let files = ["a.txt=1", "b c.txt=2", "src/x=3", "src/l->../a.txt", "link->/src/x", "[id].js=4"];
    let context = context(&files);
    for (instruction, expected) in [
        ("COPY a.txt b", "/app/b: a.txt=1"),
        ("COPY ./a.txt .", "/app: ./ a.txt=1"),
        ("COPY --link ../a.txt /v$V/", "/v1: ./ a.txt=1"),
        ("COPY src /s", "/s: ./ l->../a.txt x=3"),
        ("COPY *.txt absent* to", "/app/to: ./ a.txt=1 b c.txt=2"),
        ("COPY s?c/[x] link /", "/: ./ x=3 link=3"),
        ("COPY [\"b c.txt\", \"d e\"]", "/app/d e: b c.txt=2"),
        ("COPY [id].js .", "/app: ./ [id].js=4"),
        ("COPY absent* .", ""),
        ("COPY <<E /f\n\"$V\" \\$V \\n\nE", "/f: E=\"1\" $V \\n\n"),
        ("COPY <<'a' << b /d\n$V\na\n$V\nb", "/d: ./ a=$V\n; /d: ./ b=1\n"),
    ] {
        assert_eq!(sent(instruction, &context), expected, "{instruction}");
    }
    let plan = plan_in("FROM a\nARG U=7\nCOPY --chown=$U --chmod=0640 src /", &context).unwrap();
    assert_eq!((&*copies(&plan)[0].1.owner, copies(&plan)[0].1.mode), ("7:7", Some(0o640)));
}

#[test]
fn parents_and_exclude_select_what_a_copy_sends() {
    let files = ["a.md=1", "p/one/x.json=2", "p/one/y.md=3", "p/two/z=4", "p/l->absent", "!b=5"];
    let context = context(&files);
    for (instruction, expected) in [
        ("COPY --parents p/*/x.json ./a.md .", "/app: ./ a.md=1 p/ p/one/ p/one/x.json=2"),
        ("COPY --parents p/./two p/./l /o", "/o: ./ l->absent two/ two/z=4"),
        ("COPY --parents **/*.md /o", "/o: ./ a.md=1 p/ p/one/ p/one/y.md=3"),
        ("COPY --parents p/two/./ !b /o", "/o: ./ z=4; /o: ./ !b=5"),
        ("COPY --parents=false p/two/z /o", "/o: z=4"),
        ("COPY --parents --exclude=**/*.md p/one /o", "/o: ./ p/ p/one/ p/one/x.json=2"),
        ("COPY --exclude=*.md --exclude=p . /o", "/o: ./ !b=5"),
        ("COPY --exclude=* --exclude=!*/y.md p /o", "/o: ./ one/ one/y.md=3"),
        // BuildKit applies the patterns only inside a directory.
        ("COPY --exclude=*.md *.md /o/", "/o: ./ a.md=1"),
    ] {
        assert_eq!(sent(instruction, &context), expected, "{instruction}");
    }
}

#[test]
fn a_file_that_is_not_selected_is_not_in_the_key() {
    let key = |files: &[&str]| {
        let text = "FROM a\nCOPY --parents */lock /\nCOPY --exclude=*.md d /";
        plan_in(text, &context(files)).unwrap().result
    };
    let first = key(&["p/lock=1", "p/src=1", "d/a.md=1"]);
    assert_eq!(key(&["p/lock=1", "p/src=2", "d/a.md=2"]), first);
    assert_ne!(key(&["p/lock=2", "p/src=1", "d/a.md=1"]), first);
}

#[test]
fn a_symbolic_mode_changes_each_files_own() {
    let context = context(&["d/file=1"]);
    let plan = plan_in("FROM a\nCOPY --chmod=a=,u=rwX,g=X . /", &context).unwrap();
    let ((files, to), mut tar) = (copies(&plan)[0], Vec::new());
    context.write(files, to, &Budget::default(), &mut tar).unwrap();
    let mut tar = tar::Archive::new(&tar[..]);
    let modes = tar.entries().unwrap().map(|entry| entry.unwrap().header().mode().unwrap());
    assert_eq!((modes.skip(1).collect::<Vec<_>>(), to.mode), (vec![0o710, 0o600], None));
}

#[test]
fn only_chown_or_chmod_of_a_directory_updates_those_that_exist() {
    let context = context(&["d/e/f=1"]);
    for (arguments, expected) in [
        ("--chown=7 d", true),
        ("--chmod=g+w d", true),
        ("--chown=7 --from=b d", true),
        ("d", false),
        ("--chown=7 d/e/f", false),
        ("--chown=7 --parents d/e", false),
    ] {
        let plan = plan_in(&format!("FROM a\nCOPY {arguments} /"), &context).unwrap();
        assert_eq!(copies(&plan)[0].1.updates_dirs, expected, "{arguments}");
    }
}

#[test]
fn add_unpacks_a_tar_by_its_content() {
    let tar = packed(dir(&["in/side=1"]).path(), "");
    let files = dir(&["false.tar=text"]);
    fs::write(files.path().join("bundle"), zstd::encode_all(&tar[..], 1).unwrap()).unwrap();
    fs::write(files.path().join("x.xz"), b"\xfd7zXZ\0....").unwrap();
    let context = context_of(files.path());
    let expected = "/o: ./ in/ in/side=1; /o: ./ false.tar=text";
    assert_eq!(sent("ADD bundle false.tar /o", &context), expected);
    let plan = plan_in("FROM a\nADD x.xz /", &context).unwrap();
    assert_eq!(copies(&plan)[0].0, &Files::Context(vec!["x.xz".into()]));
}

#[test]
fn add_unpacks_xz_and_bzip2_within_a_memory_limit() {
    let (tar, files) = (packed(dir(&["in/side=1"]).path(), ""), dir(&[]));
    for (name, options) in [("small", "-1"), ("greedy", "--lzma2=dict=192MiB,mf=hc3")] {
        fs::write(files.path().join(name), &tar).unwrap();
        let xz = Command::new("xz").args([options, name]).current_dir(&files).status();
        assert!(xz.expect("this test needs xz").success());
    }
    let mut bzip2 = bzip2::read::BzEncoder::new(&tar[..], bzip2::Compression::fast());
    let mut file = fs::File::create(files.path().join("small.bz2")).unwrap();
    std::io::copy(&mut bzip2, &mut file).unwrap();
    let context = context_of(files.path());
    for name in ["small.xz", "small.bz2"] {
        assert_eq!(sent(&format!("ADD {name} /o"), &context), "/o: ./ in/ in/side=1");
    }
    let notes = plan_in("FROM a\nADD --chmod=a+x small.xz /", &context).unwrap().notes;
    assert!(matches!(&notes[..], [note] if note.contains("do not apply to a tar")), "{notes:?}");
    let greedy = plan_in("FROM a\nADD greedy.xz /", &context);
    assert_fails(greedy, "`greedy.xz`: it needs more than 130 MiB of memory");
}

#[test]
fn looking_into_compressed_files_counts_against_planning() {
    let context = context(&["file=BZh9"]);
    let text = format!("FROM a\nADD {}/", "file ".repeat(2000));
    assert_fails(plan_in(&text, &context), "too much");
}

#[test]
fn the_last_pattern_that_matches_decides_what_is_ignored() {
    let files = dir(&["a.md", "README.md", "d/b.md", "d/e/c.log", "{x,y}"]);
    for (patterns, kept) in [
        ("*.md\n!README*", "README.md d/b.md d/e/c.log {x,y}"),
        ("!README*\n**/*.md", "d/e/c.log {x,y}"),
        ("\u{feff}# d\r\n  /d/e/  \r\n\r\n./a.md\r\n.", "README.md d/b.md {x,y}"),
        ("*\n! d/e", "d/e/c.log"),
        ("d\n!**/*.log\n{x,y}", "README.md a.md d/e/c.log"),
        ("**.log\n*/?.md\n[^a-z]*", "a.md"),
        ("d/**\nb.md", "README.md a.md {x,y}"),
    ] {
        let names = listing(&packed(files.path(), patterns));
        let names: Vec<_> = names.iter().filter_map(|name| name.strip_suffix('=')).collect();
        assert_eq!(names.join(" "), kept, "{patterns}");
    }
    assert_fails(Ignore::parse(b"a\n[b"), "line 2: `[b` is not a pattern");
    assert_fails(Ignore::parse(b"!"), "line 1: `!` needs a pattern");
}

#[test]
fn a_dockerfiles_own_ignore_file_comes_first() {
    let files = dir(&[".dockerignore=a", "dev.Dockerfile.dockerignore=b"]);
    let hides_a =
        |name| Ignore::find(files.path(), &files.path().join(name)).unwrap().excludes("a".as_ref());
    assert_eq!([hides_a("Dockerfile"), hides_a("dev.Dockerfile")], [true, false]);
}

#[test]
fn packing_depends_on_neither_order_nor_time_and_is_bounded() {
    let long = format!("{0}/{0}->{0}/x", "é".repeat(100));
    let (one, two) = (dir(&["a=1", "b/c=2", &long]), dir(&[&long, "b/c=2", "a=1"]));
    fs::File::open(two.path().join("a")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(packed(one.path(), ""), packed(two.path(), ""));
    assert_eq!(listing(&packed(one.path(), "")).last(), Some(&long));
    let within = |budget| pack(one.path(), &Ignore::default(), &budget, std::io::sink());
    assert_fails(within(Budget::new(1, 9)), "b/c: it exceeds the limit of 1 unpacked bytes");
    assert_fails(within(Budget::new(9, 2)), "limit of 2 entries");
}
