//! Templates that E2B's SDKs build.

use anyhow::Result;
use coppice_tests::images::Workshop;

use crate::{
    sdks::{node_test, pytest},
    site::Site,
};

cases! {
    python_builds_tags_lists_and_deletes.isolated().qemu_only(),
    python_builds_on_a_private_image_and_on_a_template.isolated().qemu_only().full(),
    javascript_builds_a_template_and_uses_it.isolated().qemu_only().full(),
}

async fn python_builds_tags_lists_and_deletes(t: &Site) -> Result<()> {
    pytest(t, include_str!("../../../../e2b/test_templates.py")).await
}

async fn python_builds_on_a_private_image_and_on_a_template(t: &Site) -> Result<()> {
    let shop = Workshop::new()?;
    let _registry = shop.registry(t.internet()).await?;
    shop.write("Dockerfile", "FROM scratch\nCOPY root /\nCMD [\"touch\", \"/home/user/ran\"]\n")?;
    shop.sh("busybox_root root; take root bash /bin/bash
             buildah bud -q --tag app .; push push app team/app:1")
        .await?;
    pytest(t, include_str!("../../../../e2b/test_images.py")).await
}

async fn javascript_builds_a_template_and_uses_it(t: &Site) -> Result<()> {
    node_test(t, include_str!("../../../../e2b/templates.test.ts")).await
}
