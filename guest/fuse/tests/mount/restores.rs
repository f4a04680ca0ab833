//! Open files and waiting calls, when the connection or the host's session changes under them.

use std::{
    fs,
    os::unix::fs::FileExt,
    process::{Child, Command, Stdio},
};

use coppice_proto::volumes::hello::Origin;
use nix::{
    errno::Errno,
    sys::signal::{Signal, kill},
    unistd::{Pid, close},
};

use crate::harness::{Host, errno, uncached, until};

#[test]
fn a_suspend_commits_what_was_closed_and_open_files_carry_on() {
    let host = Host::new();
    let (mut guest, other) = (host.guest(), host.guest());
    guest.run("printf old > replaced; sync .; printf closed > closed");
    let [unsynced, unlinked, replaced] =
        ["unsynced", "unlinked", "replaced"].map(|it| guest.open(it));
    unsynced.write_all_at(b"before", 0).unwrap();
    unlinked.write_all_at(b"hidden", 0).unwrap();
    fs::remove_file(guest.path("unlinked")).unwrap();

    guest.restore(Origin::Continued, || {
        assert_eq!(other.run("cat closed; printf new > replaced; sync ."), "closed");
    });
    unsynced.write_all_at(b" and after", 6).unwrap();
    unsynced.sync_all().unwrap();
    assert_eq!(other.read("unsynced"), "before and after");
    assert_eq!([unlinked, replaced].map(|file| uncached(&file).unwrap()), ["hidden", "old"]);
}

#[test]
fn each_change_takes_effect_once_however_often_the_guest_moves() {
    let host = Host::new();
    let mut guest = host.guest();
    let script = "for n in $(seq 40); do mkdir d; echo $n >> log; mv d e; rmdir e; done";
    let mut script = guest.command(script).spawn().unwrap();
    until("the script ends", || {
        guest.restore(Origin::Continued, || {});
        guest.connect();
        script.try_wait().unwrap().is_some()
    });
    assert!(script.wait().unwrap().success());
    assert_eq!(guest.run("seq 40 | cmp - log; ls"), "log\n");
}

#[test]
fn a_restored_guest_writes_only_the_open_files_that_nobody_has_changed() {
    let host = Host::new();
    let (mut guest, other) = (host.guest(), host.guest());
    let [untouched, synced, closed] = ["untouched", "synced", "closed"].map(|name| {
        let file = guest.open(name);
        file.write_all_at(b"old", 0).unwrap();
        file
    });
    guest.restore(Origin::Restored, || _ = other.run("printf new | tee synced closed; sync ."));

    untouched.write_all_at(b"er", 3).unwrap();
    untouched.sync_all().unwrap();
    assert_eq!(uncached(&synced).unwrap(), "old");
    assert_eq!(errno(synced.sync_all()), Errno::ESTALE);
    assert_eq!(close(closed), Err(Errno::ESTALE));
    for reader in [&guest, &other] {
        assert_eq!(reader.run("cat untouched synced closed"), "oldernewnew");
    }
}

#[test]
fn a_lost_session_fails_what_was_unsynced_and_nothing_else() {
    let host = Host::new();
    let mut guest = host.guest();
    let (synced, unsynced) = (guest.open("synced"), guest.open("unsynced"));
    synced.write_all_at(b"safe", 0).unwrap();
    synced.sync_all().unwrap();
    unsynced.write_all_at(b"lost", 0).unwrap();

    guest.lose_session();
    assert_eq!(uncached(&synced).unwrap(), "safe");
    synced.write_all_at(b"r", 4).unwrap();
    synced.sync_all().unwrap();
    assert_eq!(errno(unsynced.write_at(b"more", 4)), Errno::ESTALE);
    assert_eq!(errno(unsynced.sync_all()), Errno::ESTALE);
    assert_eq!(guest.run("cat synced unsynced"), "safer");
}

#[test]
fn the_first_sync_after_a_lost_change_fails() {
    let host = Host::new();
    let mut guest = host.guest();
    let root = fs::File::open(guest.path("")).unwrap();
    fs::create_dir(guest.path("dir")).unwrap();
    guest.lose_session();
    guest.run("ls");
    assert_eq!(errno(root.sync_all()), Errno::EIO);
    root.sync_all().unwrap();
}

#[test]
fn a_call_that_waited_for_an_ended_mount_fails_and_never_reaches_the_next() {
    let (host, next) = (Host::new(), Host::new());
    let mut guest = host.guest();
    guest.disconnect();
    let mut waiting =
        Command::new("mkdir").arg(guest.path("old")).stderr(Stdio::null()).spawn().unwrap();
    until_it_waits(&waiting);
    guest.replace_mount(&next);
    assert!(!waiting.wait().unwrap().success());
    assert_eq!(guest.run("mkdir new; sync .; ls"), "new\n");
}

fn until_it_waits(child: &Child) {
    let waits_in = format!("/proc/{}/wchan", child.id());
    until("it waits", || fs::read_to_string(&waits_in).unwrap() == "request_wait_answer");
}

#[test]
fn a_waiting_call_outlasts_a_handled_signal_and_ends_with_a_fatal_one() {
    let host = Host::new();
    let mut guest = host.guest();
    guest.run("printf content > file");
    let script = r#"exec python3 -c "if 1:
        import ctypes, signal, sys
        signal.signal(signal.SIGUSR1, lambda *_: None)
        libc = ctypes.CDLL(None)
        open('../ready', 'w'), sys.stdin.read()
        sys.exit(libc.open(b'file', 0) < 0)""#;
    let ready = guest.path("").parent().unwrap().join("ready");
    let mut children = [(); 2].map(|()| {
        let child = guest.command(script).stdin(Stdio::piped()).spawn().unwrap();
        until("the child is ready", || fs::remove_file(&ready).is_ok());
        child
    });
    guest.disconnect();
    for child in &mut children {
        drop(child.stdin.take());
        until_it_waits(child);
        kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGUSR1).unwrap();
    }

    let [mut killed, mut spared] = children;
    killed.kill().unwrap();
    until("the killed child exits", || killed.try_wait().unwrap().is_some());
    guest.connect();
    assert!(spared.wait().unwrap().success());
}
