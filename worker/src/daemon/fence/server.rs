//! The main loop of the fence's process.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::{Instant, sleep},
};

use super::state::{Request, State, boot_time};

/// Timers stop while the machine sleeps, so the boot clock is read at least this often. Expired VMs
/// are killed again at each tick, in case a worker was in the middle of starting one.
const TICK: Duration = Duration::from_millis(50);
/// How long a fence that holds nothing waits for a worker to come back.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Room for about 100,000 VMs.
const MAX_REQUEST_BYTES: u64 = 32 << 20;

/// Runs a fence. Returns once it holds nothing, and has been retired or has had no client for a
/// while.
pub async fn serve(socket: &Path) -> Result<()> {
    let lock = socket.with_added_extension("lock");
    let (_lock_file, listener) =
        listen(socket, &lock).with_context(|| format!("listening on {}", socket.display()))?;
    // The OOM killer must take any VM before this process. Some containers forbid the write.
    _ = fs::write("/proc/self/oom_score_adj", "-1000");

    let state = Arc::new(Mutex::new(State::default()));
    let (mut workers, mut last_used) = (JoinSet::new(), Instant::now());
    while last_used.elapsed() < IDLE_TIMEOUT {
        let next_check = {
            let (mut state, now) = (state.lock(), boot_time());
            state.expire(now);
            state.kill_expired();
            if !state.held.is_empty() || !workers.is_empty() {
                last_used = Instant::now();
            }
            state.until.checked_sub(now).map_or(TICK, |left| left.min(TICK))
        };
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = workers.spawn(serve_connection(stream, state.clone())),
                Err(_) => sleep(next_check).await,
            },
            Some(ended) = workers.join_next() => if matches!(ended, Ok(Ok(ConnectionEnd::Retired))) {
                break;
            },
            () = sleep(next_check) => {}
        }
    }
    _ = fs::remove_file(socket);
    _ = fs::remove_file(lock);
    Ok(())
}

fn listen(socket: &Path, lock: &Path) -> Result<(File, UnixListener)> {
    socket.parent().map_or(Ok(()), fs::create_dir_all)?;
    let lock_file = File::create(lock)?;
    lock_file.try_lock().context("another fence has it")?;
    _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    Ok((lock_file, listener))
}

enum ConnectionEnd {
    HungUp,
    Retired,
}

async fn serve_connection(stream: UnixStream, state: Arc<Mutex<State>>) -> Result<ConnectionEnd> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut line = String::new();
        if (&mut stream).take(MAX_REQUEST_BYTES).read_line(&mut line).await? == 0 {
            return Ok(ConnectionEnd::HungUp);
        }
        let request: Request = serde_json::from_str(&line)?;
        let retire = matches!(request, Request::Retire);
        let (reply, unused) = {
            let mut state = state.lock();
            state.apply(request, boot_time());
            state.kill_expired();
            (serde_json::to_string(&*state)? + "\n", state.held.is_empty())
        };
        stream.write_all(reply.as_bytes()).await?;
        if retire && unused {
            return Ok(ConnectionEnd::Retired);
        }
    }
}
