//! The isolated network's web server, which serves every host name alike.
//!
//! | Path | Answer |
//! |---|---|
//! | `/files/NAME` | That published file |
//! | `/files/DIR/` | The page `index.html` in that directory |
//! | `/git/…` | The published repository `repo`, to the user `git` with the published `password` |
//! | `/redirect` | A redirect to `b.example.test` |
//! | `/echo` | The request's body |
//! | any other | `hello` |

use std::{fs, path::Path, process::Stdio, sync::Arc};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{
    Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, LOCATION, WWW_AUTHENTICATE},
};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio::{io::AsyncWriteExt, net::TcpListener, process::Command};
use tokio_rustls::TlsAcceptor;

use super::{NetEvent, Request, ServerState};

type Reply = Response<Full<Bytes>>;

/// The server's side of TLS. Its certificates and its key are also left in `dir`.
pub fn certify(dir: &Path) -> Result<TlsAcceptor> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "Test CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let site = CertificateParams::new(["*.example.test".into()])?.signed_by(&key, &authority)?;
    fs::write(dir.join("authority.pem"), authority.pem())?;
    fs::write(dir.join("site.pem"), site.pem())?;
    fs::write(dir.join("site.key"), key.serialize_pem())?;

    #[allow(deprecated, reason = "the other provider brings a C library that is slow to build")]
    let provider = rustls::crypto::ring::default_provider();
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![site.der().clone()], key.into())?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

pub async fn serve(
    state: Arc<ServerState>,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
) -> Result<()> {
    loop {
        let stream = state.accept(&listener).await?;
        let (state, tls) = (state.clone(), tls.clone());
        tokio::spawn(async move {
            let scheme = if tls.is_some() { "https" } else { "http" };
            let service = service_fn(move |request| answer(state.clone(), scheme, request));
            let http = auto::Builder::new(TokioExecutor::new());
            match tls {
                Some(tls) => {
                    http.serve_connection(TokioIo::new(tls.accept(stream).await?), service).await
                }
                None => http.serve_connection(TokioIo::new(stream), service).await,
            }
        });
    }
}

async fn answer(
    state: Arc<ServerState>,
    scheme: &str,
    request: http::Request<Incoming>,
) -> Result<Reply> {
    let (head, body) = request.into_parts();
    let header = |name| Some(head.headers.get(name)?.to_str().ok()?.to_owned());
    let host = header(HOST).or(head.uri.host().map(Into::into)).unwrap_or_default();
    let (path, authorization) = (head.uri.path(), header(AUTHORIZATION));
    let url = format!("{scheme}://{host}{path}");
    state.record(NetEvent::Request(Request { url, authorization: authorization.clone() }));

    let (body, reply) = (body.collect().await?.to_bytes(), Response::builder());
    let (reply, body) = match path.split('/').nth(1).unwrap_or_default() {
        "git" => return git(&state, path, authorization, body).await,
        "files" => return file(&state.dir.path().join(&path["/files/".len()..])),
        "redirect" => {
            let moved = reply.status(StatusCode::FOUND);
            (moved.header(LOCATION, "https://b.example.test/landed"), Bytes::new())
        }
        "echo" => (reply, body),
        _ => (reply, "hello".into()),
    };
    Ok(reply.body(body.into())?)
}

fn file(path: &Path) -> Result<Reply> {
    let reply = Response::builder();
    let (reply, content) = if path.is_dir() {
        (reply.header(CONTENT_TYPE, "text/html"), fs::read(path.join("index.html")))
    } else {
        (reply, fs::read(path))
    };
    Ok(match content {
        Ok(content) => reply.body(content.into())?,
        Err(_) => reply.status(StatusCode::NOT_FOUND).body(Full::default())?,
    })
}

/// git's "smart" protocol, for fetching.
async fn git(
    state: &ServerState,
    path: &str,
    authorization: Option<String>,
    body: Bytes,
) -> Result<Reply> {
    let password = fs::read_to_string(state.dir.path().join("password"))?;
    if authorization != Some(format!("Basic {}", STANDARD.encode(format!("git:{password}")))) {
        let refusal = Response::builder().status(StatusCode::UNAUTHORIZED);
        return Ok(refusal.header(WWW_AUTHENTICATE, "Basic").body(Full::default())?);
    }
    let mut git = Command::new("git");
    git.args(["upload-pack", "--stateless-rpc"]).current_dir(&state.dir);
    let (kind, start) = if path.ends_with("/info/refs") {
        git.arg("--advertise-refs");
        ("advertisement", "001e# service=git-upload-pack\n0000")
    } else {
        ("result", "")
    };
    let mut git = git.arg("repo").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    git.stdin.take().context("git has no input")?.write_all(&body).await?;
    let body = [start.as_bytes(), &git.wait_with_output().await?.stdout].concat();
    let kind = format!("application/x-git-upload-pack-{kind}");
    Ok(Response::builder().header(CONTENT_TYPE, kind).body(body.into())?)
}
