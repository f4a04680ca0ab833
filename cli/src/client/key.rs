//! `key` and its subcommands.

use std::time::SystemTime;

use anyhow::Result;
use clap::Subcommand;
use coppice_client::{
    Client,
    api::{CreateKey, Key},
};

use super::sandbox::delete_each;
use crate::{
    output::{self, Format},
    units::{self, Limit},
};

#[derive(Subcommand)]
pub enum Command {
    /// Create an API key and print its secret, which is never shown again
    Create {
        /// The key's tenant, which is created if it does not exist [default: your own]
        #[arg(long)]
        tenant: Option<String>,
        /// Create an admin key, which can manage the whole cluster and create keys for any tenant
        #[arg(long)]
        admin: bool,
        /// A note on what the key is for
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
        /// How long until the key expires, such as 12h or 90d [default: never]
        #[arg(long, value_name = "TIME", value_parser = units::limit)]
        ttl: Option<Limit>,
        #[command(flatten)]
        format: Format,
    },
    /// List API keys
    Ls {
        /// List only this tenant's keys
        #[arg(long)]
        tenant: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Revoke API keys and the tokens and URLs that they obtained, and close the streams and
    /// tunnels that use them
    #[command(visible_alias = "rm")]
    Revoke {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { tenant, admin, description, ttl, format } => {
                let mut request = CreateKey::default().admin(admin);
                (request.tenant, request.description) = (tenant, description);
                request.ttl_s = ttl.and_then(|limit| limit.0);
                let new = client.create_key(&request).await?;
                if format.json {
                    return output::json(&new);
                }
                let Key { id, tenant, .. } = &new.key;
                output::note(format_args!("made {id} for {tenant}; its secret is shown only now"));
                output::line(&new.secret)
            }
            Self::Ls { tenant, format } => {
                let header = ["ID", "TENANT", "ROLE", "AGE", "EXPIRES", "DESCRIPTION"];
                format.table(&client.keys(tenant.as_deref()).await?, header, row)
            }
            Self::Revoke { ids } => delete_each(&ids, |id| client.revoke_key(id)).await,
        }
    }
}

fn row(key: &Key) -> [String; 6] {
    let expires = match key.expires_at.map(SystemTime::from) {
        None => "never".into(),
        Some(at) => (at.duration_since(SystemTime::now()))
            .map_or_else(|_| "expired".into(), |left| format!("in {}", units::show_span(left))),
    };
    [
        key.id.clone(),
        key.tenant.clone(),
        if key.admin { "admin" } else { "user" }.into(),
        units::show_age(key.created_at),
        expires,
        key.description.clone(),
    ]
}
