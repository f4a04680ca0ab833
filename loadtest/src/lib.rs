//! Load for a cluster, and simulated workers to carry it.
