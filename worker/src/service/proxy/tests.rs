use bytes::Bytes;
use coppice_proto::agent::SyncReply;
use futures::{FutureExt, StreamExt, channel::mpsc};
use prost::Message;
use tokio::sync::oneshot;

use super::*;
use crate::reconciler::RequestGate;

/// An empty gRPC message.
const DONE: Bytes = Bytes::from_static(&[0; 5]);

type PendingSync = oneshot::Sender<Result<bool, Status>>;

/// A sandbox whose agent answers every call at once, but leaves each sync to the test.
struct Fixture {
    gate: Arc<RequestGate>,
    groups: SyncGroups,
    syncs: mpsc::UnboundedReceiver<PendingSync>,
}

impl Fixture {
    fn new() -> Self {
        let ((begin, syncs), gate) = (mpsc::unbounded::<PendingSync>(), RequestGate::closed());
        gate.open(Link::new(tower::service_fn(move |request: Request<Body>| {
            let (begin, method) = (begin.clone(), method(&request).to_owned());
            async move {
                match &*method {
                    "WriteFile" | "WriteArchive" => return Ok(response(vec![DONE, DONE])),
                    "Sync" => {}
                    _ => return Ok(response(vec![DONE])),
                }
                let (end, ended) = oneshot::channel();
                begin.unbounded_send(end).unwrap();
                let synced = ended.await.unwrap()?;
                let reply = SyncReply { synced, ..SyncReply::default() }.encode_to_vec();
                let head = [0, 0, 0, 0, reply.len().try_into().unwrap()];
                Ok(response(vec![[&head[..], &reply].concat().into()]))
            }
        })));
        Self { gate, groups: SyncGroups::default(), syncs }
    }

    async fn call(&self, method: &str, sync: Option<bool>) -> Body {
        let (guard, agent) = self.gate.enter().unwrap();
        let barrier = self.groups.barrier(&Call { sync, ..Call::default() }, method, &agent);
        let request = Request::post(format!("/Workspace/{method}")).body(Body::empty()).unwrap();
        forward(guard, agent, request, Observers { barrier, ..Observers::default() })
            .await
            .unwrap()
            .into_body()
    }

    fn sync_in_flight(&mut self) -> Option<PendingSync> {
        self.syncs.next().now_or_never().flatten()
    }
}

fn response(messages: Vec<Bytes>) -> Response<Body> {
    let mut trailers = HeaderMap::new();
    Status::ok("").add_header(&mut trailers).unwrap();
    let frames = messages.into_iter().map(Frame::data).chain([Frame::trailers(trailers)]);
    Response::new(Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Status>)))))
}

/// The next message or the error, or `None` while it is held back.
fn next(body: &mut Body) -> Option<Result<()>> {
    let frame = body.frame().now_or_never()?.unwrap().unwrap();
    Some(match frame.trailers_ref() {
        Some(trailers) => Err(Status::from_header_map(trailers).unwrap().into()),
        None => Ok(()),
    })
}

#[tokio::test]
async fn a_change_is_answered_only_after_a_sync() {
    let mut fixture = Fixture::new();
    for method in ["WriteFile", "WriteArchive", "RemoveFile", "MakeFolder", "Move", "SetAttributes"]
    {
        let mut body = fixture.call(method, None).await;
        if method.starts_with("Write") {
            assert_eq!(next(&mut body), Some(Ok(())), "opening the target needs no sync");
        }
        assert_eq!(next(&mut body), None, "{method}");
        fixture.sync_in_flight().unwrap().send(Ok(true)).unwrap();
        assert_eq!(next(&mut body), Some(Ok(())), "{method}");
    }
}

#[tokio::test]
async fn a_caller_can_move_the_sync_to_a_later_call() {
    let fixture = Fixture::new();
    assert_eq!(next(&mut fixture.call("Move", Some(false)).await), Some(Ok(())));
    assert_eq!(next(&mut fixture.call("Stat", None).await), Some(Ok(())));
    assert_eq!(next(&mut fixture.call("Stat", Some(true)).await), None);
}

#[tokio::test]
async fn changes_made_during_a_sync_wait_for_the_next_and_share_it() {
    let (mut fixture, mut bodies) = (Fixture::new(), Vec::new());
    for _ in 0..10 {
        let mut body = fixture.call("Move", None).await;
        assert_eq!(next(&mut body), None);
        bodies.push(body);
    }
    let (first, later) = bodies.split_first_mut().unwrap();
    fixture.sync_in_flight().unwrap().send(Ok(true)).unwrap();
    assert_eq!(next(first), Some(Ok(())));
    assert!(later.iter_mut().all(|body| next(body).is_none()));

    fixture.sync_in_flight().unwrap().send(Ok(true)).unwrap();
    assert!(later.iter_mut().all(|body| next(body) == Some(Ok(()))));
    assert!(fixture.sync_in_flight().is_none());
}

#[tokio::test]
async fn a_caller_that_hangs_up_leaves_its_sync_to_the_next() {
    let mut fixture = Fixture::new();
    let (mut gone, mut waiting) =
        (fixture.call("Move", None).await, fixture.call("Move", None).await);
    assert_eq!((next(&mut gone), next(&mut waiting)), (None, None));
    drop((gone, fixture.sync_in_flight()));
    assert_eq!(next(&mut waiting), None);
    fixture.sync_in_flight().unwrap().send(Ok(true)).unwrap();
    assert_eq!(next(&mut waiting), Some(Ok(())));
}

#[tokio::test]
async fn a_sync_that_fails_or_times_out_fails_the_call() {
    let mut fixture = Fixture::new();
    for (outcome, cause) in [(Ok(false), "took more than"), (Err(Status::internal("EIO")), "EIO")] {
        let mut body = fixture.call("RemoveFile", None).await;
        assert_eq!(next(&mut body), None);
        fixture.sync_in_flight().unwrap().send(outcome).unwrap();
        let error = next(&mut body).unwrap().unwrap_err();
        assert_eq!(error.code, Code::AgentUnresponsive);
        assert!(error.message.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_suspend_during_the_sync_is_not_retryable() {
    let fixture = Fixture::new();
    let mut body = fixture.call("Move", None).await;
    assert_eq!(next(&mut body), None);
    fixture.gate.abort_requests(Code::SandboxSuspended.because("the sandbox was suspended"));
    assert_eq!(next(&mut body).unwrap().unwrap_err().code, Code::Conflict);
}
