//! Mirrors, and whose login a pull uses.

use coppice_image::{Credentials, DockerConfig, RegistryAccess};
use serde_json::json;

use super::{
    relay::{Relay, unchanged, with_tokens},
    servers::{Registry, access, log_in, notes},
    *,
};
use crate::assert_fails;

fn log_operator_in(access: &mut RegistryAccess, server: &str, password: &str) {
    let config = json!({ "auths": { server: { "username": "ada", "password": password } } });
    access.operator_logins = DockerConfig::parse(config.to_string().as_bytes()).unwrap();
}

#[tokio::test]
async fn a_mirror_comes_first_and_never_sees_a_tenants_login() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push sample", "hub/library/app:v1");
    registry.push(&buildah, "push sample", "app:v1");
    let mirror = Relay::start(&registry, with_tokens).await;
    let origin = Relay::start(&registry, unchanged).await;
    let server = format!("registry.test:{}", origin.port);
    // No rule allows the mirror's address, or Docker Hub.
    let (mut access, rules) = access(&["registry.test"], origin.port);
    let (notes, url) = (notes(&mut access), format!("http://127.0.0.1:{}", mirror.port));
    for text in [format!("{url}/hub/"), format!("{server}={url}/empty")] {
        access.mirrors.push(text.parse().unwrap());
    }
    let login = Credentials { username: "ada".into(), password: "sesame".into() };
    access.credentials.insert("docker.io".into(), login);

    for name in ["app:v1", "registry-1.docker.io/app:v1", "index.docker.io/library/app:v1"] {
        assert_is_sample(Image::pull(name, &access).await).await;
    }
    assert!(mirror.take().iter().all(|asked| !asked.authorization.starts_with("Basic")));
    assert!(rules.asked.lock().is_empty() && notes.lock().is_empty());

    assert_is_sample(Image::pull(&format!("{server}/app:v1"), &access).await).await;
    assert_eq!(origin.take_pulls(), 1);
    assert!(notes.lock()[0].contains("is skipped") && notes.lock()[0].contains("404"));

    let direct = format!("127.0.0.1:{}/app:v1", mirror.port);
    assert_fails(Image::pull(&direct, &access).await, "no rule allows it");
}

#[tokio::test]
async fn the_operators_login_opens_only_public_and_shared_images() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    for name in ["acme/public:v1", "acme/private:v1", "other/private:v1"] {
        registry.push(&buildah, "push sample", name);
    }
    let mirror = Relay::start(&registry, with_tokens).await;
    let (mut access, _) = access(&[], mirror.port);
    access.mirrors.push(format!("http://127.0.0.1:{}", mirror.port).parse().unwrap());
    log_operator_in(&mut access, &format!("127.0.0.1:{}", mirror.port), "sesame");

    assert_is_sample(Image::pull("acme/public:v1", &access).await).await;
    let asked = mirror.take();
    let pulls = asked.iter().filter(|it| it.method == "GET" && it.is_for_manifest());
    assert!(pulls.map(|it| it.authorization.as_str()).eq(["", "Bearer ada"]), "{asked:?}");

    assert!(Image::pull("acme/private:v1", &access).await.is_err());
    access.shared_images.push(format!("127.0.0.1:{}/acme", mirror.port).parse().unwrap());
    assert!(Image::pull("other/private:v1", &access).await.is_err());
    assert!(mirror.take().iter().all(|asked| !asked.authorization.starts_with("Basic")));
    assert_is_sample(Image::pull("acme/private:v1", &access).await).await;
}

#[tokio::test]
async fn a_fault_in_the_operators_login_keeps_no_public_image_away() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push sample", "acme/public:v1");
    let mirror = Relay::start(&registry, with_tokens).await;
    let server = format!("127.0.0.1:{}", mirror.port);
    let (mut access, _) = access(&[], mirror.port);
    let notes = notes(&mut access);
    access.mirrors.push(format!("http://{server}").parse().unwrap());

    log_operator_in(&mut access, &server, "stale");
    assert_is_sample(Image::pull("acme/public:v1", &access).await).await;
    let config = json!({ "credHelpers": { server: "coppice-absent" } });
    access.operator_logins = DockerConfig::parse(config.to_string().as_bytes()).unwrap();
    assert_is_sample(Image::pull("acme/public:v1", &access).await).await;
    assert_eq!(notes.lock().iter().filter(|note| note.ends_with("going on without it")).count(), 2);
}

#[tokio::test]
async fn the_operators_login_is_sent_only_with_tls() {
    let buildah = Buildah::new();
    let (registry, certificate) = Registry::with_tls_and_password(&buildah);
    registry.push(&buildah, "push --creds ada:sesame sample", "private:v1");
    let without_tls = Registry::open(&buildah);
    let server = format!("registry.test:{}", registry.port);
    let (mut secure, _) = access(&["registry.test"], registry.port);
    secure.plain_http.clear();
    secure.extra_roots = certificate;
    log_operator_in(&mut secure, &server, "sesame");
    let name = format!("{server}/private:v1");
    assert_fails(Image::pull(&name, &secure).await, "or give credentials");
    // Sharing the registry's mirror shares nothing in the registry.
    let mirror = Relay::start(&without_tls, unchanged).await;
    let mirror = format!("127.0.0.1:{}/empty", mirror.port);
    secure.mirrors.push(format!("{server}=http://{mirror}").parse().unwrap());
    secure.shared_images.push(mirror.parse().unwrap());
    assert_fails(Image::pull(&name, &secure).await, "or give credentials");
    secure.shared_images.push(server.parse().unwrap());
    assert_is_sample(Image::pull(&name, &secure).await).await;

    let relay = Relay::start(&without_tls, with_tokens).await;
    let server = format!("registry.test:{}", relay.port);
    let (mut plain, _) = access(&["registry.test"], relay.port);
    log_operator_in(&mut plain, &server, "sesame");
    plain.shared_images.push(server.parse().unwrap());
    assert_fails(Image::pull(&format!("{server}/private:v1"), &plain).await, "give credentials");
    assert!(relay.take().iter().all(|asked| !asked.authorization.starts_with("Basic")));
}

#[tokio::test]
async fn a_refresh_token_logs_in_and_a_stale_login_still_gets_public_images() {
    let buildah = Buildah::new();
    let registry = Registry::open(&buildah);
    registry.push(&buildah, "push sample", "public:v1");
    registry.push(&buildah, "push sample", "private:v1");
    let relay = Relay::start(&registry, with_tokens).await;
    let server = format!("registry.test:{}", relay.port);
    let (mut access, _) = access(&["registry.test"], relay.port);
    let notes = notes(&mut access);

    log_in(&mut access, relay.port, "stale");
    assert_is_sample(Image::pull(&format!("{server}/public:v1"), &access).await).await;
    assert!(notes.lock()[0].contains("without your login"));

    let token = Credentials { username: "<token>".into(), password: "open sesame".into() };
    access.credentials = [(format!("https://{server}/v2/"), token)].into();
    assert_is_sample(Image::pull(&format!("{server}/private:v1"), &access).await).await;
}
