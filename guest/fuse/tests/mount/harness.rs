//! A volume, and guests that mount it.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener},
    os::unix::fs::{FileExt, PermissionsExt},
    path::PathBuf,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use coppice_fuse::Mounts;
use coppice_proto::{
    agent::VolumeMount,
    volumes::{Hello, hello::Origin, put_frame},
};
use coppice_volume::{Session, testing::MemoryVolume};
use nix::{
    errno::Errno,
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use tempfile::TempDir;
use tokio::{net::TcpStream, runtime::Runtime, task::JoinHandle};

/// Only a hung test waits this long.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Host {
    volume: MemoryVolume,
    pub runtime: Runtime,
}

impl Host {
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNS).expect("these tests mount filesystems, which takes root");
        let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
        mount(None::<&str>, "/", None::<&str>, private, None::<&str>).unwrap();
        let runtime = Runtime::new().unwrap();
        Self { volume: runtime.block_on(async { MemoryVolume::new() }), runtime }
    }

    pub fn guest(&self) -> Guest<'_> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, dir) = (listener.local_addr().unwrap(), TempDir::new().unwrap());
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        let mut guest = Guest {
            host: self,
            mounts: Mounts::start(listener).unwrap(),
            address,
            session: self.runtime.block_on(self.volume.session()),
            connection: None,
            dir,
        };
        guest.connect();
        guest.mounts.set(&[guest.spec()]).unwrap();
        guest
    }
}

pub struct Guest<'a> {
    host: &'a Host,
    pub mounts: Mounts,
    address: SocketAddr,
    session: Arc<Session>,
    connection: Option<JoinHandle<()>>,
    dir: TempDir,
}

impl Guest<'_> {
    pub fn spec(&self) -> VolumeMount {
        VolumeMount { path: self.dir.path().join("data").display().to_string(), read_only: false }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("data").join(name)
    }

    /// Opens a file to read and write, and makes it if it is missing.
    pub fn open(&self, name: &str) -> File {
        let mut options = File::options();
        options.read(true).write(true).create(true).open(self.path(name)).unwrap()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A script that starts in the volume, with `$OUTSIDE` as a directory on another filesystem.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-euo", "pipefail", "-c", &format!("cd \"$OUTSIDE/data\"\n{script}")]);
        command.env("OUTSIDE", self.dir.path()).env("HOME", self.dir.path()).env("LC_ALL", "C");
        command
    }

    /// Runs a script that must succeed, and returns its output.
    pub fn run(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(output.status.success(), "{script}\n{stdout}{stderr}");
        stdout
    }

    pub fn connect(&mut self) {
        self.disconnect();
        let stream = self.host.runtime.block_on(TcpStream::connect(self.address)).unwrap();
        stream.set_nodelay(true).unwrap();
        let (session, path) = (self.session.clone(), self.spec().path);
        let serve = async move { _ = session.serve(stream, &path).await };
        self.connection = Some(self.host.runtime.spawn(serve));
    }

    pub fn disconnect(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.abort();
            _ = self.host.runtime.block_on(connection);
        }
    }

    /// Takes a snapshot, runs `meanwhile`, and carries on with a session restored from it.
    pub fn restore(&mut self, origin: Origin, meanwhile: impl FnOnce()) {
        let Host { runtime, volume } = self.host;
        runtime.block_on(self.mounts.flush());
        self.disconnect();
        let saved = runtime.block_on(async { self.session.freeze().await.save().await }).unwrap();
        meanwhile();
        self.session = runtime.block_on(volume.restore(Some(&saved), origin));
        self.connect();
    }

    /// Carries on as in a new sandbox that mounts `volume` where its snapshot had another mount.
    pub fn replace_mount(&mut self, volume: &Host) {
        self.disconnect();
        let mut frame = BytesMut::new();
        put_frame(
            &mut frame,
            &Hello { path: self.spec().path, origin: Origin::Ended.into(), ..Hello::default() },
        );
        let mut stream = std::net::TcpStream::connect(self.address).unwrap();
        stream.write_all(&frame).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        self.session = self.host.runtime.block_on(volume.volume.session());
        self.connect();
        self.mounts.set(&[self.spec()]).unwrap();
    }

    /// Carries on as after the death of the host's server.
    pub fn lose_session(&mut self) {
        self.disconnect();
        self.session = self.host.runtime.block_on(self.host.volume.restore(None, Origin::Lost));
        self.connect();
    }
}

/// All of an open file, from the host and not from the page cache.
pub fn uncached(file: &File) -> io::Result<String> {
    nix::fcntl::posix_fadvise(file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    let mut content = vec![0; file.metadata()?.len().try_into().unwrap()];
    file.read_exact_at(&mut content, 0)?;
    Ok(String::from_utf8(content).unwrap())
}

pub fn errno<T: std::fmt::Debug>(result: io::Result<T>) -> Errno {
    result.unwrap_err().try_into().unwrap()
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
