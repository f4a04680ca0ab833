//! A report with round figures, for tests.

use super::*;

/// 100 s at this rate. A create takes `ms`, and a sandbox lives 10 s and is suspended once.
pub fn stage(rate: f64, ms: u32) -> Stage {
    let count = crate::show::whole(rate * 100.0);
    let operation = |name: &str| Operation {
        name: name.into(),
        succeeded: count,
        p50_ms: ms.into(),
        p99_ms: ms.into(),
        histogram: vec![(u64::from(ms) * 1000, count)],
        timeline: vec![TimeBucket {
            succeeded: count,
            p50_ms: Some(ms.into()),
            ..TimeBucket::default()
        }],
        ..Operation::default()
    };
    let bytes = count * (6 << 20);
    let saves = SnapshotStats {
        count,
        changed_bytes: bytes,
        uploaded_bytes: bytes,
        largest_bytes: 6 << 20,
        chunks: count * 2,
    };
    Stage {
        rate: Some(rate),
        window_s: 100.0,
        took_s: 100.0,
        moment_s: 100.0,
        arrivals: count,
        completed: count,
        operations: ["create", "suspend", "resume", "delete"].map(operation).into(),
        usage: Usage {
            sandboxes: count,
            vm_s: count as f64 * 10.0,
            idle_s: count as f64 * 8.0,
            cpu_s: Some(count as f64 * 0.5),
            guest_memory_mib: Some(40.0),
            saves: [("suspend".into(), saves)].into(),
            restored_bytes: bytes,
        },
        ..Stage::default()
    }
}

pub fn report() -> Report {
    let host = Host { count: 2, cpu_model: "A".into(), cpus: 4, memory_mib: 16_384 };
    Report {
        format: FORMAT,
        release: "0".into(),
        run: "r".into(),
        started_at: Timestamp::from_unix_ms(0),
        url: "http://localhost".into(),
        scenario: "sample".into(),
        description: String::new(),
        scenario_text: String::new(),
        seed: 1,
        target: Target {
            operation: "create".into(),
            percentile: 99.0,
            latency_ms: 1000.0,
            errors_percent: 1.0,
        },
        setting: Environment {
            vmms: ["firecracker".into()].into(),
            sandbox: Size {
                template: "base".into(),
                vcpus: 1,
                memory_mib: 512,
                disk_mib: 4096,
                checkpoint_s: None,
            },
            fleet: Some(Fleet { hosts: vec![host], ..Fleet::default() }),
            ..Environment::default()
        },
        stages: vec![stage(2.0, 250)],
        knee: None,
        memory: Some(Memory {
            mib: 64.0,
            standard_error_mib: 1.0,
            deviation_mib: 0.0,
            readings: 30,
        }),
        interrupted: false,
        strays: Vec::new(),
        unlisted: None,
        unswept: None,
        comparison: None,
    }
}

#[test]
fn a_report_reads_back_however_it_was_saved_and_another_format_is_named() {
    let text = serde_json::to_string_pretty(&report()).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(Report::from_json(&windows).unwrap(), report());
    let error = Report::from_json("{\"format\": 2}").unwrap_err();
    assert_eq!(error.to_string(), "its format is 2, and this coppice reads 1");
}

#[test]
fn a_report_that_has_no_deviation_of_memory_opens() {
    let mut released = serde_json::to_value(report()).unwrap();
    released["memory"].as_object_mut().unwrap().remove("deviation_mib").unwrap();
    assert_eq!(Report::from_json(&released.to_string()).unwrap(), report());
}

#[test]
fn a_comparison_gives_each_change_and_what_else_differed() {
    let mut now = Report { stages: vec![stage(4.0, 500)], ..report() };
    now.compare_with(&report());
    let Comparison { differences, changes, .. } = now.comparison.unwrap();
    assert_eq!(differences, ["The load was 2 a second, and is now 4 a second."]);
    let create = changes.iter().find(|change| change.figure == "create p99").unwrap();
    assert_eq!(create.cells()[1..], ["250 ms", "500 ms", "+100%"]);
    assert_eq!((create.is_better(), changes[0].is_better()), (Some(false), None));
}
