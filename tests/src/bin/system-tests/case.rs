//! A test, where it runs, and which passes it belongs to.

use anyhow::Result;
use coppice_tests::Settings;
use futures::future::LocalBoxFuture;

use crate::site::Site;

/// Lists a topic's tests, each followed by any of the marks that [`Case`] has.
macro_rules! cases {
    ($($test:ident $(.$mark:ident())*,)*) => {
        pub fn cases() -> Vec<$crate::case::Case> {
            vec![$(
                $crate::case::Case::new(module_path!(), stringify!($test), |t| Box::pin($test(t)))
                    $(.$mark())*
            ),*]
        }
    };
}

type Body = fn(&Site) -> LocalBoxFuture<'_, Result<()>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Shared,
    Alone,
    Breakable,
}

pub struct Case {
    pub name: String,
    pub body: Body,
    pub lane: Lane,
    brief: bool,
    full: bool,
}

impl Case {
    pub fn new(module: &str, test: &str, body: Body) -> Self {
        let topic = module.rsplit("::").next().unwrap_or(module);
        let name = format!("{topic}::{test}");
        Self { name, body, lane: Lane::Shared, brief: false, full: false }
    }

    /// Has the shared `coppice dev` to itself, to measure it or to look at its whole store.
    pub fn alone(self) -> Self {
        Self { lane: Lane::Alone, ..self }
    }

    /// Has a second `coppice dev` to itself, on MinIO, and may restart or break either.
    pub fn breakable(self) -> Self {
        Self { lane: Lane::Breakable, ..self }
    }

    /// Is part of the short pass too.
    pub fn brief(self) -> Self {
        Self { brief: true, ..self }
    }

    /// Is too slow for any pass but the full one.
    pub fn full(self) -> Self {
        Self { full: true, ..self }
    }
}

/// The tests of this pass. The breakable ones take turns, so they are spread evenly among the rest.
pub fn schedule(mut cases: Vec<Case>, settings: &Settings) -> Vec<Case> {
    cases.retain(|case| if settings.brief { case.brief } else { settings.full || !case.full });
    cases.sort_by_key(|case| case.lane);
    let breakable = cases.split_off(cases.partition_point(|case| case.lane != Lane::Breakable));
    let (others, turns) = (cases.len(), breakable.len());
    for (turn, case) in breakable.into_iter().enumerate() {
        cases.insert(turn * others / turns + turn, case);
    }
    cases
}
