//! How the gate treats the native API: where its key is, what is audited, and what needs an admin.

use std::collections::HashMap;

use coppice_proto::{ApiKey, Result};
use http::{HeaderMap, Method};
use utoipa::openapi::OpenApi;

use crate::web::{GatePolicy, bearer};

/// The routes with these tags act inside a sandbox. They are frequent, and concern only the tenant.
const UNAUDITED_TAGS: [&str; 2] = ["commands", "files"];

pub struct NativePolicy {
    /// The names of the calls that are audited, by route and method.
    actions: HashMap<String, Vec<(Method, String)>>,
}

impl NativePolicy {
    /// A call is audited under its operation id in the OpenAPI document.
    pub fn new(api: &OpenApi) -> Self {
        let actions = api.paths.paths.iter().map(|(route, path)| {
            let calls = [
                (Method::GET, path.get.as_ref().filter(|_| is_admin_route(route))),
                (Method::POST, path.post.as_ref()),
                (Method::PUT, path.put.as_ref()),
                (Method::PATCH, path.patch.as_ref()),
                (Method::DELETE, path.delete.as_ref()),
            ];
            let audited = calls.into_iter().filter_map(|(method, call)| {
                let inside =
                    call?.tags.iter().flatten().any(|tag| UNAUDITED_TAGS.contains(&&**tag));
                Some((method, call?.operation_id.clone().filter(|_| !inside)?))
            });
            (route.clone(), audited.collect())
        });
        Self { actions: actions.collect() }
    }
}

impl GatePolicy for NativePolicy {
    fn api_key(&self, headers: &HeaderMap) -> Result<ApiKey> {
        bearer(headers)
    }

    fn audit_action(&self, method: &Method, route: &str) -> Option<String> {
        self.actions.get(route)?.iter().find(|(it, _)| it == method).map(|(_, it)| it.clone())
    }

    fn needs_admin(&self, route: &str) -> bool {
        is_admin_route(route)
    }
}

fn is_admin_route(route: &str) -> bool {
    route.starts_with("/v1/cluster")
}
