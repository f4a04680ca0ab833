//! Answers queries about usage, and has the ledger cut the spans that have been open for long.

use std::{pin::pin, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result,
    cluster::{StoredBytes, UsagePage, UsageRequest},
};
use coppice_telemetry::Scrape;
use futures::TryStreamExt;
use tokio::{task::spawn_blocking, time::sleep};

use super::{
    context::Context,
    journal::{Journal, Records, Selection},
    query_limit::QueryLimit,
};
use crate::{
    ledger::Ledger,
    raft::now_ms,
    stored::{Command, JournalKind},
    usage::{Query, Sum},
};

/// Each query can keep several CPUs busy.
const CONCURRENT_QUERIES: usize = 4;
/// The wall clock can jump while a sleep does not.
const MAX_SLEEP: Duration = Duration::from_secs(60);
/// A cut lies this far in the past, so that a leader whose clock is behind ends no span before it.
const CLOCK_MARGIN: Duration = Duration::from_hours(1);

pub struct UsageMeter {
    cx: Arc<Context>,
    journal: Arc<Journal>,
    queries: QueryLimit,
}

impl UsageMeter {
    pub fn new(cx: &Arc<Context>, journal: &Arc<Journal>) -> Self {
        let queries = QueryLimit::new("usage", CONCURRENT_QUERIES);
        Self { cx: cx.clone(), journal: journal.clone(), queries }
    }

    pub async fn query(&self, call: &Call, request: UsageRequest) -> Result<UsagePage> {
        let query = Query::new(request, now_ms())?;
        let _turn = self.queries.admit(&call.tenant).await?;
        // One read gives both the journal and the open spans, so no span is in both or in neither.
        let read = |ledger: &Ledger| -> Result<_> {
            let tenant = query.tenant.as_deref();
            if let Some(unknown) = tenant.filter(|it| !ledger.tenants.contains(it)) {
                return Err(Code::NotFound.because(format!("there is no tenant {unknown:.80?}")));
            }
            let stored =
                if query.is_first_page() { stored_bytes(ledger, tenant) } else { Vec::new() };
            let journal = ledger.journal_snapshot(JournalKind::Usage);
            Ok((journal, ledger.open_usage(tenant, now_ms()), stored))
        };
        let (journal, open, stored) = self.cx.replica.read(read).await??;

        let mut sum = Sum::new(query.clone());
        let add_open = move || {
            open.for_each(|(tenant, at_ms, record)| {
                sum.add(tenant.as_bytes(), at_ms, &(&record).into())
            });
            sum
        };
        let sum = spawn_blocking(add_open).await;
        let mut sum = sum.map_err(|error| Code::Internal.because(error.to_string()))?;

        let (tenant, time_ms) = (query.tenant.clone(), query.record_times_ms());
        let selection = Selection { tenant, time_ms, ..Selection::default() };
        let parts =
            self.journal.scan(journal, selection, move |it: Records| Sum::of(query.clone(), it));
        let mut parts = pin!(parts.await?);
        while let Some(part) = parts.try_next().await? {
            sum.merge(part);
        }
        Ok(UsagePage { stored, ..sum.into_page() })
    }

    /// Moves long spans to the journal, so that the bucket holds them before their sandboxes end.
    pub async fn cut_loop(self: Arc<Self>) {
        let (replica, every) = (&self.cx.replica, self.cx.config.usage_cut_every);
        let millis = |time: Duration| u64::try_from(time.as_millis()).unwrap_or(u64::MAX).max(1);
        loop {
            let latest_ms = now_ms().saturating_sub(millis(every.min(CLOCK_MARGIN)));
            let at_ms = latest_ms - latest_ms % millis(every);
            // An open span takes no room, so it can wait for the bucket.
            let is_due = |ledger: &Ledger| {
                ledger.has_span_from_before(at_ms) && !self.cx.is_usage_backlog_full(ledger)
            };
            if !replica.read_local(is_due)
                || replica.commit(Command::CutUsage(at_ms)).await.is_err()
            {
                sleep(every.min(MAX_SLEEP)).await;
            }
        }
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        let stored = self.cx.replica.read_local(|ledger| stored_bytes(ledger, None));
        scrape.gauges(
            "coppice_tenant_stored_bytes",
            "Each tenant's bytes in the store at the last garbage collection",
            "tenant",
            stored.into_iter().map(|it| (it.tenant, it.bytes)),
        );
    }
}

impl Context {
    fn is_usage_backlog_full(&self, ledger: &Ledger) -> bool {
        ledger.outbox(JournalKind::Usage).bytes() >= self.config.usage_backlog_bytes
    }

    /// Usage is never dropped. So while the store takes none and the backlog is full, this refuses
    /// the commands with which a client could add to it without end.
    pub(super) fn check_usage_backlog(&self, ledger: &Ledger, command: &Command) -> Result<()> {
        let adds_span = || match command {
            Command::Create(_) | Command::Branch(_) | Command::BranchSnapshot(_) => true,
            Command::Rollback(_) | Command::Undo(_) => true,
            Command::Resume(resume) => !resume.only_wake,
            Command::Update(update) => (ledger.sandboxes.get(&update.sandbox))
                .is_some_and(|it| it.settings.labels != update.settings.labels),
            _ => false,
        };
        if !self.is_usage_backlog_full(ledger) || !adds_span() {
            return Ok(());
        }
        Err(Code::StoreUnavailable.because(format!(
            "{} bytes of usage are waiting to be written to the store; until it takes them, no \
             sandbox can be started or given other labels",
            self.config.usage_backlog_bytes
        )))
    }
}

fn stored_bytes(ledger: &Ledger, tenant: Option<&str>) -> Vec<StoredBytes> {
    let Some(stored) = &ledger.header.stored_usage else { return Vec::new() };
    let describe = |tenant: String| {
        let bytes = stored.tenants.get(&tenant).copied().unwrap_or(0);
        StoredBytes { tenant, bytes, measured_unix_ms: stored.measured_ms }
    };
    match tenant {
        Some(tenant) => vec![describe(tenant.into())],
        None => ledger.tenants.all().map(|tenant| describe(tenant.id)).collect(),
    }
}
