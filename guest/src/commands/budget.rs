//! How the guest's memory and processes are shared between the agent and the commands.

use std::{fs, io};

use coppice_proto::limits::{AGENT_MESSAGE_BYTES, COMMAND_LOG_BYTES, SANDBOX_LOG_BYTES};

/// Memory set aside for the agent's streams and the kernel's own growth.
const WORKING_BYTES: usize = 8 << 20;

pub struct Budget {
    pub command_log_bytes: usize,
    pub sandbox_log_bytes: usize,
    /// Input that commands have yet to read.
    pub input_bytes: usize,
    pub command_keys: usize,
    /// The memory limit of all commands together.
    pub memory_bytes: usize,
    pub tasks: usize,
}

impl Budget {
    pub fn of_this_machine() -> io::Result<Self> {
        let kib = number_in("/proc/meminfo", "MemAvailable:")?;
        let threads = number_in("/proc/sys/kernel/threads-max", "")?;
        Ok(Self::new(kib << 10, threads.min(number_in("/proc/sys/kernel/pid_max", "")?)))
    }

    pub fn new(free_bytes: usize, tasks: usize) -> Self {
        let logs = SANDBOX_LOG_BYTES.min(free_bytes / 16);
        Self {
            command_log_bytes: COMMAND_LOG_BYTES.min(logs / 2),
            sandbox_log_bytes: logs,
            input_bytes: (logs / 3).max(2 * AGENT_MESSAGE_BYTES),
            command_keys: logs / 256,
            // Should the agent need more, the kernel kills a command for it, and never PID 1.
            memory_bytes: free_bytes.saturating_sub(logs + WORKING_BYTES).max(free_bytes / 2),
            tasks: tasks - tasks / 8,
        }
    }
}

/// The number that follows `label` at the start of a line in one of the kernel's files.
pub fn number_in(path: impl AsRef<std::path::Path>, label: &str) -> io::Result<usize> {
    fs::read_to_string(&path)?
        .lines()
        .find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
        .ok_or_else(|| io::Error::other(format!("no `{label}` in {}", path.as_ref().display())))
}
