//! Old snapshots hold old agents. A stand-in answers here with the bytes that they send.

use std::{convert::Infallible, sync::Arc};

use coppice_proto::agent::{Event, Exit};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use prost::Message;

use super::*;

const PROTOCOL_1: &[u8] = &[];
const PROTOCOL_2: &[u8] = &[0x08, 2];
/// A flag and a length.
const GRPC_PREFIX: usize = 5;

/// The scripts that an activation runs, in an agent that gives `reply` and where they end in `code`.
async fn scripts_run(reply: &'static [u8], code: i32, root: Option<&str>) -> Vec<String> {
    let scripts = Arc::new(Mutex::new(Vec::new()));
    let answer = {
        let scripts = scripts.clone();
        move |request| answer(request, reply, code, scripts.clone())
    };
    let connector = tower::service_fn(move |_| {
        let (near, far) = tokio::io::duplex(4096);
        let server = http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(far), service_fn(answer.clone())));
        async { io::Result::Ok(TokioIo::new(near)) }
    });
    let agent = Agent(Endpoint::from_static("http://agent").connect_with_connector_lazy(connector));
    agent.activate("sandbox", root).await.unwrap();
    scripts.lock().clone()
}

async fn answer(
    request: Request<Incoming>,
    reply: &[u8],
    code: i32,
    scripts: Arc<Mutex<Vec<String>>>,
) -> Result<Response<impl http_body::Body<Data = Bytes, Error = Infallible> + use<>>> {
    let message = if request.uri().path().ends_with("/Run") {
        let run = RunRequest::decode(&request.collect().await?.to_bytes()[GRPC_PREFIX..])?;
        let Some(Program::Shell(script)) = run.program else { anyhow::bail!("it is not a script") };
        scripts.lock().push(script);
        let exit = Exit { code: Some(code), ..Exit::default() };
        Event { kind: Some(event::Kind::Ended(exit)), ..Event::default() }.encode_to_vec()
    } else {
        reply.to_vec()
    };
    let frame = [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat();
    let status = HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]);
    Ok(Response::new(Full::from(frame).with_trailers(async { Some(Ok(status)) })))
}

#[tokio::test]
async fn only_a_restored_agent_of_protocol_1_is_given_the_root_by_a_command() {
    assert_eq!(scripts_run(PROTOCOL_2, 0, Some("ROOT\n")).await, [""; 0]);
    assert_eq!(scripts_run(PROTOCOL_1, 0, None).await, [""; 0]);
    let [script] = scripts_run(PROTOCOL_1, 0, Some("ROOT\n")).await.try_into().unwrap();

    // Each restore runs it again.
    let dir = tempfile::tempdir().unwrap();
    let script = script.replace(EGRESS_ROOT_FILE, "root").replace(TRUST_BUNDLE, "bundle");
    let twice = format!("echo OTHERS >bundle; {script}; {script}; cat root bundle");
    let output = std::process::Command::new("sh").args(["-ec", &twice]).current_dir(&dir).output();
    assert_eq!(output.unwrap().stdout, b"ROOT\nOTHERS\nROOT\n");
}

#[tokio::test]
async fn an_old_guest_that_cannot_take_the_root_still_starts() {
    assert_eq!(scripts_run(PROTOCOL_1, 1, Some("ROOT\n")).await.len(), 1);
}
