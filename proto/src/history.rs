//! A sandbox's history: its stored records, and the service that reads them.

/// The generated code names other packages' messages by paths that mirror the packages' names.
#[allow(clippy::all, clippy::pedantic)]
mod generated {
    mod agent {
        pub use crate::agent as v1;
    }
    mod cluster {
        pub use crate::cluster as v1;
    }
    pub mod history {
        pub mod v1 {
            tonic::include_proto!("coppice.history.v1");
        }
    }
}
pub use generated::history::v1::*;
