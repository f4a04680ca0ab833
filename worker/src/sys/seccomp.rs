//! Seccomp filters that list the system calls which a thread may make, or those which it may not.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW,
    SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, c_long, seccomp_data, sock_filter, sock_fprog,
};
use nix::errno::Errno;

/// Other calling conventions give the same numbers to other calls.
const AUDIT_ARCH_X86_64: u32 = 0xC000_003E;
/// The x32 convention has the same architecture, and numbers its calls from here.
const FIRST_X32_CALL: u32 = 0x4000_0000;
const REFUSE: u32 = SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned();

/// Makes every other system call of this thread fail with `EPERM`, for good. The thread must have
/// set `no_new_privs`.
pub fn allow_only(calls: &[c_long]) -> nix::Result<()> {
    install(calls, SECCOMP_RET_ALLOW, REFUSE)
}

/// Like [`allow_only`], but it is the listed calls that fail. Later threads inherit the filter.
pub fn deny(calls: &[c_long]) -> nix::Result<()> {
    install(calls, REFUSE, SECCOMP_RET_ALLOW)
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small constants")]
fn install(calls: &[c_long], if_listed: u32, otherwise: u32) -> nix::Result<()> {
    let step = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let skip_if = |value: u32| step(BPF_JMP | BPF_JEQ | BPF_K, value, 1, 0);
    let skip_unless = |value: u32| step(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1);
    let answer = |action: u32| step(BPF_RET | BPF_K, action, 0, 0);

    let mut filter = vec![
        load(offset_of!(seccomp_data, arch)),
        skip_if(AUDIT_ARCH_X86_64),
        answer(SECCOMP_RET_KILL_PROCESS),
        load(offset_of!(seccomp_data, nr)),
        step(BPF_JMP | BPF_JGE | BPF_K, FIRST_X32_CALL, 0, 1),
        answer(REFUSE),
    ];
    for call in calls {
        filter.extend([skip_unless(*call as u32), answer(if_listed)]);
    }
    filter.push(answer(otherwise));

    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: The kernel copies the program, which outlives the call.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }).map(drop)
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Read, os::unix::net::UnixDatagram, thread};

    use super::*;

    #[test]
    fn only_the_listed_calls_succeed() {
        let mut zeros = File::open("/dev/zero").unwrap();
        let confined = || {
            nix::sys::prctl::set_no_new_privs().unwrap();
            let to_end = [libc::SYS_futex, libc::SYS_munmap, libc::SYS_madvise, libc::SYS_exit];
            allow_only(&[&[libc::SYS_read][..], &to_end].concat()).unwrap();
            [zeros.read(&mut [0]).err(), File::open("/").err(), UnixDatagram::unbound().err()]
        };
        let errors = thread::scope(|scope| scope.spawn(confined).join().unwrap());
        let errors = errors.map(|error| error.and_then(|it| it.raw_os_error()));
        assert_eq!(errors, [None, Some(libc::EPERM), Some(libc::EPERM)]);
    }

    #[test]
    fn only_the_denied_calls_fail() {
        let confined = || {
            nix::sys::prctl::set_no_new_privs().unwrap();
            deny(&[libc::SYS_socket]).unwrap();
            [File::open("/").err(), UnixDatagram::unbound().err()]
        };
        let errors = thread::spawn(confined).join().unwrap();
        let errors = errors.map(|error| error.and_then(|it| it.raw_os_error()));
        assert_eq!(errors, [None, Some(libc::EPERM)]);
    }
}
