//! A host that runs short of memory loses no sandbox.

cases! {}
