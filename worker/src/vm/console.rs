//! A guest's console. It is a pipe, so it takes no disk and survives the worker, and only its
//! last few kilobytes are ever kept.

use std::{fs::File, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{io::AsyncReadExt, net::unix::pipe, sync::watch};
use tokio_util::task::AbortOnDropHandle;

const KEPT_BYTES: usize = 16 << 10;
/// Together with the size of a read, this bounds the work that a guest can cause.
const READ_INTERVAL: Duration = Duration::from_millis(20);
const SHOWN_LINES: usize = 30;
const SHOWN_LINE_CHARS: usize = 120;

#[derive(Clone)]
pub struct Console {
    tail: watch::Receiver<Tail>,
    _reader: Arc<AbortOnDropHandle<()>>,
}

impl Console {
    pub fn open(fifo: &Path) -> Result<Self> {
        let pipe = pipe::OpenOptions::new().read_write(true).open_receiver(fifo);
        let mut pipe = pipe.context("opening the console")?;
        let (sender, tail) = watch::channel(Tail::default());
        let reader = tokio::spawn(async move {
            let mut bytes = Vec::with_capacity(KEPT_BYTES);
            while pipe.read_buf(&mut bytes).await.is_ok_and(|len| len > 0) {
                sender.send_modify(|tail| tail.push(&bytes));
                bytes.clear();
                tokio::time::sleep(READ_INTERVAL).await;
            }
        });
        Ok(Self { tail, _reader: Arc::new(AbortOnDropHandle::new(reader)) })
    }

    /// The VMM's end. It is open for reading too, so the pipe never breaks.
    pub fn writer(fifo: &Path) -> Result<File> {
        Ok(File::options().read(true).write(true).open(fifo)?)
    }

    /// Returns once the kernel has halted. Under Firecracker a guest that powers off does only
    /// that, and the VMM runs on.
    pub async fn halted(&self) {
        if self.tail.clone().wait_for(Tail::halted).await.is_err() {
            std::future::pending().await
        }
    }

    /// Returns the console's last output, after a wait for what is still in the pipe.
    pub async fn tail(&self) -> Tail {
        tokio::time::sleep(READ_INTERVAL * 5).await;
        self.tail.borrow().clone()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
        self.0.drain(..self.0.len().saturating_sub(KEPT_BYTES));
    }

    fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }

    fn halted(&self) -> bool {
        let stops = |line: &str| line.contains("System halted") || line.contains("Power down");
        self.text().lines().any(|line| line.contains("] reboot: ") && stops(line))
    }

    pub fn shut_down(&self) -> bool {
        // An emergency restart skips the kernel's usual last line.
        ["] reboot: ", "] sysrq: Resetting"].iter().any(|words| self.text().contains(words))
    }

    /// The line in which the kernel says why it panicked.
    pub fn panic(&self) -> Option<String> {
        let text = self.text();
        Some(printable(text[text.rfind("Kernel panic")?..].lines().next()?))
    }

    /// `message`, followed by the last lines in a form that is safe to print.
    pub fn after(&self, message: &str) -> String {
        let text = self.text();
        let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        let last = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
        if last.is_empty() {
            return format!("{message}. Its console is empty");
        }
        let last: Vec<_> = last.iter().copied().map(printable).collect();
        format!("{message}. Its console ends:\n{}", last.join("\n"))
    }
}

/// Reduces a line to plain ASCII, since the guest controls it and it ends up in terminals and
/// headers.
fn printable(line: &str) -> String {
    let plain = |c: char| if c.is_ascii_graphic() || c == ' ' { c } else { '?' };
    line.trim_end().chars().take(SHOWN_LINE_CHARS).map(plain).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_a_short_printable_tail() {
        let mut tail = Tail::default();
        for _ in 0..1000 {
            tail.push(&[b"\x1b[2J\xff".repeat(100).as_slice(), b"\r\n"].concat());
        }
        tail.push(b"last\r\n");
        let shown = tail.after("it died");
        assert_eq!(tail.0.len(), KEPT_BYTES);
        assert!(shown.len() < 4096 && shown.ends_with("\nlast"), "{shown}");
        assert!(shown.chars().all(|c| c == '\n' || !c.is_control()));
    }

    #[test]
    fn halts_restarts_and_panics_are_told_apart() {
        let tail = |text: &str| Tail(text.into());
        assert!(tail("[ 9.1] reboot: Power off not available: System halted instead\r\n").halted());
        assert!(!tail("[ 9.1] reboot: Restarting system\r\n").halted());
        assert!(tail("[ 9.1] reboot: Restarting system\r\n").shut_down());
        assert!(tail("[ 9.1] sysrq: Resetting\r\n").shut_down());
        let panic = tail("[ 9.1] Kernel panic - not syncing: why\r\n[ 9.2] trace\r\n").panic();
        assert_eq!(panic.as_deref(), Some("Kernel panic - not syncing: why"));
    }
}
