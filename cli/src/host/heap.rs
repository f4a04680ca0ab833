//! Returns a server's freed memory to the kernel.
//!
//! mimalloc does so only in the course of later allocations, so a process that goes quiet after a
//! burst of uploads or restores would keep its peak for good. Returning memory at each free would
//! slow the burst itself, which reuses its buffers.

use std::{hint::black_box, io, thread, time::Duration};

const INTERVAL: Duration = Duration::from_secs(2);

pub fn trim_regularly() -> io::Result<()> {
    let trim = || {
        // mimalloc ignores the request from a thread that has never allocated.
        black_box(Box::new(0_u8));
        loop {
            thread::sleep(INTERVAL);
            mimalloc::collect(true);
        }
    };
    thread::Builder::new().name("heap-trim".into()).spawn::<_, ()>(trim).map(drop)
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::fs::FileExt, time::Instant};

    use super::*;

    #[test]
    fn freed_buffers_leave_an_idle_process() {
        let pagemap = File::open("/proc/self/pagemap").unwrap();
        let is_present = |address: &&u64| {
            let mut entry = [0; 8];
            pagemap.read_exact_at(&mut entry, **address / 4096 * 8).unwrap();
            u64::from_ne_bytes(entry) >> 63 == 1
        };
        let burst = || {
            let buffers = black_box(vec![vec![1_u8; 1 << 20]; 64]);
            Vec::from_iter(buffers.iter().map(|buffer| buffer[1 << 19..].as_ptr().addr() as u64))
        };
        let freed = thread::spawn(burst).join().unwrap();
        trim_regularly().unwrap();
        let deadline = Instant::now() + INTERVAL * 15;
        while freed.iter().filter(is_present).count() > freed.len() / 4 {
            assert!(Instant::now() < deadline, "the process keeps its freed memory");
            thread::sleep(INTERVAL / 10);
        }
    }
}
