//! Responses that stream a file, or the range of it that a `Range` header asks for.

use axum::{
    body::Body,
    response::{AppendHeaders, IntoResponse, Response},
};
use coppice_proto::{
    Code,
    agent::Extent,
    api::{BEHIND_HEADER, MODE_HEADER},
};
use futures::TryStreamExt;
use http::{
    HeaderMap, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, IF_RANGE, RANGE},
};

use super::ApiError;
use crate::service::{ByteStream, Download, Range};

/// An error in the stream breaks the connection, so that a client never mistakes a partial download
/// for a complete one.
pub fn send(content_type: &'static str, download: ByteStream) -> Response {
    let span = tracing::Span::current();
    let download = download
        .inspect_err(move |error| tracing::info!(parent: &span, %error, "a download broke off"));
    ([(CONTENT_TYPE, content_type)], Body::from_stream(download)).into_response()
}

/// Returns `None` where HTTP tells a server to send the whole file: for a range that it does not
/// support, such as one with several parts, and for an `If-Range` that it cannot check.
pub fn requested_range(headers: &HeaderMap) -> Option<Range> {
    let text = headers.get(RANGE).filter(|_| !headers.contains_key(IF_RANGE))?.to_str().ok()?;
    let (unit, range) = text.split_once('=')?;
    match range.trim().split_once('-').filter(|_| unit.eq_ignore_ascii_case("bytes"))? {
        ("", length) => Some(Range::Last(length.parse().ok()?)),
        (first, "") => Some(Range::From { offset: first.parse().ok()?, length: None }),
        (first, last) => {
            let (offset, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            Some(Range::From { offset, length: last.checked_sub(offset)?.checked_add(1) })
        }
    }
}

/// Sends a download with its headers, as a whole or as the range that it holds.
pub fn respond(content_type: &'static str, download: Download) -> Response {
    let Download { mode, extent, may_be_behind, content } = download;
    let mode = AppendHeaders(mode.map(|mode| (MODE_HEADER, format!("{mode:o}"))));
    let behind = AppendHeaders(may_be_behind.then_some((BEHIND_HEADER, "true")));
    let body = (mode, behind, send(content_type, content)).into_response();
    match extent {
        None => body,
        Some(Extent { length: 0, file_size, .. }) => {
            let error = Code::RangeNotSatisfiable
                .because(format!("the range holds none of the file's {file_size} bytes"));
            ([(CONTENT_RANGE, format!("bytes */{file_size}"))], ApiError::from(error))
                .into_response()
        }
        Some(Extent { offset, length, file_size }) => {
            let range = format!("bytes {offset}-{}/{file_size}", offset + length - 1);
            let headers = [(CONTENT_RANGE, range), (CONTENT_LENGTH, length.to_string())];
            (StatusCode::PARTIAL_CONTENT, headers, body).into_response()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_well_formed_range_of_bytes_is_served() {
        let of =
            |text: &str| requested_range(&HeaderMap::from_iter([(RANGE, text.parse().unwrap())]));
        let from = |offset, length| Some(Range::From { offset, length });
        assert_eq!(of("bytes=2-4"), from(2, Some(3)));
        assert_eq!(of("Bytes=2-"), from(2, None));
        assert_eq!(of("bytes=0-18446744073709551615"), from(0, None));
        assert_eq!(of("bytes=-5"), Some(Range::Last(5)));
        for ignored in ["bytes=4-2", "bytes=0-1,3-4", "bytes=-", "bytes=", "lines=1-2", "1-2"] {
            assert_eq!(of(ignored), None, "{ignored}");
        }
    }
}
