//! The files in a `multipart/form-data` body.
//!
//! The parser buffers all that it can read, and waits without limit for the end of a part's
//! headers. So it is given a chunk of the body only when it cannot continue without one.

use std::{convert::Infallible, pin::pin};

use async_stream::try_stream;
use bytes::Bytes;
use coppice_proto::{Code, Error, Result};
use futures::{Stream, TryStreamExt, channel::mpsc};
use multer::Multipart;

use crate::service::{ByteStream, invalid};

/// How much may be read while the parser makes no progress. It is well over one chunk plus a part's
/// headers.
const UNPARSED_BYTES: usize = 1 << 20;

pub struct Form {
    parser: Multipart<'static>,
    input: ParserInput,
}

struct ParserInput {
    body: ByteStream,
    to_parser: mpsc::UnboundedSender<Result<Bytes, Infallible>>,
}

impl Form {
    pub fn new(content_type: &str, body: ByteStream) -> Result<Self> {
        let boundary = multer::parse_boundary(content_type).map_err(|_| {
            invalid(
                "an upload is `application/octet-stream`, or `multipart/form-data` with a boundary",
            )
        })?;
        let (to_parser, chunks) = mpsc::unbounded();
        Ok(Self {
            parser: Multipart::new(chunks, boundary),
            input: ParserInput { body, to_parser },
        })
    }

    /// The next file's name and content.
    pub async fn next_file(
        &mut self,
    ) -> Result<Option<(Option<String>, impl Stream<Item = Result<Bytes>>)>> {
        let Self { parser, input } = self;
        let Some(mut part) = input.drive(parser.next_field()).await? else {
            // Data after the last boundary is ignored, but it is read so that the connection can be
            // reused.
            input.body.try_next().await?;
            return Ok(None);
        };
        if part.name() != Some("file") {
            return Err(invalid("each part of the form must be named `file`"));
        }
        let name = part.file_name().map(str::to_owned);
        let content = try_stream! {
            while let Some(chunk) = input.drive(part.chunk()).await? {
                yield chunk;
            }
        };
        Ok(Some((name, content)))
    }
}

impl ParserInput {
    async fn drive<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> Result<T> {
        let (mut step, mut fed) = (pin!(step), 0);
        while fed <= UNPARSED_BYTES {
            let chunk = tokio::select! {
                biased;
                done = &mut step => return done.map_err(malformed),
                chunk = self.body.try_next(), if !self.to_parser.is_closed() => chunk?,
            };
            match chunk {
                Some(chunk) => {
                    fed += chunk.len();
                    _ = self.to_parser.unbounded_send(Ok(chunk));
                }
                None => self.to_parser.close_channel(),
            }
        }
        Err(Code::TooLarge.because(format!("{UNPARSED_BYTES} bytes of the form hold no file")))
    }
}

fn malformed(error: multer::Error) -> Error {
    invalid(format!("the form is malformed: {error}"))
}
