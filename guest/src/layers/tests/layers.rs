use std::os::unix::fs::{FileTypeExt, MetadataExt};

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;

#[test]
fn a_whiteout_removes_only_what_lower_layers_hold() {
    let lower = ["a/b/c=1", "d=2", "e=3", "f->a", "g/h=4"];
    let upper = [".wh.a", "d=new", ".wh.d", ".wh.f", ".wh.absent", "no/.wh.such", "e/.wh.x"];
    assert_eq!(Fixture::with(&[&lower, &upper]).tree(), ["d=new", "e=3", "g/", "g/h=4"]);
}

#[test]
fn an_opaque_directory_keeps_its_own_layers_files_wherever_the_marker_is() {
    for at in 0..=2 {
        let mut upper = vec!["a/new=1", "a/sub/deep/new=2"];
        upper.insert(at, "a/.wh..wh..opq");
        let fixture = Fixture::with(&[&["a/old=0", "a/sub/old=0", "a/gone/old=0", "b=0"], &upper]);
        assert_eq!(
            fixture.tree(),
            ["a/", "a/new=1", "a/sub/", "a/sub/deep/", "a/sub/deep/new=2", "b=0"]
        );
    }
}

#[test]
fn any_type_replaces_any_other() {
    let fixture = Fixture::with(&[
        &["a/x=1", "b=2", "c->t", "d=3", "e->t", "t/keep=4", "twin=>d"],
        &["a=file", "b/", "c/", "d=changed", "e=file"],
    ]);
    assert_eq!(
        fixture.tree(),
        ["a=file", "b/", "c/", "d=changed", "e=file", "t/", "t/keep=4", "twin=3"]
    );
}

#[test]
fn symlinks_on_the_way_are_followed_inside_the_root() {
    let fixture =
        Fixture::with(&[&["lib->/usr/lib", "up->../../x"], &["lib/a=1", "up/b=2", "../c=3"]]);
    let tree =
        ["c=3", "lib->/usr/lib", "up->../../x", "usr/", "usr/lib/", "usr/lib/a=1", "x/", "x/b=2"];
    assert_eq!(fixture.tree(), tree);
}

#[test]
fn owners_modes_times_links_devices_and_xattrs_arrive() {
    let fixture = Fixture::new();
    layer::apply(&fixture.root, &tar_of_every_kind()[..]).unwrap();
    assert_eq!(fixture.owner_and_mode("odd"), (1000, 50, 0o3770));
    assert_eq!(fixture.owner_and_mode("odd/tool"), (3_000_000, 50, 0o4750));
    assert_eq!(fixture.owner_and_mode("odd/link"), (1000, 50, 0o777));
    let tool = fixture.stat("odd/tool");
    assert_eq!((tool.mtime(), tool.mtime_nsec()), (1234, 500_000_000));
    assert_eq!(tool.ino(), fixture.stat("odd/twin").ino());
    assert_eq!([fixture.stat("odd").mtime(), fixture.stat("odd/link").mtime()], [1_000_000; 2]);
    assert_eq!(fixture.stat("odd/null").rdev(), nix::sys::stat::makedev(1, 3));
    assert!(fixture.stat("odd/pipe").file_type().is_fifo());
    assert_eq!(xattr(&fixture.path.join("odd/twin"), c"security.capability").unwrap(), CAPABILITY);
    assert_eq!(xattr(&fixture.path.join("odd"), c"user.note").unwrap(), b"a\n\nb");
}

#[test]
fn what_cannot_be_unpacked_is_refused_with_its_cause() {
    let deep = format!("{}f", "d/".repeat(300));
    for (entries, cause) in [
        (&["a/.wh..."][..], "the whiteout names no file, at entry `a/.wh...`"),
        (&[".=x"], "only a folder can take the root's place"),
        (&["a=>../outside/a"], "No such file"),
        (&["a->a", "a/b"], "Too many levels of symbolic links"),
        (&[&deep], "folders nest more than 256 deep"),
    ] {
        let error = Fixture::new().apply(entries).unwrap_err().to_string();
        assert!(error.contains(cause), "{entries:?}: {error}");
    }
    let (whole, huge) = (tar(&["a=content"]), tar(&[&"n".repeat(2 << 20)]));
    for (bytes, cause) in [
        (&whole[..1540], "ends in the middle"),
        (&whole[..1024], "ends in the middle"),
        (&[b'x'; 1024], "not a tar"),
        (&huge, "headers exceed 1 MiB"),
    ] {
        let error = layer::apply(&Fixture::new().root, bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_disk_is_seen_without_its_mounts() {
    let disk = Root::disk().unwrap();
    assert!(disk.open_dir("/proc".as_ref()).is_ok());
    assert!(disk.open_dir("/proc/sys".as_ref()).is_err());
}

fn hostile_entry() -> impl Strategy<Value = String> {
    let path = || vec(select(&["a", "b", "..", "outside"][..]), 1..3).prop_map(|it| it.join("/"));
    let target = || prop_oneof![path(), Just("OUTSIDE".into()), Just("OUTSIDE/a".into())];
    let end = prop_oneof![
        select(&["/", "=x", "/.wh.a", "/.wh.outside", "/.wh..wh..opq"][..]).prop_map(String::from),
        target().prop_map(|target| format!("->{target}")),
        target().prop_map(|target| format!("=>{target}")),
    ];
    (path(), end).prop_map(|(path, end)| path + &end)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn nothing_outside_the_root_changes(entries in vec(hostile_entry(), 1..10)) {
        let fixture = Fixture::new();
        let before = inspect(&fixture.outside);
        for entry in entries {
            let entry = entry.replace("OUTSIDE", fixture.outside.to_str().unwrap());
            _ = fixture.apply(&[&entry]);
        }
        prop_assert_eq!(inspect(&fixture.outside), before);
        prop_assert_eq!(fs::read_dir(fixture.path.join("..")).unwrap().count(), 2);
    }

    #[test]
    fn a_damaged_tar_never_panics(changes in vec(any::<(prop::sample::Index, u8)>(), 1..8)) {
        let mut bytes = tar_of_every_kind();
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        let mut reader = super::super::tar::Reader::new(&bytes[..]);
        let entries = std::iter::from_fn(|| reader.next().ok().flatten());
        for entry in entries {
            prop_assert!(entry.path.is_relative() && entry.path.iter().all(|part| part != ".."));
        }
    }
}
