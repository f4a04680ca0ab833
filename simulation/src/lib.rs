//! The scheduler and the reconciler under seeded faults.
