//! A test, where it runs, and which passes it belongs to.

use std::sync::Arc;

use anyhow::Result;
use coppice_tests::{Settings, fleet::Fleet};
use futures::future::LocalBoxFuture;

use crate::site::Site;

/// Lists a topic's tests, each followed by any of the marks that [`Case`] has. They are given a
/// [`Site`], unless the list begins `on Fleet:`.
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
    ($($list:tt)*) => { cases! { on Site: $($list)* } };
}

pub type Test<On> = fn(&On) -> LocalBoxFuture<'_, Result<()>>;

#[derive(Clone, Copy)]
pub enum Body {
    Site(Test<Site>),
    /// Has the fleet to itself, and may break any node.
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
    qemu_only: bool,
}

impl Case {
    pub fn new(module: &str, test: &str, body: Body) -> Self {
        let topic = module.rsplit("::").next().unwrap_or(module);
        let name = format!("{topic}::{test}");
        // The lab VM has no HAProxy, and one processor would not carry a fleet.
        let qemu_only = matches!(body, Body::Fleet(_));
        let lane = if qemu_only { Lane::Fleet } else { Lane::Shared };
        Self { name, body, lane, brief: false, full: false, qemu_only }
    }

    /// Has the shared `coppice dev` to itself, to measure it or to look at its whole store.
    pub fn alone(self) -> Self {
        Self { lane: Lane::Alone, ..self }
    }

    /// Has a second `coppice dev` to itself, on MinIO, and may restart or break either.
    pub fn breakable(self) -> Self {
        Self { lane: Lane::Breakable, ..self }
    }

    /// Has a third `coppice dev` to itself, on an island with servers of our own and no way out.
    pub fn isolated(self) -> Self {
        Self { lane: Lane::Isolated, ..self }
    }

    /// Is part of the short pass too.
    pub fn brief(self) -> Self {
        Self { brief: true, ..self }
    }

    /// Needs a program that the lab VM lacks, and depends on no VMM.
    pub fn qemu_only(self) -> Self {
        Self { qemu_only: true, ..self }
    }

    /// Is too slow for any pass but the full one.
    pub fn full(self) -> Self {
        Self { full: true, ..self }
    }
}

/// The tests of this pass. Those of some lanes take turns, so they are spread evenly among the rest.
pub fn schedule(mut cases: Vec<Case>, settings: &Settings) -> Vec<Case> {
    cases.retain(|case| if settings.brief { case.brief } else { settings.full || !case.full });
    cases.retain(|case| !case.qemu_only || settings.vmm == "qemu");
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
