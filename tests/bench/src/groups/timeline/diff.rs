//! Whether a diff's time follows the size of the tree.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use coppice_client::{
    Source,
    api::{CreateSandbox, DiffOptions},
};
use coppice_tests::{Dev, Guest};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{
    figure::{Measurement, Target},
    sampling::{Times, samples, scaled, timed},
    servers::Servers,
};

const FILES_PER_DIRECTORY: usize = 100;
const CHANGED_FILES: usize = 10;

/// Makes `/tree/N/M/F`, as a checkout would. Emulated guests are slow, so each directory has one
/// file with content, in a place that varies, and the rest take a single system call.
const MAKE_TREE: &str = r#"
import os, sys
directories, files = map(int, sys.argv[1:])
for at in range(directories):
    os.makedirs(f"/tree/{at // 20}/{at}")
    os.chdir(f"/tree/{at // 20}/{at}")
    for name in range(files):
        os.mknod(str(name))
    with open(str(at * 37 % files), "w") as file:
        file.write("old content\n")
"#;

pub async fn ten_times_the_tree(servers: &Servers) -> Result<Measurement> {
    let (dev, rounds) = (servers.dev_on_s3().await?, samples(15, 5));
    let (large_files, small_files) = (scaled(200_000, 4000), scaled(20_000, 2000));
    let (mut large, mut small) =
        futures::try_join!(Tree::make(dev, large_files), Tree::make(dev, small_files))?;
    let first = Times::interleave(
        rounds,
        async || large.change_and_compare().await,
        async || small.change_and_compare().await,
    )
    .await?;
    let again =
        Times::interleave(rounds, async || large.compare().await, async || small.compare().await)
            .await?;
    Ok(Measurement {
        method: format!(
            "A diff of the whole disks of two snapshots, between which 4 files were overwritten in \
             place, 3 added and 3 removed, each in another directory chosen at random. The tree \
             has {large_files} files and the baseline's {small_files}, {FILES_PER_DIRECTORY} to a \
             directory. Each first diff is of new snapshots, and starts a reader. A repeated one \
             finds the reader running, and works the answer out again. {rounds} samples each."
        ),
        figures: vec![
            first.figure("first diff", 50).target(Target::RatioAtMost(2.0)),
            again.figure("repeated diff", 50).target(Target::RatioAtMost(2.0)),
        ],
    })
}

struct Tree {
    guest: Guest,
    /// The directories that no round has changed, in random order.
    untouched: Vec<usize>,
    snapshots: Vec<String>,
    /// The paths that differ between the last two snapshots, sorted.
    changed: Vec<String>,
}

impl Tree {
    async fn make(dev: &Arc<Dev>, files: usize) -> Result<Self> {
        // A disk has an inode for each 16 KiB.
        let guest = dev.create(&CreateSandbox::default().disk_mib(8192).checkpoint_s(None)).await?;
        let directories = files / FILES_PER_DIRECTORY;
        guest.write("/dev/shm/tree.py", MAKE_TREE.as_bytes()).await?;
        let make = format!("python3 -BS /dev/shm/tree.py {directories} {FILES_PER_DIRECTORY}");
        let made = guest.finish(&guest.start(&make).await?).await?;
        ensure!(made.exit.exit_code == Some(0), "the tree was not made: {made:?}");

        let mut untouched = Vec::from_iter(0..directories);
        untouched.shuffle(&mut StdRng::seed_from_u64(1));
        let snapshots = vec![guest.snapshot().await?.id];
        Ok(Self { guest, untouched, snapshots, changed: Vec::new() })
    }

    async fn change_and_compare(&mut self) -> Result<Duration> {
        let mut script = String::from("set -e");
        self.changed.clear();
        for (index, at) in self.untouched.drain(..CHANGED_FILES).enumerate() {
            let with_content = at * 37 % FILES_PER_DIRECTORY;
            let (command, name) = match index % 3 {
                0 => ("printf new 1<>", with_content),
                1 => ("echo new >", FILES_PER_DIRECTORY),
                _ => ("rm", with_content),
            };
            let path = format!("/tree/{}/{at}/{name}", at / 20);
            script.push_str(&format!("; {command} {path}"));
            self.changed.push(path);
        }
        self.changed.sort();
        self.guest.sh(&script).await?;
        self.snapshots.push(self.guest.snapshot().await?.id);
        self.compare().await
    }

    /// Times the diff of the last two snapshots, and checks it.
    async fn compare(&self) -> Result<Duration> {
        let [.., from, to] = &self.snapshots[..] else { unreachable!("a round comes first") };
        let (api, options) = (self.guest.api(), DiffOptions::default().from(from));
        timed(async {
            let entries = api.diff(Source::snapshot(to), &options).await?;
            let paths = Vec::from_iter(entries.into_iter().map(|entry| entry.path));
            ensure!(paths == self.changed, "the diff is {paths:?}, and not {:?}", self.changed);
            Ok(())
        })
        .await
    }
}
