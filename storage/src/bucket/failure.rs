//! Classifies the failures of requests to the store.

use std::{error::Error, io, time::Duration};

use super::issuer::IssueError;
use crate::Outage;

pub(super) enum Failure {
    /// The store works, and has no such object.
    Absent,
    /// The store works, and the object ends before the range asked for starts.
    PastEnd,
    Outage(Outage, String),
}

impl Failure {
    pub fn timed_out(limit: Duration) -> Self {
        Self::Outage(Outage::Slow, format!("no answer within {limit:.1?}"))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Outage(local_outage(&error).unwrap_or(Outage::Unavailable), error.to_string())
    }
}

/// `object_store` keeps the status of an HTTP failure in a private type, so its message is all
/// there is to go by.
const OUTAGE_PATTERNS: [(Outage, &[&str]); 4] = [
    (Outage::NoBucket, &["NoSuchBucket"]),
    (Outage::Full, &["status code: 507", "StorageFull", "QuotaExceeded"]),
    (Outage::Denied, &["status code: 401", "status code: 403", "ExpiredToken", "InvalidToken"]),
    (Outage::Throttling, &["status code: 429", "SlowDown"]),
];
const PAST_END_PATTERNS: [&str; 2] = ["status code: 416", "Wanted range starting at"];

/// The most that is kept of a server's error message, which may be a whole web page.
const MAX_DETAIL_LEN: usize = 600;

impl From<&object_store::Error> for Failure {
    fn from(error: &object_store::Error) -> Self {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};

        let mut detail = describe(error);
        let shows = |patterns: &[&str]| patterns.iter().any(|pattern| detail.contains(pattern));
        let named =
            OUTAGE_PATTERNS.iter().find(|(_, patterns)| shows(patterns)).map(|(outage, _)| *outage);
        let of_issuer = causes(error).find_map(|cause| cause.downcast_ref::<IssueError>());
        let named = of_issuer.map(|error| error.outage).or(named);
        let outage = match (named.or_else(|| causes(error).find_map(local_outage)), error) {
            (Some(outage), _) => outage,
            (None, NotFound { .. }) => return Self::Absent,
            (None, PermissionDenied { .. } | Unauthenticated { .. }) => Outage::Denied,
            (None, _) if shows(&PAST_END_PATTERNS) => return Self::PastEnd,
            (None, _) => Outage::Unavailable,
        };
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL_LEN));
        Self::Outage(outage, detail.replace('\n', " "))
    }
}

/// The error's message, followed by those of its causes that it does not already hold.
pub(super) fn describe(error: &(dyn Error + 'static)) -> String {
    let mut detail = String::new();
    for cause in causes(error).map(ToString::to_string) {
        if !detail.contains(&cause) {
            detail = if detail.is_empty() { cause } else { format!("{detail}: {cause}") };
        }
    }
    detail
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn local_outage(cause: &(dyn Error + 'static)) -> Option<Outage> {
    match cause.downcast_ref::<io::Error>()?.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Some(Outage::Full),
        io::ErrorKind::PermissionDenied => Some(Outage::Denied),
        _ => None,
    }
}
