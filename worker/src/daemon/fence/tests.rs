use std::{
    fs,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::process::{Child, Command};

use super::{
    FenceSupervisor,
    client::Client,
    state::{Request, State, boot_time},
};
use crate::{
    daemon::supervisor::{Daemon, DaemonCommand},
    placement::PlacementId,
};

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

/// Starts a process in a fake cgroup. Returns it with the file that names the cgroup.
fn vm(vms: &Path, name: &str) -> (Child, PathBuf) {
    let vmm = Command::new("sleep").arg("60").kill_on_drop(true).spawn().unwrap();
    let (cgroup, record) = (vms.join(name).join("coppice-vm"), vms.join(name).join("cgroup"));
    fs::create_dir_all(&cgroup).unwrap();
    fs::write(cgroup.join("cgroup.procs"), vmm.id().unwrap().to_string()).unwrap();
    fs::write(&record, cgroup.to_str().unwrap()).unwrap();
    (vmm, record)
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
fn a_lease_that_ended_while_no_fence_ran_still_kills() {
    for (now, doomed) in [(9, false), (10, true)] {
        let mut successor = State::default();
        successor.apply(Request::Learn(holding_a_until(10)), at(now));
        successor.apply(Request::Extend { until: at(30) }, at(now));
        assert_eq!(successor.held["a"].doomed, doomed);
    }
}

#[test]
fn the_wire_format_never_changes() {
    let expected =
        r#"{"learn":{"until":{"secs":10,"nanos":0},"held":{"a":{"record":"","doomed":false}}}}"#;
    assert_eq!(serde_json::to_string(&Request::Learn(holding_a_until(10))).unwrap(), expected);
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
        // The short lease is sent last, so that nothing above can race with it.
        let mut state = State::default();
        let [mut held, mut let_go] = ["held", "let-go"].map(|name| {
            let (vmm, record) = vm(dir.path(), name);
            state.note(Request::Hold { placement: name.into(), record });
            vmm
        });
        state.note(Request::LetGo { placement: "let-go".into() });
        let until = boot_time() + Duration::from_millis(200);
        fence.call(&Request::Learn(State { until, ..state })).await.unwrap();

        assert_eq!(held.wait().await.unwrap().signal(), Some(libc::SIGKILL));
        assert!(boot_time() >= until);
        assert_eq!(let_go.try_wait().unwrap(), None);
        assert!(!fence.retire_if_unused().await.unwrap());
        fence.call(&Request::LetGo { placement: "held".into() }).await.unwrap();
        assert!(fence.retire_if_unused().await.unwrap());
    };
    let (served, ()) = tokio::join!(super::serve(&socket), worker);
    served.unwrap();
    assert!(!socket.exists());
}

#[tokio::test]
async fn a_worker_that_finds_no_fence_kills_what_the_last_one_held() {
    let dir = tempfile::tempdir().unwrap();
    let (program, socket) = (dir.path().join("missing"), dir.path().join("fence.sock"));
    let command = DaemonCommand { program, arguments: Vec::new(), socket };
    let vms = dir.path().join("vms");
    let start = async || FenceSupervisor::find(command.clone(), dir.path(), &vms).await.unwrap();
    let [(mut held, _), (mut let_go, _)] = ["held", "let-go"].map(|name| vm(&vms, name));
    let [held_id, let_go_id] = ["held", "let-go"].map(PlacementId::from_name);

    // The fence's program is missing, which leaves the same state as a fence that died.
    let first = start().await;
    first.extend(boot_time() + at(3600)).await.unwrap();
    first.register(&held_id).await.unwrap_err();
    first.register(&let_go_id).await.unwrap_err();
    first.unregister(&let_go_id).await.unwrap_err();

    let second = start().await;
    assert_eq!(held.wait().await.unwrap().signal(), Some(libc::SIGKILL));
    assert_eq!(let_go.try_wait().unwrap(), None);
    assert!(second.has_killed(&held_id).await && !second.has_killed(&let_go_id).await);
}
