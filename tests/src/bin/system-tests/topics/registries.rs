//! What a build asks of a registry, and where its login comes from.

use std::{env, fs};

use anyhow::{Result, ensure};
use coppice_tests::images::{ImageBuilder, REGISTRY};
use serde_json::json;

use crate::{building, fixtures::assert_mentions, test_env::TestEnv};

cases! {
    a_build_uses_dockers_credential_helper_and_a_rebuild_pulls_nothing.isolated().qemu_only(),
}

const HELPER: &str = r#"#!/bin/sh
printf '{"ServerURL": "%s", "Username": "ada", "Secret": "sesame"}' "$(cat)"
"#;

async fn a_build_uses_dockers_credential_helper_and_a_rebuild_pulls_nothing(
    t: &TestEnv,
) -> Result<()> {
    let images = ImageBuilder::new()?;
    let _registry = images.registry(t.internet()).await?;
    images.write("Dockerfile", "FROM scratch\nCOPY Dockerfile /\n")?;
    images.write("config.json", json!({ "credHelpers": { REGISTRY: "test" } }).to_string())?;
    images.write("docker-credential-test", HELPER)?;
    images
        .sh("chmod +x docker-credential-test
             buildah bud -q --tag small .; push push small team/small:1")
        .await?;
    let (image, dir) = (format!("{REGISTRY}/team/small:1"), images.arg(""));
    let path = format!("{dir}:{}", env::var("PATH")?);
    let builder = || {
        let mut cli = t.builder(&["small", "--image", &image]);
        cli.env("DOCKER_CONFIG", &dir).env("PATH", &path);
        cli
    };
    let pulls = || {
        let log = fs::read_to_string(images.path("registry.log"))?;
        anyhow::Ok(log.matches("\"GET /v2/team/small/manifests/").count())
    };

    for _ in 0..2 {
        let (succeeded, built) = building::run(builder(), "").await?;
        ensure!(succeeded, "{}", built.log);
        assert_mentions(&built.log, "uses your Docker login");
        assert_eq!(pulls()?, 1);
    }

    let mut without_login = builder();
    without_login.arg("--no-docker-config");
    let (succeeded, refused) = building::run(without_login, "").await?;
    ensure!(!succeeded, "a cached image was built with no login");
    assert_mentions(&refused.log, "or give credentials");
    Ok(())
}
