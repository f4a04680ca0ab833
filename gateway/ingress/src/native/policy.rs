//! How the gate treats the native API: where its key is, what is audited, and what each route needs.

use std::collections::HashMap;

use coppice_proto::{ApiKey, Result};
use http::{HeaderMap, Method};
use serde_json::json;
use utoipa::openapi::{OpenApi, path::Operation};

use crate::web::{GatePolicy, Permission, Permissions, bearer};

/// The routes with these tags act inside a sandbox. They are frequent, and concern only the tenant.
const UNAUDITED_TAGS: [&str; 2] = ["commands", "files"];

/// What a handler may state, as in `security(("key" = ["manage", "tenant"]))`.
const ROLES: [(&[&str], Permission); 6] = [
    (&["read"], Permission::Read),
    (&["use"], Permission::Use),
    (&["manage"], Permission::Manage),
    (&["read", "tenant"], Permission::ReadTenant),
    (&["manage", "tenant"], Permission::ManageTenant),
    (&["admin"], Permission::Admin),
];

pub struct NativePolicy {
    /// The names of the calls that are audited, by route and method.
    actions: HashMap<String, HashMap<Method, String>>,
}

impl NativePolicy {
    /// A call is audited under its operation id in the OpenAPI document.
    pub fn new(api: &OpenApi) -> Self {
        let mut actions = HashMap::<_, HashMap<_, _>>::new();
        for (method, route, call) in operations(api) {
            let inside = call.tags.iter().flatten().any(|tag| UNAUDITED_TAGS.contains(&&**tag));
            let is_plain_read =
                method == Method::GET && permission(call) != Some(Permission::Admin);
            if let Some(name) = call.operation_id.clone().filter(|_| !inside && !is_plain_read) {
                actions.entry(route.to_owned()).or_default().insert(method, name);
            }
        }
        Self { actions }
    }
}

impl GatePolicy for NativePolicy {
    fn api_key(&self, headers: &HeaderMap) -> Result<ApiKey> {
        bearer(headers)
    }

    fn audit_action(&self, method: &Method, route: &str) -> Option<String> {
        self.actions.get(route)?.get(method).cloned()
    }
}

/// The gate enforces what the OpenAPI document says, so the two cannot disagree.
pub fn permissions(api: &OpenApi) -> Permissions {
    let mut permissions = Permissions::default();
    for (method, route, call) in operations(api) {
        if let Some(permission) = permission(call) {
            permissions.insert(method, route, permission);
        }
    }
    permissions
}

fn permission(call: &Operation) -> Option<Permission> {
    let stated = json!(call.security);
    let known = ROLES.iter().find(|(roles, _)| stated == json!([{"key": roles}]));
    known.map(|(_, permission)| *permission)
}

fn operations(api: &OpenApi) -> impl Iterator<Item = (Method, &str, &Operation)> {
    api.paths.paths.iter().flat_map(|(route, path)| {
        let calls = [
            (Method::GET, &path.get),
            (Method::POST, &path.post),
            (Method::PUT, &path.put),
            (Method::PATCH, &path.patch),
            (Method::DELETE, &path.delete),
        ];
        calls
            .into_iter()
            .filter_map(|(method, call)| Some((method, route.as_str(), call.as_ref()?)))
    })
}
