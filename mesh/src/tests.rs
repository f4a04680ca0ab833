use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use coppice_proto::{
    Code, Error,
    cluster::{
        Empty, JoinRequest, RenewRequest, Revocation, Revocations,
        enrolment_client::EnrolmentClient, members_client::MembersClient,
    },
};
use tokio::{net::TcpListener, sync::mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Status, service::Routes};
use tower::service_fn;

use super::*;

const HOUR: Duration = Duration::from_hours(1);

fn authority(key: u8) -> Authority {
    Authority::new(&[key; 32], HOUR).unwrap()
}

/// Serves enrolment under this identity.
async fn serve(authority: &Authority, role: Role, name: &str) -> (Vec<String>, DropGuard) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, stop) = (socket.local_addr().unwrap().to_string(), CancellationToken::new());
    let listener = Listener::secure(socket, &authority.identity(role, name).unwrap());
    tokio::spawn(listener.serve(Routes::new(authority.service()), stop.clone()));
    (vec![address], stop.drop_guard())
}

/// Sends a renewal with an empty key. If the handler rejects that key, the call got through.
async fn call(identity: &Identity, address: &str, callee: Callee<'_>) -> Status {
    let link = Dialer::secure(identity).link(address, callee).unwrap();
    EnrolmentClient::new(link).renew(RenewRequest::default()).await.unwrap_err()
}

#[tokio::test]
async fn a_token_admits_the_node_that_it_names_through_any_scheduler() {
    let token = authority(1).token(Role::Worker, "w-1", HOUR).unwrap();
    let (schedulers, _serving) = serve(&authority(1), Role::Scheduler, "s-2").await;
    let saved: JoinToken = format!("\u{feff}{}\r\n", token.expose()).parse().unwrap();
    let pem = join(&saved, &schedulers).await.unwrap();
    let identity = Identity::from_pem(&pem.replace('\n', "\r\n")).unwrap();
    assert_eq!(&identity.node(), token.node());
    assert!(identity.shares_cluster_with(&token));
    let answer = call(&identity, &schedulers[0], Callee::Scheduler("s-2")).await;
    assert_eq!(Error::from(answer).code, Code::InvalidRequest);
}

#[tokio::test]
async fn an_expired_altered_or_foreign_token_is_refused() {
    let (schedulers, _serving) = serve(&authority(1), Role::Scheduler, "s").await;
    let token = |key, name, ttl| authority(key).token(Role::Worker, name, ttl).unwrap();
    let mut altered = token(1, "a", HOUR);
    altered.wire.grant = token(1, "b", HOUR).wire.grant;
    for (token, why) in [
        (token(1, "a", Duration::ZERO), "has expired"),
        (altered, "not of this cluster"),
        (token(2, "a", HOUR), "another cluster"),
    ] {
        let error = join(&token, &schedulers).await.unwrap_err();
        assert!(error.message.contains(why), "{error}");
    }
    authority(1).token(Role::Scheduler, "s", HOUR).unwrap_err();
    let text = token(1, "a", HOUR).expose();
    assert!((0..text.len()).all(|length| text[..length].parse::<JoinToken>().is_err()));
}

#[tokio::test]
async fn a_server_must_have_the_role_the_name_and_the_cluster_that_were_dialled() {
    let gateway = authority(1).identity(Role::Gateway, "g").unwrap();
    let (worker, _serving) = serve(&authority(1), Role::Worker, "w-1").await;
    assert!(!was_unsent(&call(&gateway, &worker[0], Callee::Worker("w-1")).await));
    for callee in [Callee::AnyScheduler, Callee::Scheduler("w-1"), Callee::Worker("w-2")] {
        assert!(was_unsent(&call(&gateway, &worker[0], callee).await), "{callee:?}");
    }
    let (foreign, _serving) = serve(&authority(2), Role::Scheduler, "s").await;
    assert!(was_unsent(&call(&gateway, &foreign[0], Callee::AnyScheduler).await));
    gateway.check_cluster(&foreign).await.unwrap_err();
}

