//! Sandboxes are saved by default, and only when they have changed.

cases! {}
