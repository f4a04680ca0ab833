//! A listing of many pages is complete, and a failed page does not start it again.

use std::time::Duration;

use coppice_storage::Store;
use futures::{StreamExt, stream};
use object_store::{ObjectStoreExt, path::Path};

use crate::fixture::{Fixture, s3_config};
use crate::mock::{self, Mock};

on_each_backend!(a_listing_longer_than_a_page_is_complete);

/// Ids such as `up` and `up-1` sort one way as directories, and the other way as parts of a key.
fn chunk(number: usize) -> String {
    let upload = ["up", "up-1", "up.2", "up0"][number % 4];
    format!("{upload}/{}-{number}", "ab".repeat(16))
}

async fn a_listing_longer_than_a_page_is_complete(fixture: Fixture) {
    let mut names = Vec::from_iter((0..1040).map(chunk));
    let objects = &fixture.objects;
    let put = |name: String| async move {
        objects.put(&Path::from(format!("chunks/{name}")), "x".into()).await.unwrap();
    };
    stream::iter(names.clone()).for_each_concurrent(8, put).await;
    let mut listed = Vec::from_iter(fixture.chunks().await.iter().map(ToString::to_string));
    listed.sort();
    names.sort();
    assert_eq!(listed, names);
}

#[tokio::test]
async fn a_listing_resumes_at_the_page_that_failed() {
    let key = |number| [format!("prefix/chunks/{}", chunk(number))];
    let mut answers = [
        mock::page(&key(0), "second"),
        mock::error(500, "InternalError"),
        mock::page(&key(1), "third"),
        (0, String::new()),
        mock::error(503, "SlowDown"),
        mock::page(&key(2), ""),
    ]
    .into_iter();
    let s3 = Mock::start(move |_| answers.next().unwrap()).await;
    let mut config = s3_config(&s3.url, "prefix");
    config.timeouts.give_up = Duration::from_secs(3);

    assert_eq!(Store::open(config).unwrap().objects().await.unwrap().len(), 3);
    let requests = s3.requests();
    let tokens =
        requests.iter().map(|it| it.query.get("continuation-token").map_or("", String::as_str));
    assert_eq!(Vec::from_iter(tokens), ["", "second", "second", "third", "third", "third"]);
    for request in &requests {
        assert_eq!((&*request.method, &*request.path), ("GET", "/coppice"));
        assert_eq!(request.query["prefix"], "prefix/chunks/");
        assert!(request.body.is_empty() && request.headers.contains_key("authorization"));
    }
}

#[tokio::test]
async fn a_listing_that_never_advances_is_an_error() {
    let s3 = Mock::start(|_| mock::page(&[], "again")).await;
    let store = Store::open(s3_config(&s3.url, "prefix")).unwrap();
    let message = store.objects().await.unwrap_err().to_string();
    assert!(message.contains("the same page"), "{message}");
}
