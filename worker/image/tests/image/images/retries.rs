//! Registries that ask for a wait, and connections that break.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant, SystemTime},
};

use axum::{
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures::StreamExt;

use super::{
    relay::{Answer, Asked, Relay, unchanged},
    servers::{Registry, access, notes},
    *,
};
use crate::assert_fails;

/// A connection breaks after this many bytes, which is a fraction of the sample's layers.
const PIECE: usize = 30;

#[tokio::test]
async fn retry_after_is_honoured_within_a_limit() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push sample", "app:v1");
    let first_request = OnceLock::new();
    let relay = Relay::start(&registry, move |asked, answer| {
        let hour = Duration::from_hours(1);
        let wait = match asked.path.rsplit('/').next().unwrap() {
            "seconds" => hour.as_secs().to_string(),
            "date" => httpdate::fmt_http_date(SystemTime::now() + hour),
            _ if first_request.get_or_init(Instant::now).elapsed().as_secs() < 2 => "2".into(),
            _ => return unchanged(asked, answer),
        };
        (StatusCode::TOO_MANY_REQUESTS, [("retry-after", wait)]).into_response()
    });
    let relay = relay.await;
    let (mut access, _) = access(&["registry.test"], relay.port);
    let notes = notes(&mut access);
    let name = |tag| format!("registry.test:{}/app:{tag}", relay.port);

    assert_is_sample(Image::pull(&name("v1"), &access).await).await;
    assert_eq!(relay.take().iter().filter(|it| it.method == "HEAD").count(), 2);
    assert!(notes.lock()[0].contains("429 Too Many Requests; waiting 2 s"));
    for tag in ["seconds", "date"] {
        assert_fails(Image::pull(&name(tag), &access).await, "it asks for a retry in 3");
        assert_eq!(relay.take().len(), 1);
    }
}

fn broken(answer: Answer) -> Response {
    if answer.body().len() <= PIECE {
        return answer.map(Body::from);
    }
    answer.map(|body| {
        let failure = async {
            // The server sends what it has while its body is not ready.
            tokio::task::yield_now().await;
            Err(io::Error::other("the connection breaks"))
        };
        let start = futures::stream::iter([Ok(body.slice(..PIECE))]);
        Body::from_stream(start.chain(futures::stream::once(failure)))
    })
}

/// Fetches the sample's first layer from a registry that answers for it as `change` does. Returns
/// the outcome, and the `Range` of each request.
async fn first_layer(
    registry: &Registry,
    change: impl Fn(&Asked, Answer) -> Response + Send + Sync + 'static,
) -> (Result<()>, Vec<String>) {
    let opened = Arc::new(AtomicBool::new(false));
    let is_open = opened.clone();
    let relay = Relay::start(registry, move |asked, answer| {
        if is_open.load(SeqCst) { change(asked, answer) } else { unchanged(asked, answer) }
    });
    let relay = relay.await;
    let (access, _) = access(&["registry.test"], relay.port);
    let name = format!("registry.test:{}/app:v1", relay.port);
    let image = Image::pull(&name, &access).await.unwrap();
    opened.store(true, SeqCst);
    relay.take();
    let layer = image.layer(0, &std::env::temp_dir(), &Budget::default()).await;
    let ranges = relay.take().into_iter().map(|asked| asked.range).collect();
    (layer.and_then(|layer| layer.write(io::sink())), ranges)
}

#[tokio::test]
async fn a_broken_layer_continues_where_it_stopped() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push sample", "app:v1");

    let (outcome, ranges) = first_layer(&registry, |_, answer| broken(answer)).await;
    outcome.unwrap();
    assert_eq!(ranges[..3], ["", "bytes=30-", "bytes=60-"]);

    let whole = OnceLock::new();
    let ignores_range = first_layer(&registry, move |_, answer| {
        if whole.set(answer.body().clone()).is_ok() {
            return broken(answer);
        }
        whole.get().unwrap().clone().into_response()
    });
    let (outcome, ranges) = ignores_range.await;
    outcome.unwrap();
    assert_eq!(ranges, ["", "bytes=30-"]);

    let never_gets_further = first_layer(&registry, |_, _| vec![0_u8; PIECE].into_response());
    let (outcome, ranges) = never_gets_further.await;
    assert_fails(outcome, "sent only 30 of its");
    assert_eq!(ranges.len(), 3);
}
