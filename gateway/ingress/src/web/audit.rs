//! The audit log: one JSON line for each audited call, and for each event of [`super::audit_feed`].

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use coppice_proto::{Code, Result, api::Timestamp};
use coppice_telemetry::LogFormat;
use parking_lot::Mutex;
use serde::Serialize;

/// One audited call. It holds no part of the request's body, so no secret or variable can reach the
/// log.
#[derive(Serialize)]
pub struct AuditRecord {
    pub time: Timestamp,
    pub request_id: String,
    pub tenant: Option<String>,
    /// The key's id.
    pub key: Option<String>,
    pub action: String,
    pub target: Option<String>,
    /// What the call made or deleted, besides its target.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub affected: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
    pub status: Option<u16>,
    /// `ok`, an error's code, or `abandoned` if the client left before the answer.
    pub outcome: &'static str,
    pub client: Option<SocketAddr>,
    pub tls: bool,
    /// The `X-Forwarded-For` header. Only the part that a load balancer appended can be trusted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forwarded_for: Option<String>,
}

/// Writes to a file if one is configured, and otherwise to the process's log.
pub struct AuditLog(Option<Mutex<AuditFile>>);

struct AuditFile {
    path: PathBuf,
    /// The open file, with its device and inode. It is `None` if the disk was too full to create
    /// it.
    file: Option<(File, (u64, u64))>,
}

impl AuditLog {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            AuditFile::open(path).map(Mutex::new).map_err(|error| {
                let path = path.display();
                Code::InvalidRequest.because(format!("cannot open the audit log {path}: {error}"))
            })
        };
        path.map(open).transpose().map(Self)
    }

    /// The write is synchronous, so an answered call has its record even if the process is killed
    /// next. If the file cannot be written, the record goes to the process's log.
    pub fn write(&self, record: &AuditRecord) {
        self.write_line(record, Some(&record.request_id));
    }

    pub(super) fn write_line(&self, record: &impl Serialize, request_id: Option<&str>) {
        let line = serde_json::to_string(record).expect("a record is plain data") + "\n";
        // A text log line needs no separate `request_id` field, since the record itself has one.
        let is_json = LogFormat::of_this_process() == LogFormat::Json;
        let request_id = request_id.filter(|_| is_json);
        match self.0.as_ref().map(|sink| sink.lock().append(&line)) {
            Some(Ok(())) => {}
            Some(Err(error)) => {
                tracing::error!(target: "audit", parent: None, request_id, %error, "{}", line.trim_end())
            }
            None => {
                tracing::info!(target: "audit", parent: None, request_id, "{}", line.trim_end())
            }
        }
    }
}

impl AuditFile {
    fn open(path: &Path) -> io::Result<Self> {
        match open_file(path) {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => Err(error),
            file => Ok(Self { path: path.into(), file: file.ok() }),
        }
    }

    /// Reopens the path when it names a new file, so the log can be rotated without a signal.
    fn append(&mut self, line: &str) -> io::Result<()> {
        let named = fs::metadata(&self.path).ok().map(|now| (now.dev(), now.ino()));
        let open = self.file.take().filter(|(_, identity)| Some(*identity) == named);
        let (file, _) = self.file.insert(open.map_or_else(|| open_file(&self.path), Ok)?);
        let len = file.metadata()?.len();
        // A partial line would corrupt the next record too, so a failed write is truncated away.
        file.write_all(line.as_bytes()).inspect_err(|_| _ = file.set_len(len))
    }
}

fn open_file(path: &Path) -> io::Result<(File, (u64, u64))> {
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    let metadata = file.metadata()?;
    Ok((file, (metadata.dev(), metadata.ino())))
}
