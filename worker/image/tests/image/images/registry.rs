use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Redirect},
};
use coppice_image::{AddressPolicy, Digest, Error, RegistryAccess};
use parking_lot::Mutex;

use super::{
    servers::{Registry, access, http_client, log_in, serve},
    *,
};
use crate::assert_fails;

#[tokio::test]
async fn images_come_in_either_format_by_tag_or_digest_and_out_of_an_index() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push --format v2s2 --digestfile digest sample", "team/app:latest");
    registry.push(&buildah, "push --format oci --compression-format zstd sample", "zstd:v1");
    buildah.run("bud --arch arm64 --manifest all .");
    registry.push(&buildah, "manifest push --all all", "multi:arm");
    buildah.run("manifest add all containers-storage:localhost/sample");
    registry.push(&buildah, "manifest push --all all", "multi:oci");
    registry.push(&buildah, "manifest push --all --format v2s2 all", "multi:docker");

    let (access, _) = access(&["registry.test"], registry.port);
    let pull = async |name: &str| {
        Image::pull(&format!("registry.test:{}/{name}", registry.port), &access).await
    };
    let pinned = format!("team/app@{}", fs::read_to_string(buildah.path("digest")).unwrap());
    for name in ["team/app", &pinned, "zstd:v1", "multi:oci", "multi:docker"] {
        assert_is_sample(pull(name).await).await;
    }
    assert_fails(pull("multi:arm").await, "no image for linux/amd64, only for [linux/arm64]");
    assert!(matches!(pull("team/app:absent").await, Err(Error::NotFound(_))));
    assert_fails(pull("Upper Case").await, "is not an image's name");
}

#[tokio::test]
async fn a_private_registry_needs_its_certificate_and_the_password() {
    let buildah = Buildah::new();
    let (registry, certificate) = Registry::with_tls_and_password(&buildah);
    registry.push(&buildah, "push --creds ada:sesame sample", "app:v1");
    let (port, name) = (registry.port, format!("registry.test:{}/app:v1", registry.port));
    let (mut access, _) = access(&["registry.test"], port);
    access.plain_http.clear();
    assert_fails(Image::pull(&name, &access).await, "certificate");
    access.extra_roots = certificate;
    assert_fails(Image::pull(&name, &access).await, "or give credentials");
    log_in(&mut access, port, "wrong");
    assert_fails(Image::pull(&name, &access).await, "check the name and the credentials");
    log_in(&mut access, port, "sesame");
    assert_is_sample(Image::pull(&name, &access).await).await;
}

#[tokio::test]
async fn a_changed_blob_is_refused() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push --digestfile digest sample", "app:v1");
    let stored = |digest: &str| {
        format!("registry/docker/registry/v2/blobs/sha256/{}/{}/data", &digest[7..9], &digest[7..])
    };
    let manifest = buildah.json(&stored(&fs::read_to_string(buildah.path("digest")).unwrap()));
    let corrupt = |descriptor: &serde_json::Value| {
        let path = buildah.path(&stored(descriptor["digest"].as_str().unwrap()));
        let mut bytes = fs::read(&path).unwrap();
        bytes[20] ^= 1;
        fs::write(path, bytes).unwrap();
    };
    let (access, _) = access(&["registry.test"], registry.port);
    let name = format!("registry.test:{}/app:v1", registry.port);
    corrupt(&manifest["layers"][1]);
    let image = Image::pull(&name, &access).await.unwrap();
    assert_fails(layers(&image, &Budget::default()).await, "layer 2 of 2: its digest is");
    corrupt(&manifest["config"]);
    assert_fails(Image::pull(&name, &access).await, "config: its digest is");
}

/// The host and the `Authorization` of each request.
type Seen = Arc<Mutex<Vec<(String, String)>>>;

