//! A server in front of a real registry, which records each request and may change its answer.

use std::sync::Arc;

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::Request,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;

use super::servers::{Registry, http_client, serve};

#[derive(Clone, Debug)]
pub struct Asked {
    pub method: String,
    pub path: String,
    pub host: String,
    pub authorization: String,
    pub range: String,
    pub body: String,
}

pub type Answer = http::Response<Bytes>;

pub struct Relay {
    pub port: u16,
    log: Arc<Mutex<Vec<Asked>>>,
}

impl Relay {
    pub async fn start(
        registry: &Registry,
        change: impl Fn(&Asked, Answer) -> Response + Send + Sync + 'static,
    ) -> Self {
        let (behind, change) = (registry.port, Arc::new(change));
        let log = Arc::new(Mutex::new(Vec::new()));
        let written = log.clone();
        let handler = move |request: Request| async move {
            let (asked, answer) = forward(request, behind).await;
            written.lock().push(asked.clone());
            change(&asked, answer)
        };
        Self { port: serve(|_| Router::new().fallback(handler)).await, log }
    }

    /// The requests since the last call.
    pub fn take(&self) -> Vec<Asked> {
        std::mem::take(&mut *self.log.lock())
    }

    /// How many of the requests since the last call Docker Hub would count as pulls.
    pub fn take_pulls(&self) -> usize {
        self.take().iter().filter(|it| it.method == "GET" && it.is_for_manifest()).count()
    }
}

impl Asked {
    pub fn is_for_manifest(&self) -> bool {
        self.path.contains("/manifests/")
    }
}

async fn forward(request: Request, port: u16) -> (Asked, Answer) {
    let (head, body) = request.into_parts();
    let body = String::from_utf8(to_bytes(body, 1 << 20).await.unwrap().to_vec()).unwrap();
    let header = |name: &str| head.headers.get(name).map_or("", |it| it.to_str().unwrap());
    let asked = Asked {
        method: head.method.to_string(),
        path: head.uri.path().into(),
        host: header("host").into(),
        authorization: header("authorization").into(),
        range: header("range").into(),
        body,
    };
    let url = format!("http://127.0.0.1:{port}{}", asked.path);
    let passed = http_client().request(head.method.clone(), url).header("accept", header("accept"));
    let passed = if asked.range.is_empty() { passed } else { passed.header("range", &asked.range) };
    let real = passed.send().await.unwrap();
    let mut answer = http::Response::builder().status(real.status());
    for name in ["docker-content-digest", "content-range"] {
        if let Some(value) = real.headers().get(name) {
            answer = answer.header(name, value);
        }
    }
    let body = real.bytes().await.unwrap();
    (asked, answer.body(body).unwrap())
}

pub fn unchanged(_: &Asked, answer: Answer) -> Response {
    answer.map(Body::from)
}

/// Guards repositories as Docker Hub does. Anyone gets a token, and only `ada`'s token opens a
/// repository whose name has `private` in it. She has a password and a refresh token.
pub fn with_tokens(asked: &Asked, answer: Answer) -> Response {
    if asked.path == "/token" {
        let refreshes = asked.method == "POST"
            && asked.body.ends_with("&grant_type=refresh_token&refresh_token=open+sesame");
        return match asked.authorization.as_str() {
            "Basic YWRhOnNlc2FtZQ==" => r#"{"token":"ada"}"#.into_response(),
            "" if refreshes => r#"{"access_token":"ada"}"#.into_response(),
            "" => r#"{"token":"anyone"}"#.into_response(),
            _ => StatusCode::UNAUTHORIZED.into_response(),
        };
    }
    match asked.authorization.as_str() {
        "Bearer ada" => unchanged(asked, answer),
        "Bearer anyone" if !asked.path.contains("private") => unchanged(asked, answer),
        _ => {
            let challenge = format!(r#"Bearer realm="http://{}/token""#, asked.host);
            (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
        }
    }
}
