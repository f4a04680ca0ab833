//! What a check does with a sandbox: it writes, snapshots, runs on, and compares every copy.

use anyhow::{Context, Result, ensure};
use coppice_client::{
    Client,
    api::{BranchSandbox, CreateSandbox, CreateSnapshot, RunCommand},
};

use crate::output;

const MEMORY_MIB: u32 = 256;
const FILE_BYTES: usize = 1 << 20;
const PLACES: [(&str, &str); 2] = [("memory", "/dev/shm/check"), ("disk", "/root/check")];

/// Returns the class of the snapshots that it took.
pub async fn run(client: &Client) -> Result<String> {
    output::note("starting a sandbox");
    let mut state = State::create(client).await.context("starting a sandbox")?;
    let original = state.sandbox.clone();

    // Each snapshot holds only what changed since the one before, so the second tests a diff.
    let mut snapshots = Vec::new();
    for name in ["the first snapshot", "the second snapshot"] {
        output::note(format_args!("writing, and taking {name}"));
        state.write().await.context("writing")?;
        let snapshot = client.create_snapshot(&original, &CreateSnapshot::default()).await;
        snapshots.push((name, snapshot.with_context(|| format!("taking {name}"))?, state.clone()));
    }
    state.write().await.context("writing")?;

    for (name, snapshot, then) in &snapshots {
        output::note(format_args!("restoring {name}"));
        let copy = client.create_sandbox(&CreateSandbox::default().snapshot(&snapshot.id)).await;
        let copy = copy.with_context(|| format!("restoring {name}"))?;
        then.compare_and_delete(&copy.id).await.with_context(|| format!("comparing {name}"))?;
    }

    output::note("branching");
    let branches =
        client.branch(&original, &BranchSandbox::default()).await.context("branching")?;
    let branch = branches.items.first().context("no branch was made")?;
    state.compare_and_delete(&branch.id).await.context("comparing a branch")?;

    output::note("suspending and resuming");
    client.suspend(&original).await.context("suspending")?;
    client.resume(&original).await.context("resuming")?;
    state.compare_and_delete(&original).await.context("comparing the resumed sandbox")?;

    snapshots.pop().and_then(|(_, snapshot, _)| snapshot.class).context("no memory was saved")
}

/// What a sandbox has been given so far.
#[derive(Clone)]
struct State<'a> {
    client: &'a Client,
    sandbox: String,
    /// A running `sort`, which keeps its input in memory until that ends.
    process: String,
    lines: String,
    files: Vec<Vec<u8>>,
}

impl<'a> State<'a> {
    async fn create(client: &'a Client) -> Result<Self> {
        let request = CreateSandbox::default().memory_mib(MEMORY_MIB);
        let sandbox = client.create_sandbox(&request).await?.id;
        let sort = RunCommand::shell("sort -n").stdin_open(true);
        let process = client.start(&sandbox, &sort).await?.id;
        Ok(Self { client, sandbox, process, lines: String::new(), files: Vec::new() })
    }

    /// Adds a random file to the memory and to the disk, and a line to the process.
    async fn write(&mut self) -> Result<()> {
        let (number, mut content) = (self.files.len(), vec![0; FILE_BYTES]);
        rand::fill(&mut content[..]);
        for (_, prefix) in PLACES {
            let path = format!("{prefix}-{number}");
            self.client.write_file(&self.sandbox, path.as_str(), content.clone()).await?;
        }
        let line = format!("{number} {}\n", rand::random::<u64>());
        self.client.write_stdin(&self.sandbox, &self.process, line.clone()).await?;
        self.lines += &line;
        self.files.push(content);
        Ok(())
    }

    /// Fails unless `copy` has exactly this state.
    async fn compare_and_delete(&self, copy: &str) -> Result<()> {
        let client = self.client;
        // Without its cache, the guest must read the disk.
        let drop_caches = RunCommand::shell("sync && echo 1 > /proc/sys/vm/drop_caches");
        let dropped = client.run(copy, &drop_caches).await?;
        ensure!(dropped.exit_code == Some(0), "a command failed: {}", dropped.stderr);
        for (place, prefix) in PLACES {
            for (number, content) in self.files.iter().enumerate() {
                let path = format!("{prefix}-{number}");
                let found = client.read_file(copy, path.as_str()).await?.bytes().await?;
                ensure!(found == *content, "its {place} is corrupt: {path} differs");
            }
        }
        client.close_stdin(copy, &self.process).await?;
        let printed = client.events(copy, &self.process).await?.finish().await?.stdout;
        ensure!(printed == self.lines.as_bytes(), "a running process has other data than it had");
        Ok(client.delete_sandbox(copy).await?)
    }
}
