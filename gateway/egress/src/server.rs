//! The gateway's process: takes the socket, drops root, and serves until it is not needed.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    net::UnixListener,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    config::Config,
    control::service::Service,
    daemon::{
        EXIT_TIMEOUT, RETRY_INTERVAL, drop_privileges, listen, lock_socket, raise_file_limit,
    },
    error::{Error, Result},
    gateway::Gateway,
    heap,
};

/// How long a gateway with no attachment and no client waits for a worker to come back.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs a gateway. It returns when nothing is attached and it has either been retired or had no
/// client for a minute.
///
/// It blocks, and makes a runtime of its own: call it from `main`, outside any runtime and before
/// other threads start, since some of the privileges that it gives up belong to a thread. The
/// program's allocator must be the [`CountingAllocator`](crate::CountingAllocator).
pub fn serve(config: Config) -> Result<()> {
    if !heap::is_counted() {
        let cause = io::Error::other("this program has another allocator");
        return Err(Error::during("measure its memory")(cause));
    }
    let gateway = Gateway::new(&config)?;
    let _lock = lock_socket(&config.socket).map_err(Error::at("take", &config.socket))?;
    let listener = listen(&config.socket).map_err(Error::at("listen on", &config.socket))?;
    raise_file_limit();
    drop_privileges(config.uid).map_err(Error::during("give up its privileges"))?;

    let runtime =
        tokio::runtime::Builder::new_multi_thread().thread_name("egress").enable_all().build();
    runtime.map_err(Error::during("start its threads"))?.block_on(async {
        let listener = UnixListener::from_std(listener).map_err(Error::during("listen"))?;
        tracing::info!(socket = %config.socket.display(), "the egress gateway is serving");
        answer(listener, Arc::new(Service::new(gateway))).await;
        Ok(())
    })
}

async fn answer(listener: UnixListener, service: Arc<Service>) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = clients.spawn(service.clone().answer(stream)),
                Err(error) => {
                    tracing::warn!("accepting a worker's call: {error}");
                    sleep(RETRY_INTERVAL).await;
                }
            },
            Some(_) = clients.join_next() => {}
            () = service.finished() => break,
            () = sleep(IDLE_TIMEOUT), if clients.is_empty() && service.is_empty() => break,
        }
    }
    drop(listener);
    // The call that ended it is still to be answered.
    _ = timeout(EXIT_TIMEOUT, clients.join_all()).await;
}
