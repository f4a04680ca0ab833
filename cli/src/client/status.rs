//! `cluster status`: the whole cluster on one screen.

use anyhow::{Result, bail};
use coppice_client::{
    Client,
    api::{Cluster, Member, Resources, Revocation, Worker, WorkerState},
};

use super::pool;
use crate::{
    output::{self, Format, escape, or_dash, tabulate},
    progress,
    units::{show_mebibytes, show_pairs},
};

const BAR_CELLS: u64 = 10;

/// Fails when there is no leader, after showing what is known.
pub async fn show(client: &Client, format: Format) -> Result<()> {
    let cluster = progress::during("asking for the leader", client.cluster()).await?;
    if format.json {
        output::json(&cluster)?;
    } else {
        output::write(draw(&cluster).as_bytes())?;
    }
    match cluster.problem {
        Some(problem) => bail!("{problem}"),
        None => Ok(()),
    }
}

fn draw(cluster: &Cluster) -> String {
    let sections =
        if cluster.problem.is_some() { leaderless(cluster) } else { with_leader(cluster) };
    sections.join("\n")
}

fn with_leader(cluster: &Cluster) -> Vec<String> {
    let voting = cluster.members.iter().filter(|it| it.voter && it.reachable).count();
    let ready = cluster.workers.iter().filter(|it| it.state == WorkerState::Ready).count();
    let mut summary = format!(
        "{}\n{voting} of {} schedulers voting, {ready} of {} workers ready\nSandboxes: {}\n",
        escape(&format!(
            "Cluster {}, led by {} in term {}",
            or_dash(cluster.id.as_ref()),
            or_dash(cluster.leader.as_ref()),
            or_dash(cluster.term)
        )),
        cluster.members.len(),
        cluster.workers.len(),
        sandbox_counts(cluster),
    );
    if cluster.workers.iter().any(|worker| worker.vmm.as_deref() == Some("qemu")) {
        summary += "Workers on qemu emulate their sandboxes, which is for trying and testing\n";
    }
    let mut sections = vec![summary, tabulate(MEMBER_HEADER, cluster.members.iter().map(member))];
    if !cluster.workers.is_empty() {
        let total = (ready > 1).then(|| total(cluster));
        sections.push(tabulate(WORKER_HEADER, cluster.workers.iter().map(worker).chain(total)));
    }
    if !cluster.pools.is_empty() {
        sections.push(tabulate(pool::HEADER, cluster.pools.iter().map(pool::row)));
    }
    if !cluster.revocations.is_empty() {
        let row = |it: &Revocation| [it.name.clone(), it.role.clone(), it.revoked_at.to_string()];
        sections.push(tabulate(["REVOKED", "ROLE", "AT"], cluster.revocations.iter().map(row)));
    }
    sections
}

fn leaderless(cluster: &Cluster) -> Vec<String> {
    let summary = format!(
        "No leader: commands and files work in running sandboxes, and nothing else does\n\
         Sandboxes on workers, as last heard: {}\n",
        sandbox_counts(cluster)
    );
    let members = cluster.members.iter().map(|member| {
        [member.endpoint.clone(), if member.reachable { "up" } else { "silent" }.into()]
    });
    let workers = cluster.workers.iter().map(|it| [it.name.clone(), it.sandboxes.to_string()]);
    let mut sections = vec![summary, tabulate(["SCHEDULER", "STATE"], members)];
    if !cluster.workers.is_empty() {
        sections.push(tabulate(["WORKER", "SANDBOXES"], workers));
    }
    sections
}

/// Such as `12 running, 3 suspended`.
fn sandbox_counts(cluster: &Cluster) -> String {
    let counts =
        cluster.sandboxes.iter().filter(|(state, count)| **count > 0 && *state != "deleted");
    let mut counts: Vec<_> = counts.collect();
    counts.sort_by_key(|(state, _)| *state != "running");
    let counts: Vec<_> = counts.iter().map(|(state, count)| format!("{count} {state}")).collect();
    if counts.is_empty() { "none".into() } else { escape(&counts.join(", ")) }
}

pub const MEMBER_HEADER: [&str; 4] = ["SCHEDULER", "ROLE", "STATE", "ENDPOINT"];

pub fn member(member: &Member) -> [String; 4] {
    let role = match member {
        Member { leader: true, .. } => "leader",
        Member { voter: true, .. } => "follower",
        _ => "learner",
    };
    let state = match member {
        Member { reachable: false, .. } => "silent".into(),
        Member { behind: 0, .. } => "in step".into(),
        Member { behind, .. } => format!("{behind} behind"),
    };
    [member.name.clone(), role.into(), state, member.endpoint.clone()]
}

