//! Helpers for the egress tests.

use anyhow::Result;
use coppice_client::api::Network;
use coppice_tests::{
    Guest,
    internet::{ECHO_PORT, NetEvent},
};

use crate::{fixtures::read_until, test_env::TestEnv};

/// Two sites at one address.
pub const A: &str = "a.example.test";
pub const B: &str = "b.example.test";

pub fn allowing<const N: usize>(rules: [&str; N]) -> Network {
    rules.into_iter().fold(Network::default(), Network::allow)
}

/// The rule, or the address, of a site's echo server.
pub fn echo(host: &str) -> String {
    format!("{host}:{ECHO_PORT}")
}

/// The status and the body that curl gets. The status is `000` if there was no answer.
pub async fn curl(guest: &Guest, arguments: &str) -> Result<(String, String)> {
    let output = guest.run(&format!("curl -s -w '\\n%{{http_code}}' {arguments}")).await?.stdout;
    let (body, status) = output.rsplit_once('\n').unwrap_or_default();
    Ok((status.to_owned(), body.to_owned()))
}

impl TestEnv {
    pub async fn sandbox_with(&self, network: Network) -> Result<Guest> {
        self.create(&self.small().network(network)).await
    }

    /// Asserts that curl gets through, as the server's own record shows.
    pub async fn assert_reaches(&self, guest: &Guest, arguments: &str) -> Result<()> {
        self.internet().take_events();
        assert_eq!(curl(guest, arguments).await?, ("200".into(), "hello".into()), "{arguments}");
        assert_eq!(self.internet().requests().len(), 1, "{arguments}");
        Ok(())
    }

    /// Asserts that curl gets this status, and that no server hears of it. Returns the body.
    pub async fn assert_blocked(
        &self,
        guest: &Guest,
        arguments: &str,
        status: &str,
    ) -> Result<String> {
        self.internet().take_events();
        let (got, body) = curl(guest, arguments).await?;
        assert_eq!(got, status, "{arguments}: {body}");
        let mut arrivals = self.internet().take_events();
        arrivals.retain(|arrival| !matches!(arrival, NetEvent::Lookup(_)));
        assert_eq!(arrivals, [], "{arguments}");
        Ok(body)
    }

    /// Starts a command that relays its input to an echo server, and the answers to its output. It
    /// ends when the connection does. Returns its id once it is connected.
    pub async fn open_echo_connection(&self, guest: &Guest, host: &str) -> Result<String> {
        let script =
            format!("exec 3<>/dev/tcp/{host}/{ECHO_PORT} 4<&0; cat <&4 >&3 & exec cat <&3");
        let command = guest.start(&script).await?;
        read_until(&mut self.api().events(guest, &command).await?, "hello").await?;
        Ok(command)
    }

    /// Asserts that a connection from [`Self::open_echo_connection`] still echoes.
    pub async fn assert_echoed(&self, guest: &Guest, command: &str, word: &str) -> Result<()> {
        self.api().write_stdin(guest, command, format!("{word}\n")).await?;
        read_until(&mut self.api().events(guest, command).await?, word).await.map(drop)
    }
}
