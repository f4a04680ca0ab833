//! A tenant's own keys, from the command line to a real sandbox.

use anyhow::Result;
use coppice_client::{
    Client, Code,
    api::{CreateChildKey, KeyScope, RunCommand, SandboxFilter},
};

use super::cli::coppice;
use crate::{
    fixtures::{assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    a_visitors_key_uses_one_sandbox_and_ends_with_the_key_that_made_it,
}

async fn a_visitors_key_uses_one_sandbox_and_ends_with_the_key_that_made_it(
    t: &TestEnv,
) -> Result<()> {
    let client = |secret: &str| Client::new(t.api().url().as_str(), secret);
    let secret = coppice(t, &["key", "create", "--label", "site=keys", "--ttl", "1h"]).await?;
    let backend = client(&secret)?;
    let backend_id = backend.child_keys().await?.remove(0).id;
    let sandbox = backend.create_sandbox(&t.small()).await?;
    assert_eq!(sandbox.labels["site"], "keys");
    assert_eq!(sandbox.created_by.as_ref(), Some(&backend_id));

    let request = CreateChildKey::default().scopes([KeyScope::Use]).sandbox(&sandbox.id);
    assert_refused(backend.create_child_key(&request.clone().ttl_s(7200)).await, Code::Forbidden);
    let key = backend.create_child_key(&request.ttl_s(600)).await?;
    let visitor = client(&key.secret)?;
    assert_eq!(visitor.run(&sandbox.id, &RunCommand::argv(["echo", "hi"])).await?.stdout, "hi\n");
    assert_eq!(visitor.sandboxes(&SandboxFilter::default()).await?.len(), 1);
    assert_refused(visitor.delete_sandbox(&sandbox.id).await, Code::Forbidden);
    assert_refused(visitor.revoke_child_key(&backend_id).await, Code::NotFound);

    let as_backend = async |args: &[&str]| -> Result<String> {
        let output = t.cli(args).env("COPPICE_API_KEY", secret.trim()).output().await?;
        assert!(output.status.success(), "{output:?}");
        Ok(String::from_utf8(output.stdout)?)
    };
    let table = as_backend(&["key", "ls"]).await?;
    assert_mentions(&table, &key.key.id);
    assert_mentions(&table, "site=keys");
    as_backend(&["key", "revoke", &backend_id]).await?;
    assert_refused(visitor.sandbox(&sandbox.id).await, Code::Unauthorized);
    Ok(())
}
