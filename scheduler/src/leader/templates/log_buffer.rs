//! A build's log. It is in the leader's memory while the build runs, and then in the store.

use coppice_proto::{
    cluster::{BuildLine, build_line::Kind},
    limits::{BUILD_OUTPUT_BYTES, LOG_LINE_COST},
};
use tokio::sync::watch;

use crate::raft::now_ms;

/// A worker sends at most half of this in each of a build's two stages.
const LOG_BYTES: usize = 3 * BUILD_OUTPUT_BYTES;

/// The log is append-only, so a reader's position is a line count.
#[derive(Clone, Default)]
pub struct LogBuffer(watch::Sender<BufferedLines>);

#[derive(Default)]
struct BufferedLines {
    lines: Vec<BuildLine>,
    bytes: usize,
    closed: bool,
}

impl LogBuffer {
    pub fn write(&self, line: BuildLine) {
        self.0.send_if_modified(|contents| {
            contents.bytes += line.text.len() + LOG_LINE_COST;
            let fits = contents.bytes <= LOG_BYTES;
            contents.lines.extend(fits.then(|| BuildLine { at_unix_ms: now_ms(), ..line }));
            fits
        });
    }

    /// The build's current step.
    pub fn step(&self) -> String {
        let contents = self.0.borrow();
        let step = contents.lines.iter().rfind(|line| line.kind() == Kind::Step);
        step.map_or_else(|| "planning the build".into(), |line| line.text.clone())
    }

    /// Tells readers that the build's end has been committed.
    pub fn close(&self) {
        self.0.send_modify(|contents| contents.closed = true);
    }

    pub async fn closed(&self) {
        _ = self.0.subscribe().wait_for(|contents| contents.closed).await;
    }

    pub async fn wait_for_lines(&self, from: usize) {
        _ = self.0.subscribe().wait_for(|it| it.closed || it.lines.len() > from).await;
    }

    pub fn lines(&self, from: usize) -> Vec<BuildLine> {
        self.0.borrow().lines.get(from..).unwrap_or_default().to_vec()
    }
}
