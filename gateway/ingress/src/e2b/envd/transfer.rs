//! `/files`: downloads and uploads, passed through a chunk at a time.

use std::{collections::BTreeMap, io};

use async_compression::{
    Level,
    tokio::bufread::{GzipDecoder, GzipEncoder},
};
use axum::{
    Extension, Json,
    body::Body,
    extract::RawQuery,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use coppice_proto::{Code, Error, Result, agent::Entry, limits::CHUNK_BYTES};
use futures::{StreamExt, TryStreamExt};
use http::{
    HeaderMap, HeaderName,
    header::{ACCEPT_ENCODING, CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, AsyncRead};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{EnvdContext, entry, multipart::Form};
use crate::{
    limits::{FILE_METADATA_BYTES, FORM_FILES, LISTING_BYTES},
    service::{ByteStream, Content, FileSource, invalid},
    web::{ApiResult, FromQuery, QueryParams, body_stream, download, query},
};

const METADATA_HEADER: &str = "x-metadata-";

pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    /// In seconds since 1970.
    pub expiry: Option<i64>,
}

impl FromQuery for FileQuery {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        Ok(Self {
            path: fields.optional::<String>("path")?.filter(|path| !path.is_empty()),
            username: fields.optional("username")?,
            signature: fields.optional("signature")?,
            expiry: fields.optional("signature_expiration")?,
        })
    }
}

pub async fn download(
    Extension(context): Extension<EnvdContext>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let path = path_in(query)?.ok_or_else(no_path)?;
    let (EnvdContext { services, caller, .. }, at) = (&context, context.at(&path));
    let name = utf8_percent_encode(path.rsplit('/').next().unwrap_or_default(), NON_ALPHANUMERIC);
    // The guest's content is never shown as a page, since this may be the API's own origin.
    let name = [(CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}"))];
    let source = FileSource::Vm(context.sandbox());
    if let Some(range) = download::requested_range(&headers) {
        let download = services.files.download_range(caller, source, at, range).await?;
        return Ok((name, download::respond("application/octet-stream", download)).into_response());
    }
    let file = services.files.download(caller, source, Content::File, at).await?.content;
    // Most clients list gzip among other encodings by default. A client that lists only gzip was
    // told to use it.
    if text(&headers, ACCEPT_ENCODING) == "gzip" {
        let file = read(GzipEncoder::with_quality(reader(file), Level::Fastest));
        let file = download::send("application/octet-stream", file);
        return Ok((name, [(CONTENT_ENCODING, "gzip")], file).into_response());
    }
    Ok((name, download::send("application/octet-stream", file)).into_response())
}

pub async fn upload(
    Extension(context): Extension<EnvdContext>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Vec<Value>>> {
    let (path, attributes) = (path_in(query)?, attributes(&headers)?);
    let body = body_stream(body, context.services.limits.body_idle_timeout);
    let body = match text(&headers, CONTENT_ENCODING) {
        "" | "identity" => body,
        "gzip" => {
            let mut decoder = GzipDecoder::new(reader(body));
            decoder.multiple_members(true);
            read(decoder)
        }
        other => {
            return Err(invalid(format!("`Content-Encoding` is {other:.40?}; use gzip")).into());
        }
    };
    let content_type = text(&headers, CONTENT_TYPE);
    let mut batch = context.services.files.upload_batch(&context.caller, context.sandbox());
    if content_type.starts_with("application/octet-stream") {
        let at = context.at(&path.ok_or_else(no_path)?);
        let file = batch.write(at, attributes.clone(), body).await?;
        batch.sync().await?;
        return Ok(Json(vec![view(&file, &attributes)]));
    }

    let (mut form, mut written, mut bytes) = (Form::new(content_type, body)?, Vec::new(), 0);
    while let Some((name, content)) = form.next_file().await? {
        if written.len() == FORM_FILES || bytes > LISTING_BYTES {
            let message = format!("a form may have {FORM_FILES} files; send the rest in another");
            return Err(Code::TooLarge.because(message).into());
        }
        if path.is_some() && !written.is_empty() {
            return Err(invalid("`path` names one file, and the form has more").into());
        }
        let path = path.clone().or(name).filter(|path| !path.is_empty()).ok_or_else(no_path)?;
        let file = batch.write(context.at(&path), attributes.clone(), content.boxed()).await?;
        let view = view(&file, &attributes);
        bytes += view.to_string().len();
        written.push(view);
    }
    batch.sync().await?;
    Ok(Json(written))
}

fn view(file: &Entry, attributes: &BTreeMap<String, Bytes>) -> Value {
    let mut view = json!({"name": entry::name(file), "path": file.path, "type": "file"});
    if !attributes.is_empty() {
        view["metadata"] = json!(entry::metadata(file));
    }
    view
}

fn attributes(headers: &HeaderMap) -> Result<BTreeMap<String, Bytes>> {
    let attributes = headers.iter().filter_map(|(name, value)| {
        let key = name.as_str().strip_prefix(METADATA_HEADER)?;
        Some((format!("{}{key}", entry::METADATA_PREFIX), Bytes::copy_from_slice(value.as_bytes())))
    });
    let attributes: BTreeMap<_, _> = attributes.collect();
    if attributes.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
        > FILE_METADATA_BYTES
    {
        return Err(invalid(format!(
            "a file's metadata is over its limit of {FILE_METADATA_BYTES} bytes"
        )));
    }
    Ok(attributes)
}

fn path_in(query: Option<String>) -> Result<Option<String>> {
    Ok(query::parse::<FileQuery>(&query.unwrap_or_default())?.path)
}

fn no_path() -> Error {
    invalid("the query needs a `path`")
}

fn text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn reader(chunks: ByteStream) -> impl AsyncBufRead {
    StreamReader::new(chunks.map_err(io::Error::other))
}

fn read(coder: impl AsyncRead + Send + 'static) -> ByteStream {
    let chunks = ReaderStream::with_capacity(coder, CHUNK_BYTES);
    let ours = |error: io::Error| {
        error.downcast().unwrap_or_else(|error| invalid(format!("the body is not gzip: {error}")))
    };
    chunks.map_err(ours).boxed()
}
