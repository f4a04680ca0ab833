//! What a pull fetches when it has a cache of manifests.

use std::collections::BTreeMap;

use axum::{http::StatusCode, response::IntoResponse};
use coppice_image::{Digest, ManifestCache};

use super::{
    relay::{Relay, unchanged, with_tokens},
    servers::{Registry, access, log_in},
    *,
};
use crate::assert_fails;

#[derive(Default)]
struct Cache(BTreeMap<Digest, Vec<u8>>);

#[async_trait::async_trait]
impl ManifestCache for Cache {
    async fn get(&mut self, key: &Digest) -> Option<Vec<u8>> {
        self.0.get(key).cloned()
    }

    async fn put(&mut self, key: &Digest, document: &[u8]) {
        self.0.insert(key.clone(), document.into());
    }
}

impl Cache {
    async fn pull(&mut self, relay: &Relay, name: &str, password: Option<&str>) -> Result<Image> {
        let (mut access, _) = access(&["registry.test"], relay.port);
        if let Some(password) = password {
            log_in(&mut access, relay.port, password);
        }
        let name = format!("registry.test:{}/{name}", relay.port);
        Image::pull_with_cache(&name, &access, self).await
    }
}

#[tokio::test]
async fn a_second_pull_sends_only_a_head_until_the_tag_moves() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    buildah.run("manifest create all containers-storage:localhost/sample");
    registry.push(&buildah, "manifest push --all --digestfile digest all", "app:v1");
    let (relay, mut cache) = (Relay::start(&registry, unchanged).await, Cache::default());
    let first = cache.pull(&relay, "app:v1", None).await.unwrap();
    assert_eq!(relay.take_pulls(), 2);

    let pinned = format!("app@{}", fs::read_to_string(buildah.path("digest")).unwrap());
    for name in ["app:v1", &pinned] {
        assert_eq!(cache.pull(&relay, name, None).await.unwrap().id(), first.id());
        assert_eq!(Vec::from_iter(relay.take().into_iter().map(|it| it.method)), ["HEAD"]);
    }

    cache.0.values_mut().for_each(|document| document.push(b' '));
    assert_is_sample(cache.pull(&relay, "app:v1", None).await).await;
    assert_eq!(relay.take_pulls(), 2, "damaged entries are fetched again");

    buildah.run("bud --label changed=yes --tag changed .");
    registry.push(&buildah, "push changed", "app:v1");
    assert_ne!(cache.pull(&relay, "app:v1", None).await.unwrap().id(), first.id());
}

#[tokio::test]
async fn the_cache_gives_nothing_that_the_registry_would_not() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push --digestfile digest sample", "private:v1");
    let digest = fs::read_to_string(buildah.path("digest")).unwrap();
    let (relay, mut cache) = (Relay::start(&registry, with_tokens).await, Cache::default());
    assert_is_sample(cache.pull(&relay, "private:v1", Some("sesame")).await).await;
    for name in ["private:v1", &format!("private@{digest}")] {
        assert_fails(cache.pull(&relay, name, None).await, "or give credentials");
        assert_fails(cache.pull(&relay, name, Some("revoked")).await, "and the credentials");
    }

    let claims_the_digest = Relay::start(&registry, move |asked, _| match &*asked.method {
        "HEAD" => [("docker-content-digest", digest.clone())].into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    });
    assert_fails(cache.pull(&claims_the_digest.await, "private:v1", None).await, "404");
}

#[tokio::test]
async fn a_registry_that_refuses_head_is_pulled_from_each_time() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push sample", "app:v1");
    let relay = Relay::start(&registry, |asked, answer| match &*asked.method {
        "HEAD" => StatusCode::METHOD_NOT_ALLOWED.into_response(),
        _ => unchanged(asked, answer),
    });
    let (relay, mut cache) = (relay.await, Cache::default());
    for _ in 0..2 {
        assert_is_sample(cache.pull(&relay, "app:v1", None).await).await;
        assert_eq!(relay.take_pulls(), 1);
    }
}
