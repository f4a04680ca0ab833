//! A group of schedulers, over mutual TLS and on real logs.
