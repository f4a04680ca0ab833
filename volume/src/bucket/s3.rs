//! The S3 calls that a mount makes. Keys here are relative to the volume's prefix.
//!
//! `object_store` only signs them. Its paths cannot name a directory's marker, one odd key fails a
//! whole listing, and it cannot make a copy or the end of an upload conditional.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use coppice_proto::network::BucketLocation;
use http::header::{CONTENT_LENGTH, ETAG, LAST_MODIFIED};
use http::{Method, Request, Response, request::Builder};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use prost::Message;
use serde::{Deserialize, de::DeserializeOwned};

use super::{Result, transport::Transport};
use crate::{Errno, validate::require};

const KEY_BYTES: usize = 1024;
const ETAG_BYTES: usize = 128;
/// A bucket with many deleted versions may answer a listing with pages that are empty.
const MAX_EMPTY_PAGES: usize = 100;
const READ_TIMEOUT: Duration = Duration::from_secs(15);
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);
/// What a signature needs encoded in a query. In a path, slashes stay too.
const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');

pub(super) struct S3 {
    pub location: BucketLocation,
    pub transport: Transport,
}

/// One version of an object.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Object {
    #[prost(string, tag = "1")]
    pub etag: String,
    #[prost(uint64, tag = "2")]
    pub size: u64,
    /// In nanoseconds since 1970.
    #[prost(sfixed64, tag = "3")]
    pub modified: i64,
}

/// What a write requires of the object that it replaces. Otherwise it fails with `ESTALE`.
#[derive(Clone, Copy)]
pub(super) enum WritePrecondition<'a> {
    None,
    Absent,
    Etag(&'a str),
}

