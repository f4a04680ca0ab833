//! One call, and all that can befall it.

use coppice_mesh::{Link, Peer, unsent};
use http::{Request, Response, request::Parts};
use tokio::{select, sync::oneshot, time::timeout};
use tonic::{Status, body::Body};
use tower::ServiceExt;

use super::{
    CALLER_PATIENCE, Path,
    pipe::{Parcel, lost},
};
use crate::{
    dice::{chance, dawdle},
    history::{Mark, reach},
    plant::Plant,
};

pub async fn make(
    path: Path,
    peer: Peer,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let weather = path.weather();
    let refused = |why| unsent(format!("cannot reach {}: {why}", path.to));
    // Either it must connect first, or it writes into a connection that it takes for sound.
    if chance(50) {
        let connected = timeout(path.patience, path.until(|cuts| !path.is_cut(cuts))).await;
        connected.map_err(|_| refused("timed out"))?;
    }
    let server = path.network.servers.lock().get(&*path.to).cloned();
    let Some((process, service)) = server else {
        _ = timeout(path.patience, path.until(|cuts| !path.is_cut(cuts))).await;
        dawdle(1..=20).await;
        return Err(refused("connection refused"));
    };
    if chance(weather.lost) {
        reach(Mark::CallLost);
        dawdle(1..=200).await;
        return Err(lost(&path.to));
    }

    let (mut head, body) = request.into_parts();
    peer.admit(head.uri.path())?;
    head.extensions.insert(peer);
    if Plant::IgnoredKey.is_planted() {
        head.headers.remove("idempotency-key");
    }
    let parcel = Parcel::send(body, path.clone());
    let inbound = Path { patience: CALLER_PATIENCE, ..path.clone() };
    if chance(weather.repeated)
        && let Some(copy) = parcel.copy()
    {
        let repeat = serve(inbound.clone(), service.clone(), head.clone(), copy);
        process.spawn(async move {
            dawdle(1..=3000).await;
            reach(Mark::CallRepeated);
            _ = repeat.await;
        });
    }
    let (mut reply, answer) = oneshot::channel();
    process.spawn(async move {
        let hung_up = async {
            reply.closed().await;
            inbound.travel().await;
            dawdle(1..=100).await;
        };
        let response = select! {
            response = serve(inbound.clone(), service, head, parcel) => response,
            () = hung_up => return,
            () = inbound.broken() => return,
        };
        _ = reply.send(response.map(|it| it.map(|body| Parcel::send(body, inbound.reversed()))));
    });

    let back = path.reversed();
    let answer = async {
        let answer = answer.await;
        back.travel().await;
        answer.ok()
    };
    match select! { answer = answer => answer, () = path.broken() => None } {
        Some(_) if chance(weather.answers_lost) => {
            reach(Mark::AnswerLost);
            Err(lost(&path.to))
        }
        Some(response) => Ok(response?.map(|parcel| parcel.open(back))),
        None => Err(lost(&path.to)),
    }
}

async fn serve(
    path: Path,
    service: Link,
    head: Parts,
    body: Parcel,
) -> Result<Response<Body>, Status> {
    path.travel().await;
    let uri = head.uri.clone();
    let response = service.oneshot(Request::from_parts(head, body.open(path.clone()))).await?;
    if !response.headers().contains_key(Status::GRPC_STATUS) {
        path.network.overhear(&path.to, uri.path());
    }
    Ok(response)
}
