//! The services between ingress, scheduler and worker.

use std::fmt;

pub use crate::generated::cluster::v1::*;
use crate::{Code, Error};

/// The built-in template that runs a Jupyter kernel for E2B's clients.
pub const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";

/// The built-in template that stands for E2B's image `e2bdev/base`.
pub const E2B_BASE_TEMPLATE: &str = "e2bdev-base";

/// The template that every cluster has.
pub const BASE_TEMPLATE: &str = "base";

/// The tag that a template's name alone stands for.
pub const DEFAULT_TAG: &str = "latest";

const MIB: u64 = 1 << 20;

/// The name in `NAME`, `NAME:TAG` or `NAME@BUILD`.
pub fn template_name(reference: &str) -> &str {
    reference.split([':', '@']).next().unwrap_or(reference)
}

/// The build in `NAME@BUILD`.
pub fn template_build(reference: &str) -> Option<&str> {
    Some(reference.split_once('@')?.1)
}

/// The build file that an entry of a context names, and the directory that it is unpacked in.
pub fn context_file(entry: &str) -> (&str, &str) {
    entry.strip_suffix('/').map_or((entry, ""), |name| (name, name))
}

impl Setup {
    pub fn start_command(&self) -> Vec<String> {
        [&self.entrypoint[..], &self.cmd].concat()
    }
}

impl disk_spec::Source {
    /// The uploaded files that its `COPY` instructions read.
    pub fn context(&self) -> &[String] {
        match self {
            Self::Dockerfile(file) => &file.context,
            Self::Steps(steps) => &steps.context,
            Self::Image(_) | Self::Archive(_) | Self::Template(_) => &[],
        }
    }
}

impl BuildLine {
    /// The scheduler adds the time.
    pub fn new(kind: build_line::Kind, text: impl Into<String>) -> Self {
        Self { kind: kind.into(), text: text.into(), ..Self::default() }
    }
}

impl Size {
    /// The size of a sandbox that asks for none.
    pub const DEFAULT: Self = Self { vcpus: 1, memory_mib: 512, disk_mib: 4096 };

    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) * MIB
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_mib) * MIB
    }
}

impl From<Size> for SizeChoice {
    fn from(Size { vcpus, memory_mib, disk_mib }: Size) -> Self {
        Self { vcpus: Some(vcpus), memory_mib: Some(memory_mib), disk_mib: Some(disk_mib) }
    }
}

impl Sandbox {
    /// Whether the text is part of its id, its name, its template's name or a label's `NAME=VALUE`,
    /// in either case.
    pub fn mentions(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        let has = |field: &str| field.to_lowercase().contains(&text);
        [self.id.as_str(), self.name(), template_name(&self.template)].into_iter().any(has)
            || self.labels.iter().any(|(name, value)| has(&format!("{name}={value}")))
    }
}

impl State {
    /// The state's name in the API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Suspending => "suspending",
            Self::Suspended => "suspended",
            Self::Resuming => "resuming",
            Self::Failed => "failed",
            Self::Unreachable => "unreachable",
            Self::Deleted => "deleted",
        }
    }
}

/// Why the platform changed a sandbox's state when no operation failed.
///
/// A [`Reason`] carries its code as text, because it may also hold an error's [`Code`] or a
/// worker's cause of death, and a newer node may send a code that this one does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReasonCode {
    /// A client deleted the sandbox.
    Requested,
    /// Its `ttl_s` ran out.
    Ttl,
    /// It was unused for its `idle_suspend_s`.
    Idle,
    /// It was suspended for its `retain_s`.
    Retention,
    /// Its host shut down.
    Shutdown,
    /// Its host ran short of memory.
    MemoryPressure,
    /// Its worker's lease expired, so the scheduler restores it elsewhere.
    Failover,
    /// An operator declared its worker lost.
    WorkerLost,
    /// The cluster was restored from a backup, and the sandbox's VM could not be kept.
    Restored,
    /// Its worker killed its VM when the lease expired. Clients see this as [`Self::Failover`].
    Fenced,
}

impl ReasonCode {
    /// The code as it is sent and stored. Programs match on these names, so they never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Requested => "requested",
            Self::Ttl => "ttl",
            Self::Idle => "idle",
            Self::Retention => "retention",
            Self::Shutdown => "shutdown",
            Self::MemoryPressure => "memory_pressure",
            Self::Failover => "failover",
            Self::WorkerLost => "worker_lost",
            Self::Restored => "restored",
            Self::Fenced => "fenced",
        }
    }

    /// A reason with this code.
    pub fn because(self, message: impl Into<String>) -> Reason {
        Reason::new(self.name(), message)
    }
}

impl Reason {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into() }
    }

    pub fn is(&self, code: ReasonCode) -> bool {
        self.code == code.name()
    }

    /// Whether this reason was made from an error with `code`.
    pub fn is_error(&self, code: Code) -> bool {
        self.code == code.name()
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        Self::new(error.code.name(), error.message)
    }
}

/// A reason whose code is not an error code describes a VM's exit, and becomes `sandbox_failed`.
impl From<Reason> for Error {
    fn from(reason: Reason) -> Self {
        Self::new(Code::from_name(&reason.code).unwrap_or(Code::SandboxFailed), reason.message)
    }
}

impl WorkerInfo {
    pub fn restores(&self, class: &Class) -> bool {
        self.class.iter().chain(&self.older_classes).any(|own| own == class)
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arch, vmm, format, cpu, kernel } = self;
        write!(f, "{arch}/{vmm}-{format}/{cpu}/{kernel}")
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("id", &hex::encode(&self.id)).finish_non_exhaustive()
    }
}

impl fmt::Debug for BuildSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BuildSecret").finish_non_exhaustive()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("username", &self.username).finish_non_exhaustive()
    }
}

impl Images {
    /// The sessions of the volumes that its guest had mounted.
    pub fn saved_mounts(&self) -> &[SavedMount] {
        self.machine.as_ref().map_or(&[], |machine| &machine.mounts)
    }
}

impl VolumeRoot {
    /// What it counts against the quota.
    pub fn charged_bytes(&self) -> u64 {
        self.bytes.saturating_add(self.entries.saturating_mul(crate::limits::VOLUME_ENTRY_BYTES))
    }
}
