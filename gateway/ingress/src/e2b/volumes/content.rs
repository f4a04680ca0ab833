//! `/volumecontent/{id}`: a volume's files, for the holder of its token. Errors keep the native
//! form, since here clients expect `code` to be a string.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Request, State},
    middleware::{Next, from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use coppice_proto::{
    Code, Error, Result,
    agent::{Entry, entry::Kind},
    api::{GuestPath, Timestamp},
    cluster::{MakeFolderRequest, SetMetadataRequest},
};
use http::{StatusCode, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::token;
use crate::{
    e2b::{envd::entry_name, wrong_method},
    limits::{JSON_BYTES, LISTING_BYTES, PAGE_ITEMS},
    service::{Caller, Content, FileSource, Paging, Trace, VolumeRef, check, invalid},
    web::{
        ApiResult, AppState, FromQuery, Path, QueryParams, bearer, body_stream, download,
        parse_json, query, read_body, revocable_response, wrap_request,
    },
};

/// As on E2B, a sandbox's user can change whatever is made with no mode.
const FILE_MODE: u32 = 0o666;
const FOLDER_MODE: u32 = 0o777;
const MAX_DEPTH: u32 = 10;

pub fn router(services: AppState) -> Router {
    Router::new()
        .route("/volumecontent/{id}/path", get(describe).patch(set_metadata).delete(remove))
        .route("/volumecontent/{id}/dir", get(list).post(make_dir))
        .route("/volumecontent/{id}/file", get(read_file).put(write_file))
        .route_layer(from_fn_with_state(Arc::clone(&services), admit))
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn(wrap_request))
        .with_state(services)
}

/// An authenticated request for one volume.
#[derive(Clone)]
struct VolumeContext {
    services: AppState,
    caller: Caller,
    volume: VolumeRef,
    query: String,
}

/// Puts the [`VolumeContext`] in the request's extensions.
async fn admit(
    State(services): State<AppState>,
    Extension(trace): Extension<Trace>,
    Path(volume): Path<VolumeRef>,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let (signer, sent) = (services.auth.signer()?, bearer(request.headers()).ok());
    let verified = sent.as_ref().and_then(|sent| token::verify(&signer, sent.expose(), &volume.0));
    let (tenant, binding) = verified.ok_or_else(|| {
        Code::Unauthorized
            .because("send this volume's token, which an API key with the scope `use` obtains")
    })?;
    let caller = services.auth.redeem_key(tenant, &binding, &trace).await?;
    services.auth.check_rate_limit(&caller)?;
    let query = request.uri().query().unwrap_or_default().to_owned();
    request.extensions_mut().insert(VolumeContext {
        services,
        caller: caller.clone(),
        volume,
        query,
    });
    let response = caller.until_revoked(next.run(request)).await?;
    Ok(response.map(|body| revocable_response(body, &caller)))
}

impl VolumeContext {
    /// The query's `path`, and the rest of it.
    fn query<Q: FromQuery>(&self) -> Result<(String, Q)> {
        query::parse(&self.query).map(|(PathParam(path), rest)| (path, rest))
    }

    fn source(&self) -> FileSource<'_> {
        FileSource::Volume(&self.volume)
    }

    async fn stat(&self, path: &str) -> Result<Entry> {
        Ok(self.services.files.stat(&self.caller, self.source(), path.into()).await?.message)
    }

    async fn make_dirs(&self, path: &str, user: String, mode: u32) -> Result<(Entry, bool)> {
        let request = MakeFolderRequest { path: path.into(), user, mode: Some(mode) };
        self.services.files.make_volume_dir(&self.caller, &self.volume, &request).await
    }

    /// Makes the folder that is to hold `path` if `force` is set, and otherwise checks that it exists.
    async fn prepare_parent(&self, path: &str, options: &CreateParams) -> Result<()> {
        let parent = path.trim_end_matches('/').rsplit_once('/').map(|(parent, _)| parent);
        match parent.filter(|parent| !parent.is_empty()) {
            Some(parent) if options.force => {
                self.make_dirs(parent, options.owner(None), FOLDER_MODE).await.map(drop)
            }
            Some(parent) => self.stat(parent).await.map(drop),
            None => Ok(()),
        }
    }
}

struct PathParam(String);
struct Depth(u32);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Metadata {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

struct CreateParams {
    metadata: Metadata,
    force: bool,
}

impl FromQuery for PathParam {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        check::path("path", fields.optional("path")?.unwrap_or_default()).map(Self)
    }
}

impl FromQuery for Depth {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let depth = check::within("depth", fields.optional("depth")?.unwrap_or(1), 0..=MAX_DEPTH)?;
        Ok(Self(depth.max(1)))
    }
}

impl FromQuery for CreateParams {
    fn take(fields: &mut QueryParams) -> Result<Self> {
        let (uid, gid) = (fields.optional("uid")?, fields.optional("gid")?);
        let metadata = Metadata { uid, gid, mode: checked_mode(fields.optional("mode")?)? };
        Ok(Self { metadata, force: fields.optional("force")?.unwrap_or(false) })
    }
}

impl CreateParams {
    /// As `UID:GID`. What is not given is as in the file that is replaced, or else root.
    fn owner(&self, replaced: Option<&Entry>) -> String {
        let (uid, gid) = replaced.map_or((0, 0), |old| (old.uid, old.gid));
        format!("{}:{}", self.metadata.uid.unwrap_or(uid), self.metadata.gid.unwrap_or(gid))
    }
}

