//! Requests that meet a crash, a rollback or a limit get an answer that names the cause.

cases! {}
