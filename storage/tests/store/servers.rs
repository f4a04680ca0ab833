//! One SeaweedFS and one MinIO on loopback, each started when a test first needs it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs, path::PathBuf};

use tokio::net::TcpSocket;

pub const BUCKET: &str = "coppice";
/// A second bucket, for the one test that changes a bucket's settings.
pub const SPARE_BUCKET: &str = "spare";
pub const ACCESS_KEY: &str = "coppice-test";
pub const SECRET_KEY: &str = "coppice-test-secret";

/// A static is never dropped, so a shell stops the server and removes its files when its stdin
/// closes, however this process ends.
const SUPERVISOR: &str = r#"
    "$@" >log 2>&1 &
    trap : INT TERM
    read _
    kill -9 $!; wait; rm -rf "$PWD" $SOCKETS
"#;

pub fn seaweedfs() -> String {
    static SERVER: LazyLock<Server> = LazyLock::new(start_seaweedfs);
    format!("http://{}", SERVER.address)
}

pub fn minio() -> String {
    static SERVER: LazyLock<Server> = LazyLock::new(start_minio);
    format!("http://{}", SERVER.address)
}

fn start_seaweedfs() -> Server {
    let (mut command, dir) = supervised("COPPICE_TEST_SEAWEEDFS", "weed");
    command.args(["-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-master.peers=none"]);
    command.args(["-master.telemetry=false", "-volume.max=100", "-volume.minFreeSpace=0"]);
    command.args(["-s3", "-s3.iam=false", "-s3.port.iceberg=0"]);
    command.args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
    let mut sockets = Vec::new();
    let ports = ["s3", "filer", "master", "volume"].map(|service| {
        let (http, grpc) = (Port::reserve(), Port::reserve());
        command.arg(format!("-{service}.port={}", http.address.port()));
        command.arg(format!("-{service}.port.grpc={}", grpc.address.port()));
        sockets.push(format!("/tmp/seaweedfs-{service}-grpc-{}.sock", grpc.address.port()));
        (http, grpc)
    });
    command.envs([("AWS_ACCESS_KEY_ID", ACCESS_KEY), ("AWS_SECRET_ACCESS_KEY", SECRET_KEY)]);
    command.env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1");
    let supervisor = command.env("SOCKETS", sockets.join(" ")).spawn().unwrap();
    let [(s3, _), (filer, _), (master, _), _] = &ports;
    let server = Server { address: s3.address, dir, _supervisor: supervisor };
    // A bucket is a directory of the filer, which asks for no key.
    for bucket in [BUCKET, SPARE_BUCKET] {
        server.wait_for(filer.address, &format!("POST /buckets/{bucket}/"));
    }
    server.wait_for(s3.address, "GET /healthz");
    // Once a volume exists, the master refuses writes until 15 s after its start. The first request
    // makes a volume, and the second outlasts that period.
    for _ in 0..2 {
        server.wait_for(master.address, &format!("GET /dir/assign?collection={BUCKET}"));
    }
    server
}

fn start_minio() -> Server {
    let (mut command, dir) = supervised("COPPICE_TEST_MINIO", "minio");
    for bucket in [BUCKET, SPARE_BUCKET] {
        fs::create_dir_all(dir.join("data").join(bucket)).unwrap();
    }
    let port = Port::reserve();
    let supervisor = command
        .args(["server", "--quiet", "--certs-dir", "certs", "--address"])
        .args([&port.address.to_string(), "data"])
        .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
        .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("SOCKETS", "")])
        .spawn()
        .unwrap();
    let server = Server { address: port.address, dir, _supervisor: supervisor };
    server.wait_for(port.address, "GET /minio/health/cluster");
    server
}

/// A command that runs the program in a new directory, and that directory.
fn supervised(variable: &str, name: &str) -> (Command, PathBuf) {
    let on_path =
        || env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|p| p.is_file());
    let program = env::var_os(variable).map(PathBuf::from).or_else(on_path);
    let program = program.and_then(|program| program.canonicalize().ok()).unwrap_or_else(|| {
        panic!("this test needs {name}, in {variable} or on PATH; `cargo xtask test` installs it")
    });
    let dir = tempfile::tempdir().unwrap().keep();
    let mut command = Command::new("sh");
    command.args(["-c", SUPERVISOR, "sh"]).arg(program).current_dir(&dir).env("HOME", &dir);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    (command, dir)
}

/// A port that the kernel gives to nobody else, but on which a server can still listen.
struct Port {
    address: SocketAddr,
    _socket: TcpSocket,
}

impl Port {
    fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        Self { address: socket.local_addr().unwrap(), _socket: socket }
    }
}

struct Server {
    address: SocketAddr,
    dir: PathBuf,
    _supervisor: Child,
}

impl Server {
    /// Repeats a request until it succeeds.
    fn wait_for(&self, address: SocketAddr, request: &str) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !succeeds(address, request).unwrap_or(false) {
            let log = || fs::read_to_string(self.dir.join("log")).unwrap_or_default();
            assert!(Instant::now() < deadline, "the server did not start: {}", log());
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

fn succeeds(address: SocketAddr, request: &str) -> std::io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    write!(stream, "{request} HTTP/1.0\r\nHost: {address}\r\nContent-Length: 0\r\n\r\n")?;
    // SeaweedFS keeps the connection open, so this reads only as far as the status's first digit.
    let mut status = [0; 10];
    stream.read_exact(&mut status)?;
    Ok(status.ends_with(b" 2"))
}
