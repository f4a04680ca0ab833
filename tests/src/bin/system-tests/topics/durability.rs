//! What was answered survives a crash, and every role starts after one.

cases! {}
