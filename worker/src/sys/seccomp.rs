//! A seccomp filter that lists the system calls which a thread may make.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
    SECCOMP_RET_KILL_PROCESS, c_long, seccomp_data, sock_filter, sock_fprog,
};
use nix::errno::Errno;

/// Other calling conventions give the same numbers to other calls.
const AUDIT_ARCH_X86_64: u32 = 0xC000_003E;

/// Makes every other system call of this thread fail with `EPERM`, for good. The thread must have
/// set `no_new_privs`.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small constants")]
pub fn allow_only(calls: &[c_long]) -> nix::Result<()> {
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
    ];
    for call in calls {
        filter.extend([skip_unless(*call as u32), answer(SECCOMP_RET_ALLOW)]);
    }
    filter.push(answer(SECCOMP_RET_ERRNO | libc::EPERM as u32));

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
}
