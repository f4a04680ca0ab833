//! A test, where it runs, and which passes it belongs to.

use std::sync::Arc;

use anyhow::Result;
use coppice_tests::{Settings, fleet::Fleet};
use futures::future::LocalBoxFuture;

use crate::test_env::TestEnv;

/// Lists a topic's tests, each followed by any of the marks that [`Case`] has. They are given a
/// [`TestEnv`], unless the list begins `on Fleet:`.
macro_rules! cases {
    (on $place:ident: $($test:ident $(.$mark:ident())*,)*) => {
        pub fn cases() -> Vec<$crate::case::Case> {
            use $crate::case::{Body, Case};
            vec![$(
                Case::new(module_path!(), stringify!($test), Body::$place(|t| Box::pin($test(t))))
                    $(.$mark())*
            ),*]
        }
    };
    ($($list:tt)*) => { cases! { on TestEnv: $($list)* } };
}

pub type Test<On> = fn(&On) -> LocalBoxFuture<'_, Result<()>>;

#[derive(Clone, Copy)]
pub enum Body {
    TestEnv(Test<TestEnv>),
    /// The test has the fleet to itself, and may break any node.
    Fleet(Test<Arc<Fleet>>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Shared,
    Alone,
    Breakable,
    Isolated,
    Fleet,
}

pub struct Case {
    pub name: String,
    pub body: Body,
    pub lane: Lane,
    brief: bool,
    full: bool,
    suite: bool,
    /// The one VMM that it runs on.
    only_on: Option<&'static str>,
}

impl Case {
    pub fn new(module: &str, test: &str, body: Body) -> Self {
        let topic = module.rsplit("::").next().unwrap_or(module);
        let name = format!("{topic}::{test}");
        let (lane, only_on) = match body {
            Body::TestEnv(_) => (Lane::Shared, None),
            // The lab VM has no HAProxy, and one CPU would not carry a fleet.
            Body::Fleet(_) => (Lane::Fleet, Some("qemu")),
        };
        Self { name, body, lane, brief: false, full: false, suite: false, only_on }
    }

    /// Gives the test the shared `coppice dev` to itself, to measure it or to look at its whole
    /// store.
    pub fn alone(self) -> Self {
        Self { lane: Lane::Alone, ..self }
    }

    /// Gives the test a second `coppice dev` on S3 to itself. It may restart or break either.
    pub fn breakable(self) -> Self {
        Self { lane: Lane::Breakable, ..self }
    }

    /// Gives the test a third `coppice dev` to itself, in a network namespace with our own
    /// servers and no route out.
    pub fn isolated(self) -> Self {
        Self { lane: Lane::Isolated, ..self }
    }

    /// Is part of the brief pass too. That runs every test in the isolated lane, which has no S3.
    pub fn brief(self) -> Self {
        Self { brief: true, ..self }
    }

    /// For a test that needs a program which the lab VM lacks, and does not depend on the VMM.
    pub fn qemu_only(self) -> Self {
        Self { only_on: Some("qemu"), ..self }
    }

    /// For a test that runs a [`Suite`](crate::suite::Suite). `cargo xtask test` runs these on QEMU
    /// while the lab VM leaves a core free, except on the fleet, which is too slow to start twice.
    pub fn suite(self) -> Self {
        Self { suite: self.lane != Lane::Fleet, ..self.qemu_only() }
    }

    /// For a test of behaviour that is specific to Firecracker.
    pub fn firecracker_only(self) -> Self {
        Self { only_on: Some("firecracker"), ..self }
    }

    /// For a test that is too slow for any pass but the full one.
    pub fn full(self) -> Self {
        Self { full: true, ..self }
    }
}

/// The tests of this pass. Those of some lanes take turns, so they are spread evenly among the rest.
pub fn schedule(mut cases: Vec<Case>, settings: &Settings) -> Vec<Case> {
    cases.retain(|case| if settings.brief { case.brief } else { settings.full || !case.full });
    cases.retain(|case| case.only_on.is_none_or(|vmm| settings.vmm == vmm));
    cases.retain(|case| settings.suites.is_none_or(|wanted| case.suite == wanted));
    if settings.brief {
        // In the lab VM, each further `coppice dev` takes minutes to boot its template.
        cases.iter_mut().for_each(|case| case.lane = Lane::Isolated);
    }
    cases.sort_by_key(|case| case.lane);
    let mut from = |lane| cases.split_off(cases.partition_point(|case| case.lane < lane));
    for lane in [Lane::Fleet, Lane::Isolated, Lane::Breakable].map(&mut from).into_iter().rev() {
        let (others, turns) = (cases.len(), lane.len());
        for (turn, case) in lane.into_iter().enumerate() {
            cases.insert(turn * others / turns + turn, case);
        }
    }
    cases
}