const WORKER_HEADER: [&str; 9] =
    ["WORKER", "STATE", "SANDBOXES", "POOLED", "MEMORY", "VCPUS", "DISK", "VMM", "LABELS"];

fn worker(worker: &Worker) -> [String; 9] {
    let [memory, vcpus, disk] = load(worker.reserved, worker.capacity);
    [
        worker.name.clone(),
        worker.state.to_string(),
        worker.sandboxes.to_string(),
        worker.pooled.to_string(),
        memory,
        vcpus,
        disk,
        or_dash(worker.vmm.as_ref()),
        show_pairs(&worker.labels),
    ]
}

fn total(cluster: &Cluster) -> [String; 9] {
    let ready = cluster.workers.iter().filter(|worker| worker.state == WorkerState::Ready);
    let sum = |count: fn(&Worker) -> u64| ready.clone().map(count).sum::<u64>().to_string();
    let (sandboxes, pooled) = (sum(|it| it.sandboxes), sum(|it| it.pooled));
    let [memory, vcpus, disk] = load(cluster.reserved, cluster.capacity);
    let blank = String::new;
    ["(all)".into(), "ready".into(), sandboxes, pooled, memory, vcpus, disk, blank(), blank()]
}

fn load(reserved: Resources, capacity: Resources) -> [String; 3] {
    let sizes = |used, all| format!("{}/{}", show_mebibytes(used), show_mebibytes(all));
    let (used, all) = (reserved.memory_mib, capacity.memory_mib);
    let vcpus = match capacity.vcpus {
        0 => reserved.vcpus.to_string(),
        limit => format!("{}/{limit}", reserved.vcpus),
    };
    [
        format!("{} {}", bar(used, all), sizes(used, all)),
        vcpus,
        sizes(reserved.disk_mib, capacity.disk_mib),
    ]
}

/// Rounded up, so that anything at all shows.
fn bar(used: u64, all: u64) -> String {
    let filled = used.saturating_mul(BAR_CELLS).div_ceil(all.max(1));
    (0..BAR_CELLS).map(|cell| if cell < filled { '█' } else { '░' }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn resources(vcpus: u64, memory_mib: u64) -> Value {
        json!({"vcpus": vcpus, "memory_mib": memory_mib, "disk_mib": memory_mib * 8})
    }

    fn cluster() -> Cluster {
        let member = |n: u8, reachable: bool| {
            json!({
                "name": format!("scheduler-{n}"), "endpoint": format!("10.0.0.{n}:7870"),
                "leader": n == 1, "voter": true, "reachable": reachable, "behind": 0,
            })
        };
        let worker = |n: u8, state: &str, sandboxes: u64| {
            json!({
                "name": format!("worker-{n}"), "state": state, "endpoint": "", "release": "",
                "vmm": "firecracker", "labels": {"zone": "a"}, "sandboxes": sandboxes, "pooled": 0,
                "capacity": resources(64, 32_768),
                "reserved": resources(sandboxes, sandboxes * 512),
            })
        };
        let cluster = json!({
            "id": "cl7", "leader": "scheduler-1", "term": 4,
            "members": [member(1, true), member(2, true), member(3, false)],
            "workers": [worker(1, "ready", 41), worker(2, "ready", 1), worker(3, "cordoned", 0)],
            "capacity": resources(128, 65_536), "reserved": resources(42, 42 * 512),
            "sandboxes": {"deleted": 9, "failed": 0, "paused": 2, "running": 40},
            "pools": [{
                "template": "base", "vcpus": 1, "memory_mib": 512, "disk_mib": 4096,
                "target": 8, "ready": 0,
            }],
            "revocations": [
                {"role": "gateway", "name": "gateway-2", "revoked_at": "2026-03-02T09:14:07.412Z"},
            ],
        });
        from_value(cluster).unwrap()
    }

    #[test]
    fn the_manual_shows_what_is_drawn() {
        let drawn = draw(&cluster());
        assert!(include_str!("../../../docs/cli.md").contains(&drawn), "{drawn}");
    }

    #[test]
    fn with_no_leader_it_says_which_schedulers_are_silent() {
        let mut cluster = cluster();
        cluster.problem = from_value(json!({"code": "no_leader", "message": ""})).unwrap();
        let drawn = draw(&cluster);
        assert!(drawn.starts_with("No leader") && drawn.contains("10.0.0.3:7870  silent"));
    }

    #[test]
    fn a_bar_keeps_its_width_whatever_the_load() {
        let filled = |(used, all)| bar(used, all).chars().filter(|cell| *cell == '█').count();
        assert_eq!([(0, 0), (1, 1000), (5, 10), (u64::MAX, 1)].map(filled), [0, 1, 5, 10]);
    }
}
