//! `network`, the flags that make a policy, and the log of what came of it.

use std::{fs::File, io::Read, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use coppice_client::{
    Client,
    api::{Credential, Network},
};

use crate::{
    output::{self, Format, or_dash},
    units,
};

/// What the API takes in one request.
const FILE_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct Policy {
    /// Allow connections to a name, *.name, address, CIDR or `public`, with an optional :PORT; may
    /// be repeated
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Allow UDP to a name or *.name, on one port; may be repeated
    #[arg(long, value_name = "NAME:PORT")]
    allow_udp: Vec<String>,
    /// Block a name, address or CIDR, even if it is allowed; may be repeated
    #[arg(long, value_name = "RULE")]
    deny: Vec<String>,
    /// Set a header on the sandbox's HTTPS requests, as in
    /// 'api.example.com/v1=Authorization: Bearer ${secret.KEY}'; may be repeated
    #[arg(long, value_name = "HOST[/PATH]=HEADER: VALUE", value_parser = header)]
    credential: Vec<Credential>,
    /// Add basic authentication, as git needs: 'github.com=me:${secret.TOKEN}'; may be repeated
    #[arg(long, value_name = "HOST[/PATH]=USER:PASSWORD", value_parser = basic)]
    basic_auth: Vec<Credential>,
    /// A JSON file with a network policy. The other network flags add to it
    #[arg(long, value_name = "FILE")]
    network: Option<PathBuf>,
    /// Block all outbound traffic
    #[arg(long, conflicts_with_all = ["allow", "allow_udp", "deny", "credential", "basic_auth", "network"])]
    no_network: bool,
}

impl Policy {
    /// `None` if no flag was given.
    pub fn into_network(self) -> Result<Option<Network>> {
        let read = |path: &PathBuf| {
            let parse = || anyhow::Ok(serde_json::from_reader(File::open(path)?.take(FILE_BYTES))?);
            let checked = parse().and_then(|network: Network| {
                // A field that is unknown here would be lost on its way to the server.
                coppice_proto::cluster::Network::try_from(network.clone())?;
                Ok(network)
            });
            checked.with_context(|| format!("cannot read the policy in {}", path.display()))
        };
        let mut network = self.network.as_ref().map(read).transpose()?.unwrap_or_default();
        network.allow.extend(self.allow.into_iter().map(Into::into));
        network.allow_udp.extend(self.allow_udp.into_iter().map(Into::into));
        network.deny.extend(self.deny.into_iter().map(Into::into));
        network.credentials.extend(self.credential.into_iter().chain(self.basic_auth));
        let given = self.no_network || self.network.is_some() || network != Network::default();
        Ok(given.then_some(network))
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Print a sandbox's policy, in the form that --network reads
    Get { sandbox: String },
    /// Replace a sandbox's whole policy, and close the connections that it no longer allows
    Set {
        sandbox: String,
        #[command(flatten)]
        policy: Policy,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Get { sandbox } => output::json(&client.sandbox(&sandbox).await?.network),
            Self::Set { sandbox, policy } => {
                let network = policy.into_network()?;
                let network = network.context("say what it may reach: --allow, or --no-network")?;
                client.set_network(&sandbox, &network).await?;
                Ok(())
            }
        }
    }
}

pub async fn print_log(client: &Client, sandbox: &str, format: Format) -> Result<()> {
    let header = ["AGE", "OUTCOME", "PROTOCOL", "HOST", "PORT", "COUNT", "DETAIL"];
    format.table(&client.network_log(sandbox).await?, header, |it| {
        [
            units::show_age(it.last_at),
            it.outcome.to_string(),
            it.protocol.clone(),
            it.host.clone(),
            or_dash(it.port),
            it.count.to_string(),
            it.detail.clone(),
        ]
    })
}

fn header(text: &str) -> Result<Credential, &'static str> {
    let make = |host: &str, name: &str, value: &str| Credential::header(host, name, value.trim());
    credential(text, make).ok_or("expected HOST[/PATH]=HEADER: VALUE")
}

fn basic(text: &str) -> Result<Credential, &'static str> {
    credential(text, Credential::basic).ok_or("expected HOST[/PATH]=USER:PASSWORD")
}

fn credential(text: &str, make: fn(&str, &str, &str) -> Credential) -> Option<Credential> {
    let (place, pair) = text.split_once('=').filter(|(place, _)| !place.contains("://"))?;
    let (first, second) = pair.split_once(':')?;
    Some(match place.find('/').map(|slash| place.split_at(slash)) {
        Some((host, path)) => make(host, first, second).path_prefix(path),
        None => make(place, first, second),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_a_place_and_a_pair() {
        let expected = Credential::header("a.test:8443", "X-Key", "k=${secret.K}:1");
        assert_eq!(
            header("a.test:8443/v1=X-Key: k=${secret.K}:1"),
            Ok(expected.path_prefix("/v1"))
        );
        assert_eq!(basic("a.test=me:p:w"), Ok(Credential::basic("a.test", "me", "p:w")));
        assert!(header("a.test").is_err() && header("https://a.test=X: 1").is_err());
    }
}
