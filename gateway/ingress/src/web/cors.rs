//! Lets the pages of the origins that the operator names call the API from a browser.
//!
//! Every call sends its key in a header, so a browser asks before it makes one, and makes it only
//! for a page of such an origin. No cookie opens the API, so credentials are never allowed.

use std::{str::FromStr, time::Duration};

use axum::Router;
use coppice_proto::{Error, Result};
use http::{HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};
use url::Url;

use crate::service::invalid;

/// How long a browser may reuse the answer to its preflight request.
const PREFLIGHT_MAX_AGE: Duration = Duration::from_secs(600);

/// A web page's origin, such as `https://app.example.com`, in the form that browsers send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin(HeaderValue);

/// With no origins, the router stays as it is.
pub fn allow_origins(api: Router, origins: &[Origin]) -> Router {
    if origins.is_empty() {
        return api;
    }
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::list(origins.iter().cloned().map(HeaderValue::from)))
        .allow_methods([Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE])
        // A wildcard would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
        .max_age(PREFLIGHT_MAX_AGE);
    api.layer(cors)
}

impl From<Origin> for HeaderValue {
    fn from(origin: Origin) -> Self {
        origin.0
    }
}

impl FromStr for Origin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let url = Url::parse(text).ok().filter(|it| matches!(it.scheme(), "http" | "https"))?;
            let origin = url.origin().ascii_serialization();
            let is_exact = url.as_str() == format!("{origin}/") && !origin.contains('*');
            HeaderValue::try_from(origin).ok().filter(|_| is_exact)
        };
        parse().map(Self).ok_or_else(|| {
            invalid("give an origin such as https://app.example.com, with no path or wildcard")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_takes_the_form_that_browsers_send() {
        for (given, sent) in [
            ("https://App.Example.com:443/", "https://app.example.com"),
            ("http://localhost:5173", "http://localhost:5173"),
            ("http://[::1]:8080", "http://[::1]:8080"),
        ] {
            assert_eq!(given.parse::<Origin>().unwrap().0, sent);
        }
    }

    #[test]
    fn anything_more_or_less_than_an_origin_is_refused() {
        let wildcards = ["*", "null", "https://*.example.com"];
        let others = ["", "a.test", "file:///a", "https://a.test/app", "https://u@a.test"];
        for text in wildcards.into_iter().chain(others) {
            assert!(text.parse::<Origin>().is_err(), "{text}");
        }
    }
}
