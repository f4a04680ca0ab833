//! A build's log. It is in the leader's memory while the build runs, and then in the store.

use std::time::Duration;

use coppice_proto::{
    Call, Code, Result,
    cluster::{BuildLine, BuildLog, ReadBuildRequest, build_line::Kind},
    limits::{BUILD_OUTPUT_BYTES, LOG_LINE_COST},
};
use coppice_storage::ImageRef;
use prost::Message;
use tokio::{sync::watch, time::timeout};

use crate::{
    leader::{
        Leader,
        uploads::{Registration, store_error},
    },
    ledger::Ledger,
    raft::now_ms,
    stored::{Log, deliver::Part},
};

/// A worker keeps to half of this, in each of the two stages.
const LOG_BYTES: usize = 3 * BUILD_OUTPUT_BYTES;
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Lines are only ever added, so a reader's place is a count.
#[derive(Clone, Default)]
pub struct Journal(watch::Sender<Written>);

#[derive(Default)]
struct Written {
    lines: Vec<BuildLine>,
    bytes: usize,
    closed: bool,
}

impl Journal {
    pub fn write(&self, line: BuildLine) {
        self.0.send_if_modified(|written| {
            written.bytes += line.text.len() + LOG_LINE_COST;
            let fits = written.bytes <= LOG_BYTES;
            written.lines.extend(fits.then(|| BuildLine { at_unix_ms: now_ms(), ..line }));
            fits
        });
    }

    /// What the build is doing.
    pub fn step(&self) -> String {
        let written = self.0.borrow();
        let step = written.lines.iter().rfind(|line| line.kind() == Kind::Step);
        step.map_or_else(|| "planning the build".into(), |line| line.text.clone())
    }

    /// The build's end is on record.
    pub fn close(&self) {
        self.0.send_modify(|written| written.closed = true);
    }

    pub async fn closed(&self) {
        _ = self.0.subscribe().wait_for(|written| written.closed).await;
    }

    async fn has_news(&self, from: usize) {
        _ = self.0.subscribe().wait_for(|it| it.closed || it.lines.len() > from).await;
    }

    fn lines(&self, from: usize) -> Vec<BuildLine> {
        self.0.borrow().lines.get(from..).unwrap_or_default().to_vec()
    }
}

impl Leader {
    pub async fn read_build(&self, call: &Call, request: &ReadBuildRequest) -> Result<BuildLog> {
        let find = |ledger: &Ledger| ledger.build(&call.tenant, &request.build);
        let mut build = self.replica.read(find).await??;
        let Some(from) = request.from.map(|from| from.try_into().unwrap_or(usize::MAX)) else {
            return Ok(BuildLog { build: Some(build.about), lines: Vec::new() });
        };
        let journal = self.runs.journal(&request.build);
        if let Some(journal) = &journal {
            let wait = Duration::from_millis(request.wait_ms.into()).min(LONGEST_WAIT);
            _ = timeout(wait, journal.has_news(from)).await;
        }
        // The record before the lines, so that one that has ended comes with them all.
        build = self.replica.peek(find)?;
        let lines = match (journal, &build.log) {
            (Some(journal), _) => journal.lines(from),
            (None, Some(log)) => self.stored_lines(&call.tenant, log).await?.skip(from).collect(),
            (None, None) => Vec::new(),
        };
        Ok(BuildLog { build: Some(build.about), lines })
    }

    pub(super) async fn store_journal(
        &self,
        registration: &Registration,
        build: &str,
        journal: &Journal,
    ) -> Result<()> {
        let log = BuildLog { build: None, lines: journal.lines(0) }.encode_to_vec();
        let upload = registration.begin()?;
        let image = upload.write_bytes(&log).await.map_err(store_error)?.to_bytes().into();
        upload.finish().await.map_err(store_error)?;
        registration.deliver(Part::Log(Log { build: build.into(), image })).await
    }

    async fn stored_lines(
        &self,
        tenant: &str,
        log: &[u8],
    ) -> Result<impl Iterator<Item = BuildLine> + use<>> {
        let keyring = self.replica.peek(|ledger| self.keyring(ledger, tenant))?;
        let image =
            self.config.store.image(ImageRef::from_bytes(log).map_err(store_error)?, keyring);
        let log = BuildLog::decode(image.read_all().await.map_err(store_error)?);
        Ok(log.map_err(|error| Code::Internal.because(error.to_string()))?.lines.into_iter())
    }
}
