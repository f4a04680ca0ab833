//! What a run prints: a line for each thing that happens, and its verdict.

use std::{
    fmt::{self, Display},
    io::Write,
    panic, process,
};

use clap::ValueEnum;
use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

use crate::system::true_time;

/// These begin the lines that a campaign reads.
pub const REACHED: &str = "reached ";
pub const BROKEN: &str = "BROKEN ";

static CURRENT_NODE: Mutex<String> = Mutex::new(String::new());
static COVERAGE: Mutex<Vec<CoveragePoint>> = Mutex::new(Vec::new());

/// The faults and code paths that a campaign must reach for a pass to mean anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum CoveragePoint {
    CallLost,
    AnswerLost,
    CallRepeated,
    Partition,
    OneWayPartition,
    Freeze,
    ClockJump,
    Blackout,
    SchedulerKilled,
    SchedulerStopped,
    LeaderChanged,
    LedgerTransferred,
    MemberReplaced,
    WorkerKilled,
    HostRebooted,
    HostShutDown,
    StartRefused,
    Evicted,
    Checkpointed,
    Recovered,
    VmCrashed,
    VmAdopted,
    VmFenced,
    UploadFailed,
    DiskSalvaged,
    WorkerRevoked,
    DeclaredLost,
    Drained,
    ChunksCollected,
    QuotaExceeded,
    CallRetried,
    ResumedElsewhere,
    Branched,
    RolledBack,
    FailedOver,
    StaleEpochRefused,
    PreviousHeadCollected,
    StandbyKept,
    StandbyClaimed,
    StandbyDropped,
    Undone,
    UndoReversed,
    StepKept,
    LastDiskKept,
    EgressCounted,
    VolumeConflict,
    VolumeEdited,
    VolumeFenced,
}

#[derive(Clone, Copy, Debug)]
pub enum Invariant {
    Durable,
    OneCopy,
    NoLeaks,
    Idempotent,
    ExactUsage,
    VolumeIntact,
    /// The cluster works again once its faults have ended.
    Recovers,
    NoPanic,
}

impl Display for Invariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Durable => "what is acknowledged is durable",
            Self::OneCopy => "one live copy",
            Self::NoLeaks => "nothing leaks",
            Self::Idempotent => "a key takes effect once",
            Self::ExactUsage => "usage is exact",
            Self::VolumeIntact => "a volume holds what was synced",
            Self::Recovers => "the cluster recovers",
            Self::NoPanic => "no node panics",
        })
    }
}

macro_rules! note {
    ($($text:tt)*) => { $crate::history::write_line(format_args!($($text)*)) };
}
pub(crate) use note;

/// Ends the run unless the condition holds.
macro_rules! require {
    ($holds:expr, $invariant:ident, $($text:tt)*) => {
        if !$holds {
            $crate::history::violated($crate::history::Invariant::$invariant, format_args!($($text)*))
        }
    };
}
pub(crate) use require;

/// Takes the nodes' own logs and panics into the history.
pub fn begin() {
    let logs = Logs.with_filter(Targets::new().with_target("coppice", Level::DEBUG));
    tracing_subscriber::registry().with(logs).init();
    panic::set_hook(Box::new(|panic| violated(Invariant::NoPanic, panic)));
}

/// Sets the node to which the following lines are attributed.
pub fn set_current_node(name: &str) {
    name.clone_into(&mut CURRENT_NODE.lock());
}

pub fn write_line(text: impl Display) {
    let line = format!("{:7.2} {:<7} {text}", true_time().as_secs_f64(), CURRENT_NODE.lock());
    _ = writeln!(std::io::stdout(), "{line}");
}

pub fn cover(point: CoveragePoint) {
    let mut coverage = COVERAGE.lock();
    if !coverage.contains(&point) {
        coverage.push(point);
    }
}

pub fn violated(invariant: Invariant, how: impl Display) -> ! {
    note!("the run ends");
    println!("{BROKEN}\"{invariant}\": {how}");
    process::exit(1)
}

pub fn end() -> ! {
    COVERAGE.lock().iter().for_each(|point| println!("{REACHED}{point:?}"));
    process::exit(0)
}

struct Logs;

impl<S: Subscriber> Layer<S> for Logs {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::from("log:");
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => text += &format!(" {value:?}"),
            name => text += &format!(" {name}={value:?}"),
        });
        write_line(text);
    }
}
