//! State that tests put in a guest to check later, and assertions about errors and memory use.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coppice_client::{ApiError, Code, EventKind, Events};
use coppice_tests::{Dev, Guest};
use futures::TryStreamExt;

pub const MIB: usize = 1 << 20;
/// Makes the next read of any file come from the disk.
pub const DROP_CACHES: &str = "sync; echo 1 > /proc/sys/vm/drop_caches";
/// Makes `/ram` a directory whose files exist in the guest's memory alone.
pub const MOUNT_RAM: &str =
    "[ -d /ram ] || { mkdir /ram && mount -t tmpfs -o size=100% ram /ram; }";

const MARK_BYTES: usize = 192 << 10;

/// Bytes that do not compress.
pub fn random_bytes(len: usize) -> Vec<u8> {
    // A generator is slow in a debug build, and this is asked for megabytes.
    let mut state = rand::random::<u64>() | 1;
    let mut bytes = Vec::with_capacity(len + 8);
    while bytes.len() < len {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// What `seq 1 last` prints.
pub fn seq(last: u32) -> Vec<u8> {
    (1..=last).flat_map(|number| format!("{number}\n").into_bytes()).collect()
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(what: &str, got: &[u8], expected: &[u8]) {
    if got != expected {
        let at = got.iter().zip(expected).take_while(|(got, expected)| got == expected).count();
        panic!("{what} differs at byte {at}; it has {} of {} bytes", got.len(), expected.len());
    }
}

/// Asserts that a request was refused with this code.
#[track_caller]
pub fn assert_refused<T>(outcome: coppice_client::Result<T>, code: Code) -> ApiError {
    let Err(error) = outcome else { panic!("a request succeeded in place of {}", code.name()) };
    assert_eq!(error.code(), Some(code), "{error:?}");
    let error = error.api().expect("it has a code").clone();
    assert_eq!(error.status, code.http_status(), "{error:?}");
    error
}

#[track_caller]
pub fn assert_mentions(text: &str, word: &str) {
    assert!(text.contains(word), "{word:?} is missing from {text:?}");
}

/// Reads a command's output until it holds `text`, and returns what was read.
pub async fn read_until(events: &mut Events, text: &str) -> Result<String> {
    let mut seen = String::new();
    while !seen.contains(text) {
        match events.try_next().await?.map(|event| event.kind) {
            Some(EventKind::Stdout(bytes)) => seen += &String::from_utf8_lossy(&bytes),
            other => bail!("{other:?} came in place of {text:?}, after {seen:?}"),
        }
    }
    Ok(seen)
}

/// Does `work`, and fails if `coppice dev` grows by more than `limit_mib` at any time during it.
pub async fn with_bounded_memory<T>(
    dev: &Dev,
    limit_mib: u64,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let process = dev.process()?;
    let before = process.private_bytes()?;
    let mut samples = tokio::time::interval(Duration::from_millis(50));
    let mut work = std::pin::pin!(work);
    loop {
        let done = tokio::select! {
            done = &mut work => Some(done?),
            _ = samples.tick() => None,
        };
        let grown_mib = process.private_bytes()?.saturating_sub(before) >> 20;
        ensure!(grown_mib <= limit_mib, "coppice dev grew by {grown_mib} MiB");
        if let Some(done) = done {
            return Ok(done);
        }
    }
}

/// Random files in a guest's memory and on its disk. Each `add` dirties pages that no later one
/// touches, so a snapshot that loses any one diff loses a mark.
#[derive(Clone, Default)]
pub struct Marks(Vec<Vec<u8>>);

impl Marks {
    pub async fn new(guest: &Guest) -> Result<Self> {
        let mut marks = Self::default();
        marks.add(guest).await?;
        Ok(marks)
    }

    /// Leaves the copy on the disk unsynced.
    pub async fn add(&mut self, guest: &Guest) -> Result<()> {
        let (number, content) = (self.0.len(), random_bytes(MARK_BYTES));
        if number == 0 {
            guest.sh(MOUNT_RAM).await?;
        }
        guest.write(&format!("/ram/mark-{number}"), &content).await?;
        guest.sh(&format!("cp /ram/mark-{number} /root/")).await?;
        self.0.push(content);
        Ok(())
    }

    /// The guest has these marks, and no later one.
    pub async fn check(&self, guest: &Guest) -> Result<()> {
        self.check_in(guest, "/ram").await?;
        guest.sh(DROP_CACHES).await?;
        self.check_disk(guest).await
    }

    pub async fn check_disk(&self, guest: &Guest) -> Result<()> {
        self.check_in(guest, "/root").await
    }

    async fn check_in(&self, guest: &Guest, folder: &str) -> Result<()> {
        for (number, content) in self.0.iter().enumerate() {
            let path = format!("{folder}/mark-{number}");
            assert_same(&path, &guest.read(&path).await?, content);
        }
        guest.sh(&format!("[ ! -e {folder}/mark-{} ]", self.0.len())).await.map(drop)
    }
}

/// A live process that keeps a sum in its memory, and nowhere else.
pub struct Adder(String);

impl Adder {
    pub async fn start(guest: &Guest, first: u32) -> Result<Self> {
        let script = format!("sum={first}; while read -r n; do ((sum += n)); done; echo $sum");
        guest.start(&script).await.map(Self)
    }

    pub async fn add(&self, guest: &Guest, number: u32) -> Result<()> {
        guest.api().write_stdin(guest, &self.0, format!("{number}\n")).await.context("adding")
    }

    /// Ends it in this guest. It runs on in any copy.
    pub async fn total(&self, guest: &Guest) -> Result<u32> {
        guest.api().close_stdin(guest, &self.0).await.context("ending the adder")?;
        Ok(String::from_utf8(guest.finish(&self.0).await?.stdout)?.trim().parse()?)
    }
}
