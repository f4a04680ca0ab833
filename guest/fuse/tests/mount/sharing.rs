//! What two guests see of each other.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    time::{Duration, UNIX_EPOCH},
};

use crate::harness::{Host, uncached, until};

#[test]
fn an_open_right_after_an_fsync_sees_the_new_content_whatever_was_cached() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    assert!(!reader.path("file").exists());
    for content in ["first", "other", "a longer one", "short"] {
        writer.run(&format!("printf '{content}' > file; sync file"));
        assert_eq!(reader.read("file"), content);
    }
    writer.run("printf renamed > new; mv new file; sync .");
    assert_eq!(reader.read("file"), "renamed");
    writer.run("rm file; sync .");
    assert!(File::open(reader.path("file")).is_err());
}

#[test]
fn a_closed_file_arrives_unasked_and_an_open_one_does_not() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    writer.run("printf old > open; sync open");
    let open = File::create(writer.path("open")).unwrap();
    open.write_all_at(b"half", 0).unwrap();
    writer.run("printf closed > closed");
    until("the file arrives", || fs::read(reader.path("closed")).is_ok_and(|it| it == b"closed"));
    assert_eq!((writer.read("open"), reader.read("open")), ("half".into(), "old".into()));
}

#[test]
fn a_time_that_is_set_on_an_open_file_arrives_with_its_content() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    let file = writer.open("file");
    file.write_all_at(b"whole", 0).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(1000)).unwrap();
    assert_eq!(writer.run("chmod 600 file; stat -c %Y file").trim(), "1000");
    file.sync_all().unwrap();
    assert_eq!(reader.run("stat -c '%Y %s %a' file").trim(), "1000 5 600");
}

#[test]
fn a_file_that_is_renamed_before_it_is_closed_arrives_with_its_content() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    let temp = writer.open("temp");
    temp.write_all_at(b"whole", 0).unwrap();
    writer.run("mv temp file");
    host.runtime.block_on(writer.mounts.sync()).unwrap();
    assert_eq!(reader.read("file"), "whole");
}

#[test]
fn a_reader_keeps_its_version_while_a_later_one_gets_the_new() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    writer.run("printf first > file; sync file");
    let first = File::open(reader.path("file")).unwrap();
    writer.run("printf 'the second' > file; sync file");
    let second = File::open(reader.path("file")).unwrap();
    assert_eq!(first.metadata().unwrap().ino(), second.metadata().unwrap().ino());
    writer.run("rm file; sync .");
    assert_eq!(reader.run("ls"), "");
    assert_eq!([first, second].map(|file| uncached(&file).unwrap()), ["first", "the second"]);
}

#[test]
fn of_two_writers_the_last_wins_whole() {
    let host = Host::new();
    let (one, two) = (host.guest(), host.guest());
    one.run("printf .... > file; sync file");
    let (first, last) = (one.open("file"), two.open("file"));
    last.write_all_at(b"22", 2).unwrap();
    first.write_all_at(b"11", 0).unwrap();
    first.sync_all().unwrap();
    last.sync_all().unwrap();
    assert_eq!([one.read("file"), two.read("file")], ["..22", "..22"]);
}

#[test]
fn appends_in_turn_each_start_at_the_real_end() {
    let host = Host::new();
    let guests = [host.guest(), host.guest()];
    for turn in 0..6 {
        guests[turn % 2].run(&format!("printf {turn} >> log; sync log"));
    }
    assert_eq!(guests[0].read("log"), "012345");
}

#[test]
fn a_file_that_is_mounted_by_itself_follows_the_volume() {
    let host = Host::new();
    let (one, two) = (host.guest(), host.guest());
    one.run("printf a > log; sync log; touch $OUTSIDE/log; mount --bind log $OUTSIDE/log");
    two.run("printf bc >> log; sync log");
    assert_eq!(one.run("printf d >> $OUTSIDE/log; cat $OUTSIDE/log; umount $OUTSIDE/log"), "abcd");
}
