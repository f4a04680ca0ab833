//! The baseline: HAProxy in the gateway's place, doing the same work.

use std::{fs, net::TcpListener, os::fd::AsRawFd};

use anyhow::{Context, Result};
use coppice_egress::{HTTP_BUFFER_BYTES, PIPE_BYTES};
use coppice_proto::network::authority::pem;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use tokio::process::{Child, Command};

use super::{
    load::Mode,
    origin::{Identity, NAME, Origin, TOKEN},
};

/// It accepts on a slot's `listener`, where connections wait until it is ready.
pub fn start(origin: &Origin, listener: TcpListener, mode: Mode) -> Result<Child> {
    let (fd, server) = (listener.as_raw_fd(), Origin::address(mode.port()));
    let proxy = match mode {
        Mode::Relay => format!(
            "mode tcp
            option splice-auto
            bind fd@{fd}
            server origin {server}"
        ),
        Mode::Inspect => {
            let (Identity { chain, key }, site) =
                (Identity::under(&origin.root)?, origin.path("site.pem"));
            let key = pem(&key).replace("CERTIFICATE", "PRIVATE KEY");
            fs::write(&site, [pem(&chain[0]), pem(&chain[1]), key].concat())?;
            format!(
                "mode http
                bind fd@{fd} ssl crt {site} alpn http/1.1
                http-request deny unless {{ hdr(host) -i {NAME}:{port} }}
                http-request set-header Authorization '{TOKEN}'
                server origin {server} ssl verify required ca-file {root} sni str({NAME})",
                site = site.display(),
                port = mode.port(),
                root = origin.root_file().display(),
            )
        }
    };
    // HAProxy's defaults are a quarter and an eighth of the gateway's sizes. When they relay,
    // both copy through buffers of 16 KiB.
    let tuning = match mode {
        Mode::Relay => format!("tune.pipesize {PIPE_BYTES}"),
        Mode::Inspect => format!("tune.bufsize {HTTP_BUFFER_BYTES}"),
    };
    let settings = format!(
        "global
            maxconn 256
            {tuning}
        listen egress
            timeout connect 10s
            timeout client 5m
            timeout server 5m
            {proxy}\n"
    );
    let file = origin.path("haproxy.cfg");
    fs::write(&file, settings)?;
    fcntl(&listener, FcntlArg::F_SETFD(FdFlag::empty()))?;
    let started = origin.spawn(Command::new("haproxy").args(["-db", "-f"]).arg(file));
    started.context("running haproxy; install it")
}
