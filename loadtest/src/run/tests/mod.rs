mod server;

use self::server::{Fault, Server};
use super::*;
use crate::report::{Operation, cause};

/// Two suspends, and then a write that neither has.
const SAVES: &str = r#"
    arrivals = { pattern = "burst", count = 3 }
    limits = { retry = true, timeout = "20s" }
    step = [
        { do = "suspend" }, { do = "resume" }, { do = "suspend" }, { do = "resume" },
        { do = "write", path = "late", kib = 1 }, { do = "read", path = "late" },
    ]
"#;

fn options() -> Options {
    Options { id: "test".into(), seed: 1, ramp: None, stop: CancellationToken::new() }
}

async fn against(fault: Fault, text: &str) -> Report {
    let (server, client) = Server::start(fault).await;
    let report =
        run(&client, Scenario::parse("a", text).unwrap(), options(), &|_| ()).await.unwrap();
    assert!(server.records.lock().sandboxes.is_empty());
    report
}

/// Runs a scenario while the server answers no create after the warm-up's, until `stall` ends.
async fn stalled(text: &str, options: Options, stall: impl AsyncFnOnce(&Server)) -> Report {
    let (server, client) = Server::start(Fault::None).await;
    let on_event = |event: RunEvent| {
        if matches!(event, RunEvent::Activity(what) if what.ends_with("without the load")) {
            server.is_open.send_replace(false);
        }
    };
    let running = run(&client, Scenario::parse("a", text).unwrap(), options, &on_event);
    let stalling = async {
        stall(&server).await;
        server.is_open.send_replace(true);
        std::future::pending().await
    };
    let report = tokio::select! {
        report = running => report,
        never = stalling => never,
    };
    assert!(server.records.lock().sandboxes.is_empty());
    report.unwrap()
}

async fn arrived(server: &Server, count: u64) {
    server.creates.subscribe().wait_for(|creates| *creates > count).await.unwrap();
}

fn causes(report: &Report) -> Vec<(&str, u64)> {
    report.main_stage().errors.iter().map(|it| (it.cause.as_str(), it.count)).collect()
}

#[tokio::test]
async fn a_stall_of_the_server_shows_in_the_percentiles() {
    // The stall ends only when all have come, which a generator that awaited answers would not see.
    let text = "arrivals = { pattern = 'even', rate = 100, count = 101 }";
    let report = stalled(text, options(), async |server| arrived(server, 101).await).await;
    let create = report.main_stage().operation("create").unwrap();
    assert!(
        create.p50_ms >= 500.0 && create.p90_ms >= 900.0 && create.max_ms >= 1000.0,
        "{create:?}"
    );
    assert_eq!((create.succeeded, create.percentile_ms(50.0)), (101, Some(create.p50_ms)));
    assert_eq!(report.setting.figures, GuestKind::Simulated);
}

#[tokio::test]
async fn a_stall_of_the_generator_shows_too_and_is_reported() {
    let text = "arrivals = { pattern = 'even', rate = 100, count = 101 }";
    let block = async |server: &Server| {
        arrived(server, 1).await;
        // This test's runtime has one thread.
        std::thread::sleep(Duration::from_millis(1500));
    };
    let report = stalled(text, options(), block).await;
    assert!(report.main_stage().operation("create").unwrap().p50_ms >= 1000.0);
    assert!(
        report.findings().iter().any(|it| it.text.contains("The generator was itself a limit"))
    );
}

#[tokio::test]
async fn arrivals_beyond_the_bound_are_shed_and_a_timeout_counts_as_its_wait() {
    let text =
        "arrivals = { pattern = 'burst', count = 5 }\nlimits = { in_flight = 2, timeout = 2 }";
    let report = stalled(text, options(), async |_| std::future::pending().await).await;
    assert_eq!(causes(&report), [(cause::SHED, 3), (cause::TIMEOUT, 2)]);
    assert!(report.main_stage().operation("create").unwrap().p50_ms >= 2000.0 && !report.passed());
}

