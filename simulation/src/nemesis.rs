//! Chooses the faults of a run, and when each ends.

use std::time::Duration;

use coppice_mesh::Role::{self, Gateway, Scheduler, Worker};

use crate::{
    history::{CoveragePoint, cover, note},
    network::CallFaults,
    random::{chance, millis, one_of, weighted},
    system::true_time,
    world::World,
};

const ANY: &[Role] = &[Scheduler, Worker, Gateway];
const SERVERS: &[Role] = &[Scheduler, Worker];

const MAX_CLOCK_JUMP_S: i64 = 600;
const OPERATOR_DELAY: Duration = Duration::from_secs(8);

type Fault = fn(&mut Nemesis, &mut World);
type Repair = Box<dyn FnOnce(&mut World)>;

const FAULTS: &[(u32, Fault)] = &[
    (4, Nemesis::kill),
    (3, Nemesis::cut_power),
    (1, Nemesis::black_out),
    (1, Nemesis::stop_scheduler),
    (3, Nemesis::shut_down_host),
    (2, Nemesis::exhaust_memory),
    (2, Nemesis::freeze),
    (4, Nemesis::isolate),
    (2, Nemesis::cut_one_path),
    (3, Nemesis::inject_call_faults),
    (1, Nemesis::jump_clock),
    (1, Nemesis::crash_vm),
    (1, Nemesis::inject_store_faults),
    (2, Nemesis::lose_worker),
    (1, Nemesis::lose_scheduler),
];

pub struct Nemesis {
    /// Each run uses only some kinds of fault, since with too many the cluster makes no progress.
    faults: Vec<(u32, Fault)>,
    longest_pause_ms: u64,
    next: Duration,
    repairs: Vec<(Duration, Repair)>,
}

impl Nemesis {
    pub fn new() -> Self {
        let kept = rand::random_range(0..FAULTS.len());
        let faults = FAULTS.iter().enumerate().filter(|&(index, _)| index == kept || chance(65));
        Self {
            faults: faults.map(|(_, &fault)| fault).collect(),
            longest_pause_ms: rand::random_range(2000..=6000),
            next: millis(0..=4000),
            repairs: Vec::new(),
        }
    }

    pub fn act(&mut self, world: &mut World) {
        let now = true_time();
        self.repairs.extract_if(.., |(due, _)| *due <= now).for_each(|(_, repair)| repair(world));
        if self.next <= now {
            self.next = now + millis(100..=self.longest_pause_ms);
            weighted(&self.faults)(self, world);
        }
    }

    pub fn heal_all(&mut self, world: &mut World) {
        self.repairs.drain(..).for_each(|(_, repair)| repair(world));
        // A deadline set while a leader's clock was ahead is not due until the clocks get there, so
        // move them all ahead.
        world.names(SERVERS).iter().for_each(|name| world.set_clock(name, MAX_CLOCK_JUMP_S));
        note!("the faults have ended");
    }

    /// Logs a fault, and schedules `repair` to end it: either soon, or after every timeout has
    /// expired.
    fn inject(&mut self, what: String, repair: impl FnOnce(&mut World) + 'static) {
        let time = if chance(50) { millis(20..=2000) } else { millis(2000..=12_000) };
        note!("{what}, for {time:.1?}");
        let repair = move |world: &mut World| {
            note!("no longer: {what}");
            repair(world);
        };
        self.repairs.push((true_time() + time, Box::new(repair)));
    }

    fn kill(&mut self, world: &mut World) {
        let name = victim(world, SERVERS);
        cover(if is_worker(world, &name) {
            CoveragePoint::WorkerKilled
        } else {
            CoveragePoint::SchedulerKilled
        });
        world.kill(&name);
        self.inject(format!("{name} is killed"), move |world| world.start(&name));
    }

    fn cut_power(&mut self, world: &mut World) {
        let name = victim(world, SERVERS);
        if is_worker(world, &name) {
            cover(CoveragePoint::HostRebooted);
        }
        world.lose_power(&name);
        self.inject(format!("{name} has no power"), move |world| world.start(&name));
    }

    fn black_out(&mut self, world: &mut World) {
        cover(CoveragePoint::Blackout);
        let names = world.names(if chance(50) { SERVERS } else { &[Scheduler] });
        names.iter().for_each(|name| world.lose_power(name));
        let what = format!("{} have no power", names.join(", "));
        self.inject(what, move |world| names.iter().for_each(|name| world.start(name)));
    }

    fn stop_scheduler(&mut self, world: &mut World) {
        cover(CoveragePoint::SchedulerStopped);
        let name = victim(world, &[Scheduler]);
        world.stop(&name);
        self.inject(format!("{name} is shut down"), move |world| {
            world.kill(&name);
            world.start(&name);
        });
    }

    /// The host powers off once its worker has ended, or when the time for that is up.
    fn shut_down_host(&mut self, world: &mut World) {
        let name = victim(world, &[Worker]);
        world.stop(&name);
        self.inject(format!("{name}'s host shuts down"), move |world| {
            world.lose_power(&name);
            world.start(&name);
        });
    }