/// A part of a directory, in the order of the keys.
pub(super) struct Page {
    /// The rest of each key. That of a directory ends in a slash, and that of the marker is empty.
    pub names: Vec<String>,
    pub is_last: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListResult {
    #[serde(default)]
    contents: Vec<ListedKey>,
    #[serde(default)]
    common_prefixes: Vec<ListedKey>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
struct ListedKey {
    #[serde(rename = "Key", alias = "Prefix")]
    key: String,
}

#[derive(Deserialize)]
struct WriteResult {
    #[serde(rename = "ETag")]
    etag: String,
}

#[derive(Deserialize)]
struct NewUpload {
    #[serde(rename = "UploadId")]
    id: String,
}

impl S3 {
    pub async fn head(&self, key: &str) -> Result<Option<Object>> {
        let response = match self.read(self.request(Method::HEAD, key, &[])?).await {
            Err(Errno::ENOENT) => return Ok(None),
            response => response?,
        };
        let header = |name| response.headers().get(name)?.to_str().ok();
        let size = header(CONTENT_LENGTH).and_then(|size| size.parse().ok());
        let modified = header(LAST_MODIFIED).and_then(|at| httpdate::parse_http_date(at).ok());
        let modified =
            modified.and_then(|at| at.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        Ok(Some(Object {
            etag: self.etag(header(ETAG))?,
            size: size
                .filter(|&size| size <= i64::MAX.cast_unsigned())
                .ok_or_else(|| self.malformed())?,
            modified: modified.as_nanos().try_into().unwrap_or(i64::MAX),
        }))
    }

    /// Reads `len` bytes, which is not zero. It gives `ESTALE` if that version of the object is gone.
    pub async fn get(&self, key: &str, etag: &str, offset: u64, len: u64) -> Result<Bytes> {
        let range = format!("bytes={offset}-{}", offset + len - 1);
        let request = self.request(Method::GET, key, &[])?.header("range", range);
        let response = self
            .read(WritePrecondition::Etag(etag).add_to(request))
            .await
            .map_err(gone_is_stale)?;
        // A store that ignores the condition must not give a mixture of two versions either.
        require(self.etag_of(&response)? == etag, Errno::ESTALE)?;
        Some(response.into_body())
            .filter(|it| it.len() as u64 == len)
            .ok_or_else(|| self.malformed())
    }

    /// Lists what follows `directory + after`. `directory` is empty, or ends in a slash.
    pub async fn list(&self, directory: &str, after: &str, limit: usize) -> Result<Page> {
        let prefix = format!("{}{directory}", self.location.prefix);
        let (max_keys, start) = (limit.to_string(), format!("{prefix}{after}"));
        let mut token = None::<String>;
        for _ in 0..MAX_EMPTY_PAGES {
            let mut query = vec![
                ("list-type", "2"),
                ("delimiter", "/"),
                ("prefix", &prefix),
                ("max-keys", &max_keys),
            ];
            query.extend((!after.is_empty()).then_some(("start-after", &*start)));
            query.extend(token.as_deref().map(|token| ("continuation-token", token)));
            let response = self.read(self.request_for(Method::GET, "", &query)).await?;
            let result: ListResult = self.parse(&response)?;
            let keys = result.contents.iter().chain(&result.common_prefixes);
            let names = keys.filter_map(|it| Some(it.key.strip_prefix(&prefix)?.to_owned()));
            let mut page = Page { names: names.collect(), is_last: !result.is_truncated };
            if page.is_last || !page.names.is_empty() {
                page.names.sort();
                return Ok(page);
            }
            token = result.next_continuation_token;
        }
        Err(self.malformed())
    }

    /// Returns the new ETag, as do the other writes.
    pub async fn put(
        &self,
        key: &str,
        data: Bytes,
        condition: WritePrecondition<'_>,
    ) -> Result<String> {
        let request = condition.add_to(self.request(Method::PUT, key, &[])?);
        self.etag_of(&self.write(request, data).await.map_err(gone_is_stale)?)
    }

    /// Stores the empty object that keeps a directory in being.
    pub async fn put_marker(&self, directory: &str) -> Result<()> {
        self.write(self.request(Method::PUT, directory, &[])?, Bytes::new()).await.map(drop)
    }

    pub async fn copy(&self, from: &str, etag: &str, to: &str) -> Result<String> {
        let BucketLocation { name, prefix, .. } = &self.location;
        let source = utf8_percent_encode(&format!("/{name}/{prefix}{from}"), IN_PATH).to_string();
        let request = self.request(Method::PUT, to, &[])?.header("x-amz-copy-source", source);
        let request = request.header("x-amz-copy-source-if-match", etag);
        self.written_etag(&self.write(request, Bytes::new()).await?)
    }

    /// A missing object is no error.
    pub async fn delete(&self, key: &str) -> Result<()> {
        match self.write(self.request(Method::DELETE, key, &[])?, Bytes::new()).await {
            Ok(_) | Err(Errno::ENOENT) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Begins an upload in parts, and returns its id.
    pub async fn begin_upload(&self, key: &str) -> Result<String> {
        let request = self.request(Method::POST, key, &[("uploads", "")])?;
        Ok(self.parse::<NewUpload>(&self.write(request, Bytes::new()).await?)?.id)
    }

    /// Parts count from 1.
    pub async fn put_part(
        &self,
        key: &str,
        upload: &str,
        part: u64,
        data: Bytes,
    ) -> Result<String> {
        let query = [("partNumber", &*part.to_string()), ("uploadId", upload)];
        self.etag_of(&self.write(self.request(Method::PUT, key, &query)?, data).await?)
    }

    pub async fn finish_upload(
        &self,
        key: &str,
        upload: &str,
        etags: &[String],
        condition: WritePrecondition<'_>,
    ) -> Result<String> {
        let parts = String::from_iter((1..).zip(etags).map(|(number, etag)| {
            let etag = quick_xml::escape::escape(etag);
            format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>")
        }));
        let body = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
        let request = condition.add_to(self.request(Method::POST, key, &[("uploadId", upload)])?);
        self.written_etag(&self.write(request, body.into()).await.map_err(gone_is_stale)?)
    }

    pub async fn abort_upload(&self, key: &str, upload: &str) -> Result<()> {
        let request = self.request(Method::DELETE, key, &[("uploadId", upload)])?;
        self.write(request, Bytes::new()).await.map(drop)
    }

    fn request(&self, method: Method, key: &str, query: &[(&str, &str)]) -> Result<Builder> {
        let key = format!("{}{key}", self.location.prefix);
        require(key.len() <= KEY_BYTES, Errno::ENAMETOOLONG)?;
        Ok(self.request_for(method, &key, query))
    }

    fn request_for(&self, method: Method, whole_key: &str, query: &[(&str, &str)]) -> Builder {
        let mut uri = format!("{}{}", self.location.uri, utf8_percent_encode(whole_key, IN_PATH));
        for (index, (name, value)) in query.iter().enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            uri += &format!("{separator}{name}={}", utf8_percent_encode(value, IN_QUERY));
        }
        Request::builder().method(method).uri(uri)
    }

    async fn read(&self, request: Builder) -> Result<Response<Bytes>> {
        let request = request.body(Bytes::new()).map_err(|_| self.malformed())?;
        self.transport.send(request, READ_TIMEOUT).await
    }

    async fn write(&self, request: Builder, body: Bytes) -> Result<Response<Bytes>> {
        let request = request.header(CONTENT_LENGTH, body.len()).body(body);
        self.transport.send(request.map_err(|_| self.malformed())?, WRITE_TIMEOUT).await
    }

    fn parse<T: DeserializeOwned>(&self, response: &Response<Bytes>) -> Result<T> {
        quick_xml::de::from_reader(&response.body()[..]).map_err(|_| self.malformed())
    }

    fn written_etag(&self, response: &Response<Bytes>) -> Result<String> {
        self.etag(Some(&self.parse::<WriteResult>(response)?.etag))
    }

    fn etag_of(&self, response: &Response<Bytes>) -> Result<String> {
        self.etag(response.headers().get(ETAG).and_then(|etag| etag.to_str().ok()))
    }

    /// Stores differ on where they quote an ETag, so it is always quoted here.
    fn etag(&self, given: Option<&str>) -> Result<String> {
        let etag = given.filter(|etag| etag.len() <= ETAG_BYTES).ok_or_else(|| self.malformed())?;
        Ok(format!("\"{}\"", etag.trim_matches('"')))
    }

    pub fn malformed(&self) -> Errno {
        self.transport.refuse(Errno::EIO, "its answer is not what S3 specifies")
    }
}

impl WritePrecondition<'_> {
    fn add_to(self, request: Builder) -> Builder {
        match self {
            Self::None => request,
            Self::Absent => request.header("if-none-match", "*"),
            Self::Etag(etag) => request.header("if-match", etag),
        }
    }
}

fn gone_is_stale(errno: Errno) -> Errno {
    if errno == Errno::ENOENT { Errno::ESTALE } else { errno }
}
