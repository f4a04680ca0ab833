//! The machines of a run, and the loop that gives each its turn.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coppice_mesh::Role;
use coppice_storage::ClusterKey;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::{
    disk::Disk,
    history::{note, require, set_current_node},
    nemesis::Nemesis,
    process::Process,
    roles::{self, Environment, FOUNDERS},
    system::{self, FIRST_DATE, true_time},
};

/// A message takes up to one of these to arrive.
const TURN: Duration = Duration::from_millis(20);
const FAULT_PHASE: Duration = Duration::from_secs(30);
const MAX_RUN_TIME: Duration = Duration::from_secs(240);
const WORKERS: [&str; 3] = ["w1", "w2", "w3"];
/// Stands for a gateway and its clients. It is cut off like any node, and never killed.
pub const GATEWAY: &str = "gateway";

pub struct World {
    pub env: Arc<Environment>,
    machines: BTreeMap<String, Machine>,
}

struct Machine {
    role: Role,
    uptime: Duration,
    /// The machine's clock rate, as a percentage of the true rate.
    clock_rate: u32,
    /// Its wall clock, when it booted.
    first_date: Duration,
    disk: Disk,
    running: Option<Running>,
    frozen: bool,
}

struct Running {
    process: Process,
    main: JoinHandle<()>,
    stop: CancellationToken,
}

/// Returns if every check has passed.
pub fn run() {
    let mut world = World { env: Arc::new(Environment::new()), machines: BTreeMap::new() };
    // Keys come from ring, and would otherwise show in the history only as the odd object's size.
    note!("a sealed value is {:02x?}", ClusterKey::generate().seal("", &[]));
    FOUNDERS.iter().for_each(|name| world.add(name, Role::Scheduler));
    WORKERS.iter().for_each(|name| world.add(name, Role::Worker));
    world.add(GATEWAY, Role::Gateway);

    let mut nemesis = Nemesis::new();
    while world.is_running(GATEWAY) {
        set_current_node("nemesis");
        if true_time() < FAULT_PHASE {
            nemesis.act(&mut world);
        } else if !world.env.faults_ended.is_cancelled() {
            nemesis.heal_all(&mut world);
            world.env.faults_ended.cancel();
        }
        require!(true_time() < MAX_RUN_TIME, Recovers, "some call has never been answered");
        world.turn();
    }
    // The process is about to end, and so can be spared the work of stopping each node.
    std::mem::forget(world);
}

impl World {
    pub fn add(&mut self, name: &str, role: Role) {
        let has_true_clock = role == Role::Scheduler && self.env.has_true_clocks;
        let machine = Machine {
            role,
            uptime: Duration::from_secs(rand::random_range(100..100_000)),
            clock_rate: if has_true_clock { 100 } else { rand::random_range(95..=105) },
            first_date: FIRST_DATE,
            disk: Disk::default(),
            running: None,
            frozen: false,
        };
        self.machines.insert(name.into(), machine);
        self.set_clock(name, if has_true_clock { 0 } else { rand::random_range(-30..=30) });
        self.start(name);
    }

    pub fn remove(&mut self, name: &str) {
        self.lose_power(name);
        self.env.hosts.wipe(name);
        self.machines.remove(name);
    }

    pub fn names(&self, roles: &[Role]) -> Vec<String> {
        let chosen = self.machines.iter().filter(|(_, machine)| roles.contains(&machine.role));
        chosen.map(|(name, _)| name.clone()).collect()
    }

    pub fn is_running(&self, name: &str) -> bool {
        self.machines.get(name).is_some_and(|machine| machine.running.is_some())
    }

    /// Starts its process, unless that runs.
    pub fn start(&mut self, name: &str) {
        let Some(machine) = self.machines.get_mut(name).filter(|it| it.running.is_none()) else {
            return;
        };
        machine.show_clocks();
        let (process, stop) = (Process::new(machine.uptime), CancellationToken::new());
        let (env, own, runtime) = (self.env.clone(), name.to_owned(), process.handle());
        let main = match machine.role {
            Role::Scheduler => {
                runtime.spawn(roles::scheduler(env, own, machine.disk.clone(), stop.clone()))
            }
            Role::Worker => runtime.spawn(roles::worker(env, own, stop.clone())),
            Role::Gateway => runtime.spawn(roles::gateway(env, own)),
        };
        machine.running = Some(Running { process, main, stop });
        self.set_frozen(name, false);
    }

    /// Asks a scheduler or a worker to hand over and end.
    pub fn stop(&self, name: &str) {
        self.machines.get(name).and_then(|it| it.running.as_ref()).inspect(|it| it.stop.cancel());
    }

    pub fn kill(&mut self, name: &str) {
        self.env.network.close(name);
        if let Some(machine) = self.machines.get_mut(name) {
            machine.show_clocks();
            machine.running = None;
        }
    }

    pub fn lose_power(&mut self, name: &str) {
        self.kill(name);
        self.set_frozen(name, true);
        self.env.hosts.lose_power(name);
        let lost = self.machines.get(name).map_or(0, |machine| machine.disk.lose_power());
        if lost > 0 {
            note!("{name} loses {lost} writes that were not synced");
        }
    }

    /// Its process stands still, while its VMs, its fence and its clocks go on.
    pub fn set_frozen(&mut self, name: &str, frozen: bool) {
        if let Some(machine) = self.machines.get_mut(name) {
            machine.frozen = frozen;
            self.env.network.set_silent(name, frozen);
        }
    }

    /// Sets its wall clock this many seconds ahead of the true time.
    pub fn set_clock(&mut self, name: &str, ahead_s: i64) {
        if let Some(machine) = self.machines.get_mut(name) {
            let seconds = (FIRST_DATE + true_time()).as_secs().saturating_add_signed(ahead_s);
            machine.first_date = Duration::from_secs(seconds - machine.uptime.as_secs());
        }
    }

    fn turn(&mut self) {
        system::pass(TURN);
        let mut ended = Vec::new();
        for (name, machine) in &mut self.machines {
            set_current_node(name);
            machine.advance_clock();
            self.env.hosts.tick(name, machine.uptime);
            if let Some(running) = machine.running.as_mut().filter(|_| !machine.frozen) {
                running.process.run_until(machine.uptime, TURN);
                ended.extend(running.main.is_finished().then(|| name.clone()));
            }
        }
        ended.iter().for_each(|name| self.kill(name));
    }
}

impl Machine {
    /// In whole milliseconds, as tokio's timers count, and at its own pace on average.
    fn advance_clock(&mut self) {
        let shown_ms = |time: Duration| (time * self.clock_rate / 100).as_millis();
        let step_ms = shown_ms(true_time()) - shown_ms(true_time() - TURN);
        self.uptime += Duration::from_millis(step_ms.try_into().unwrap_or(u64::MAX));
        self.show_clocks();
    }

    fn show_clocks(&self) {
        system::set_clocks(self.uptime, self.first_date + self.uptime);
    }
}
