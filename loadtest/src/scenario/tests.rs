use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;

const HEAD: &str = "[arrivals]\nrate = 2\ncount = 3\n";

#[test]
fn the_six_that_are_shipped_read_the_same_however_they_were_saved() {
    assert_eq!(Scenario::shipped().count(), 6);
    for shipped in Scenario::shipped() {
        let windows = format!("\u{feff}{}", shipped.text.replace('\n', "\r\n"));
        assert_eq!(Scenario::parse(&shipped.name, &windows).as_ref(), Ok(&shipped));
    }
}

#[test]
fn every_key_reaches_the_scenario() {
    let text = r#"
        rounds = 2
        arrivals = { pattern = "even", rate = 0.5, count = 1_000, duration = 90 }
        sandbox = { template = "py", vcpus = 2, env = { A = "b" }, checkpoint_s = 5, failover = true, timeline = 9 }
        limits = { in_flight = 7, timeout = "1m 30s", retry = true }
        target = { operation = "test", percentile = 99.9, latency = "250ms", errors_percent = 0 }
        step = [{ do = "command", name = "test", run = "x", exit_code = 3, contains = "y", repeat = 4 }]
    "#;
    let read = Scenario::parse("a", text).unwrap();
    assert_eq!(read.arrivals.schedule(0).unwrap().count, 45);
    let sandbox = CreateSandbox::default().template("py").vcpus(2).env("A", "b");
    assert_eq!(read.sandbox, sandbox.checkpoint_s(5).failover(true).timeline(9));
    assert_eq!((read.rounds, read.in_flight, read.timeout.as_secs(), read.retry), (2, 7, 90, true));
    assert_eq!(read.target.to_string(), "test p99.9 within 250 ms, and at most 0% failed");
    let script = Script { run: "x".into(), exit_code: 3, expect: None, contains: Some("y".into()) };
    assert_eq!(
        read.steps,
        [Step { name: "test".into(), action: Action::Command(script), repeat: 4 }]
    );
    assert_eq!(read.operations(), ["create", "first_output", "test", "delete"]);
}

#[test]
fn a_mistake_has_its_line_its_key_and_its_reason() {
    for (rest, expected) in [
        ("rate = 3", "4: duplicate key"),
        ("pattern = burst", "4: "),
        ("pattern = 'burst'", "2: `rate`: a burst has none"),
        ("durtion = 5", "4: `durtion`: [arrivals] has no such key; its keys are pattern, rate"),
        ("duration = 'soon'", "4: `duration`: expected a time from 1ms to 7d"),
        ("duration = nan", "4: `duration`: expected a time"),
        ("\n[steps]", "5: `steps`: a scenario has no such key"),
        ("[step]\ndo = 'idle'", "4: `step`: begin each with [[step]]"),
        ("[sandbox]\nvcpus = 0", "5: `vcpus`: expected a whole number from 1 to 32"),
        (
            "[sandbox]\nmemory_mib = '1G'",
            "5: `memory_mib`: expected a whole number from 128 to 262144, with no quotes",
        ),
        ("[sandbox]\nmemory_mib = 129", "5: `memory_mib`: it must be even"),
        ("[sandbox.env]\nA = 1", "5: `A`: expected text"),
        ("[target]\noperation = 'resume'", "5: `operation`: the scenario times no \"resume\""),
        ("[[step]]\n\ndo = 'sleep'", "6: `do`: \"sleep\" is none of command, start"),
        ("[[step]]\ndo = 'suspend'\n[[step]]\ndo = 'idle'", "6: `time`: it is missing"),
        ("[[step]]\ndo = 'suspend'\nrun = 'x'", "6: `run`: a suspend step has no such key"),
        ("[[step]]\ndo = 'command'\nrun = '{{tokn}}'", "6: `run`: {{tokn}} is neither"),
        (
            "[[step]]\ndo = 'command'\nrun = 'x'\nname = 'create'",
            "7: `name`: \"create\" is another",
        ),
        ("[[step]]\ndo = 'resume'", "5: `do`: there is no suspend before"),
        (
            "[[step]]\ndo = 'suspend'\n[[step]]\ndo = 'snapshot'",
            "7: `do`: the sandbox is suspended",
        ),
        ("[[step]]\ndo = 'read'\npath = 'a'", "5: `do`: no step before this one writes"),
        ("[[step]]\ndo = 'restore'", "5: `do`: this sandbox has taken no snapshot"),
    ] {
        let mistake = Scenario::parse("a", &format!("{HEAD}{rest}\n")).unwrap_err().to_string();
        assert!(mistake.starts_with(expected), "{rest}: {mistake}");
    }
    let mistake = |text| Scenario::parse("a", text).unwrap_err().to_string();
    assert!(mistake("").starts_with("1: `rate`: [arrivals] needs one"));
    assert!(mistake("\n[arrivals]\nrate = 1").starts_with("2: `count`: [arrivals] needs this"));
    assert!(mistake("[arrivals]\nrate = 1e5\nduration = '1d'").starts_with("3: `duration`"));
}

#[test]
fn a_key_that_is_misspelt_anywhere_is_found_on_its_own_line() {
    for shipped in Scenario::shipped() {
        let lines = Vec::from_iter(shipped.text.lines().map(String::from));
        let is_in_a_script = |at: usize| lines[..at].concat().matches("'''").count() % 2 == 1;
        for at in (0..lines.len()).filter(|at| lines[*at].contains(" = ") && !is_in_a_script(*at)) {
            let mut lines = lines.clone();
            lines[at].insert(0, 'x');
            let mistake = Scenario::parse("a", &lines.join("\n")).unwrap_err();
            assert_eq!(mistake.line, at + 1, "{}: {mistake}", shipped.name);
        }
    }
}

#[test]
fn a_damaged_file_is_refused_with_one_of_its_lines_or_else_can_be_run() {
    let words = ["0", "-1", "1e308", "inf", "'é'", "[]", "{}", "true", "'7d'", "10000", "'branch'"];
    for seed in 0..1500 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (_, text) = SHIPPED[rng.random_range(0..SHIPPED.len())];
        let mut lines = Vec::from_iter(text.lines().map(String::from));
        for _ in 0..rng.random_range(1..4) {
            let [at, other] = [(); 2].map(|()| rng.random_range(0..lines.len()));
            let key = lines[at].split(' ').next().unwrap_or_default().to_owned();
            match rng.random_range(0..3) {
                0 => lines[at] = format!("{key} = {}", words[other % words.len()]),
                1 => lines.swap(at, other),
                _ => lines[at].clear(),
            }
        }
        match Scenario::parse("a", &lines.join("\n")) {
            Ok(read) => {
                assert!(read.arrivals.schedule(0).is_ok(), "seed {seed}");
                assert!(read.longest_arrival() > read.timeout, "seed {seed}");
            }
            Err(mistake) => assert!((1..=lines.len()).contains(&mistake.line), "seed {seed}"),
        }
    }
}
