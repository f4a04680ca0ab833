//! A gRPC server that hands each call to the test, which answers it.

use std::{path::PathBuf, time::Duration};

use coppice_proto::{Call, Code};
use futures::StreamExt;
use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::{
    net::UnixListener,
    sync::{Mutex, mpsc, oneshot},
    task::{JoinHandle, JoinSet},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Status, Streaming,
    body::Body,
    codec::{Codec, EncodeBody},
};
use tonic_prost::ProstCodec;

/// Turns a hang into a failure.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// A gateway always has this call open, so it is kept apart from those that requests cause.
const AUDIT_POLL: &str = "TakeAuditEvents";

type IncomingCall = (Request<Incoming>, oneshot::Sender<Response<Body>>);

pub struct MockServer {
    pub endpoint: String,
    calls: Mutex<mpsc::UnboundedReceiver<IncomingCall>>,
    audit_polls: Mutex<mpsc::UnboundedReceiver<IncomingCall>>,
    server: JoinHandle<()>,
}

/// A call that has not been answered yet.
pub struct PendingCall<T> {
    pub call: Call,
    pub request: T,
    rest: Streaming<T>,
    response: oneshot::Sender<Response<Body>>,
}

/// A streaming answer, which ends when it is dropped.
pub struct ReplyStream<R>(pub mpsc::Sender<Result<R, Status>>);

impl MockServer {
    pub fn listen(socket: PathBuf) -> Self {
        let listener = UnixListener::bind(&socket).unwrap();
        let (arrive, calls) = mpsc::unbounded_channel();
        let (poll, audit_polls) = mpsc::unbounded_channel();
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (arrive, poll) = (arrive.clone(), poll.clone());
                let service = service_fn(move |request: Request<Incoming>| {
                    let (respond, response) = oneshot::channel();
                    let queue =
                        if request.uri().path().ends_with(AUDIT_POLL) { &poll } else { &arrive };
                    let _ = queue.send((request, respond));
                    response
                });
                let http = http2::Builder::new(TokioExecutor::new());
                connections.spawn(http.serve_connection(TokioIo::new(stream), service));
            }
        });
        let endpoint = format!("unix://{}", socket.display());
        Self { endpoint, calls: Mutex::new(calls), audit_polls: Mutex::new(audit_polls), server }
    }

    /// The next call, which must be to this method.
    pub async fn expect<T: Message + Default + 'static>(&self, method: &str) -> PendingCall<T> {
        let queue = if method == AUDIT_POLL { &self.audit_polls } else { &self.calls };
        loop {
            let arrival = timeout(TEST_TIMEOUT, queue.lock().await.recv()).await;
            let (request, response) =
                arrival.unwrap_or_else(|_| panic!("no {method} came")).unwrap();
            assert_eq!(request.uri().path().rsplit('/').next(), Some(method));
            let call = Call::from_headers(request.headers());
            let decoder = ProstCodec::<(), T>::default().decoder();
            let mut rest = Streaming::new_request(decoder, request.into_body(), None, None);
            // The ingress may give a call up before it has sent all of it.
            if let Ok(Some(request)) = rest.message().await {
                return PendingCall { call, request, rest, response };
            }
        }
    }

    pub async fn assert_not_called(&self) {
        let arrival = self.calls.lock().await.try_recv().ok();
        assert_eq!(arrival.map(|(request, _)| request.uri().clone()), None);
    }

    /// Breaks every connection, and takes no more.
    pub fn crash(&self) {
        self.server.abort();
    }

    /// Crashes, stays away for a moment, and listens at the same place again.
    pub async fn restart(&self) -> Self {
        self.crash();
        let socket = PathBuf::from(self.endpoint.trim_start_matches("unix://"));
        std::fs::remove_file(&socket).unwrap();
        sleep(Duration::from_millis(50)).await;
        Self::listen(socket)
    }
}

impl<T> PendingCall<T> {
    /// Returns these messages, and returns what was asked.
    pub fn reply_all<R: Message + 'static>(self, messages: Vec<R>) -> (Call, T) {
        let _ = self.response.send(response(tokio_stream::iter(messages).map(Ok)));
        (self.call, self.request)
    }

    pub fn reply<R: Message + 'static>(self, message: R) -> (Call, T) {
        self.reply_all(vec![message])
    }

    /// Ends the call with no answer, and returns what was asked.
    pub fn cut(self) -> T {
        self.request
    }

    pub fn refuse(self, code: Code, message: &str) {
        let _ = self.response.send(Status::from(code.because(message)).into_http());
    }

    /// Begins a streaming answer, and returns the rest of the request.
    pub fn accept<R: Message + 'static>(self) -> (ReplyStream<R>, Streaming<T>) {
        let (replies, queued) = mpsc::channel(8);
        let _ = self.response.send(response(ReceiverStream::new(queued)));
        (ReplyStream(replies), self.rest)
    }
}

impl<R> ReplyStream<R> {
    pub async fn send(&self, message: R) {
        assert!(self.0.send(Ok(message)).await.is_ok(), "the ingress hung up");
    }

    pub async fn fail(self, code: Code) {
        assert!(self.0.send(Err(code.because("broken").into())).await.is_ok());
    }
}

fn response<R: Message + 'static>(
    messages: impl futures::Stream<Item = Result<R, Status>> + Send + 'static,
) -> Response<Body> {
    let encoder = ProstCodec::<R, ()>::default().encoder();
    let body = EncodeBody::new_server(encoder, messages, None, Default::default(), None);
    Response::builder().header("content-type", "application/grpc").body(Body::new(body)).unwrap()
}
