//! Tells a sandbox's history and its timeline of each command.

use coppice_proto::{
    Code, Result,
    agent::{RunRequest, run_request::Program},
    limits::AGENT_MESSAGE_BYTES,
};
use http::Request;
use http_body_util::{BodyExt, Full, Limited};
use prost::Message;
use tokio::sync::watch;
use tonic::body::Body;

use super::MESSAGE_HEADER_BYTES;
use crate::{history::CommandState, reconciler::RunningStep};

/// Decodes the one message of a `Run`, and gives the request back as it came.
pub async fn read_request(request: Request<Body>) -> Result<(Request<Body>, RunRequest)> {
    let invalid = |why: String| Code::InvalidRequest.because(format!("reading the command: {why}"));
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MESSAGE_HEADER_BYTES + AGENT_MESSAGE_BYTES).collect().await;
    let bytes = body.map_err(|error| invalid(error.to_string()))?.to_bytes();
    let message = bytes.slice(MESSAGE_HEADER_BYTES.min(bytes.len())..);
    let run = RunRequest::decode(message).map_err(|error| invalid(error.to_string()))?;
    Ok((Request::from_parts(head, Body::new(Full::new(bytes))), run))
}

/// The command as a user would type it. A shell's script stands for itself, even in an `argv` such
/// as E2B's SDKs send.
pub fn command_line(run: &RunRequest) -> String {
    match &run.program {
        Some(Program::Shell(script)) => script.clone(),
        Some(Program::Argv(argv)) => match &argv.items[..] {
            [shell, login, option, script]
                if [shell, login, option] == ["/bin/bash", "-l", "-c"] =>
            {
                script.clone()
            }
            words => Vec::from_iter(words.iter().map(|word| quoted(word))).join(" "),
        },
        None => String::new(),
    }
}

fn quoted(word: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "%+,-./:=@_".contains(it);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// Keeps a step in line with its command, until that or its VM's stay here ends.
pub async fn follow(step: RunningStep, mut progress: watch::Receiver<CommandState>) {
    loop {
        let latest = *progress.borrow_and_update();
        match latest {
            CommandState::Sent => {}
            CommandState::Running => step.started(),
            CommandState::Ended(exit) => return step.ended(exit),
            CommandState::NotRun => return step.withdraw(),
        }
        if progress.changed().await.is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use coppice_proto::agent::Argv;

    use super::*;

    fn argv(words: &[&str]) -> RunRequest {
        let items = words.iter().map(|word| word.to_string()).collect();
        RunRequest { program: Some(Program::Argv(Argv { items })), ..RunRequest::default() }
    }

    #[test]
    fn a_command_line_reads_as_it_would_be_typed() {
        assert_eq!(command_line(&argv(&["/bin/bash", "-l", "-c", "ls | wc"])), "ls | wc");
        let line = command_line(&argv(&["rm", "-f", "a b", "it's", ""]));
        assert_eq!(line, r"rm -f 'a b' 'it'\''s' ''");
    }

    #[tokio::test]
    async fn a_request_is_passed_on_as_it_came_unless_it_is_malformed() {
        let read = |bytes: Vec<u8>| read_request(Request::new(Body::new(Full::from(bytes))));
        let sent = [vec![0; MESSAGE_HEADER_BYTES], argv(&["true"]).encode_to_vec()].concat();
        let (request, run) = read(sent.clone()).await.unwrap();
        assert_eq!(run, argv(&["true"]));
        assert_eq!(request.into_body().collect().await.unwrap().to_bytes(), sent);
        for malformed in [vec![0xff; 20], vec![0; AGENT_MESSAGE_BYTES * 2]] {
            assert_eq!(read(malformed).await.unwrap_err().code, Code::InvalidRequest);
        }
    }
}
