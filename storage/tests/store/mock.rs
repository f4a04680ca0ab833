//! An HTTP server on loopback, for answers that a real S3 server cannot be made to give.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// The query's parameters.
    pub query: HashMap<String, String>,
    /// Names are in lower case.
    pub headers: HashMap<String, String>,
    pub body: String,
}

pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// `answer` gives the status and the body for each request. Status 0 means no answer at all.
    pub async fn start(mut answer: impl FnMut(&Request) -> (u16, String) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        tokio::spawn(async move {
            let mut unanswered = Vec::new();
            while let Ok((mut stream, _)) = listener.accept().await {
                let Some(request) = read_request(&mut stream).await else { continue };
                let (status, body) = answer(&request);
                seen.lock().push(request);
                if status == 0 {
                    unanswered.push(stream);
                    continue;
                }
                let response = format!(
                    "HTTP/1.1 {status} Mock\r\nConnection: close\r\nETag: \"1\"\r\n\
                     Content-Length: {}\r\n\r\n{body}",
                    body.len()
                );
                _ = stream.write_all(response.as_bytes()).await;
            }
        });
        Self { url, requests }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().clone()
    }
}

async fn read_request(stream: &mut TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines();
    let first = lines.next_line().await.ok()??;
    let (method, rest) = first.split_once(' ')?;
    let target = rest.split(' ').next()?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut headers = HashMap::new();
    while let Some((name, value)) = lines.next_line().await.ok()??.split_once(": ") {
        headers.insert(name.to_lowercase(), value.to_owned());
    }
    let len = headers.get("content-length").map_or(0, |len| len.parse().unwrap());
    let mut body = String::new();
    lines.into_inner().take(len).read_to_string(&mut body).await.ok()?;
    Some(Request { method: method.into(), path: path.into(), query: form(query), headers, body })
}

pub fn form(encoded: &str) -> HashMap<String, String> {
    url::form_urlencoded::parse(encoded.as_bytes()).into_owned().collect()
}

/// A page of a listing, whose objects have one byte each.
pub fn page(keys: &[String], next_token: &str) -> (u16, String) {
    let object = |key: &String| {
        format!(
            "<Contents><Key>{key}</Key><Size>1</Size>\
             <LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        )
    };
    let objects: String = keys.iter().map(object).collect();
    let next = format!("<NextContinuationToken>{next_token}</NextContinuationToken>");
    (200, format!("<ListBucketResult>{objects}{next}</ListBucketResult>"))
}

pub fn error(status: u16, code: &str) -> (u16, String) {
    (status, format!("<Error><Code>{code}</Code></Error>"))
}
