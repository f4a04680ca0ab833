//! Templates that E2B's SDKs build.

use anyhow::Result;
use coppice_tests::images::ImageBuilder;

use crate::{
    e2b_sdks::{node_test, pytest},
    test_env::TestEnv,
};

cases! {
    python_builds_tags_lists_and_deletes.isolated().qemu_only(),
    python_builds_on_a_private_image_and_on_a_template.isolated().qemu_only().full(),
    javascript_builds_a_template_and_uses_it.isolated().qemu_only().full(),
}

async fn python_builds_tags_lists_and_deletes(t: &TestEnv) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_templates.py")).await
}

async fn python_builds_on_a_private_image_and_on_a_template(t: &TestEnv) -> Result<()> {
    let images = ImageBuilder::new()?;
    let _registry = images.registry(t.internet()).await?;
    images
        .write("Dockerfile", "FROM scratch\nCOPY root /\nCMD [\"touch\", \"/home/user/ran\"]\n")?;
    images
        .sh("busybox_root root; take root bash /bin/bash
             buildah bud -q --tag app .; push push app team/app:1")
        .await?;
    pytest(t, include_str!("../../../../e2b/test_images.py")).await
}

async fn javascript_builds_a_template_and_uses_it(t: &TestEnv) -> Result<()> {
    node_test(t, include_str!("../../../../e2b/templates.test.ts")).await
}
