//! A stand-in for the API on loopback, which can have the faults that a real cluster must not.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use coppice_client::{
    Client, Code,
    api::{Cluster, ErrorBody, Sandbox, SandboxState, Snapshot},
};
use coppice_proto::cluster;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    /// Each create takes effect, and its first answer is a 503.
    LosesAnswers,
    /// The same, and it keeps no idempotency keys.
    CreatesTwice,
    /// A resume brings back the suspend before the last.
    ResumesStale,
    /// Reading the file `late` finds that a failover has gone back to the last suspend.
    FailsOver,
    /// A failover that goes back beyond the last suspend.
    FailsOverTooFar,
    /// A suspended sandbox is forgotten.
    Forgets,
    /// A sandbox that has been suspended is never reached again.
    StaysAway,
    /// It refuses to list sandboxes.
    ListsNothing,
    /// No fault, but the key is an admin's. The host is a tenth busy, and a create takes it 0.5 s.
    ShowsItsHost,
}

type Files = BTreeMap<String, Bytes>;

#[derive(Default)]
pub struct Records {
    pub sandboxes: BTreeMap<String, (Sandbox, Files, Vec<Files>)>,
    keys: HashMap<String, String>,
    answers: u64,
    looks: u64,
}

pub struct Server {
    fault: Fault,
    pub records: Mutex<Records>,
    /// How many creates have come, and whether they are answered.
    pub creates: watch::Sender<u64>,
    pub is_open: watch::Sender<bool>,
}

impl Server {
    pub async fn start(fault: Fault) -> (Arc<Self>, Client) {
        let (creates, is_open) = (watch::Sender::new(0), watch::Sender::new(true));
        let server = Arc::new(Self { fault, records: Mutex::default(), creates, is_open });
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client =
            Client::new(format!("http://{}", socket.local_addr().unwrap()), "key").unwrap();
        let routes = Router::new().fallback(answer).with_state(server.clone());
        tokio::spawn(async { axum::serve(socket, routes).await });
        (server, client)
    }

    fn cluster(&self) -> Cluster {
        let mut records = self.records.lock();
        records.looks += 1;
        let (all_ms, created_ms) = (records.looks * 100_000, records.answers * 500);
        let hardware = Some(cluster::Hardware {
            cpus: 8,
            cpu_busy_ms: all_ms / 10 + created_ms,
            cpu_idle_ms: all_ms - all_ms / 10 - created_ms,
            ..Default::default()
        });
        let workers = vec![cluster::WorkerStatus { hardware, ..Default::default() }];
        Cluster::new(Default::default(), cluster::FleetStatus { workers, ..Default::default() })
    }

    fn create(&self, key: Option<&str>, request: &Value) -> Result<Response, Code> {
        let mut records = self.records.lock();
        let known = key.and_then(|key| records.keys.get(key)).cloned();
        let id = known.clone().filter(|_| self.fault != Fault::CreatesTwice).unwrap_or_else(|| {
            records.answers += 1;
            format!("sb{}", records.answers)
        });
        let mut sandbox = Sandbox::from(cluster::Sandbox { id: id.clone(), ..Default::default() });
        sandbox.labels = serde_json::from_value(request["labels"].clone()).unwrap();
        (sandbox.state, sandbox.vmm) = (SandboxState::Running, Some("simulated".into()));
        records.keys.extend(key.map(|key| (key.into(), id.clone())));
        records.sandboxes.insert(id.clone(), (sandbox.clone(), Files::new(), vec![Files::new()]));
        match self.fault {
            Fault::LosesAnswers | Fault::CreatesTwice if known.is_none() && id != "sb1" => {
                Err(Code::Unavailable)
            }
            _ => Ok(Json(sandbox).into_response()),
        }
    }

    fn act(
        &self,
        method: &str,
        id: &str,
        action: &str,
        query: &str,
        body: Bytes,
    ) -> Result<Response, Code> {
        let mut records = self.records.lock();
        let (sandbox, files, saves) = records.sandboxes.get_mut(id).ok_or(Code::NotFound)?;
        match (method, action, self.fault) {
            ("GET", "", _) => {}
            ("DELETE", "", _) => {
                return Ok(Json(records.sandboxes.remove(id).is_some()).into_response());
            }
            (_, _, Fault::StaysAway) if saves.len() > 1 => return Err(Code::WorkerUnreachable),
            ("PUT", "files", _) => _ = files.insert(query.into(), body),
            ("GET", "files", Fault::FailsOver | Fault::FailsOverTooFar)
                if query.ends_with("late") =>
            {
                let back = if self.fault == Fault::FailsOver { 1 } else { 2 };
                (*files, sandbox.generation) = (saves[saves.len() - back].clone(), 1);
                return Err(Code::NotFound);
            }
            ("GET", "files", _) => {
                return Ok(files.get(query).ok_or(Code::NotFound)?.clone().into_response());
            }
            ("POST", "suspend", _) => {
                saves.push(files.clone());
                sandbox.parent_snapshot = Some("sn1".into());
            }
            ("POST", "resume", Fault::ResumesStale) if saves.len() > 2 => *files = saves[1].clone(),
            ("POST", "resume", Fault::Forgets) => {
                records.sandboxes.remove(id);
                return Err(Code::NotFound);
            }
            ("POST", "resume", _) => {}
            _ => return Err(Code::NotFound),
        }
        Ok(Json(&*sandbox).into_response())
    }
}

async fn answer(
    State(server): State<Arc<Server>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let page = |items: Vec<Sandbox>| Ok(Json(json!({"items": items})).into_response());
    let (route, query) = (Vec::from_iter(uri.path().split('/').skip(2)), uri.query().unwrap_or(""));
    let answer = match (method.as_str(), &route[..]) {
        ("POST", ["sandboxes"]) => {
            server.creates.send_modify(|count| *count += 1);
            _ = server.is_open.subscribe().wait_for(|is| *is).await;
            let key = headers.get("idempotency-key").map(|key| key.to_str().unwrap());
            server.create(key, &serde_json::from_slice(&body).unwrap())
        }
        ("GET", ["sandboxes"]) if server.fault == Fault::ListsNothing => Err(Code::Forbidden),
        ("GET", ["sandboxes"]) => {
            page(server.records.lock().sandboxes.values().map(|it| it.0.clone()).collect())
        }
        ("DELETE", ["sandboxes"]) => {
            let all = std::mem::take(&mut server.records.lock().sandboxes);
            page(all.into_values().map(|it| it.0).collect())
        }
        ("GET", ["cluster"]) if server.fault == Fault::ShowsItsHost => {
            Ok(Json(server.cluster()).into_response())
        }
        ("GET", ["snapshots", _]) => {
            let saved = cluster::Snapshot { class: Some(Default::default()), ..Default::default() };
            Ok(Json(Snapshot::from(saved)).into_response())
        }
        ("GET", ["snapshots" | "pools"]) => page(Vec::new()),
        (method, ["sandboxes", id, rest @ ..]) => {
            server.act(method, id, &rest.concat(), query, body)
        }
        _ => Err(Code::Forbidden),
    };
    answer.unwrap_or_else(|code| {
        let status = StatusCode::from_u16(code.http_status()).unwrap();
        (status, Json(ErrorBody::new(code.because("as planned"), "1"))).into_response()
    })
}
