use super::*;
use crate::layers::{
    copy::{CopyTarget, unpack},
    export,
    filter::Filter,
};

fn copy(fixture: &Fixture, destination: &str, tar: &[u8]) -> std::io::Result<()> {
    let copy_target = CopyTarget {
        destination: destination.as_ref(),
        owner: None,
        mode: None,
        updates_dirs: false,
    };
    unpack(&fixture.root, &copy_target, tar)
}

fn take(fixture: &Fixture, pattern: &str) -> std::io::Result<Vec<u8>> {
    let mut tar = Vec::new();
    export::pack(&fixture.root, pattern.as_ref(), &Filter::default(), &mut tar).map(|()| tar)
}

#[test]
fn a_lone_file_takes_the_destinations_name_unless_that_is_a_directory() {
    let fixture = Fixture::with(&[&["old/"]]);
    copy(&fixture, "/new/name", &tar(&["f=1"])).unwrap();
    copy(&fixture, "/old", &tar(&["f=2"])).unwrap();
    copy(&fixture, "/made", &tar(&["./", "f=3"])).unwrap();
    assert_eq!(fixture.tree(), ["made/", "made/f=3", "new/", "new/name=1", "old/", "old/f=2"]);
}

#[test]
fn a_copy_removes_no_directory_and_ignores_whiteouts() {
    let fixture = Fixture::with(&[&["usr/bin/sh=0", "bin->usr/bin"]]);
    copy(&fixture, "/", &tar(&["./", "bin/", "bin/tool=1", ".wh.usr=2"])).unwrap();
    let tree = [".wh.usr=2", "bin->usr/bin", "usr/", "usr/bin/", "usr/bin/sh=0", "usr/bin/tool=1"];
    assert_eq!(fixture.tree(), tree);
    let error = copy(&fixture, "/", &tar(&["usr=file"])).unwrap_err();
    assert_eq!(error.to_string(), "a folder is in its place, at entry `usr`");
}

#[test]
fn owner_and_mode_apply_to_what_is_new_and_a_missing_time_is_now() {
    let fixture = Fixture::with(&[&["home/"]]);
    let mut files = Builder::new(Vec::new());
    append(&mut files, "./", &[], |_| ());
    append(&mut files, "f=1", &[], |header| header.set_mtime(0));
    let destination = "/home/ada/app".as_ref();
    let copy_target =
        CopyTarget { destination, owner: Some((7, 8)), mode: Some(0o600), updates_dirs: false };
    unpack(&fixture.root, &copy_target, &files.into_inner().unwrap()[..]).unwrap();
    assert_eq!(fixture.owner_and_mode("home"), (0, 0, 0o755));
    assert_eq!(fixture.owner_and_mode("home/ada"), (7, 8, 0o755));
    assert_eq!(fixture.owner_and_mode("home/ada/app/f"), (7, 8, 0o600));
    assert!(
        fixture.stat("home/ada/app/f").mtime() >= fs::metadata(&fixture.outside).unwrap().mtime()
    );
}

#[test]
fn a_directory_that_exists_takes_the_owner_and_mode_only_on_request() {
    for (updates_dirs, expected) in [(false, (0, 0, 0o755)), (true, (7, 8, 0o770))] {
        let fixture = Fixture::with(&[&["app/data/old=1", "app/link->/real", "real/"]]);
        let (destination, owner, mode) = (Path::new("/app"), Some((7, 8)), Some(0o770));
        let copy_target = CopyTarget { destination, owner, mode, updates_dirs };
        unpack(&fixture.root, &copy_target, &tar(&["./", "data/", "link/"])[..]).unwrap();
        assert_eq!(fixture.owner_and_mode("app/data"), expected);
        for untouched in ["app", "app/data/old", "real"] {
            assert_eq!(fixture.owner_and_mode(untouched), (0, 0, 0o755), "{untouched}");
        }
        assert!(fixture.stat("app/link").is_symlink());
    }
}

#[test]
fn a_directory_goes_from_one_stage_to_another_unchanged() {
    let (from, to) = (Fixture::new(), Fixture::new());
    layer::apply(&from.root, &tar_of_every_kind()[..]).unwrap();
    copy(&to, "/app", &take(&from, "/").unwrap()).unwrap();
    assert_eq!(inspect(&to.path.join("app")), inspect(&from.path));
}

#[test]
fn a_pattern_takes_files_by_name_and_directories_by_content() {
    let from =
        Fixture::with(&[&["out/a.so=1", "out/b.so->/real", "out/c.o=3", "out/d/e=4", "real=2"]]);
    for (pattern, tree) in [
        ("/out/*.so", &["x/", "x/a.so=1", "x/b.so=2"][..]),
        ("/o?t/[d]", &["x/", "x/e=4"]),
        ("/out/b.so", &["x=2"]),
        ("/out/*.none", &[]),
    ] {
        let to = Fixture::new();
        copy(&to, "/x", &take(&from, pattern).unwrap()).unwrap();
        assert_eq!(to.tree(), tree, "{pattern}");
    }
    assert_eq!(take(&from, "/../outside/a").unwrap_err().kind(), std::io::ErrorKind::NotFound);
}

#[test]
fn a_filter_takes_what_it_selects_with_the_directories_above() {
    let from = Fixture::with(&[&["a.md=1", "p/one/x.json=2", "p/one/y.md=3", "p/two/z=4"]]);
    let copied = |pattern: &str, include: &str, exclude: &str| {
        let [include, exclude] =
            [include, exclude].map(|it| Vec::from_iter(it.split_whitespace().map(String::from)));
        let (filter, to, mut tar) = (Filter::new(&include, &exclude), Fixture::new(), Vec::new());
        export::pack(&from.root, pattern.as_ref(), &filter, &mut tar)?;
        copy(&to, "/", &tar).map(|()| to.tree().join(" "))
    };
    for (pattern, include, exclude, tree) in [
        ("/", "/p/*/x.json /a.md", "", "a.md=1 p/ p/one/ p/one/x.json=2"),
        ("/p", "/two", "", "two/ two/z=4"),
        ("/", "/**.md", "", "a.md=1 p/ p/one/ p/one/y.md=3"),
        ("/", "/p/one", "**/*.md", "p/ p/one/ p/one/x.json=2"),
        ("/p", "", "* !*/y.md", "one/ one/y.md=3"),
        ("/", "/absent*", "", ""),
    ] {
        assert_eq!(copied(pattern, include, exclude).unwrap(), tree, "{include} {exclude}");
    }
    let error = copied("/", "/p/absent", "").unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
}
