//! What a node tells its operators: logs, traces and metrics.
