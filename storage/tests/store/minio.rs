//! One MinIO on loopback for the whole test program.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs, path::PathBuf};

pub const BUCKET: &str = "coppice";
pub const ACCESS_KEY: &str = "coppice-test";
pub const SECRET_KEY: &str = "coppice-test-secret";

/// A static is never dropped, so a shell stops MinIO and removes its files when its stdin closes,
/// however this process ends.
const SUPERVISOR: &str = r#"
    "$1" server --quiet --address "$2" --certs-dir "$3/certs" "$3/data" >"$3/log" 2>&1 &
    trap : INT TERM
    read _
    kill -9 $!; wait; rm -rf "$3"
"#;

pub fn endpoint() -> String {
    static SERVER: LazyLock<(SocketAddr, Child)> = LazyLock::new(start);
    format!("http://{}", SERVER.0)
}

fn start() -> (SocketAddr, Child) {
    let program = program();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let dir = tempfile::tempdir().unwrap().keep();
    fs::create_dir_all(dir.join("data").join(BUCKET)).unwrap();
    let supervisor = Command::new("sh")
        .args(["-c", SUPERVISOR, "sh"])
        .args([program.as_os_str(), address.to_string().as_ref(), dir.as_os_str()])
        .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
        .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_ready(address).unwrap_or(false) {
        let log = || fs::read_to_string(dir.join("log")).unwrap_or_default();
        assert!(Instant::now() < deadline, "MinIO did not start: {}", log());
        std::thread::sleep(Duration::from_millis(50));
    }
    (address, supervisor)
}

fn program() -> PathBuf {
    let on_path = || {
        env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join("minio")).find(|p| p.is_file())
    };
    let program = env::var_os("COPPICE_TEST_MINIO").map(PathBuf::from).or_else(on_path);
    program.filter(|program| program.is_file()).expect(
        "these tests need MinIO, in COPPICE_TEST_MINIO or on PATH; `cargo xtask test` installs it",
    )
}

fn is_ready(address: SocketAddr) -> std::io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    write!(stream, "GET /minio/health/cluster HTTP/1.0\r\nHost: {address}\r\n\r\n")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    Ok(answer.split(' ').nth(1) == Some("200"))
}