fn checked_mode(mode: Option<u32>) -> Result<Option<u32>> {
    match mode {
        Some(0o10000..) => Err(invalid("`mode` must be permission bits in decimal, such as 420")),
        mode => Ok(mode),
    }
}

async fn describe(Extension(context): Extension<VolumeContext>) -> ApiResult<Json<Value>> {
    let (path, ()) = context.query()?;
    Ok(Json(view(&context.stat(&path).await?)))
}

async fn set_metadata(
    Extension(context): Extension<VolumeContext>,
    body: Body,
) -> ApiResult<Json<Value>> {
    let (VolumeContext { services, caller, volume, .. }, (path, ())) = (&context, context.query()?);
    let body = read_body(body, JSON_BYTES, services.limits.body_idle_timeout).await?;
    let Metadata { uid, gid, mode } = parse_json(&body)?;
    let request = SetMetadataRequest { path, uid, gid, mode: checked_mode(mode)? };
    Ok(Json(view(&services.files.set_volume_metadata(caller, volume, &request).await?)))
}

async fn remove(Extension(context): Extension<VolumeContext>) -> ApiResult<StatusCode> {
    let (path, ()) = context.query()?;
    context.services.files.remove(&context.caller, &context.volume, path.into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Clients know of no pages, so the whole list is gathered, as text to bound its memory.
async fn list(Extension(context): Extension<VolumeContext>) -> ApiResult<Response> {
    let (path, Depth(depth)) = context.query()?;
    let (files, mut entries, mut cursor) = (&context.services.files, String::new(), None);
    loop {
        let (at, paging) =
            (GuestPath::new(&path), Paging { limit: Some(*PAGE_ITEMS.end()), cursor });
        let page = files.list(&context.caller, context.source(), at, Some(depth), paging).await?;
        for entry in &page.items {
            entries += if entries.is_empty() { "" } else { "," };
            entries += &view(entry).to_string();
        }
        if entries.len() > LISTING_BYTES {
            let message = format!("the list is over {LISTING_BYTES} bytes; list fewer levels");
            return Err(Code::TooLarge.because(message).into());
        }
        cursor = page.next_cursor;
        if cursor.is_none() {
            let body = format!("[{entries}]");
            return Ok(([(CONTENT_TYPE, "application/json")], body).into_response());
        }
    }
}

async fn make_dir(
    Extension(context): Extension<VolumeContext>,
) -> ApiResult<(StatusCode, Json<Value>)> {
    let (path, options): (_, CreateParams) = context.query()?;
    context.prepare_parent(&path, &options).await?;
    let mode = options.metadata.mode.unwrap_or(FOLDER_MODE);
    let (entry, is_new) = context.make_dirs(&path, options.owner(None), mode).await?;
    if !is_new && !options.force {
        return Err(exists(&entry).into());
    }
    Ok((StatusCode::CREATED, Json(view(&entry))))
}

async fn read_file(Extension(context): Extension<VolumeContext>) -> ApiResult<Response> {
    let ((path, ()), files) = (context.query()?, &context.services.files);
    let file =
        files.download(&context.caller, context.source(), Content::File, path.into()).await?;
    Ok(download::respond("application/octet-stream", file))
}

async fn write_file(
    Extension(context): Extension<VolumeContext>,
    body: Body,
) -> ApiResult<(StatusCode, Json<Value>)> {
    let VolumeContext { services, caller, volume, .. } = &context;
    let (path, options): (_, CreateParams) = context.query()?;
    let replaced = match context.stat(&path).await {
        Ok(old) if options.force => Some(old),
        Ok(old) => return Err(exists(&old).into()),
        Err(error) if error.code == Code::NotFound => {
            context.prepare_parent(&path, &options).await?;
            None
        }
        Err(error) => return Err(error.into()),
    };
    let mut at = GuestPath::new(&path).user(options.owner(replaced.as_ref()));
    at.mode = options.metadata.mode.or(replaced.is_none().then_some(FILE_MODE));
    let body = body_stream(body, services.limits.body_idle_timeout);
    services.files.upload(caller, volume, Content::File, at, body).await?;
    Ok((StatusCode::CREATED, Json(view(&context.stat(&path).await?))))
}

fn exists(entry: &Entry) -> Error {
    Code::Conflict.because(format!("{:?} exists already; set `force` to allow that", entry.path))
}

/// Clients require three times, and an entry has one.
fn view(entry: &Entry) -> Value {
    let kind = match entry.kind() {
        Kind::File => "file",
        Kind::Folder => "directory",
        Kind::Symlink => "symlink",
        Kind::Other => "unknown",
    };
    let modified = Timestamp::from_unix_ms(entry.modified_unix_ms);
    let mut view = json!({
        "name": entry_name(entry),
        "path": entry.path,
        "type": kind,
        "size": entry.size,
        "mode": entry.mode & 0o7777,
        "uid": entry.uid,
        "gid": entry.gid,
        "atime": modified,
        "mtime": modified,
        "ctime": modified,
    });
    if let Some(link) = &entry.link {
        view["target"] = link.target.as_str().into();
    }
    view
}
