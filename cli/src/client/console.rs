//! `console` and `share`.

use std::{
    env,
    ffi::OsString,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use anyhow::Result;
use clap::Args;
use coppice_client::{
    Client,
    api::{CreateShare, KeyScope},
};

use super::key;
use crate::{
    output::{self, Format},
    units,
};

#[derive(Args)]
pub struct Console {
    /// Open this sandbox's page
    sandbox: Option<String>,
    /// Only print the link, and start no browser
    #[arg(long)]
    no_open: bool,
}

#[derive(Args)]
pub struct Share {
    sandbox: String,
    /// Also let the link run commands, change files and open ports
    #[arg(long)]
    terminal: bool,
    /// How long the link lasts, such as 30m or 7d [default: 1d]
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    ttl: Option<u32>,
    /// A note on whom the link is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// List the sandbox's links instead. `coppice key revoke` ends one
    #[arg(long, conflicts_with_all = ["terminal", "ttl", "description"])]
    list: bool,
    #[command(flatten)]
    format: Format,
}

impl Console {
    pub async fn run(self, client: &Client) -> Result<()> {
        let id = match &self.sandbox {
            Some(sandbox) => Some(client.sandbox(sandbox).await?.id),
            None => None,
        };
        let url = client.console_url(id.as_deref(), &client.create_sign_in_code().await?.code);
        output::note("this link signs one browser in with your key; it lasts 2 minutes");
        output::line(&url)?;
        if let Some(browser) = browser().filter(|_| !self.no_open) {
            // The browser may outlive this command, so it gets neither its pipes nor its Ctrl-C.
            let mut open = Command::new(&browser);
            open.arg(url.as_str()).process_group(0);
            open.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            if let Err(error) = open.spawn() {
                let browser = browser.display();
                output::note(format_args!(
                    "cannot start {browser}: {error}; open the link yourself"
                ));
            }
        }
        Ok(())
    }
}

/// The program that opens a URL, or `None` if there is no desktop, as over SSH.
fn browser() -> Option<OsString> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let desktop = variable("DISPLAY").or_else(|| variable("WAYLAND_DISPLAY"));
    variable("BROWSER").or_else(|| desktop.map(|_| "xdg-open".into()))
}

impl Share {
    pub async fn run(self, client: &Client) -> Result<()> {
        if self.list {
            return key::print_table(&client.shares(&self.sandbox).await?, self.format);
        }
        let scope = if self.terminal { KeyScope::Use } else { KeyScope::Read };
        let mut request = CreateShare::default().scope(scope);
        (request.ttl_s, request.description) = (self.ttl, self.description);
        let share = client.create_share(&self.sandbox, &request).await?;
        if self.format.json {
            return output::json(&share);
        }
        let (id, until) = (&share.key.id, output::or_dash(share.key.expires_at));
        output::note(format_args!(
            "anyone who has this link gets in until {until}; `coppice key revoke {id}` ends it"
        ));
        output::line(client.console_url(share.key.sandbox.as_deref(), &share.code))
    }
}
