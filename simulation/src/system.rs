//! The clocks and the randomness that a run sees.
//!
//! This program defines libc's `clock_gettime`, `getrandom` and `syscall` itself. So the standard
//! library, `rand`, ring, openraft and Coppice all get simulated answers, and none needs a seam for
//! it. Until [`install`], all three go to the kernel.

use std::{
    arch::asm,
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use libc::{c_int, c_long, c_uint, c_void, clockid_t, timespec};
use nix::errno::Errno;

/// 2030-01-01, by a clock that is right at the start of a run.
pub const FIRST_DATE: Duration = Duration::from_secs(1_893_456_000);

static SIMULATED: AtomicBool = AtomicBool::new(false);
static RANDOM_STATE: AtomicU64 = AtomicU64::new(0);
static TRUE_MS: AtomicU64 = AtomicU64::new(0);
static UPTIME_MS: AtomicU64 = AtomicU64::new(0);
static DATE_MS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Other threads pass monotonic deadlines to the kernel, so they must have its time.
    static RUNS_THE_NODES: Cell<bool> = const { Cell::new(false) };
}

/// Libraries keep their generators in statics, so a process can do this for one seed only.
pub fn install(seed: u64) {
    RANDOM_STATE.store(seed, Relaxed);
    RUNS_THE_NODES.set(true);
    set_clocks(Duration::ZERO, FIRST_DATE);
    SIMULATED.store(true, Relaxed);
}

/// The time since the run began. No node can see it.
pub fn true_time() -> Duration {
    Duration::from_millis(TRUE_MS.load(Relaxed))
}

pub fn pass(time: Duration) {
    TRUE_MS.fetch_add(millis(time), Relaxed);
}

/// Shows the node that runs next its own machine's clocks.
pub fn set_clocks(uptime: Duration, date: Duration) {
    UPTIME_MS.store(millis(uptime), Relaxed);
    DATE_MS.store(millis(date), Relaxed);
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// SplitMix64.
fn random_word() -> u64 {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    let word = RANDOM_STATE.fetch_add(STEP, Relaxed).wrapping_add(STEP);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// # Safety
///
/// `time` must be valid for a write.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let simulated = match clock {
        _ if !SIMULATED.load(Relaxed) => None,
        libc::CLOCK_REALTIME => Some(&DATE_MS),
        libc::CLOCK_MONOTONIC | libc::CLOCK_BOOTTIME if RUNS_THE_NODES.get() => Some(&UPTIME_MS),
        _ => None,
    };
    let Some(ms) = simulated.map(|ms| ms.load(Relaxed).cast_signed()) else {
        // SAFETY: The system call asks of `time` what this function does.
        let outcome = unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) };
        return if outcome == 0 { 0 } else { -1 };
    };
    // SAFETY: The caller promises that `time` can be written.
    unsafe { time.write(timespec { tv_sec: ms / 1000, tv_nsec: ms % 1000 * 1_000_000 }) };
    0
}

/// # Safety
///
/// `buffer` must be valid for `len` bytes of writes.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, len: usize, flags: c_uint) -> isize {
    // SAFETY: The system call asks of `buffer` what this function does.
    unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags) }.try_into().unwrap_or(-1)
}

/// ring asks for its random bytes this way. libc's function is variadic, but x86-64 passes its
/// arguments as it does these, and the kernel ignores those that a call does not have.
///
/// # Safety
///
/// The arguments must be what the system call requires.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    first: *mut u8,
    second: usize,
    third: usize,
    fourth: usize,
    fifth: usize,
    sixth: usize,
) -> c_long {
    if number == libc::SYS_getrandom && SIMULATED.load(Relaxed) {
        for index in 0..second {
            // SAFETY: That call takes a buffer and its length.
            unsafe { first.add(index).write(random_word().to_le_bytes()[0]) };
        }
        return second.try_into().unwrap_or(-1);
    }
    let outcome: c_long;
    // SAFETY: These are the registers of the kernel's convention, and the caller vouches for them.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => outcome,
            in("rdi") first, in("rsi") second, in("rdx") third,
            in("r10") fourth, in("r8") fifth, in("r9") sixth,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    match c_int::try_from(outcome) {
        Ok(negated @ -4095..0) => {
            Errno::set_raw(-negated);
            -1
        }
        _ => outcome,
    }
}
