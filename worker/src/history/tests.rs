//! Recorders on a real directory and store. Each test plays the agent and the scheduler.

use std::time::Duration;

use bytes::Bytes;
use coppice_mesh::Link;
use coppice_proto::{
    Code, UploadId,
    agent::{Command, CommandList, Event, Exit, FollowRequest, event, run_request::Program},
    cluster::{Key, NetworkOutcome},
    history::{Ended, Output, Placed, Sample, record::Kind},
    limits::{CHUNK_BYTES, ENDED_COMMANDS},
};
use coppice_storage::{ImageRef, StoreConfig};
use futures::{StreamExt, channel::mpsc, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;
use tokio::sync::oneshot;
use tonic::{Status, body::Body};

use super::{commands::LOST, log::*, meter::Meter, *};
use crate::{sys::process::Process, vm::snapshot::Keys};

const SUCCESS: Exit = Exit { reason: 0, code: Some(0), signal: None };

type AgentCall = (Request<Body>, oneshot::Sender<Response<Body>>);

#[async_trait]
impl NetworkLogs for Mutex<Vec<NetworkRecord>> {
    async fn of(&self, _: &PlacementId) -> Result<Vec<NetworkRecord>> {
        Ok(self.lock().clone())
    }
}

/// A worker that holds one sandbox.
struct Worker {
    histories: Arc<Histories>,
    recorder: Arc<Recorder>,
    assignments: watch::Sender<Assignment>,
    gateway: Arc<Mutex<Vec<NetworkRecord>>>,
    calls: mpsc::UnboundedReceiver<AgentCall>,
    /// Holds the store, and each worker's directory.
    root: Arc<TempDir>,
}

impl Worker {
    fn new() -> Self {
        let key = Key { id: vec![1; 16].into(), secret: vec![2; 32].into() };
        let first =
            Assignment { sandbox: "sb1".into(), epoch: 1, keys: vec![key], ..Default::default() };
        Self::start(Arc::new(tempfile::tempdir().unwrap()), "first", first)
    }

    /// A new process, with the data directory `name`.
    fn start(root: Arc<TempDir>, name: &str, assignment: Assignment) -> Self {
        let (dir, gateway) = (root.path().join(name), Arc::new(Mutex::new(Vec::new())));
        fs::create_dir_all(&dir).unwrap();
        let store =
            Store::open(StoreConfig::new(format!("file://{}/store", root.path().display())));
        let histories = Histories::in_dir(dir, store.unwrap(), gateway.clone());
        let assignments = watch::Sender::new(assignment);
        let recorder = histories.open(assignments.subscribe());
        let calls = attach(&recorder);
        Self { histories, recorder, assignments, gateway, calls, root }
    }

    fn assignment(&self) -> Assignment {
        self.assignments.borrow().clone()
    }

    fn tap(&self, id: &str) -> Tap {
        let env = [("TOKEN".to_owned(), "secret-value".to_owned())].into();
        let program = Some(Program::Shell("make".into()));
        let call =
            Call { sandbox: "sb1".into(), epoch: self.assignment().epoch, ..Call::default() };
        let request = RunRequest { id: id.into(), program, env, ..RunRequest::default() };
        self.histories.tap(&call, &request).unwrap()
    }

    /// Passes an answer to `Run` through a tap, in frames of this size.
    async fn answer(
        &self,
        id: &str,
        bytes: &[u8],
        frame_len: usize,
    ) -> watch::Receiver<CommandState> {
        let tap = self.tap(id);
        let progress = tap.progress();
        let passed = tap.observe(response(bytes, frame_len)).into_body().collect().await;
        assert_eq!(passed.unwrap().to_bytes(), bytes);
        progress
    }

    async fn run(&self, id: &str, output: &[u8]) {
        let events = [vec![started(id)], printed(0, output), vec![ended(output.len() as u64)]];
        self.answer(id, &framed(&events.concat()), CHUNK_BYTES).await;
    }

    /// The next call to the agent with this method. Others are left unanswered.
    async fn expect(&mut self, method: &str) -> (Bytes, oneshot::Sender<Response<Body>>) {
        loop {
            let (request, respond) = self.calls.next().await.unwrap();
            if request.uri().path().ends_with(method) {
                return (
                    request.into_body().collect().await.unwrap().to_bytes().slice(5..),
                    respond,
                );
            }
            std::mem::forget(respond);
        }
    }

    /// Answers the next `Follow`, and returns the position that it asked for.
    async fn follow(&mut self, events: &[Event]) -> u64 {
        let (request, respond) = self.expect("/Follow").await;
        respond.send(response(&framed(events), CHUNK_BYTES)).unwrap();
        FollowRequest::decode(request).unwrap().position
    }

    async fn commit(&self) -> ImageRef {
        let history = self.recorder.store(&UploadId::random()).await.unwrap();
        self.assignments.send_modify(|assignment| assignment.history = history.clone());
        ImageRef::from_bytes(&history).unwrap()
    }

    async fn log(&self) -> Log {
        self.recorder.read().await.unwrap()
    }

    async fn exits(&self) -> Vec<(String, Option<Exit>)> {
        self.log().await.commands().into_iter().map(|it| (it.id, it.exit)).collect()
    }

    async fn until_all_have_ended(&self, count: usize) {
        while self.exits().await.iter().filter(|(_, exit)| exit.is_some()).count() < count {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn stored_bytes(&self) -> u64 {
        self.histories.shared.store.objects().await.unwrap().iter().map(|it| it.size).sum()
    }
}

fn attach(recorder: &Arc<Recorder>) -> mpsc::UnboundedReceiver<AgentCall> {
    let (arrive, calls) = mpsc::unbounded();
    let agent = Link::new(tower::service_fn(move |request| {
        let (respond, response) = oneshot::channel();
        _ = arrive.unbounded_send((request, respond));
        async { response.await.map_err(|_| Status::unavailable("it hung up")) }
    }));
    let this = Process::open(std::process::id().cast_signed()).unwrap();
    recorder.attach_to(agent, Meter::new(this, PathBuf::new()));
    calls
}

fn framed(messages: &[impl Message]) -> Vec<u8> {
    let frame = |bytes: Vec<u8>| {
        [&[0][..], &u32::try_from(bytes.len()).unwrap().to_be_bytes(), &bytes].concat()
    };
    messages.iter().flat_map(|message| frame(message.encode_to_vec())).collect()
}

fn response(bytes: &[u8], frame_len: usize) -> Response<Body> {
    let mut trailers = HeaderMap::new();
    Status::ok("").add_header(&mut trailers).unwrap();
    let data = bytes.chunks(frame_len).map(|bytes| Frame::data(Bytes::copy_from_slice(bytes)));
    let frames = Vec::from_iter(data.chain([Frame::trailers(trailers)]).map(Ok::<_, Status>));
    Response::new(Body::new(StreamBody::new(stream::iter(frames))))
}

fn command(id: &str) -> Command {
    Command { id: id.into(), pid: 7, argv: vec!["make".into()], ..Command::default() }
}

fn started(id: &str) -> Event {
    let command = Command { note: "secret-value".into(), ..command(id) };
    Event { position: 0, kind: Some(event::Kind::Started(command)) }
}

fn printed(mut position: u64, bytes: &[u8]) -> Vec<Event> {
    let event = |bytes: &[u8]| {
        position += bytes.len() as u64;
        Event { position, kind: Some(event::Kind::Stdout(Bytes::copy_from_slice(bytes))) }
    };
    bytes.chunks(CHUNK_BYTES).map(event).collect()
}

fn ended(output_bytes: u64) -> Event {
    Event { position: output_bytes + 1, kind: Some(event::Kind::Ended(SUCCESS)) }
}

/// The sum of a command's gaps, and the output that is kept.
fn output(log: &Log, id: &str, position: u64) -> (u64, Vec<u8>) {
    let (mut gaps, mut kept) = (0, Vec::new());
    for event in log.replay(id, position).unwrap().output {
        match event.kind.unwrap() {
            event::Kind::Gap(bytes) => gaps += bytes,
            event::Kind::Stdout(bytes) | event::Kind::Stderr(bytes) => kept.extend(bytes),
            other => panic!("{other:?}"),
        }
    }
    (gaps, kept)
}

fn connection(host: &str, at_ms: u64, outcome: NetworkOutcome) -> NetworkRecord {
    NetworkRecord {
        first_at_ms: at_ms,
        last_at_ms: at_ms,
        count: 1,
        protocol: "tcp".into(),
        host: host.into(),
        port: 443,
        outcome: outcome.into(),
        detail: "rule".into(),
    }
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    StdRng::seed_from_u64(1).fill(&mut bytes[..]);
    bytes
}

fn log_of(records: impl IntoIterator<Item = Kind>) -> Log {
    let mut log = Log::default();
    records.into_iter().for_each(|record| log.push(record));
    log
}

/// What `version1.sample` holds. That file must never change.
fn sample_log() -> Log {
    log_of([
        Kind::Placed(Placed { epoch: 3, generation: 2, unix_ms: 1000 }),
        Kind::Started(Command { started_unix_ms: 1001, ..command("c1") }),
        Kind::Output(Output {
            command: "c1".into(),
            position: 4,
            is_stderr: true,
            bytes: "é\n".into(),
        }),
        Kind::Ended(Ended { command: "c1".into(), exit: Some(SUCCESS), output_bytes: 7 }),
        Kind::Connection(connection("a.test", 1002, NetworkOutcome::Refused)),
        Kind::Sample(Sample {
            unix_ms: 1003,
            cpu_us: 1,
            sent_bytes: 2,
            received_bytes: 3,
            private_memory_bytes: 4,
            shared_memory_bytes: 5,
            disk_used_bytes: 6,
        }),
    ])
}

#[test]
fn the_sample_of_version_1_is_read_and_written_as_it_is() {
    let sample = Bytes::from_static(include_bytes!("version1.sample"));
    let mut written = HEADER.to_vec();
    sample_log().write_to(&mut written).unwrap();
    assert_eq!(written, sample);
    assert_eq!(Log::read(&sample).unwrap(), sample_log());
    assert!(Log::read(&"coppice history 2\n".into()).is_err());
}

#[test]
fn a_torn_or_altered_log_keeps_the_records_before_the_damage() {
    let mut whole = HEADER.to_vec();
    sample_log().write_to(&mut whole).unwrap();
    for at in HEADER.len()..whole.len() {
        let mut altered = whole.clone();
        altered[at] ^= 0x10;
        for damaged in [altered, whole[..at].to_vec(), [&whole[..at], &[0xff; 64][..]].concat()] {
            let (log, intact) = Log::decode(&damaged.into()).unwrap();
            let mut read = HEADER.to_vec();
            log.write_to(&mut read).unwrap();
            assert_eq!(read, whole[..intact]);
        }
    }
}

#[test]
fn each_part_keeps_its_latest_records_within_its_own_limit() {
    let mut log = log_of([Kind::Started(command("server"))]);
    log.push(Kind::Connection(connection("allowed.test", 0, NetworkOutcome::Allowed)));
    let bytes = Bytes::from(vec![b'x'; 8192]);
    for number in 0..3000 {
        let id = format!("c{number}");
        log.push(Kind::Started(command(&id)));
        log.push(Kind::Output(Output {
            command: id.clone(),
            bytes: bytes.clone(),
            ..Output::default()
        }));
        log.push(Kind::Ended(Ended {
            command: id.clone(),
            exit: Some(SUCCESS),
            output_bytes: 8192,
        }));
        log.push(Kind::Connection(connection(&id, number, NetworkOutcome::Refused)));
        log.push(Kind::Sample(Sample { unix_ms: number * 5000, ..Sample::default() }));
    }
    log.trim();

    let commands = log.commands();
    assert_eq!((commands.len(), &*commands[0].id), (ENDED_COMMANDS + 1, "server"));
    assert_eq!(output(&log, "c2999", 0), (0, bytes.to_vec()));
    assert_eq!(output(&log, "c2000", 0), (8192, Vec::new()));
    let connections = log.connections();
    assert_eq!((connections.len(), &*connections[0].host), (CONNECTIONS + 1, "allowed.test"));
    let times = Vec::from_iter(log.samples().iter().map(|sample| sample.unix_ms / 5000));
    assert!((SAMPLES * 3 / 2..=SAMPLES * 2).contains(&times.len()));
    assert_eq!((times[0], times[times.len() - SAMPLES]), (0, 3000 - SAMPLES as u64));
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 8));
}

#[tokio::test]
async fn a_tap_reads_events_however_they_are_framed_and_keeps_no_environment() {
    let mut worker = Worker::new();
    for frame_len in [1, 2, 5, 7, 1000] {
        let id = format!("c{frame_len}");
        let events = [vec![started(&id)], printed(0, b"one "), printed(4, b"two"), vec![ended(7)]];
        let progress = worker.answer(&id, &framed(&events.concat()), frame_len).await;
        assert_eq!(*progress.borrow(), CommandState::Ended(SUCCESS));
        assert_eq!(output(&worker.log().await, &id, 0), (0, b"one two".to_vec()));
        assert_eq!(output(&worker.log().await, &id, 5), (0, b"wo".to_vec()));
    }
    while let Ok((request, _)) = worker.calls.try_recv() {
        assert!(request.uri().path().ends_with("/ListCommands"), "a tap costs the guest no call");
    }
    worker.histories.flush().await;
    let file = fs::read(worker.root.path().join("first/sb1")).unwrap();
    let file = String::from_utf8_lossy(&file);
    assert!(file.contains("one two") && !file.contains("secret-value"));
}

#[tokio::test]
async fn a_command_that_was_refused_or_repeated_is_not_recorded() {
    let worker = Worker::new();
    let tap = worker.tap("refused");
    let progress = tap.progress();
    drop(tap.observe(Status::from(Code::ProgramNotFound.because("no")).into_http()));
    assert_eq!(*progress.borrow(), CommandState::NotRun);
    let progress = worker.answer("repeat", &framed(&[started("earlier"), ended(0)]), 100).await;
    assert_eq!(*progress.borrow(), CommandState::NotRun);
    assert_eq!(worker.exits().await, []);
}

#[tokio::test]
async fn a_command_that_crashes_its_guest_before_any_answer_is_recorded() {
    let worker = Worker::new();
    let tap = worker.tap("last");
    worker.recorder.detach().await;
    drop(tap);
    assert_eq!(worker.log().await.commands()[0].argv, ["bash", "-c", "make"]);
}

#[tokio::test]
async fn nonsense_from_an_agent_loses_only_its_command() {
    let worker = Worker::new();
    let impossible = event::Kind::Ended(Exit { code: Some(999), ..SUCCESS });
    let answers = [
        vec![0, 0xff, 0xff, 0xff, 0xff],
        vec![1, 0, 0, 0, 0],
        framed(&printed(0, b"before its start")),
        framed(&[vec![started("c")], printed(0, b"back"), printed(2, b"wards")].concat()),
        framed(&[started("c"), Event { position: 1, kind: Some(impossible) }]),
    ];
    for answer in answers {
        assert_eq!(*worker.answer("c", &answer, 3).await.borrow(), CommandState::Ended(LOST));
        assert_eq!(worker.exits().await, [("c".into(), Some(LOST))]);
    }
    let valid =
        framed(&[vec![started("c")], printed(u64::MAX - 9, b"text"), vec![ended(4)]].concat());
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..300 {
        let mut answer = valid.clone();
        answer[random.random_range(0..valid.len())] = random.random();
        worker.answer("c", &answer, random.random_range(1..50)).await;
        worker.log().await.replay("c", random.random_range(0..3));
    }
}

#[tokio::test]
async fn a_command_that_its_caller_leaves_is_followed_from_there() {
    let mut worker = Worker::new();
    let answer = framed(&[vec![started("c")], printed(0, b"one ")].concat());
    let mut progress = worker.answer("c", &answer, 100).await;
    let rest = [vec![started("c")], printed(4, b"two"), vec![ended(7)]];
    assert_eq!(worker.follow(&rest.concat()).await, 4);
    progress.wait_for(|it| *it == CommandState::Ended(SUCCESS)).await.unwrap();
    assert_eq!(output(&worker.log().await, "c", 0), (0, b"one two".to_vec()));
}

#[tokio::test]
async fn a_loud_background_command_is_skipped_to_its_last_output() {
    let (mut worker, printed_bytes) = (Worker::new(), 200 << 20);
    let mut progress = worker.answer("c", &framed(&[started("c")]), 100).await;
    worker.follow(&printed(0, &vec![b'a'; 4 << 20])).await;
    let found = Command { exit: Some(SUCCESS), output_bytes: printed_bytes, ..command("c") };
    worker.expect("/GetCommand").await.1.send(response(&framed(&[found]), 100)).unwrap();

    let (tail, from) =
        (vec![b'z'; COMMAND_OUTPUT_BYTES], printed_bytes - COMMAND_OUTPUT_BYTES as u64);
    assert_eq!(
        worker.follow(&[printed(from, &tail), vec![ended(printed_bytes)]].concat()).await,
        from
    );
    progress.wait_for(|it| *it == CommandState::Ended(SUCCESS)).await.unwrap();
    assert!(output(&worker.log().await, "c", 0) == (from, tail));
}

#[tokio::test]
async fn a_capture_stores_only_what_is_new_and_the_next_worker_goes_on_from_it() {
    let (first, noise) = (Worker::new(), random_bytes(500_000));
    first.run("c1", &noise).await;
    first.gateway.lock().push(connection("a.test", 10, NetworkOutcome::Allowed));
    first.commit().await;
    let before = first.stored_bytes().await;
    first.answer("c2", &framed(&[vec![started("c2")], printed(0, b"one ")].concat()), 100).await;
    first.commit().await;
    assert!(before > 500_000 && first.stored_bytes().await - before < 16 << 10);
    let cpu_us = first.log().await.samples().pop().unwrap().cpu_us;

    let mut second =
        Worker::start(first.root.clone(), "second", Assignment { epoch: 2, ..first.assignment() });
    assert_eq!(second.follow(&[printed(4, b"two"), vec![ended(7)]].concat()).await, 4);
    second.until_all_have_ended(2).await;
    second.gateway.lock().push(connection("a.test", 20, NetworkOutcome::Allowed));
    let image = second.commit().await;
    assert!(second.stored_bytes().await - before < 32 << 10);

    let keyring = Keys::decode(&second.assignment().keys).unwrap().ring();
    let image = second.histories.shared.store.image(image, keyring);
    let log = second.histories.read_stored("acme", &image).await.unwrap();
    assert!(output(&log, "c1", 0) == (0, noise));
    assert_eq!(output(&log, "c2", 0), (0, b"one two".to_vec()));
    let both = NetworkRecord {
        last_at_ms: 20,
        count: 2,
        ..connection("a.test", 10, NetworkOutcome::Allowed)
    };
    assert_eq!(log.connections(), [both]);
    assert!(log.samples().pop().unwrap().cpu_us >= cpu_us);

    // The first worker's file is older than the image, though it has a record that the image lacks.
    first.run("unsaved", b"").await;
    first.recorder.detach().await;
    let back =
        Worker::start(first.root.clone(), "first", Assignment { epoch: 3, ..second.assignment() });
    assert_eq!(back.exits().await, ["c1", "c2"].map(|id| (id.to_owned(), Some(SUCCESS))));
}

#[tokio::test]
async fn many_small_captures_leave_few_chunks_to_fetch() {
    let (worker, mut image) = (Worker::new(), ImageRef::zeros(0));
    for number in 0..18 {
        worker.run(&format!("c{number}"), &random_bytes(8 << 10)).await;
        image = worker.commit().await;
    }
    let keyring = Keys::decode(&worker.assignment().keys).unwrap().ring();
    let chunks = worker.histories.shared.store.reachable(&[image], &keyring).await.unwrap();
    assert!(chunks.len() <= 4, "{chunks:?}");
}

#[tokio::test]
async fn an_image_is_never_built_on_one_that_a_later_may_have_replaced() {
    let worker = Worker::new();
    worker.run("c1", &random_bytes(100_000)).await;
    worker.commit().await;
    worker.run("c2", b"").await;
    worker.recorder.store(&UploadId::random()).await.unwrap();
    let before = worker.stored_bytes().await;
    worker.run("c3", b"").await;
    worker.commit().await;
    assert!(worker.stored_bytes().await - before > 100_000);
}

#[tokio::test]
async fn a_rollback_keeps_unsaved_records_and_loses_the_running_commands() {
    let mut worker = Worker::new();
    worker.run("saved", b"").await;
    worker.commit().await;
    worker.answer("running", &framed(&[started("running")]), 100).await;
    worker.recorder.detach().await;

    let earlier = worker.recorder.placement.clone();
    worker.assignments =
        watch::Sender::new(Assignment { epoch: 2, generation: 1, ..worker.assignment() });
    worker.recorder = worker.histories.open(worker.assignments.subscribe());
    worker.histories.discard(&earlier).await;
    assert_eq!(
        worker.exits().await,
        [("saved".into(), Some(SUCCESS)), ("running".into(), Some(LOST))]
    );

    worker.histories.discard(&worker.recorder.placement).await;
    assert!(worker.recorder.read().await.unwrap_err().is::<Superseded>());
    assert_eq!(fs::read_dir(worker.root.path().join("first")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_restarted_worker_keeps_its_file_and_finds_what_it_missed() {
    let before = Worker::new();
    before.run("known", b"one").await;
    let placed_ms = before.log().await.placed().unwrap().unix_ms;
    before.recorder.detach().await;
    let path = before.root.path().join("first/sb1");
    fs::write(&path, [fs::read(&path).unwrap(), b"torn".to_vec()].concat()).unwrap();
    while unix_ms() == placed_ms {}

    let mut after = Worker::start(before.root.clone(), "first", before.assignment());
    let ended_at =
        |id, started_unix_ms| Command { started_unix_ms, exit: Some(SUCCESS), ..command(id) };
    let all =
        vec![ended_at("parents", 1), ended_at("known", placed_ms), ended_at("missed", placed_ms)];
    for items in [Vec::new(), all] {
        let list = response(&framed(&[CommandList { items }]), 100);
        after.expect("/ListCommands").await.1.send(list).unwrap();
    }
    after.follow(&[printed(0, b"two"), vec![ended(3)]].concat()).await;
    after.until_all_have_ended(2).await;
    let log = after.log().await;
    assert_eq!(log.commands().len(), 2);
    assert_eq!([output(&log, "known", 0).1, output(&log, "missed", 0).1], [b"one", b"two"]);
}

#[test]
fn the_file_stays_bounded_however_much_is_printed() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("sb1");
    let (mut file, _) = file::LogFile::open(path.clone(), None).unwrap();
    file.append(&log_of([Kind::Started(command("c"))])).unwrap();
    let bytes = Bytes::from(vec![b'x'; 512 << 10]);
    for position in (0..20 << 20).step_by(bytes.len()) {
        let piece =
            Output { command: "c".into(), position, is_stderr: false, bytes: bytes.clone() };
        file.append(&log_of([Kind::Output(piece)])).unwrap();
        assert!(fs::metadata(&path).unwrap().len() < 5 << 20);
    }
    assert_eq!(output(&file.read().unwrap(), "c", 0).0, 19 << 20);
}
