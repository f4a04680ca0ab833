//! Moves what a command prints into its log, in whole characters.

use std::{io, os::fd::AsRawFd};

use coppice_proto::limits::CHUNK_BYTES;
use nix::fcntl::{FcntlArg, fcntl};

use super::{
    log::{Log, Source},
    stdio::AgentEnd,
};

/// More than a terminal can hold.
const TERMINAL_BYTES: usize = 256 << 10;

pub struct Output {
    source: Source,
    /// Absent once every writer has gone.
    end: Option<AgentEnd>,
    /// The start of a character whose rest has yet to come.
    held: Vec<u8>,
}

impl Output {
    pub fn new((source, end): (Source, AgentEnd)) -> Self {
        Self { source, end: Some(end), held: Vec::new() }
    }

    /// Reads until every writer has gone. Without a log the output is discarded, so that writers do
    /// not block. Nothing is lost if this is cancelled.
    pub async fn pump(&mut self, log: Option<&Log>) {
        while let Some(end) = self.end.clone() {
            let Ok(mut ready) = end.readable().await else { return };
            if let Some(log) = log {
                log.wait_for_space().await;
            }
            if self.transfer(log) > 0 {
                // A command that never stops printing must not keep the thread.
                tokio::task::yield_now().await;
            } else if ready.ready().is_read_closed() {
                self.end = None;
            } else {
                ready.clear_ready();
            }
        }
    }

    /// Logs all that is written by now, though children of the command may go on writing.
    pub async fn drain(&mut self, log: &Log) {
        let mut left = self.end.as_ref().map_or(0, |end| {
            let pipe_bytes = fcntl(end, FcntlArg::F_GETPIPE_SZ).ok();
            pipe_bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or(TERMINAL_BYTES)
        });
        while left > 0
            && let count @ 1.. = self.transfer(Some(log))
        {
            left = left.saturating_sub(count);
            log.wait_for_space().await;
        }
        log.append(self.source, std::mem::take(&mut self.held));
    }

    /// Reads once without blocking, and returns how much came.
    fn transfer(&mut self, log: Option<&Log>) -> usize {
        let Some(end) = &self.end else { return 0 };
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        bytes.extend(&self.held);
        match read_into(end, &mut bytes) {
            Ok(count @ 1..) => {
                if let Some(log) = log {
                    self.held = bytes.split_off(whole_characters(&bytes));
                    log.append(self.source, bytes);
                }
                return count;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // A terminal signals its end of file with an error.
            Ok(0) | Err(_) => self.end = None,
        }
        0
    }
}

/// Reads into spare capacity, since zeroing it first would cost more than most reads.
fn read_into(end: &AgentEnd, bytes: &mut Vec<u8>) -> io::Result<usize> {
    let spare = bytes.spare_capacity_mut();
    // SAFETY: the descriptor is open, and `spare` is valid for writes of its length.
    let count = unsafe { libc::read(end.as_raw_fd(), spare.as_mut_ptr().cast(), spare.len()) };
    let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
    // SAFETY: the kernel has filled that many bytes.
    unsafe { bytes.set_len(bytes.len() + count) };
    Ok(count)
}

/// The length of `bytes` without a last character that more bytes could complete.
fn whole_characters(bytes: &[u8]) -> usize {
    let is_unfinished = |&start: &usize| {
        str::from_utf8(&bytes[start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (bytes.len().saturating_sub(3)..bytes.len()).find(is_unfinished).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_cut_at_the_last_whole_character() {
        let text = "aé€🌳z🌳€é";
        for cut in 0..=text.len() {
            assert_eq!(whole_characters(&text.as_bytes()[..cut]), text.floor_char_boundary(cut));
        }
    }

    #[test]
    fn bytes_that_cannot_become_a_character_are_not_held() {
        for bytes in [&b"\xff"[..], b"a\x80", b"\xe2(", b"\xc0", b"\xed\xa0"] {
            assert_eq!(whole_characters(bytes), bytes.len());
        }
    }
}
