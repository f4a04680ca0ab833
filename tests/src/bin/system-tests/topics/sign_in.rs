//! The links that `coppice console` and `coppice share` print.

use anyhow::{Context, Result};
use coppice_client::{
    Client, Code,
    api::{BranchSandbox, CreateShare, RunCommand},
};

use super::cli::coppice;
use crate::{
    fixtures::{assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    a_printed_link_signs_in_once_and_a_shared_one_until_it_is_revoked,
}

async fn a_printed_link_signs_in_once_and_a_shared_one_until_it_is_revoked(
    t: &TestEnv,
) -> Result<()> {
    let (api, guest) = (t.api(), t.sandbox().await?);
    let (id, client) = (guest.id(), |secret: &str| Client::new(api.url().as_str(), secret));
    let code_from = async |args: &[&str]| -> Result<String> {
        let link = coppice(t, args).await?;
        let (page, code) = link.trim().split_once("#code=").context("the link has no code")?;
        assert_eq!(page, format!("{}console/sandboxes/{id}", api.url()));
        Ok(code.into())
    };
    let browser = client("")?;

    let code = code_from(&["console", id, "--no-open"]).await?;
    assert_eq!(browser.sign_in(&code).await?.secret, t.key());
    assert_refused(browser.sign_in(&code).await, Code::Unauthorized);

    let code = code_from(&["share", id]).await?;
    let reader = client(&browser.sign_in(&code).await?.secret)?;
    assert_eq!(reader.sandbox_lineage(id).await?.items[0].id, id);
    let echo = RunCommand::argv(["echo", "hi"]);
    assert_refused(reader.run(id, &echo).await, Code::Forbidden);

    let code = code_from(&["share", id, "--terminal", "--ttl", "10m"]).await?;
    let link = browser.sign_in(&code).await?;
    let colleague = client(&link.secret)?;
    assert_eq!(colleague.run(id, &echo).await?.stdout, "hi\n");
    assert_refused(colleague.delete_sandbox(id).await, Code::Forbidden);
    assert_refused(colleague.branch(id, &BranchSandbox::default()).await, Code::Forbidden);
    assert_refused(colleague.create_share(id, &CreateShare::default()).await, Code::Forbidden);

    assert_mentions(&coppice(t, &["share", id, "--list"]).await?, &link.key.id);
    coppice(t, &["key", "revoke", &link.key.id]).await?;
    assert_refused(colleague.sandbox(id).await, Code::Unauthorized);
    assert_refused(browser.sign_in(&code).await, Code::Unauthorized);
    assert_eq!(api.shares(id).await?.len(), 1);
    Ok(())
}