/// Stands in front of a registry as public ones do: a token is good for two requests, and blobs
/// are on the host `store`.
async fn front(registry: &Registry, store: &'static str) -> (u16, Seen) {
    let (seen, behind) = (Seen::default(), registry.port);
    let (log, uses) = (seen.clone(), Arc::new(AtomicUsize::new(0)));
    let answer = move |port: u16, request: Request| async move {
        let (request, _) = request.into_parts();
        let header = |name| request.headers.get(name).map_or("", |it| it.to_str().unwrap());
        let (host, auth) = (header("host").split(':').next().unwrap(), header("authorization"));
        let (path, query) = (request.uri.path(), request.uri.query());
        log.lock().push((host.into(), auth.into()));
        if host == "tokens.test" {
            assert_eq!(query, Some("service=front&scope=repository%3Aapp%3Apull"));
            uses.store(0, SeqCst);
            return r#"{"access_token":"granted"}"#.into_response();
        } else if host == "registry.test" {
            if auth != "Bearer granted" || uses.fetch_add(1, SeqCst) >= 2 {
                let realm = format!(r#"Bearer realm="http://tokens.test:{port}/",service="front""#);
                return (StatusCode::UNAUTHORIZED, [("www-authenticate", realm)]).into_response();
            } else if path.contains("/blobs/") {
                return Redirect::temporary(&format!("http://{store}:{port}{path}"))
                    .into_response();
            }
        }
        let passed = http_client().get(format!("http://127.0.0.1:{behind}{path}"));
        let passed = passed.header("accept", header("accept")).send();
        passed.await.unwrap().bytes().await.unwrap().into_response()
    };
    let answer =
        |port| Router::new().fallback(move |request: Request| answer.clone()(port, request));
    (serve(answer).await, seen)
}

#[tokio::test]
async fn tokens_are_renewed_and_every_hop_obeys_the_rules() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push sample", "app:v1");
    let pull = async |store, allowed: &[&'static str]| {
        let (port, seen) = front(&registry, store).await;
        let (mut access, rules) = access(allowed, port);
        log_in(&mut access, port, "sesame");
        (Image::pull(&format!("registry.test:{port}/app:v1"), &access).await, seen, rules)
    };

    let hosts = ["registry.test", "tokens.test", "store.test"];
    let (image, seen, rules) = pull("store.test", &hosts).await;
    assert_is_sample(image).await;
    let seen = seen.lock().clone();
    let auth_headers =
        |host| seen.iter().filter(|it| it.0 == host).map(|it| &*it.1).collect::<Vec<_>>();
    assert_eq!(auth_headers("tokens.test"), ["Basic YWRhOnNlc2FtZQ=="; 3]);
    assert_eq!(auth_headers("store.test"), [""; 3]);
    assert!(rules.asked.lock().iter().eq(seen.iter().map(|it| &it.0)));

    for (store, allowed) in
        [("store.test", 0), ("store.test", 1), ("store.test", 2), ("127.0.0.1", 3)]
    {
        let (image, seen, _) = pull(store, &hosts[..allowed]).await;
        assert_fails(image, "may not be reached: no rule allows it");
        assert!(seen.lock().iter().all(|(host, _)| hosts[..allowed].contains(&&**host)));
    }
    assert_fails(pull("other.test", &hosts).await.0, "it does not use HTTPS");
}

#[tokio::test]
async fn a_registry_that_misbehaves_is_given_up_on() {
    let tries = Arc::new(AtomicUsize::new(0));
    let counted = tries.clone();
    let answer = move |request: Request| async move {
        match request.uri().path().rsplit('/').next().unwrap() {
            "loop" => Redirect::temporary("loop").into_response(),
            "huge" => vec![b' '; 5 << 20].into_response(),
            "busy" => {
                counted.fetch_add(1, SeqCst);
                StatusCode::SERVICE_UNAVAILABLE.into_response()
            }
            _ => r#"{"schemaVersion":1}"#.into_response(),
        }
    };
    let port = serve(|_| Router::new().fallback(answer)).await;
    let (access, _) = access(&["registry.test"], port);
    for (version, cause) in [
        (":loop", "redirects more than 8 times"),
        (":huge", "a document above 4 MiB"),
        (":busy", "answered 503"),
        (":old", "is of schema 1"),
        (&format!("@{}", Digest::of(b"")), "its digest is"),
    ] {
        assert_fails(
            Image::pull(&format!("registry.test:{port}/app{version}"), &access).await,
            cause,
        );
    }
    assert_eq!(tries.load(SeqCst), 3);
}

/// A resolver that knows no name, as on a host with no way out.
pub struct NoAddresses;

#[async_trait::async_trait]
impl AddressPolicy for NoAddresses {
    async fn admit(&self, _: &str, _: u16) -> Result<Vec<IpAddr>, String> {
        Ok(Vec::new())
    }
}

#[tokio::test]
async fn a_failed_lookup_says_so_and_a_bare_name_suggests_the_template() {
    let access = RegistryAccess::new(Arc::new(NoAddresses));
    let failure = async |name| Image::pull(name, &access).await.err().unwrap().to_string();
    let (bare, full) = tokio::join!(failure("base"), failure("registry.test/base"));
    assert!(bare.contains("docker.io failed") && bare.contains("`FROM template://base`"), "{bare}");
    assert!(full.contains("the lookup of registry.test failed"), "{full}");
    assert!(!full.contains("template"), "{full}");
}
