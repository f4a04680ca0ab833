//! Showing the user a server that runs in a sandbox.

use std::collections::BTreeSet;

use coppice_client::api::{CreatePortUrl, KeyScope};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use super::{Effect, Tool};
use crate::{access::Access, error::Result, text};

/// Linux lists the listening sockets first, so the start of each table is enough.
const SOCKET_TABLE_BYTES: u64 = 256 << 10;
const LISTENING: &str = "0A";
const PORT_LIST_BYTES: usize = 200;

/// Get a link that opens a sandbox's web server in the user's browser. Start the server first with
/// run_command; it may listen on localhost. Anyone who has the link can use it for an hour, so give
/// it only to the user.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PreviewPort {
    /// The sandbox's id.
    sandbox: String,
    /// The port that the server listens on.
    #[schemars(range(min = 1))]
    port: u16,
}

impl Tool for PreviewPort {
    const NAME: &str = "preview_port";
    const EFFECT: Effect = Effect::Additive;
    const SCOPE: KeyScope = KeyScope::Use;

    async fn call(self, access: &Access) -> Result<String> {
        let (sandbox, port) = (access.sandbox(&self.sandbox).await?, self.port);
        let link = access.client.port_url(&sandbox.id, port, &CreatePortUrl::default()).await?;
        let mut reply = format!("{}\nThe link works until {}.", link.url, link.expires_at);
        if let Ok(open) = listening_ports(access, &sandbox.id).await
            && !open.contains(&port)
        {
            let open = text::cut(&format!("{:?}", Vec::from_iter(open)), PORT_LIST_BYTES);
            reply += &format!(
                "\nNothing listens on port {port} yet, and the ports in use are {open}. Start the \
                 server, or check on it with read_output."
            );
        }
        Ok(reply)
    }
}

/// Reads the guest's socket tables, since a command would add a step.
async fn listening_ports(access: &Access, sandbox: &str) -> Result<BTreeSet<u16>> {
    let mut tables = String::new();
    for path in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let table = access.client.read_file(sandbox, path).await?.into_reader();
        table.take(SOCKET_TABLE_BYTES).read_to_string(&mut tables).await?;
    }
    Ok(tables.lines().filter_map(listening_port).collect())
}

/// A row starts with its number, the local and remote `ADDRESS:PORT`, and the state, all in hex.
fn listening_port(row: &str) -> Option<u16> {
    let mut fields = row.split_whitespace();
    let (local, state) = (fields.nth(1)?, fields.nth(1)?);
    u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok().filter(|_| state == LISTENING)
}
