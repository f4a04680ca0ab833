//! `key` and its subcommands.

use std::time::SystemTime;

use anyhow::Result;
use clap::{Args, Subcommand};
use coppice_client::{
    Client, Code,
    api::{CreateChildKey, CreateKey, Key, KeyScope, Map, NewKey},
};

use super::sandbox::delete_each;
use crate::{
    output::{self, Format},
    units::{self, Limit},
};

#[derive(Subcommand)]
pub enum Command {
    /// Create an API key and print its secret, which is never shown again
    ///
    /// The new key is no wider than yours, and ends with it. Only an admin key that gives none of
    /// --scope, --sandbox, --label and --volume creates an independent key, with full access to its tenant.
    Create(Create),
    /// List API keys: those that your key can revoke, or with an admin key, every tenant's
    Ls {
        /// List only this tenant's keys (needs an admin key)
        #[arg(long)]
        tenant: Option<String>,
        /// With an admin key, list your own tenant's keys, including the short-lived ones
        #[arg(long, conflicts_with = "tenant")]
        own: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Revoke API keys, the keys that they made and the tokens and URLs that they obtained, and
    /// close the streams and tunnels that use them
    #[command(visible_alias = "rm")]
    Revoke {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

#[derive(Args)]
pub struct Create {
    /// What the key may do: read, use or manage, each of which includes those before it [default:
    /// as your key]
    #[arg(long, conflicts_with_all = ["tenant", "admin"])]
    scope: Option<KeyScope>,
    /// Limit the key to this sandbox, by id or name
    #[arg(long, conflicts_with_all = ["tenant", "admin", "label"])]
    sandbox: Option<String>,
    /// Limit the key to the sandboxes that have this label. Repeat it to require several
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = units::pair)]
    #[arg(conflicts_with_all = ["tenant", "admin"])]
    label: Vec<(String, String)>,
    /// Grant the key this volume, with :ro if it may only read it; may be repeated. A key that is
    /// given this, --sandbox or --label reaches no other volume
    #[arg(long, value_name = "NAME[:ro]", conflicts_with_all = ["tenant", "admin"])]
    volume: Vec<String>,
    /// How long until the key expires, such as 15m or 90d [default: when yours does, or never for an
    /// independent key]
    #[arg(long, value_name = "TIME", value_parser = units::limit)]
    ttl: Option<Limit>,
    /// A note on what the key is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// The key's tenant, which is created if it does not exist (needs an admin key) [default: your
    /// own]
    #[arg(long)]
    tenant: Option<String>,
    /// Create an admin key, which can manage the whole cluster and create keys for any tenant
    #[arg(long)]
    admin: bool,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create(create) => {
                let new = create.send(client).await?;
                if create.format.json {
                    return output::json(&new);
                }
                let Key { id, tenant, parent, .. } = &new.key;
                let ends =
                    parent.as_ref().map(|it| format!(", to end with {it}")).unwrap_or_default();
                output::note(format_args!(
                    "made {id} for {tenant}{ends}; its secret is shown only now"
                ));
                output::line(&new.secret)
            }
            Self::Ls { tenant, own, format } => {
                let keys = match tenant {
                    Some(tenant) => client.keys(Some(&tenant)).await?,
                    None if own => client.child_keys().await?,
                    None => as_admin_or(client.keys(None), client.child_keys()).await?,
                };
                print_table(&keys, format)
            }
            Self::Revoke { ids } => {
                let revoke = |id| as_admin_or(client.revoke_key(id), client.revoke_child_key(id));
                delete_each(&ids, revoke).await
            }
        }
    }
}

impl Create {
    async fn send(&self, client: &Client) -> coppice_client::Result<NewKey> {
        let ttl_s = self.ttl.as_ref().and_then(|limit| limit.0);
        let mut independent = CreateKey::default().admin(self.admin);
        (independent.tenant, independent.ttl_s) = (self.tenant.clone(), ttl_s);
        independent.description.clone_from(&self.description);
        if self.admin || self.tenant.is_some() {
            return client.create_key(&independent).await;
        }

        let mut child = CreateChildKey::default();
        (child.scopes, child.sandbox) = (self.scope.map(|it| vec![it]), self.sandbox.clone());
        child.labels = (!self.label.is_empty()).then(|| Map::from_iter(self.label.clone()));
        child.volumes = (!self.volume.is_empty()).then(|| self.volume.clone());
        let is_narrowed = child != CreateChildKey::default();
        (child.description, child.ttl_s) = (self.description.clone(), ttl_s);
        if is_narrowed {
            return client.create_child_key(&child).await;
        }
        as_admin_or(client.create_key(&independent), client.create_child_key(&child)).await
    }
}

/// Makes an admin's call, or a tenant's own if the key is not an admin's.
async fn as_admin_or<T>(
    admin: impl Future<Output = coppice_client::Result<T>>,
    own: impl Future<Output = coppice_client::Result<T>>,
) -> coppice_client::Result<T> {
    match admin.await {
        Err(error) if error.code() == Some(Code::Forbidden) => own.await,
        outcome => outcome,
    }
}

pub fn print_table(keys: &[Key], format: Format) -> Result<()> {
    let header = ["ID", "TENANT", "ROLE", "REACH", "VOLUMES", "AGE", "EXPIRES", "DESCRIPTION"];
    format.table(keys, header, row)
}

fn row(key: &Key) -> [String; 8] {
    let role = match key.scopes.last() {
        _ if key.admin => "admin",
        Some(scope) if key.parent.is_some() => scope.name(),
        _ => "user",
    };
    let reach = match &key.sandbox {
        Some(sandbox) => sandbox.clone(),
        None if key.labels.is_empty() => "all".into(),
        None => units::show_pairs(&key.labels),
    };
    let expires = match key.expires_at.map(SystemTime::from) {
        None => "never".into(),
        Some(at) => (at.duration_since(SystemTime::now()))
            .map_or_else(|_| "expired".into(), |left| format!("in {}", units::show_span(left))),
    };
    [
        key.id.clone(),
        key.tenant.clone(),
        if key.share { format!("{role} (link)") } else { role.into() },
        reach,
        match key.volumes.as_deref() {
            None => "all".into(),
            Some([]) => "none".into(),
            Some(ids) => ids.join(","),
        },
        units::show_age(key.created_at),
        expires,
        key.description.clone(),
    ]
}
