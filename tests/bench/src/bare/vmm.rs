//! Restoring a snapshot with the fewest steps that each VMM allows.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use coppice_tests::{Settings, host::Process, scaled_timeout};
use serde_json::json;

const SOCKET: &str = "coppice-vmm.sock";
const LOG: &str = "log";
const FIRECRACKER: &str = "firecracker";
/// Short, since half of it counts against the baseline.
const SOCKET_POLL: Duration = Duration::from_micros(250);

pub enum Vmm {
    /// Its paths are all relative.
    Qemu {
        command_line: Vec<String>,
    },
    Firecracker,
}

/// Kills the VMM when dropped.
pub struct Running(Child);

impl Vmm {
    /// The same program and the same machine as `process`, to be run in `dir`.
    pub fn like(process: Process, dir: &Path) -> Result<Self> {
        if Settings::get().vmm == FIRECRACKER {
            fs::copy(process.path("exe"), dir.join(FIRECRACKER)).context("copying Firecracker")?;
            return Ok(Self::Firecracker);
        }
        let line = fs::read_to_string(process.path("cmdline"))?;
        let mut command_line: Vec<_> = line.split_terminator('\0').map(str::to_owned).collect();
        ensure!(
            command_line.iter().any(|word| word == "fd:0"),
            "this QEMU was not restored from its files alone, so a copy of them would not run"
        );
        // The system call filter is part of the jail.
        if let Some(at) = command_line.iter().position(|word| word == "-sandbox") {
            command_line.drain(at..at + 2);
        }
        Ok(Self::Qemu { command_line })
    }

    /// Returns once the VMM has its taps, and the command to run the snapshot in `dir`.
    pub fn restore(&self, dir: &Path) -> Result<Running> {
        match self {
            Self::Qemu { command_line } => {
                let mut command = Command::new(&command_line[0]);
                command.args(&command_line[1..]).stdin(File::open(dir.join("devices"))?);
                let (running, socket) = Running::spawn(command, dir)?;
                continue_qemu(&socket).map(|()| running)
            }
            Self::Firecracker => {
                let mut command = Command::new(dir.join(FIRECRACKER));
                command.args(["--api-sock", SOCKET, "--level", "Error"]).stdin(Stdio::null());
                let (running, socket) = Running::spawn(command, dir)?;
                load_firecracker(&socket).map(|()| running)
            }
        }
    }
}

impl Running {
    fn spawn(mut command: Command, dir: &Path) -> Result<(Self, UnixStream)> {
        // The last run's, if there was one.
        _ = fs::remove_file(dir.join(SOCKET));
        let log = File::create(dir.join(LOG))?;
        command.current_dir(dir).stdout(log.try_clone()?).stderr(log);
        let mut running = Self(command.spawn().context("starting the bare VMM")?);
        let deadline = Instant::now() + scaled_timeout(30);
        loop {
            if let Ok(socket) = UnixStream::connect(dir.join(SOCKET)) {
                socket.set_read_timeout(Some(scaled_timeout(30)))?;
                return Ok((running, socket));
            }
            if let Some(status) = running.0.try_wait()? {
                bail!("the bare VMM ended, {status}");
            }
            ensure!(Instant::now() < deadline, "the bare VMM never opened its socket");
            thread::sleep(SOCKET_POLL);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn log_tail(dir: &Path) -> String {
    format!("the bare VMM printed {:?}", fs::read_to_string(dir.join(LOG)).unwrap_or_default())
}

fn continue_qemu(mut socket: &UnixStream) -> Result<()> {
    socket.write_all(br#"{"execute": "qmp_capabilities"} {"execute": "cont", "id": "cont"}"#)?;
    for line in BufReader::new(socket).lines() {
        let message: serde_json::Value = serde_json::from_str(&line?)?;
        ensure!(message["error"].is_null(), "QEMU answered {message}");
        if message["id"] == "cont" {
            return Ok(());
        }
    }
    bail!("QEMU hung up")
}

fn load_firecracker(mut socket: &UnixStream) -> Result<()> {
    let body = json!({
        "snapshot_path": "devices",
        "mem_backend": {"backend_type": "File", "backend_path": "memory"},
        "resume_vm": true,
    })
    .to_string();
    let head = "PUT /snapshot/load HTTP/1.1\r\nContent-Type: application/json";
    socket
        .write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
    let mut answer = BufReader::new(socket);
    let answer = String::from_utf8_lossy(answer.fill_buf()?);
    ensure!(answer.starts_with("HTTP/1.1 204"), "Firecracker answered {answer:?}");
    Ok(())
}
