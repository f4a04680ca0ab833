use std::{fs, os::unix::process::ExitStatusExt, path::PathBuf, time::Duration};

use tokio::process::Command;

use super::{
    client::Client,
    state::{Request, State, boot_time},
};
use crate::keeper::Daemon;

fn at(s: u64) -> Duration {
    Duration::from_secs(s)
}

fn hold(placement: &str) -> Request {
    Request::Hold { placement: placement.into(), record: PathBuf::new() }
}

fn holding_a_until(s: u64) -> State {
    let mut state = State::default();
    state.apply(Request::Extend { until: at(s) }, at(0));
    state.apply(hold("a"), at(0));
    state
}

#[test]
fn only_a_renewal_in_time_saves_a_vm() {
    let mut state = holding_a_until(10);
    state.apply(Request::Extend { until: at(20) }, at(9));
    state.apply(Request::Extend { until: at(12) }, at(19));
    assert!(!state.held["a"].doomed);

    state.apply(Request::Extend { until: at(40) }, at(20));
    state.apply(hold("a"), at(21));
    state.apply(hold("b"), at(21));
    assert!(state.held["a"].doomed && !state.held["b"].doomed);
}

#[test]
fn a_new_fence_counts_the_time_that_there_was_none() {
    for (now, doomed) in [(9, false), (10, true)] {
        let mut successor = State::default();
        successor.apply(Request::Learn(holding_a_until(10)), at(now));
        successor.apply(Request::Extend { until: at(30) }, at(now));
        assert_eq!(successor.held["a"].doomed, doomed);
    }
}

#[test]
fn what_an_old_fence_understands_never_changes() {
    let said =
        r#"{"learn":{"until":{"secs":10,"nanos":0},"held":{"a":{"record":"","doomed":false}}}}"#;
    assert_eq!(serde_json::to_string(&Request::Learn(holding_a_until(10))).unwrap(), said);
}

#[tokio::test]
async fn the_end_of_the_lease_kills_what_is_held_and_nothing_else() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("fence.sock");
    let worker = async {
        let fence = loop {
            match Client::connect(&socket).await {
                Ok(fence) => break fence,
                Err(_) => tokio::task::yield_now().await,
            }
        };
        // The lease is told last, and is short, so that nothing here races it.
        let mut state = State::default();
        let [mut held, mut let_go] = ["held", "let-go"].map(|name| {
            let vmm = Command::new("sleep").arg("60").kill_on_drop(true).spawn().unwrap();
            let (cgroup, record) =
                (dir.path().join(format!("coppice-{name}")), dir.path().join(name));
            fs::create_dir(&cgroup).unwrap();
            fs::write(cgroup.join("cgroup.procs"), vmm.id().unwrap().to_string()).unwrap();
            fs::write(&record, cgroup.to_str().unwrap()).unwrap();
            state.note(Request::Hold { placement: name.into(), record });
            vmm
        });
        state.note(Request::LetGo { placement: "let-go".into() });
        let until = boot_time() + Duration::from_millis(200);
        fence.ask(&Request::Learn(State { until, ..state })).await.unwrap();

        assert_eq!(held.wait().await.unwrap().signal(), Some(libc::SIGKILL));
        assert!(boot_time() >= until);
        assert_eq!(let_go.try_wait().unwrap(), None);
        assert!(!fence.retire_if_unused().await.unwrap());
        fence.ask(&Request::LetGo { placement: "held".into() }).await.unwrap();
        assert!(fence.retire_if_unused().await.unwrap());
    };
    let (served, ()) = tokio::join!(super::serve(&socket), worker);
    served.unwrap();
    assert!(!socket.exists());
}
