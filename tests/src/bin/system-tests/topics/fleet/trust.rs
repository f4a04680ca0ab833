//! A node can do what its certificate says, and starts only with settings that make sense.

use std::fs;

use anyhow::Result;
use coppice_client::Client;
use coppice_mesh::{Authority, Callee, Dialer, Identity, Role};
use coppice_proto::{
    Call, Code, Error,
    cluster::{
        RenewRequest, SandboxReport, WatchRoutesRequest, WorkerInfo,
        enrolment_client::EnrolmentClient, fleet_client::FleetClient, sandbox_report::Payload,
        scheduler_client::SchedulerClient,
    },
};
use coppice_tests::{
    fleet::{Node, on},
    until,
};

use super::{T, hosts, running};
use crate::{fixtures::assert_mentions, fleet_env::small};

cases! {
    on Fleet:
    a_worker_can_act_only_as_itself,
    a_bad_setting_stops_a_node_with_its_file_key_and_reason,
    every_node_refuses_a_revoked_gateway_or_worker_until_it_has_a_new_token,
}

async fn a_worker_can_act_only_as_itself(t: &T) -> Result<()> {
    let guest = t.create(&small()).await?;
    let (host, other) = hosts(t, &guest).await?;
    let codes = on(other, async || {
        let leader = t.schedulers_for(Role::Worker, &other.name)?;
        let call = Call { tenant: "default".into(), ..Call::default() };
        let info = WorkerInfo { name: host.name.clone(), ..WorkerInfo::default() };
        let assignments = FleetClient::new(leader.clone()).attend(info).await.map(drop);
        let routes = SchedulerClient::new(leader.clone())
            .watch_routes(WatchRoutesRequest::default())
            .await
            .map(drop);
        for epoch in 0..4 {
            let payload = Some(Payload::Died(Code::Internal.because("so says another").into()));
            let report = SandboxReport { sandbox: guest.id().into(), epoch, payload };
            FleetClient::new(leader.clone()).report(call.request(report)).await.unwrap_err();
        }
        Ok([assignments, routes].map(|outcome| Error::from(outcome.unwrap_err()).code))
    })?;
    assert_eq!(codes, [Code::Forbidden; 2]);
    guest.sh("true").await.map(drop)
}

async fn a_bad_setting_stops_a_node_with_its_file_key_and_reason(t: &T) -> Result<()> {
    let complaint = |node: &Node, words: &[&str]| -> Result<String> {
        let output = node.enter(|| Ok(node.command(words).output()?))?;
        assert!(!output.status.success());
        let text = String::from_utf8(output.stderr)?;
        assert_mentions(&text, &node.file("toml").to_string_lossy());
        Ok(text)
    };
    let gateway = t.node("gateway-1")?;
    gateway.stop().await?;
    let settings = fs::read_to_string(gateway.file("toml"))?;
    fs::write(gateway.file("toml"), format!("colour = 1\n{settings}"))?;
    assert_mentions(&complaint(gateway, &[])?, ":1: `colour`: a gateway has no such key");
    // This is how it is read from now on.
    fs::write(gateway.file("toml"), format!("\u{feff}{}", settings.replace('\n', "\r\n")))?;

    let (foreign, file) = (Authority::new(&[7; 32], Authority::LIFE)?, t.dir().join("foreign"));
    let path = &*file.to_string_lossy();
    fs::write(&file, foreign.credentials(Role::Gateway, &gateway.name)?)?;
    for words in
        [&["--certificate", path][..], &["--certificate", path, "--join-token-file", "none"]]
    {
        let text = complaint(gateway, words)?;
        assert!(text.contains("`certificate`") && text.contains("another cluster"), "{text}");
    }
    fs::write(&file, foreign.token(Role::Gateway, &gateway.name, Authority::LIFE)?.expose())?;
    let text = complaint(gateway, &["--certificate", "none", "--join-token-file", path])?;
    assert!(text.contains("`join_token_file`") && text.contains("another cluster"), "{text}");

    fs::write(&file, "07".repeat(32))?;
    let text = complaint(t.node("scheduler-4")?, &["--cluster-key-file", path])?;
    assert!(text.contains("`cluster_key_file`") && text.contains("another cluster"), "{text}");
    Ok(())
}

async fn every_node_refuses_a_revoked_gateway_or_worker_until_it_has_a_new_token(
    t: &T,
) -> Result<()> {
    let guest = t.create(&small()).await?;
    let (gateway, (worker, idle)) = (t.node("gateway-2")?, hosts(t, &guest).await?);
    let stolen = |node: &Node| {
        anyhow::Ok(Identity::from_pem(&fs::read_to_string(node.data_dir().join("node.pem"))?)?)
    };
    let stolen_identities = [stolen(gateway)?, stolen(idle)?];
    // The gateway is asked to revoke itself too, as can happen behind a load balancer.
    let api = || Client::new(format!("http://{}", gateway.address), t.key());
    for node in [idle, gateway] {
        on(gateway, async || Ok(api()?.revoke_node(node.role.name(), &node.name).await?))?;
        assert!(!node.ended().await?.success());
        assert_mentions(&fs::read_to_string(node.log())?, "revoked");
    }

    let servers = running(t).into_iter().filter(|node| node.role != Role::Gateway);
    for (server, identity) in
        servers.flat_map(|server| stolen_identities.iter().map(move |it| (server, it)))
    {
        let callee = match server.role {
            Role::Worker => Callee::Worker(&server.name),
            _ => Callee::Scheduler(&server.name),
        };
        let is_refused = async || {
            let link = Dialer::secure(identity).link(&server.address.to_string(), callee)?;
            let answer = EnrolmentClient::new(link).renew(RenewRequest::default()).await;
            Ok(answer.is_err_and(|status| Error::from(status).code == Code::Unauthorized))
        };
        on(worker, async || until("a refusal", is_refused).await)?;
    }

    for node in [gateway, idle] {
        t.give_token(node)?;
    }
    t.ensure_running().await?;
    guest.sh("true").await.map(drop)
}
