//! A part of a file.

use std::time::Duration;

use async_stream::try_stream;
use coppice_proto::{
    Result,
    agent::{Extent, RangeRequest},
    api::GuestPath,
};
use futures::StreamExt;

use super::{
    Caller, Download, Operations, distrust,
    files::{moving, path_request},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Range {
    From { offset: u64, length: Option<u64> },
    Last(u64),
}

pub struct Portion {
    pub mode: Option<u32>,
    /// Empty if the range lies past the end. Absent if the file states no size, and is sent whole.
    pub extent: Option<Extent>,
    pub content: Download,
}

impl Operations {
    pub async fn download_range(
        &self,
        caller: &Caller,
        sandbox: &str,
        at: GuestPath,
        range: Range,
    ) -> Result<Portion> {
        let (offset, length) = match range {
            Range::From { offset, length } => (Some(offset), length),
            Range::Last(length) => (None, Some(length)),
        };
        let request = &RangeRequest { file: Some(path_request(at)?), offset, length };
        let place = self.open_stream()?;
        let opened =
            self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
                let request = workspace.request(request.clone());
                let mut stream = distrust::answer(workspace.client().read_range(request).await)?;
                Ok((distrust::next(&mut stream).await?, stream))
            });
        let (mut next, mut stream) = opened.await?;
        let (mode, extent) = next.as_ref().map(|data| (data.mode, data.extent)).unwrap_or_default();
        if extent.is_some_and(|extent| extent != range.within(extent.file_size)) {
            return Err(distrust::nonsense("another range than was asked for"));
        }
        let limit = self.limits.answer_time;
        let content = try_stream! {
            let _place = place;
            let mut sent = 0;
            while let Some(data) = next {
                sent += data.bytes.len() as u64;
                // One ahead, as a client that has its whole length does not wait for the call's end.
                next = moving(limit, distrust::next(&mut stream)).await??;
                if extent.is_some_and(|it| sent > it.length || (next.is_none() && sent < it.length)) {
                    Err(distrust::nonsense("a range of the wrong length"))?;
                }
                yield data.bytes;
            }
        };
        Ok(Portion { mode: mode.map(|mode| mode & 0o7777), extent, content: content.boxed() })
    }
}

impl Range {
    fn within(self, file_size: u64) -> Extent {
        let (offset, length) = match self {
            Self::From { offset, length } => (offset.min(file_size), length.unwrap_or(file_size)),
            Self::Last(length) => (file_size.saturating_sub(length), length),
        };
        Extent { offset, length: length.min(file_size - offset), file_size }
    }
}
