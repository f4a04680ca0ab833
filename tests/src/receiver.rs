//! A webhook's receiver, which keeps the bodies that it accepts.

use std::{
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use anyhow::Result;
use bytes::Bytes;
use coppice_client::api::LifecycleEvent;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::task::JoinSet;

pub struct Receiver {
    pub url: String,
    state: Arc<State>,
    _server: JoinSet<()>,
}

#[derive(Default)]
struct State {
    is_failing: AtomicBool,
    bodies: Mutex<Vec<Bytes>>,
}

impl Receiver {
    pub fn start(listener: TcpListener) -> Result<Self> {
        listener.set_nonblocking(true)?;
        let (url, state) = (format!("http://{}/", listener.local_addr()?), Arc::<State>::default());
        let mut server = JoinSet::new();
        server.spawn(serve(tokio::net::TcpListener::from_std(listener)?, state.clone()));
        Ok(Self { url, state, _server: server })
    }

    /// While it fails, it answers 503.
    pub fn set_failing(&self, is_failing: bool) {
        self.state.is_failing.store(is_failing, SeqCst);
    }

    pub fn accepted(&self) -> usize {
        self.state.bodies.lock().len()
    }

    /// What it has accepted, in order of arrival and with repeats.
    pub fn events(&self) -> Result<Vec<LifecycleEvent>> {
        self.state.bodies.lock().iter().map(|body| Ok(serde_json::from_slice(body)?)).collect()
    }
}

async fn serve(listener: tokio::net::TcpListener, state: Arc<State>) {
    while let Ok((stream, _)) = listener.accept().await {
        let state = state.clone();
        let service = service_fn(move |request| answer(state.clone(), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer(state: Arc<State>, request: Request<Incoming>) -> Result<Response<String>> {
    let body = request.into_body().collect().await?.to_bytes();
    let status = if state.is_failing.load(SeqCst) {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        // A copy, since the original would keep the connection's whole buffer.
        state.bodies.lock().push(Bytes::copy_from_slice(&body));
        StatusCode::NO_CONTENT
    };
    Ok(Response::builder().status(status).body(String::new())?)
}
