//! A worker whose host shuts down hands its sandboxes over first.

cases! { on Fleet: }
