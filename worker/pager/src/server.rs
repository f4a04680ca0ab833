//! The server: it takes over from its predecessor, and serves until the pager is no longer needed.

use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
    process,
    sync::Arc,
    thread,
    time::Duration,
};

use coppice_storage::Store;
use coppice_telemetry::Counter;
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    net::UnixListener,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Config, Error, Result,
    attachments::Attachments,
    blocking,
    endpoints::Endpoints,
    files::Files,
    filesystem::Filesystem,
    fuse,
    handover::{FIRST_START, Program, Role, SharedDescriptors, UPGRADE},
    mount,
    saved::SavedStateFile,
    service::Service,
    wire::{MAX_REQUEST, control_server::ControlServer},
};

/// How long a pager with no attachment and no client waits for a worker to come back.
const IDLE_EXIT_AFTER: Duration = Duration::from_secs(60);
/// How long an exiting pager may take to answer its last calls.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const HOLDER_START_INTERVAL: Duration = Duration::from_millis(100);

static RESTARTS: Counter<1> = Counter::new(
    "coppice_restarts",
    "Replacements of one of the pager's processes, which guests survive",
    ["cause"],
);
const CAUSES: [&str; 3] = ["crash", UPGRADE, "holder"];

pub async fn run(
    config: Config,
    shared: SharedDescriptors,
    holder: UnixStream,
    cause: &str,
) -> Result<()> {
    // The FUSE threads use the descriptors until the process exits.
    let shared: &'static SharedDescriptors = Box::leak(Box::new(shared));
    let Config { socket, mount: dir, store } = config;
    raise_open_file_limit();
    let saved = shared.saved.try_clone().and_then(SavedStateFile::open);
    let saved = Arc::new(saved.map_err(Error::at("take over", &dir))?);
    keep_holder(shared, &holder, saved.clone()).map_err(Error::at("take over", &dir))?;

    let store = Store::open(store).map_err(|error| Error::Failed(error.to_string()))?;
    let files = Arc::new(Files::new(dir.clone(), &shared.queues[0], saved.get().next_inode));
    let attachments =
        Attachments::recover(store, files.clone(), saved.clone(), cause == UPGRADE).await?;
    let filesystem = Filesystem::new(files, shared.queues.len());
    let start = || {
        let listener = UnixListener::from_std(shared.control.try_clone()?)?;
        let handler = move |request: &fuse::protocol::Request| filesystem.handle(request);
        let disconnected = fuse::serve(&shared.queues, shared.journal.try_clone()?, handler)?;
        Endpoints::of(&socket).publish()?;
        Ok((listener, disconnected))
    };
    let (listener, disconnected) = start().map_err(Error::at("serve", &dir))?;
    let earlier = saved.get().restarts;
    CAUSES.iter().for_each(|it| RESTARTS.add([*it], earlier.get(*it).copied().unwrap_or(0)));
    if cause != FIRST_START {
        count_restart(&saved, cause);
    }
    // If the holder has died, its replacement takes this server to be ready.
    _ = (&holder).write_all(&[0]);
    tracing::info!(mount = %dir.display(), cause, "the pager is serving");

    if disconnected.run_until_cancelled(serve_clients(listener, attachments)).await.is_none() {
        tracing::warn!("the pager's mount was aborted");
    }
    // The end of the connection tells the holder to start no other server.
    let mounted = dir.clone();
    blocking(move || mount::unmount(&mounted)).await.map_err(Error::at("unmount", &dir))
}

/// Starts a new holder whenever the last one has exited.
fn keep_holder(
    shared: &'static SharedDescriptors,
    holder: &UnixStream,
    saved: Arc<SavedStateFile>,
) -> io::Result<()> {
    let (program, mut channel) = (Program::current()?, holder.try_clone()?);
    let watch = move || {
        loop {
            // A holder sends nothing, so this returns when it exits.
            _ = io::copy(&mut channel, &mut io::sink());
            tracing::warn!("the pager's holder has exited; starting another");
            match program.start(&Role::Holder { server: process::id() }, shared) {
                Ok(holder) => {
                    channel = holder.into_channel();
                    count_restart(&saved, "holder");
                }
                Err(error) => tracing::error!(%error, "cannot start a holder"),
            }
            thread::sleep(HOLDER_START_INTERVAL);
        }
    };
    thread::Builder::new().name("keep-holder".into()).spawn(watch).map(drop)
}

fn count_restart(saved: &SavedStateFile, cause: &str) {
    saved.update(|state| *state.restarts.entry(cause.into()).or_default() += 1);
    RESTARTS.add([cause.to_owned()], 1);
}

async fn serve_clients(listener: UnixListener, attachments: Arc<Attachments>) {
    let service =
        ControlServer::new(Service(attachments.clone())).max_decoding_message_size(MAX_REQUEST);
    let (mut clients, graceful) = (JoinSet::new(), GracefulShutdown::new());
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    let service = TowerToHyperService::new(service.clone());
                    let http = http2::Builder::new(TokioExecutor::new());
                    clients.spawn(graceful.watch(http.serve_connection(TokioIo::new(stream), service)));
                }
                // Guests depend on this process, so it must survive running out of descriptors.
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a worker's connection");
                    sleep(EXIT_TIMEOUT).await;
                }
            },
            Some(_) = clients.join_next() => {}
            () = attachments.close_after(IDLE_EXIT_AFTER), if clients.is_empty() => break,
            () = attachments.close_once_retired() => break,
        }
    }
    drop(listener);
    // A client that does not hang up by then is cut off.
    let _ = timeout(EXIT_TIMEOUT, graceful.shutdown()).await;
}

/// Each layer holds two files open.
fn raise_open_file_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard_limit)| setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit));
    if let Err(error) = raised {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
