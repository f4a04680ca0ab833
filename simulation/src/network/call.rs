//! One simulated call, with all the faults that it can suffer.

use coppice_mesh::{Link, Peer, unsent};
use http::{Request, Response, request::Parts};
use tokio::{select, sync::oneshot, time::timeout};
use tonic::{Status, body::Body};
use tower::ServiceExt;

use super::{
    CALLER_TIMEOUT, Path,
    pipe::{Payload, lost},
};
use crate::{
    history::{CoveragePoint, cover},
    plant::PlantedBug,
    random::{chance, sleep_random},
};

pub async fn make(
    path: Path,
    peer: Peer,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let call_faults = path.call_faults();
    let refused = |why| unsent(format!("cannot reach {}: {why}", path.to));
    // Half the calls connect first. The rest use an existing connection, which may be dead.
    if chance(50) {
        let connected = timeout(path.timeout, path.until(|cuts| !path.is_cut(cuts))).await;
        connected.map_err(|_| refused("timed out"))?;
    }
    let server = path.network.servers.lock().get(&*path.to).cloned();
    let Some((process, service)) = server else {
        _ = timeout(path.timeout, path.until(|cuts| !path.is_cut(cuts))).await;
        sleep_random(1..=20).await;
        return Err(refused("connection refused"));
    };
    if chance(call_faults.lost) {
        cover(CoveragePoint::CallLost);
        sleep_random(1..=200).await;
        return Err(lost(&path.to));
    }

    let (mut head, body) = request.into_parts();
    peer.admit(head.uri.path())?;
    head.extensions.insert(peer);
    if PlantedBug::IgnoredKey.is_planted() {
        head.headers.remove("idempotency-key");
    }
    let payload = Payload::send(body, path.clone());
    let inbound = Path { timeout: CALLER_TIMEOUT, ..path.clone() };
    if chance(call_faults.repeated)
        && let Some(copy) = payload.copy()
    {
        let repeat = serve(inbound.clone(), service.clone(), head.clone(), copy);
        process.spawn(async move {
            sleep_random(1..=3000).await;
            cover(CoveragePoint::CallRepeated);
            _ = repeat.await;
        });
    }
    let (mut reply, answer) = oneshot::channel();
    process.spawn(async move {
        let hung_up = async {
            reply.closed().await;
            inbound.transmit().await;
            sleep_random(1..=100).await;
        };
        let response = select! {
            response = serve(inbound.clone(), service, head, payload) => response,
            () = hung_up => return,
            () = inbound.timed_out() => return,
        };
        _ = reply.send(response.map(|it| it.map(|body| Payload::send(body, inbound.reversed()))));
    });

    let back = path.reversed();
    let answer = async {
        let answer = answer.await;
        back.transmit().await;
        answer.ok()
    };
    match select! { answer = answer => answer, () = path.timed_out() => None } {
        Some(_) if chance(call_faults.answers_lost) => {
            cover(CoveragePoint::AnswerLost);
            Err(lost(&path.to))
        }
        Some(response) => Ok(response?.map(|payload| payload.open(back))),
        None => Err(lost(&path.to)),
    }
}

async fn serve(
    path: Path,
    service: Link,
    head: Parts,
    body: Payload,
) -> Result<Response<Body>, Status> {
    path.transmit().await;
    let uri = head.uri.clone();
    let response = service.oneshot(Request::from_parts(head, body.open(path.clone()))).await?;
    if !response.headers().contains_key(Status::GRPC_STATUS) {
        path.network.observe(&path.to, uri.path());
    }
    Ok(response)
}
