//! Serves the web console, whose files are compiled into the program.
//!
//! The console is a static application that calls the public API, so these routes need no key and
//! hold no state. Every response has the headers in `console/headers.json`, under which a page runs
//! only these files' scripts, connects only to its own origin, and frames only sandboxes' ports.

use std::{collections::BTreeMap, io::Read, sync::Arc};

use axum::{
    Router,
    body::Bytes,
    extract::State,
    http::{
        HeaderMap, HeaderValue, StatusCode, Uri,
        header::{ACCEPT_ENCODING, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, VARY},
    },
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use flate2::read::GzDecoder;

/// A file's path under [`BASE`], and its content in gzip.
type File = (&'static str, &'static [u8]);

static FILES: &[File] = include!(concat!(env!("OUT_DIR"), "/files.rs"));

const HEADERS: &str = include_str!("../../headers.json");
const BASE: &str = "/console/";
/// The files in this directory have a hash of their content in their names.
const ASSETS: &str = "assets/";

struct EmbeddedFiles {
    files: &'static [File],
    headers: HeaderMap,
}

/// The console's routes. `port_origins` is where previews may come from, such as
/// `https://*.sandboxes.example.net`.
///
/// # Panics
///
/// If `port_origins` does not fit in a header.
pub fn router(port_origins: &str) -> Router {
    routes(FILES, port_origins)
}

fn routes(files: &'static [File], port_origins: &str) -> Router {
    let headers: BTreeMap<&str, String> =
        serde_json::from_str(HEADERS).expect("headers.json maps names to values");
    let headers = headers.into_iter().map(|(name, value)| {
        let value = value.replace("{ports}", port_origins);
        (name.parse().expect("the name is valid"), value.parse().expect("the value is valid"))
    });
    let redirect = get(async || Redirect::temporary(BASE));
    Router::new()
        .route("/", redirect.clone())
        .route("/console", redirect)
        .route(BASE, get(serve))
        .route("/console/{*path}", get(serve))
        .with_state(Arc::new(EmbeddedFiles { files, headers: headers.collect() }))
}

async fn serve(State(site): State<Arc<EmbeddedFiles>>, uri: Uri, request: HeaderMap) -> Response {
    let Some((name, gzip)) = site.find(uri.path().strip_prefix(BASE).unwrap_or_default()) else {
        let message = "this gateway's console has no such file; reload the page\n";
        return (StatusCode::NOT_FOUND, site.headers.clone(), message).into_response();
    };
    let caching =
        if name.starts_with(ASSETS) { "public, max-age=31536000, immutable" } else { "no-cache" };
    let own =
        [(CONTENT_TYPE, content_type(name)), (CACHE_CONTROL, caching), (VARY, "accept-encoding")];
    let mut headers = site.headers.clone();
    headers.extend(own.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if accepts_gzip(&request) {
        return (headers, [(CONTENT_ENCODING, "gzip")], Bytes::from_static(gzip)).into_response();
    }
    let mut plain = Vec::new();
    GzDecoder::new(gzip).read_to_end(&mut plain).expect("the build script compressed it");
    (headers, plain).into_response()
}

impl EmbeddedFiles {
    /// Any path that is not a file's is one of the application's views, which `index.html` draws.
    fn find(&self, path: &str) -> Option<File> {
        let named = |path: &str| self.files.iter().find(|(name, _)| *name == path).copied();
        named(path).or_else(|| named("index.html").filter(|_| !path.starts_with(ASSETS)))
    }
}

/// A client that gives gzip a weight gets the plain file, which every client takes.
fn accepts_gzip(request: &HeaderMap) -> bool {
    let listed = request.get(ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
    listed.is_some_and(|listed| listed.split(',').any(|coding| coding.trim() == "gzip"))
}

fn content_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("txt") => "text/plain; charset=utf-8",
        Some("svg") => "image/svg+xml",
        Some("png") => "image/png",
        Some("woff2") => "font/woff2",
        _ => "application/octet-stream",
    }
}

#[cfg(test)]
mod tests {
    use axum::{
        body::{Body, to_bytes},
        http::{Request, response::Parts},
    };
    use flate2::{Compression, read::GzEncoder};
    use tower::ServiceExt;

    use super::*;

    fn gzip(text: &str) -> &'static [u8] {
        let mut bytes = Vec::new();
        GzEncoder::new(text.as_bytes(), Compression::fast()).read_to_end(&mut bytes).unwrap();
        bytes.leak()
    }

    async fn fetch(path: &str, encodings: &str) -> (Parts, Bytes) {
        let files = vec![("index.html", gzip("page")), ("assets/app-1.js", gzip("script"))];
        let request = Request::get(path).header(ACCEPT_ENCODING, encodings).body(Body::empty());
        let response = routes(files.leak(), "https://*.box.test").oneshot(request.unwrap());
        let (head, body) = response.await.unwrap().into_parts();
        (head, to_bytes(body, usize::MAX).await.unwrap())
    }

    #[tokio::test]
    async fn every_view_gets_the_page_under_a_strict_policy() {
        for path in ["/console/", "/console/sandboxes/web.1/files?path=a.js", "/console/../x"] {
            let (head, body) = fetch(path, "identity").await;
            assert_eq!((head.status, &body[..]), (StatusCode::OK, &b"page"[..]), "{path}");
            assert_eq!(head.headers[CONTENT_TYPE], "text/html; charset=utf-8");
            assert_eq!(head.headers[CACHE_CONTROL], "no-cache");
            let policy = head.headers["content-security-policy"].to_str().unwrap();
            assert!(policy.starts_with("default-src 'none'; script-src 'self';"), "{policy}");
            assert!(policy.contains("frame-src https://*.box.test;") && !policy.contains("unsafe"));
        }
        for path in ["/", "/console"] {
            assert_eq!(fetch(path, "").await.0.headers["location"], BASE);
        }
    }

    #[tokio::test]
    async fn an_asset_is_cached_for_good_and_a_missing_one_is_not() {
        let (head, _) = fetch("/console/assets/app-1.js", "").await;
        assert_eq!(head.headers[CONTENT_TYPE], "text/javascript; charset=utf-8");
        assert!(head.headers[CACHE_CONTROL].to_str().unwrap().ends_with("immutable"));
        let (head, _) = fetch("/console/assets/app-2.js", "").await;
        assert_eq!((head.status, head.headers.get(CACHE_CONTROL)), (StatusCode::NOT_FOUND, None));
    }

    #[tokio::test]
    async fn only_a_client_that_takes_gzip_gets_it() {
        let (head, body) = fetch("/console/", "br, gzip").await;
        assert!(head.headers[CONTENT_ENCODING] == "gzip" && body == gzip("page"));
        let (head, body) = fetch("/console/", "gzip;q=0").await;
        assert!(!head.headers.contains_key(CONTENT_ENCODING) && body == "page");
    }

    #[test]
    fn every_embedded_file_has_a_type_that_a_browser_accepts() {
        assert!(FILES.iter().any(|(name, _)| *name == "index.html"));
        for (name, _) in FILES {
            assert_ne!(content_type(name), "application/octet-stream", "{name}");
        }
    }
}
