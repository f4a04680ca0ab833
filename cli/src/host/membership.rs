//! How a worker or a gateway joins a cluster.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_mesh::{Dialer, Identity, JoinToken, Node, Role, Schedulers};
use tracing::{info, warn};

use super::{
    config_file::{ConfigFile, read_text},
    data_dir::{DataDir, write_private},
    values,
};

#[derive(clap::Args)]
pub struct Membership {
    /// This node's name, which must match the name in its join token
    #[arg(long, env = "COPPICE_NAME", value_parser = values::name)]
    pub name: String,
    /// The schedulers' addresses; one reachable scheduler is enough
    #[arg(long, value_name = "HOST:PORT", env = "COPPICE_SCHEDULERS", required = true)]
    #[arg(value_delimiter = ',', value_parser = values::address)]
    schedulers: Vec<String>,
    /// A file with the join token from `coppice scheduler token`. It is not needed once the node
    /// has joined
    #[arg(long, value_name = "FILE", env = "COPPICE_JOIN_TOKEN_FILE")]
    join_token_file: Option<PathBuf>,
    /// The file for the node's key and certificate [default: node.pem in the data directory]
    #[arg(long, value_name = "FILE", env = "COPPICE_CERTIFICATE")]
    certificate: Option<PathBuf>,
}

pub struct Member {
    pub identity: Identity,
    pub dialer: Dialer,
    pub schedulers: Schedulers,
}

impl Membership {
    /// Joins the cluster if necessary, and renews the certificate from then on.
    pub async fn join_cluster(
        &self,
        role: Role,
        dir: &DataDir,
        file: &ConfigFile,
    ) -> Result<Member> {
        let path = self.certificate.clone().unwrap_or_else(|| dir.certificate());
        let identity = self.identity(role, &path, file).await?;
        let dialer = Dialer::secure(&identity);
        let schedulers = Schedulers::new(&dialer, &self.schedulers)?;
        let (renewed, from) = (identity.clone(), schedulers.clone());
        tokio::spawn(
            async move { renewed.renew_from(from, |pem| write_private(&path, pem)).await },
        );
        Ok(Member { identity, dialer, schedulers })
    }

    async fn identity(&self, role: Role, path: &Path, file: &ConfigFile) -> Result<Identity> {
        let about_token = || file.setting("join_token_file");
        let about_certificate = || format!("{}: {}", file.setting("certificate"), path.display());
        let held =
            path.exists().then(|| self.load_identity(role, path).with_context(about_certificate));
        // Operators remove a token once it has been used.
        let token = self.join_token_file.as_deref().filter(|it| held.is_none() || it.exists());
        let token = token.map(|it| self.token(role, it).with_context(about_token)).transpose()?;

        let identity = match (held, token) {
            (None, None) => {
                let why = "this node has no certificate yet, so it needs a join token";
                return Err(anyhow::anyhow!(why).context(about_token()));
            }
            (Some(held), None) => held?,
            (None | Some(Err(_)), Some(token)) => {
                self.join(&token, path).await.with_context(about_token)?
            }
            (Some(Ok(held)), Some(token)) => {
                let same = held.shares_cluster_with(&token);
                ensure!(
                    same,
                    "{}: it is of another cluster than the join token",
                    about_certificate()
                );
                // A newer token is how a worker that was declared lost comes back.
                if token.node().admitted_unix_ms > held.node().admitted_unix_ms {
                    let joined = self.join(&token, path).await;
                    joined
                        .inspect_err(|error| warn!("{}: {error:#}", about_token()))
                        .unwrap_or(held)
                } else {
                    held
                }
            }
        };
        identity.check_cluster(&self.schedulers).await.with_context(about_certificate)?;
        Ok(identity)
    }

    fn load_identity(&self, role: Role, path: &Path) -> Result<Identity> {
        let identity = Identity::from_pem(&read_text(path)?)?;
        self.check(role, &identity.node()).map(|()| identity)
    }

    fn token(&self, role: Role, path: &Path) -> Result<JoinToken> {
        let token: JoinToken = read_text(path)?.parse()?;
        self.check(role, token.node()).map(|()| token)
    }

    fn check(&self, role: Role, node: &Node) -> Result<()> {
        let name = &self.name;
        ensure!(node.role == role && node.name == *name, "it is for {node}, not {role} {name}");
        Ok(())
    }

    async fn join(&self, token: &JoinToken, path: &Path) -> Result<Identity> {
        let pem = coppice_mesh::join(token, &self.schedulers).await?;
        let identity = Identity::from_pem(&pem)?;
        write_private(path, &pem).with_context(|| format!("writing {}", path.display()))?;
        info!("joined as {}", token.node());
        Ok(identity)
    }
}
