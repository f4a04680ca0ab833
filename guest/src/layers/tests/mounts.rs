use coppice_proto::agent::{MOUNT_UPLOAD_DIR, MountRequest, StepMount, step_mount::Source};
use nix::{
    mount::MsFlags,
    sched::{CloneFlags, unshare},
};

use super::*;
use crate::layers::mounts::{Mounts, change, remove_files};

/// Runs a test on a thread with a mount namespace of its own.
fn with_private_mounts(test: fn(&Fixture)) {
    let thread = std::thread::spawn(move || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        change(Path::new("/"), MsFlags::MS_PRIVATE | MsFlags::MS_REC).unwrap();
        test(&Fixture::with(&[&["app/kept=1", "proc/"]]));
    });
    thread.join().unwrap();
}

fn mount_at(fixture: &Fixture, target: &str, source: Option<Source>) -> StepMount {
    let target = fixture.path.join(target).display().to_string();
    StepMount { target, source, owner: "7:8".into(), mode: 0o700, ..StepMount::default() }
}

fn run_step(fixture: &Fixture, list: Vec<StepMount>, step: impl FnOnce()) {
    let (request, mut mounts) = (MountRequest { mounts: list, user: "5:6".into() }, Mounts::new());
    mounts.add_all(&request, &fixture.path, &fixture.outside.join("scratch")).unwrap();
    step();
    mounts.remove_all();
    remove_files(&fixture.root, false).unwrap();
}

#[test]
fn mounts_leave_nothing_behind() {
    with_private_mounts(|fixture| {
        let (before, path) = (fixture.tree(), |name: &str| fixture.path.join(name));
        let upload = format!("{MOUNT_UPLOAD_DIR}/0");
        fixture.apply(&[format!("{upload}/source=2").as_str()]).unwrap();
        let mounts = vec![
            StepMount { upload, read_only: true, ..mount_at(fixture, "app", None) },
            mount_at(fixture, "app/out", Some(Source::TmpfsBytes(8192))),
            mount_at(fixture, "run/secrets/key", Some(Source::Secret("sesame".into()))),
        ];
        run_step(fixture, mounts, || {
            assert_eq!(describe(&path("app")), ["out/", "source=2"]);
            let refusal = fs::write(path("app/new"), "").unwrap_err();
            assert_eq!(refusal.kind(), std::io::ErrorKind::ReadOnlyFilesystem);
            fs::write(path("app/out/small"), "3").unwrap();
            assert!(fs::write(path("app/out/large"), [1u8; 9000]).is_err());
            assert_eq!(fs::read_to_string(path("run/secrets/key")).unwrap(), "sesame");
            assert_eq!(fixture.owner_and_mode("run/secrets/key"), (7, 8, 0o700));
        });
        assert_eq!(fixture.tree(), before);
    });
}

#[test]
fn the_steps_user_owns_the_top_of_a_writable_bind_mount() {
    with_private_mounts(|fixture| {
        let upload = format!("{MOUNT_UPLOAD_DIR}/0");
        fixture.apply(&[format!("{upload}/source=2").as_str()]).unwrap();
        run_step(fixture, vec![StepMount { upload, ..mount_at(fixture, "app", None) }], || {
            assert_eq!(fixture.owner_and_mode("app"), (5, 6, 0o755));
        });
        assert_eq!(fixture.owner_and_mode("app"), (0, 0, 0o755));
    });
}

#[test]
fn a_mounts_files_are_zeroed_unless_the_result_has_them_too() {
    with_private_mounts(|fixture| {
        let (upload, path) =
            (format!("{MOUNT_UPLOAD_DIR}/0"), |name: &str| fixture.path.join(name));
        for entry in ["deleted=key", "moved=key", "linked=key", "out->/app/kept"] {
            fixture.apply(&[format!("{upload}/{entry}").as_str()]).unwrap();
        }
        let uploaded = |name: &str| path(&upload[1..]).join(name);
        let open = ["deleted", "moved"].map(|name| fs::File::open(uploaded(name)).unwrap());
        fs::hard_link(uploaded("linked"), path("result")).unwrap();
        let sparse = fs::File::create(uploaded("sparse")).unwrap();
        sparse.set_len(1 << 30).unwrap();

        let bind = StepMount { upload: upload.clone(), ..mount_at(fixture, "src", None) };
        run_step(fixture, vec![bind], || {
            fs::remove_file(path("src/deleted")).unwrap();
            fs::rename(path("src/moved"), path("src/other")).unwrap();
        });
        assert_eq!(open.map(|file| std::io::read_to_string(file).unwrap()), ["\0\0\0"; 2]);
        assert_eq!(sparse.metadata().unwrap().blocks(), 0);
        assert_eq!(fixture.tree(), ["app/", "app/kept=1", "proc/", "result=key"]);
    });
}

#[test]
fn a_cache_lasts_from_step_to_step_until_it_is_removed() {
    with_private_mounts(|fixture| {
        let path = |name: &str| fixture.path.join(name);
        let cache = |target: &str| vec![mount_at(fixture, target, Some(Source::Cache("c".into())))];
        run_step(fixture, cache("home/cache"), || {
            fs::write(path("home/cache/wheel"), "2").unwrap();
            fs::write(path("home/beside"), "3").unwrap();
        });
        run_step(fixture, cache("app"), || {
            assert_eq!(describe(&path("app")), ["wheel=2"]);
            assert_eq!(fixture.owner_and_mode("app"), (7, 8, 0o700));
        });
        remove_files(&fixture.root, true).unwrap();
        assert_eq!(fixture.tree(), ["app/", "app/kept=1", "home/", "home/beside=3", "proc/"]);
    });
}

#[test]
fn a_secret_is_unmounted_even_if_the_step_has_moved_it() {
    with_private_mounts(|fixture| {
        let secret = mount_at(fixture, "app/key", Some(Source::Secret("sesame".into())));
        run_step(fixture, vec![secret], || {
            fs::rename(fixture.path.join("app"), fixture.path.join("moved")).unwrap();
        });
        assert_eq!(fs::read_to_string(fixture.path.join("moved/key")).unwrap(), "");
    });
}
