//! Accepts the connections and queries that arrive on a sandbox's sockets.

use std::{io, net::SocketAddrV4, sync::Arc, time::Duration};

use nix::sys::socket::{Backlog, SockaddrIn, getsockopt, listen, setsockopt, sockopt};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    task::coop::consume_budget,
    time::sleep,
};

use crate::{
    connection::{self, Flow, Jobs, Socket},
    dns,
    sandbox::{MemoryAccount, Protocol, Sandbox, logged_host, poll_socket_memory},
    sockets::Sockets,
    tcp::limit_unsent,
};

/// How long to wait when the process is short of descriptors or memory.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub struct Listeners {
    tcp: TcpListener,
    dns_udp: UdpSocket,
    dns_tcp: TcpListener,
}

impl Listeners {
    pub fn new(Sockets { tcp, dns_udp, dns_tcp }: Sockets) -> io::Result<Self> {
        // Accepted sockets inherit these.
        setsockopt(&tcp, sockopt::TcpNoDelay, &true)?;
        setsockopt(&tcp, sockopt::KeepAlive, &true)?;
        limit_unsent(&tcp)?;
        listen(&tcp, Backlog::new(1024)?)?;
        tcp.set_nonblocking(true)?;
        dns_udp.set_nonblocking(true)?;
        dns_tcp.set_nonblocking(true)?;
        Ok(Self {
            tcp: tcp.try_into()?,
            dns_udp: dns_udp.try_into()?,
            dns_tcp: dns_tcp.try_into()?,
        })
    }

    /// Serves these sockets until the sandbox is closed.
    pub fn start(self, sandbox: &Arc<Sandbox>) {
        sandbox.tasks.spawn(self.serve(sandbox.clone()));
    }

    async fn serve(self, sandbox: Arc<Sandbox>) {
        tokio::join!(
            poll_socket_memory(&sandbox),
            dns::serve_udp(&sandbox, self.dns_udp),
            accept(self.dns_tcp, |tcp| admit_dns(&sandbox, tcp)),
            accept(self.tcp, |tcp| admit(&sandbox, tcp)),
        );
    }
}

async fn accept(listener: TcpListener, admit: impl Fn(TcpStream)) {
    loop {
        match listener.accept().await {
            Ok((tcp, _)) => admit(tcp),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("accepting a guest's connection: {error}");
                sleep(RETRY_INTERVAL).await;
            }
        }
        consume_budget().await;
    }
}

fn admit_dns(sandbox: &Arc<Sandbox>, tcp: TcpStream) {
    let Ok(permit) = sandbox.guest_permit() else { return };
    let serve = dns::serve_tcp(sandbox.clone(), tcp);
    sandbox.tasks.spawn(async move {
        serve.await;
        drop(permit);
    });
}

fn admit(sandbox: &Arc<Sandbox>, tcp: TcpStream) {
    // Without the original destination, there is no way to know where the guest was connecting.
    let Ok(original) = getsockopt(&tcp, sockopt::OriginalDst) else { return };
    let original = SocketAddrV4::from(SockaddrIn::from(original));
    let (destination, looked_up) = sandbox.destination(original);
    let logged = logged_host(&destination, &looked_up);
    match sandbox.guest_permit() {
        Ok(permit) => {
            let (tasks, jobs, port) = (sandbox.tasks.subgroup(), Jobs::default(), original.port());
            let account = Arc::new(MemoryAccount::open(sandbox, logged, port, tasks.clone()));
            let flow = Flow {
                sandbox: sandbox.clone(),
                tasks: tasks.clone(),
                jobs: jobs.clone(),
                account: account.clone(),
                destination,
                looked_up,
                port,
            };
            let guest = Socket::guest(tcp, &flow, permit);
            jobs.add(connection::serve(flow, guest));
            tasks.spawn(jobs.run(account));
        }
        Err(refusal) => {
            sandbox.log.refused(Protocol::Tcp, &logged, original.port(), &refusal);
            _ = tcp.set_zero_linger();
        }
    }
}
