//! What each route asks of an API key.
//!
//! A handler gets its [`Caller`] only from the gate, and the gate admits a request only if its route
//! has a [`Permission`]. So a route that states none serves nobody. Which sandboxes a key reaches is
//! a separate question, which is answered where a sandbox's name is resolved.

use std::collections::HashMap;

use axum::{
    Router,
    handler::Handler,
    routing::{MethodFilter, on},
};
use coppice_proto::{Result, cluster::Scope};
use http::Method;

use super::AppState;
use crate::service::Caller;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Read,
    Use,
    Manage,
    /// These two also refuse a key that is limited to a sandbox, to labels or to volumes.
    ReadTenant,
    ManageTenant,
    Admin,
}

/// The permissions of a front's routes.
#[derive(Default)]
pub struct Permissions(HashMap<String, HashMap<Method, Permission>>);

/// A router that takes a handler only together with its permission.
#[derive(Default)]
pub struct ScopedRouter {
    router: Router<AppState>,
    permissions: Permissions,
}

impl Permission {
    pub fn check(self, caller: &Caller) -> Result<()> {
        let scope = match self {
            Self::Read | Self::ReadTenant => Scope::Read,
            Self::Use => Scope::Use,
            Self::Manage | Self::ManageTenant => Scope::Manage,
            Self::Admin => return caller.require_admin(),
        };
        caller.grant().require_scope(scope)?;
        if matches!(self, Self::ReadTenant | Self::ManageTenant) {
            caller.grant().require_whole_tenant("use this route, which is for the whole tenant")?;
        }
        Ok(())
    }
}

impl Permissions {
    pub fn insert(&mut self, method: Method, route: &str, permission: Permission) {
        self.0.entry(route.to_owned()).or_default().insert(method, permission);
    }

    pub fn get(&self, method: &Method, route: &str) -> Option<Permission> {
        self.0.get(route)?.get(method).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Method, &str, Permission)> {
        self.0.iter().flat_map(|(route, methods)| {
            methods.iter().map(move |(method, permission)| (method, route.as_str(), *permission))
        })
    }
}

/// Defines the method that adds a route for each HTTP method.
macro_rules! route_methods {
    ($($name:ident: $method:ident),*) => {$(
        #[must_use]
        pub fn $name<T: 'static>(
            mut self,
            route: &str,
            permission: Permission,
            handler: impl Handler<T, AppState>,
        ) -> Self {
            self.permissions.insert(Method::$method, route, permission);
            self.router = self.router.route(route, on(MethodFilter::$method, handler));
            self
        }
    )*};
}

impl ScopedRouter {
    pub fn new() -> Self {
        Self::default()
    }

    route_methods!(get: GET, post: POST, put: PUT, patch: PATCH, delete: DELETE);

    #[must_use]
    pub fn merge(mut self, other: Self) -> Self {
        for (method, route, permission) in other.permissions.iter() {
            self.permissions.insert(method.clone(), route, permission);
        }
        self.router = self.router.merge(other.router);
        self
    }

    pub fn into_parts(self) -> (Router<AppState>, Permissions) {
        (self.router, self.permissions)
    }
}
