use std::time::{Duration, Instant};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::store::{FollowerId, LogId, Next, Piece, STALL_TIMEOUT, Source, Store};

const LOG_LIMIT: usize = 12_000;
const TOTAL_LIMIT: usize = 20_000;

#[derive(Clone, Debug)]
enum Step {
    Write(Source, char, usize),
    Read,
    /// Follows again from one of the positions handed out so far.
    Reconnect(prop::sample::Index),
    Stall,
}

/// A log beside all that was ever written to it, and a follower that checks what it gets.
struct Model {
    id: LogId,
    written: String,
    sources: Vec<Source>,
    follower: FollowerId,
    position: usize,
    handed_out: Vec<usize>,
    gaps: u64,
}

impl Model {
    fn new(store: &mut Store, now: Instant) -> Self {
        let id = store.create();
        let (written, sources, follower) = (String::new(), Vec::new(), store.follow(id, 0, now));
        Self { id, written, sources, follower, position: 0, handed_out: vec![0], gaps: 0 }
    }

    fn write(&mut self, store: &mut Store, source: Source, text: &str, now: Instant) {
        while store.trim(self.id, now).is_some() {
            assert!(self.read(store, now), "a writer waits for a follower with nothing to read");
        }
        store.append(self.id, source, text.into(), now);
        self.written += text;
        self.sources.resize(self.written.len(), source);
    }

    fn read(&mut self, store: &mut Store, now: Instant) -> bool {
        let Next::Piece(piece, end) = store.next(self.id, self.follower, now) else {
            assert_eq!(self.position, self.written.len());
            return false;
        };
        let range = self.position..usize::try_from(end).unwrap();
        assert!(!range.is_empty() && self.written.is_char_boundary(range.end));
        match piece {
            Piece::Gap(bytes) => {
                assert_eq!(bytes, range.len() as u64);
                self.gaps += bytes;
            }
            Piece::Output(source, bytes) => {
                assert_eq!(bytes, self.written[range.clone()]);
                assert!(self.sources[range.clone()].iter().all(|&written| written == source));
            }
        }
        self.position = range.end;
        self.handed_out.push(range.end);
        true
    }

    fn reconnect(&mut self, store: &mut Store, position: usize, now: Instant) {
        store.unfollow(self.id, self.follower);
        self.follower = store.follow(self.id, position as u64, now);
        self.position = position;
    }

    /// How many bytes a new follower would get.
    fn kept(&mut self, store: &mut Store, now: Instant) -> usize {
        self.reconnect(store, 0, now);
        self.gaps = 0;
        while self.read(store, now) {}
        self.written.len() - usize::try_from(self.gaps).unwrap()
    }
}

fn steps(disruptions: u32) -> impl Strategy<Value = Vec<(usize, Step)>> {
    let source = prop::sample::select(&[Source::Stdout, Source::Stderr][..]);
    let write = (source, any::<char>(), prop_oneof![1..8usize, 500..2000usize]);
    let step = prop_oneof![
        8 => write.prop_map(|(source, character, count)| Step::Write(source, character, count)),
        4 => Just(Step::Read),
        disruptions => any::<prop::sample::Index>().prop_map(Step::Reconnect),
        disruptions => Just(Step::Stall),
    ];
    vec((0..3usize, step), 0..120)
}

fn play(steps: Vec<(usize, Step)>) -> (Store, [Model; 3], Instant) {
    let (mut store, mut now) = (Store::new(LOG_LIMIT, TOTAL_LIMIT), Instant::now());
    let mut models = [(); 3].map(|()| Model::new(&mut store, now));
    for (index, step) in steps {
        let model = &mut models[index];
        match step {
            Step::Write(source, character, count) => {
                model.write(&mut store, source, &character.to_string().repeat(count), now);
            }
            Step::Read => drop(model.read(&mut store, now)),
            Step::Reconnect(at) => model.reconnect(&mut store, *at.get(&model.handed_out), now),
            Step::Stall => now += STALL_TIMEOUT,
        }
    }
    for model in &mut models {
        while model.read(&mut store, now) {}
    }
    (store, models, now)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_byte_comes_once_or_is_counted_in_a_gap_and_limits_hold(steps in steps(1)) {
        let (mut store, mut models, now) = play(steps);
        for model in &models {
            prop_assert_eq!(store.trim(model.id, now), None);
        }
        let kept = models.each_mut().map(|model| model.kept(&mut store, now));
        prop_assert!(kept.iter().all(|&bytes| bytes <= LOG_LIMIT));
        prop_assert!(kept.iter().sum::<usize>() <= TOTAL_LIMIT);
    }

    #[test]
    fn a_follower_that_keeps_reading_sees_no_gap(steps in steps(0)) {
        prop_assert!(play(steps).1.iter().all(|model| model.gaps == 0));
    }
}

#[test]
fn a_stalled_follower_holds_its_command_only_for_a_time() {
    let (mut store, start) = (Store::new(LOG_LIMIT, TOTAL_LIMIT), Instant::now());
    let mut model = Model::new(&mut store, start);
    // A long silence is no stall.
    let now = start + Duration::from_secs(3600);
    for _ in 0..3 {
        model.write(&mut store, Source::Stdout, &"x".repeat(5000), now);
    }
    assert_eq!(store.trim(model.id, now), Some(now + STALL_TIMEOUT));
    assert_eq!(store.trim(model.id, now + STALL_TIMEOUT), None);
    assert_eq!(store.next(model.id, model.follower, now), Next::Piece(Piece::Gap(5000), 5000));
}

#[test]
fn ended_commands_lose_their_output_first() {
    let (mut store, now) = (Store::new(LOG_LIMIT, TOTAL_LIMIT), Instant::now());
    let mut models = [(); 3].map(|()| Model::new(&mut store, now));
    for (index, bytes) in [10_000, 5000, 6000].into_iter().enumerate() {
        models[index].write(&mut store, Source::Stdout, &"x".repeat(bytes), now);
        models[index].read(&mut store, now);
        if index == 1 {
            store.close(models[index].id);
        }
    }
    assert_eq!(models.map(|mut model| model.kept(&mut store, now)), [10_000, 0, 6000]);
}

#[test]
fn tiny_writes_are_merged_or_charged_overhead() {
    for (second, kept) in [(Source::Stdout, 2000..2001), (Source::Stderr, 1..100)] {
        let (mut store, now) = (Store::new(LOG_LIMIT, TOTAL_LIMIT), Instant::now());
        let mut model = Model::new(&mut store, now);
        for source in [Source::Stdout, second].repeat(1000) {
            model.write(&mut store, source, "x", now);
        }
        assert!(kept.contains(&model.kept(&mut store, now)));
    }
}
