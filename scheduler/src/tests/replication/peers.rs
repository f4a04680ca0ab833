//! What a member refuses from another.

use coppice_mesh::{Callee, Link, Role};

use super::*;
use crate::stored::{
    AppendRequest, DumpChunk, FORMAT, LogId, LogRecord, OLDEST_FORMAT, Vote, VoteRequest,
    raft_client::RaftClient,
};

fn client(group: &Group, role: Role, name: &str) -> RaftClient<Link> {
    RaftClient::new(group.dialer(role, name).link(&endpoint("b"), Callee::Scheduler("b")).unwrap())
}

fn addressed<T>(format: u32, member: u64, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("coppice-format", format.into());
    request.metadata_mut().insert("coppice-member", member.into());
    request
}

#[tokio::test]
async fn a_vote_is_taken_only_from_its_owner_for_this_member_in_a_known_format() {
    let group = Group::found().await;
    group.converge(&FOUNDERS).await;
    let (a, b) = (group.member("a").id(), group.member("b").id());
    let vote = Vote { term: 99, leader: a, committed: false };
    let cases = [
        (Role::Worker, "a", FORMAT, b, "may not call"),
        (Role::Scheduler, "c", FORMAT, b, "cannot act as scheduler a"),
        (Role::Scheduler, "a", FORMAT + 1, b, "upgrade b"),
        (Role::Scheduler, "a", OLDEST_FORMAT - 1, b, "no release wrote"),
        (Role::Scheduler, "a", FORMAT, b + 1, "member add b"),
    ];
    for (role, name, format, member, words) in cases {
        let request = addressed(format, member, VoteRequest { vote, last: None, transfer: true });
        let refusal =
            Error::from(client(&group, role, name).request_vote(request).await.unwrap_err());
        assert!(refusal.message.contains(words), "{refusal}");
    }
}

#[tokio::test]
async fn a_damaged_dump_and_a_log_with_a_hole_do_no_harm() {
    let group = Group::found().await;
    let (a, b) = (group.member("a").id(), group.member("b").id());
    let vote = Vote { term: 99, leader: a, committed: true };
    let mut client = client(&group, Role::Scheduler, "a");

    let chunks = tokio_stream::once(DumpChunk { vote, data: b"COPPRAFT".repeat(9).into() });
    let refusal = Error::from(client.install(addressed(FORMAT, b, chunks)).await.unwrap_err());
    assert!(refusal.message.contains("damaged"), "{refusal}");

    let records = vec![LogRecord { id: LogId { term: 99, leader: a, index: 500 }, payload: None }];
    let requests = tokio_stream::once(AppendRequest { vote, records, ..Default::default() });
    let mut replies = client.append(addressed(FORMAT, b, requests)).await.unwrap().into_inner();
    assert_eq!(Error::from(replies.message().await.unwrap_err()).code, Code::InvalidRequest);

    group.write("KEY", "value").await;
    group.converge(&FOUNDERS).await;
}
