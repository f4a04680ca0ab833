//! Real programs, whose results a second guest checks.

use crate::harness::Host;

#[test]
fn git_commits_merges_packs_and_clones() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    writer.run(
        "git config --global user.name Test && git config --global user.email test@example.com
        git init -q -b main repo && cd repo
        for n in $(seq 40); do mkdir -p d$((n % 5)); seq $n > d$((n % 5))/f$n; done
        git add . && git commit -qm first
        git checkout -qb topic && git mv d1 moved && git commit -qm moved
        git checkout -q main && echo more >> d2/f2 && git commit -qam more
        git merge -q --no-edit topic && git gc -q
        cd .. && git clone -q repo clone && sync .",
    );
    let check = "for dir in repo clone; do git -C $dir fsck --full; git -C $dir status -s; done
        git -C clone rev-list --count HEAD; cat clone/moved/f1";
    assert_eq!(reader.run(check), "4\n1\n");
}

#[test]
fn tar_keeps_content_modes_owners_times_and_links() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    writer.run(
        "mkdir -p $OUTSIDE/tree/deep/er && cd $OUTSIDE/tree
        head -c 3000001 /dev/urandom > deep/large && truncate -s 5M sparse && : > empty
        echo text > $'odd \\xff\\n name' && ln deep/large hard && ln -s deep/er soft && mkfifo fifo
        chown 1234:5678 deep/large && chmod 4751 deep/large && chmod 1770 deep/er
        touch -d '1960-01-02 03:04:05.123456789' empty && touch -hd 2001-01-01 soft
        tar -c --format=posix . | tar -xC ../data && sync ../data",
    );
    let digest =
        "tar -c --sort=name --format=posix --pax-option=delete=atime,delete=ctime . | md5sum";
    assert_eq!(reader.run(digest), writer.run(&format!("cd $OUTSIDE/tree; {digest}")));
}

#[test]
fn rsync_mirrors_a_tree_and_then_finds_nothing_to_do() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    let tree = writer.run(
        "mkdir -p $OUTSIDE/tree/dir && cd $OUTSIDE/tree
        head -c 1000000 /dev/urandom > dir/large && echo old > gone && echo text > owned
        ln dir/large hard && ln -s owned soft && chown 1234:5678 owned && chmod 640 owned
        rsync -aH . ../data/mirror
        rm gone && echo more >> dir/large && rsync -aH --delete . ../data/mirror
        echo longer text > owned && rsync -aH --inplace --no-whole-file . ../data/mirror
        sync ../data && pwd",
    );
    let differences = format!("rsync -aHcni --delete {}/ mirror", tree.trim());
    assert_eq!(reader.run(&differences), "");
}

#[test]
fn sqlite_keeps_transactions_in_both_journal_modes() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    for mode in ["delete", "wal"] {
        writer.run(&format!(
            r#"python3 -c "if 1:
            import sqlite3
            db, other = sqlite3.connect('{mode}.db'), sqlite3.connect('{mode}.db')
            assert db.execute('pragma journal_mode={mode}').fetchone() == ('{mode}',)
            db.execute('create table t (n, padding)')
            for n in range(10):
                db.executemany('insert into t values (?, randomblob(900))', [(n,)] * 50)
                db.rollback() if n == 3 else db.commit()
            assert other.execute('select count(*) from t').fetchall() == [(450,)]
            db.close(), other.close()"
            sync ."#
        ));
        let found = reader.run(&format!(
            r#"python3 -c "if 1:
            import sqlite3
            db = sqlite3.connect('{mode}.db')
            print(db.execute('select *, (select sum(n) from t) from pragma_integrity_check').fetchall())""#
        ));
        assert_eq!(found, "[('ok', 2100)]\n");
    }
}

#[test]
fn a_shared_mapping_is_written_by_msync_and_by_exit() {
    let host = Host::new();
    let (writer, reader) = (host.guest(), host.guest());
    writer.run(
        r#"python3 -c "if 1:
        import mmap, os
        for name in 'synced', 'dropped':
            fd = os.open(name, os.O_RDWR | os.O_CREAT)
            os.ftruncate(fd, 1 << 20)
            pages = mmap.mmap(fd, 0)
            os.close(fd)
            pages[:2], pages[-2:] = b'ab', b'yz'
            assert open(name, 'rb').read(2) == b'ab'
            if name == 'synced':
                pages.flush()
        os._exit(0)"
        sync ."#,
    );
    assert_eq!(reader.run("cat synced dropped | tr -d '\\0'"), "abyzabyz");
}

#[test]
fn a_program_on_the_volume_runs() {
    let host = Host::new();
    assert_eq!(host.guest().run("cp /bin/bash . && ./bash -c 'echo ran'"), "ran\n");
}