    fn exhaust_memory(&mut self, world: &mut World) {
        let name = victim(world, &[Worker]);
        world.env.hosts.set_short_of_memory(&name, true);
        let what = format!("{name} is short of memory");
        self.inject(what, move |world| world.env.hosts.set_short_of_memory(&name, false));
    }

    fn freeze(&mut self, world: &mut World) {
        cover(CoveragePoint::Freeze);
        let name = victim(world, SERVERS);
        world.set_frozen(&name, true);
        self.inject(format!("{name} is frozen"), move |world| world.set_frozen(&name, false));
    }

    fn isolate(&mut self, world: &mut World) {
        let name = victim(world, ANY);
        // A worker that users can still reach is the harder case.
        let others = world.names(if chance(50) { ANY } else { &[Scheduler] });
        self.cut(world, name, others);
    }

    fn cut_one_path(&mut self, world: &mut World) {
        let name = victim(world, &[Scheduler]);
        let other = one_of(world.names(ANY).into_iter().filter(|other| *other != name));
        self.cut(world, name, Vec::from_iter(other));
    }

    fn cut(&mut self, world: &World, name: String, mut others: Vec<String>) {
        others.retain(|other| *other != name);
        let (out, back, what) = weighted(&[
            (3, (true, true, "is cut off from")),
            (1, (true, false, "cannot send to")),
            (1, (false, true, "cannot hear from")),
        ]);
        cover(if out == back { CoveragePoint::Partition } else { CoveragePoint::OneWayPartition });
        let mut paths = Vec::new();
        for other in &others {
            paths.extend(out.then(|| (name.clone(), other.clone())));
            paths.extend(back.then(|| (other.clone(), name.clone())));
        }
        paths.iter().for_each(|(from, to)| world.env.network.cut(from, to));
        self.inject(format!("{name} {what} {others:?}"), move |world| {
            paths.iter().for_each(|(from, to)| world.env.network.heal(from, to));
        });
    }

    fn inject_call_faults(&mut self, world: &mut World) {
        let [lost, answers_lost, repeated, delayed] =
            [(); 4].map(|()| if chance(60) { rand::random_range(1..=30) } else { 0 });
        let call_faults = CallFaults { lost, answers_lost, repeated, delayed: delayed / 2 };
        world.env.network.set_call_faults(call_faults);
        let clear = |world: &mut World| world.env.network.set_call_faults(CallFaults::default());
        self.inject(format!("calls suffer {call_faults:?}"), clear);
    }

    fn jump_clock(&mut self, world: &mut World) {
        cover(CoveragePoint::ClockJump);
        let roles = if world.env.has_true_clocks { &[Worker] } else { SERVERS };
        let (name, ahead_s) =
            (victim(world, roles), rand::random_range(-MAX_CLOCK_JUMP_S..=MAX_CLOCK_JUMP_S));
        world.set_clock(&name, ahead_s);
        let what = format!("{name}'s wall clock is {ahead_s} s ahead");
        self.inject(what, move |world| world.set_clock(&name, 0));
    }

    fn crash_vm(&mut self, world: &mut World) {
        world.env.hosts.crash_a_vm(&victim(world, &[Worker]));
    }

    fn inject_store_faults(&mut self, world: &mut World) {
        let name = victim(world, &[Worker]);
        world.env.hosts.set_failure_rate(&name, 60);
        let what = format!("starts and uploads fail on {name}");
        self.inject(what, move |world| world.env.hosts.set_failure_rate(&name, 0));
    }

    /// The operator will declare it lost. Half the time that is a mistake, and it comes back.
    fn lose_worker(&mut self, world: &mut World) {
        if !world.env.hosts.abandoned().is_empty() {
            return;
        }
        let name = victim(world, &[Worker]);
        world.env.hosts.abandon(&name);
        world.add("w4", Worker);
        note!("w4 joins, and {name} is given up");
        if chance(50) {
            note!("{name} is destroyed");
            world.remove(&name);
        } else {
            self.cut(world, name, world.names(&[Scheduler]));
            // For long enough that the operator acts.
            self.repairs.last_mut().into_iter().for_each(|(due, _)| *due += OPERATOR_DELAY);
        }
    }

    /// Only once the group has been founded, for which it needs every founder.
    fn lose_scheduler(&mut self, world: &mut World) {
        let (name, env) = (victim(world, &[Scheduler]), &world.env);
        if env.network.leader().is_some()
            && env.replacement.set((name.clone(), "s4".into())).is_ok()
        {
            note!("{name} is destroyed, and s4 waits to take its place");
            world.remove(&name);
            world.add("s4", Scheduler);
        }
    }
}

/// Picks a node to fail. The leader is more likely than any other.
fn victim(world: &World, roles: &[Role]) -> String {
    let names = world.names(roles);
    let leader = world.env.network.leader().filter(|it| names.contains(it) && chance(20));
    leader.or_else(|| one_of(names)).expect("every role has a machine")
}

fn is_worker(world: &World, name: &String) -> bool {
    world.names(&[Worker]).contains(name)
}