#[tokio::test]
async fn a_caller_needs_this_clusters_certificate_for_all_but_joining() {
    let (schedulers, _serving) = serve(&authority(1), Role::Scheduler, "s").await;
    let ours = authority(1).identity(Role::Worker, "w").unwrap();
    let link = |tls| {
        Dialer::with_tls(Some(Arc::new(tls)), RevocationList::default())
            .link(&schedulers[0], Callee::AnyScheduler)
    };
    let client_builder = || identity::client_builder(ours.root()).unwrap();

    let mut anonymous = EnrolmentClient::new(link(client_builder().with_no_client_auth()).unwrap());
    let code = |status| Error::from(status).code;
    assert_eq!(code(anonymous.renew(RenewRequest::default()).await.unwrap_err()), Code::Forbidden);
    assert_eq!(
        code(anonymous.join(JoinRequest::default()).await.unwrap_err()),
        Code::InvalidRequest
    );

    let theirs = authority(2).identity(Role::Worker, "w").unwrap().client_config();
    let foreign =
        client_builder().with_client_cert_resolver(theirs.client_auth_cert_resolver.clone());
    let refusal = EnrolmentClient::new(link(foreign).unwrap()).renew(RenewRequest::default()).await;
    assert_eq!(code(refusal.unwrap_err()), Code::Unavailable);
}

#[test]
fn each_role_reaches_its_own_services_alone() {
    let roles = [Role::Scheduler, Role::Gateway, Role::Worker];
    for (service, expected) in [
        ("scheduler.v1.Raft", [true, false, false]),
        ("cluster.v1.Builder", [true, false, false]),
        ("cluster.v1.Scheduler", [true, true, false]),
        ("cluster.v1.Admin", [true, true, false]),
        ("cluster.v1.Members", [true, true, false]),
        ("agent.v1.Workspace", [false, true, false]),
        ("disks.v1.Disks", [false, true, false]),
        ("disks.v1.Grants", [true, false, false]),
        ("disks.v1.DiskReader", [false, true, false]),
        ("cluster.v1.Timeline", [false, true, false]),
        ("history.v1.History", [false, true, false]),
        ("cluster.v1.Fleet", [false, false, true]),
        ("agent.v1.Control", [false; 3]),
    ] {
        let path = format!("/coppice.{service}/Call");
        let node = |role| Peer::Node(Node { role, name: "n".into(), admitted_unix_ms: 0 });
        assert_eq!(roles.map(|role| node(role).admit(&path).is_ok()), expected, "{service}");
        Peer::Anonymous.admit(&path).unwrap_err();
    }
}

#[tokio::test]
async fn renewal_comes_before_expiry_and_keeps_the_time_of_admission() {
    let (schedulers, _serving) = serve(&authority(1), Role::Scheduler, "s").await;
    let brief = Authority::new(&[1; 32], Duration::from_secs(6)).unwrap();
    let identity = brief.identity(Role::Worker, "w").unwrap();
    let (first, (save, mut kept)) = (identity.certificate(), mpsc::unbounded_channel());
    let from = Schedulers::new(&Dialer::secure(&identity), &schedulers).unwrap();
    let pem = tokio::select! {
        never = identity.renew_from(from, |pem| save.send(pem.to_owned()).map_err(std::io::Error::other)) => match never {},
        pem = kept.recv() => pem.unwrap(),
    };
    assert!(identity.certificate().until > first.until + HOUR / 2);
    assert_eq!(Identity::from_pem(&pem).unwrap().node(), first.node);
}

