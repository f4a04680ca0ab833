//! Progress indicators on stderr. They draw only on a terminal, and clear when dropped.

use std::{pin::pin, time::Duration};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::escape;

/// Work that ends within this time shows no indicator.
pub const MOMENT: Duration = Duration::from_millis(500);

pub fn spinner(message: &str) -> ProgressBar {
    start("{spinner} {elapsed} {wide_msg}", None, message)
}

pub fn transfer(message: &str, size: Option<u64>) -> ProgressBar {
    let template = match size {
        Some(_) => "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}",
        None => "{spinner} {msg} {bytes} {bytes_per_sec}",
    };
    start(template, size, message)
}

pub async fn during<T>(message: &str, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    if let Ok(done) = tokio::time::timeout(MOMENT, &mut work).await {
        return done;
    }
    let _spinner = spinner(message);
    work.await
}

fn start(template: &str, size: Option<u64>, message: &str) -> ProgressBar {
    let bar = size
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(ProgressStyle::with_template(template).expect("the templates are fixed"))
        .with_message(escape(message))
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}