#[tokio::test]
async fn a_create_that_hangs_counts_against_the_first_output_too() {
    let text = "arrivals = { pattern = 'burst', count = 2 }\nlimits = { timeout = 1 }\n\
                step = [{ do = 'command', run = 'true' }]";
    let report = stalled(text, options(), async |_| std::future::pending().await).await;
    let first_output = report.main_stage().operation("first_output").unwrap();
    assert!(first_output.failed == 2 && first_output.p50_ms >= 1000.0, "{first_output:?}");
}

#[tokio::test]
async fn a_failure_that_outlasts_the_target_is_in_the_percentiles() {
    let text = format!("target.latency = '100ms'\n{}", SAVES.replace("20s", "3s"));
    let report = against(Fault::StaysAway, &text).await;
    let slow = |it: &&Operation| it.succeeded == 0 && it.p50_ms >= 1000.0;
    assert_eq!(report.main_stage().operations.iter().find(slow).unwrap().failed, 3);
}

#[tokio::test]
async fn a_run_that_cannot_look_for_strays_does_not_pass() {
    let report = against(Fault::ListsNothing, "arrivals = { pattern = 'burst', count = 1 }").await;
    assert!(report.unlisted.is_some() && !report.passed());
    assert!(report.findings().iter().all(|it| !it.text.contains("nothing lost")));
}

#[tokio::test]
async fn a_stop_waits_for_the_creates_under_way_and_removes_them() {
    let (text, options) = ("arrivals = { pattern = 'burst', count = 4 }", options());
    let stop = options.stop.clone();
    let interrupt = async |server: &Server| {
        arrived(server, 4).await;
        stop.cancel();
    };
    let report = stalled(text, options, interrupt).await;
    assert_eq!((report.main_stage().succeeded("create"), report.main_stage().failed), (4.0, 0));
    assert!(report.interrupted && report.main_stage().cut_short && report.strays.is_empty());
}

#[tokio::test]
async fn lost_answers_are_retried_under_their_keys_with_one_effect() {
    let report = against(Fault::LosesAnswers, SAVES).await;
    let stage = report.main_stage();
    assert_eq!((stage.completed, stage.checks), (3, 15));
    assert_eq!((stage.retried[0].cause.as_str(), stage.retried[0].count), ("unavailable", 3));
    assert!(report.passed());
}

#[tokio::test]
async fn a_create_that_has_two_effects_is_found() {
    let report = against(Fault::CreatesTwice, SAVES).await;
    assert!(report.strays.len() == 3 && !report.passed());
}

#[tokio::test]
async fn a_loss_is_told_from_a_failover_and_from_not_knowing() {
    for (fault, expected) in [
        (Fault::ResumesStale, cause::LOST),
        (Fault::Forgets, cause::LOST),
        (Fault::FailsOverTooFar, cause::LOST),
        (Fault::FailsOver, cause::ROLLED_BACK),
        (Fault::StaysAway, cause::UNVERIFIED),
    ] {
        let timeout = if fault == Fault::StaysAway { "3s" } else { "20s" };
        let text = format!("target.errors_percent = 100\n{}", SAVES.replace("20s", timeout));
        let report = against(fault, &text).await;
        assert_eq!(causes(&report), [(expected, 3)]);
        assert_eq!(report.passed(), fault == Fault::FailsOver);
    }
}

#[tokio::test]
async fn processor_time_leaves_out_the_warm_up_and_what_the_host_uses_anyway() {
    let report = against(Fault::ShowsItsHost, "arrivals = { pattern = 'burst', count = 6 }").await;
    assert!(
        (report.main_stage().cpu_s().unwrap() - 0.5).abs() < 1e-6,
        "{:?}",
        report.main_stage().usage
    );
    assert_eq!(report.setting.fleet.unwrap().idle_cpu_share, Some(0.1));
}
