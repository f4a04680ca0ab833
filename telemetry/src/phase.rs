//! The steps of a sandbox's operations. Each is a span named `OWNER.PHASE`, and a series of one
//! histogram. The owner is the component that spent the time: `coppice`, `vmm`, `guest` or
//! `store`.

use std::time::Instant;

use futures::FutureExt;
use opentelemetry::{Context, trace::TraceContextExt};
use tracing::{Instrument, Span};

use crate::{Histogram, is_exporting, meter::is_metering, request};

pub const TARGET: &str = "phase";

static DURATIONS: Histogram<2> = Histogram::new(
    "coppice_phase_duration_seconds",
    "The duration of each phase of an operation, by the component that spent the time",
    ["owner", "phase"],
);

macro_rules! phases {
    ($($(#[$doc:meta])* $phase:ident = $owner:literal $name:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum Phase {
            $($(#[$doc])* $phase,)*
        }

        impl Phase {
            fn labels(self) -> [&'static str; 2] {
                match self {
                    $(Self::$phase => [$owner, $name],)*
                }
            }

            fn new_span(self) -> Span {
                match self {
                    $(Self::$phase => tracing::info_span!(target: TARGET, concat!($owner, ".", $name)),)*
                }
            }
        }
    };
}

phases! {
    /// Choosing a worker.
    Place = "coppice" "place",
    /// From proposing an entry until it is applied.
    Commit = "coppice" "commit",
    /// Taking a network slot.
    Slot = "coppice" "slot",
    /// Reading a snapshot's device state, working set and looked-up names.
    Fetch = "coppice" "fetch",
    /// Having the pager serve the images.
    Attach = "coppice" "attach",
    /// Connecting the guest to the egress gateway.
    Uplink = "coppice" "uplink",
    /// Making the cgroup.
    Cgroup = "coppice" "cgroup",
    /// Making the jail, and spawning the VMM in it.
    Jail = "coppice" "jail",
    /// Fetching the pages in which a guest differs from its template, and writing them in its VMM.
    Overlay = "coppice" "overlay",
    /// Sealing the disk's layers.
    Seal = "coppice" "seal",
    /// Packing, encrypting and storing a snapshot.
    Upload = "coppice" "upload",
    /// Telling the leader of an operation's end.
    Report = "coppice" "report",
    /// Loading a snapshot, or booting.
    Load = "vmm" "load",
    /// Until a VMM that waits for an overlay takes commands.
    Start = "vmm" "start",
    Pause = "vmm" "pause",
    Resume = "vmm" "resume",
    Save = "vmm" "save",
    /// Until the agent answers, with its clock and name set.
    Wake = "guest" "wake",
    /// Flushing its disk.
    Sync = "guest" "sync",
    /// Until the agent begins its answer to a user's call.
    Answer = "guest" "answer",
    /// One object, with any retries.
    Get = "store" "get",
    Put = "store" "put",
}

impl Phase {
    /// Times `work` from now. This is not an `async fn`, whose future would store `work` twice.
    pub fn of<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        let began = is_metering().then(Instant::now);
        work.instrument(self.span()).inspect(move |_| self.end(began))
    }

    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        let began = is_metering().then(Instant::now);
        let outcome = self.span().in_scope(work);
        self.end(began);
        outcome
    }

    /// The `traceparent` that makes an outgoing call a child of the current phase, if that phase is
    /// exported.
    pub fn traceparent() -> Option<String> {
        is_traced().then(|| Context::map_current(|it| request::format(it.span().span_context())))
    }

    /// Work that no request asked for, such as filling a pool, begins no trace.
    fn span(self) -> Span {
        if is_traced() { self.new_span() } else { Span::none() }
    }

    fn end(self, began: Option<Instant>) {
        if let Some(began) = began {
            DURATIONS.observe(self.labels(), began.elapsed());
        }
    }
}

fn is_traced() -> bool {
    is_exporting() && Context::map_current(|it| it.span().span_context().is_sampled())
}
