//! What the worker serves to the ingress and to monitoring. Template builds are served by
//! [`crate::template`].

pub mod history;
pub mod network_log;
pub mod probe;
pub mod proxy;
pub mod timeline;