/// Schedulers that answer as their names say, and a count of the calls that each has had.
fn group(first: &[&str]) -> (MembersClient<Schedulers>, Arc<[AtomicUsize; 4]>) {
    const NAMES: [&str; 4] = ["dead", "follower", "leader", "dying"];
    let calls = Arc::new(<[AtomicUsize; 4]>::default());
    let counts = calls.clone();
    let dialer = Dialer::new(move |endpoint, _| {
        let at = NAMES.iter().position(|name| *name == endpoint);
        let (at, counts) =
            (at.ok_or_else(|| Code::InvalidRequest.because("unknown"))?, counts.clone());
        Ok(Link::new(service_fn(move |_| {
            counts[at].fetch_add(1, SeqCst);
            std::future::ready(match NAMES[at] {
                "dead" => Err(unsent("refused")),
                "follower" => Ok(not_leader(Some("leader")).into_http()),
                "leader" => Ok(Status::from(Code::Conflict.because("served")).into_http()),
                _ => Err(Status::unavailable("cut off")),
            })
        })))
    });
    (MembersClient::new(Schedulers::new(&dialer, first).unwrap()), calls)
}

#[tokio::test]
async fn a_call_finds_the_leader_and_is_repeated_only_if_it_had_no_effect() {
    let (mut client, calls) = group(&["dying", "dead", "follower"]);
    for expected in ["cut off", "served", "served"] {
        assert_eq!(client.list_members(Empty {}).await.unwrap_err().message(), expected);
    }
    assert_eq!(calls.each_ref().map(|count| count.load(SeqCst)), [1, 1, 2, 1]);
    assert_eq!(group(&["dead"]).0.list_members(Empty {}).await.unwrap_err().message(), "refused");
}

fn revoking(node: &Node) -> Revocations {
    let (role, name) = (node.role.name().into(), node.name.clone());
    Revocations { items: vec![Revocation { role, name, until_unix_ms: node.admitted_unix_ms }] }
}

#[tokio::test]
async fn a_revoked_node_can_neither_call_nor_renew_nor_join_with_its_token() {
    let issuer = authority(1);
    let (schedulers, _serving) = serve(&issuer, Role::Scheduler, "s").await;
    let token = issuer.token(Role::Gateway, "a", HOUR).unwrap();
    let gateway = Identity::from_pem(&join(&token, &schedulers).await.unwrap()).unwrap();
    let link = Dialer::secure(&gateway).link(&schedulers[0], Callee::AnyScheduler).unwrap();
    let renew = async || {
        let refusal = EnrolmentClient::new(link.clone()).renew(RenewRequest::default()).await;
        Error::from(refusal.unwrap_err()).code
    };
    assert_eq!(renew().await, Code::InvalidRequest);

    issuer.identity(Role::Scheduler, "s").unwrap().revoked.replace(&revoking(token.node()));
    // A call that meets the closing of the old connection is made again.
    let mut code = renew().await;
    while code == Code::Unavailable {
        code = renew().await;
    }
    assert_eq!(code, Code::Unauthorized);
    assert!(join(&token, &schedulers).await.unwrap_err().message.contains("was revoked"));

    let revoked = revoking(token.node()).items;
    let later = Node { admitted_unix_ms: token.node().admitted_unix_ms + 1, ..gateway.node() };
    let namesake = Node { role: Role::Worker, ..gateway.node() };
    assert!([later, namesake].iter().all(|node| node.check_unrevoked(&revoked).is_ok()));
}

#[tokio::test]
async fn a_revoked_worker_is_hung_up_on_and_not_dialled_again() {
    let (worker, _serving) = serve(&authority(1), Role::Worker, "w").await;
    let gateway = authority(1).identity(Role::Gateway, "g").unwrap();
    let node = Node { role: Role::Worker, name: "w".into(), admitted_unix_ms: u64::MAX };
    let link = Dialer::secure(&gateway).link(&worker[0], Callee::Worker("w")).unwrap();
    let call = async || {
        EnrolmentClient::new(link.clone()).renew(RenewRequest::default()).await.unwrap_err()
    };
    assert_eq!(Error::from(call().await).code, Code::InvalidRequest);

    gateway.revoked.replace(&revoking(&node));
    let mut refusal = call().await;
    while !was_unsent(&refusal) {
        assert_ne!(Error::from(refusal).code, Code::InvalidRequest, "the old connection serves");
        refusal = call().await;
    }
    assert!(refusal.message().contains("was revoked"), "{refusal}");
}
