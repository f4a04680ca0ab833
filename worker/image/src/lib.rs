//! Container images and Dockerfiles: all of building a template that needs no VM.
//!
//! ```text
//! Dockerfile, steps or an image ─► Recipe ─► sources ─► Image (registry, layout or archive)
//!                                     │                   │ Base
//! directory ─► pack ─► Context ───────┴──► Plan ◄─────────┘
//!                                           └─► steps, each with the key of its result
//! ```
//!
//! Nothing here runs a step or unpacks a file on the host. Layers and copied files come out as
//! tars, for a guest to unpack.

mod archive;
mod chmod;
mod context;
mod digest;
mod dockerfile;
mod download;
mod error;
#[doc(hidden)]
pub mod fuzzing;
mod image;
mod limits;
mod pattern;
mod plan;
mod unpack;

pub use chmod::SymbolicMode;
pub use context::{Context, Ignore, pack};
pub use digest::Digest;
pub use download::{Checkout, Download, DownloadKind};
pub use error::{Error, Location, Result};
pub use image::{
    AddressPolicy, Credentials, DockerConfig, Image, ImagePrefix, Layer, ManifestCache, Mirror,
    RegistryAccess, Settings, registry_name, registry_of,
};
pub use limits::Budget;
pub use plan::{
    Action, Base, Files, Filter, Mount, MountKind, Placement, Plan, Program, Recipe, Run, Secret,
    Source, Step,
};
pub use unpack::stream;

/// A build's error, if only its base's instructions read a context and it has none. The command
/// line cannot know that beforehand, so it answers these words by sending the context.
pub const ONBUILD_NEEDS_CONTEXT: &str =
    "the base's ONBUILD instructions read the build context, and none was sent";
