//! Lets QEMU discard a guest's freed pages without touching the memory file.
//!
//! QEMU punches a hole in the file first, and drops its private pages only if that succeeds. Other
//! VMs share the file, so the punch must report success and do nothing. QEMU punches no other file,
//! since its disk has neither discard nor write-zeroes.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
    seccomp_data, sock_filter, sock_fprog,
};
use nix::errno::Errno;

/// Applies to this thread and its children for good. The thread must have set `no_new_privs`.
///
/// The filter grants nothing, so it need not check the calling convention.
#[expect(clippy::cast_possible_truncation, reason = "small constants")]
pub fn ignore_hole_punches() -> nix::Result<()> {
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let skip_unless = |value: u32, steps: u8| step(BPF_JMP | BPF_JEQ | BPF_K, value, steps);
    let answer = |action: u32| step(BPF_RET | BPF_K, action, 0);
    let mut filter = [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_fallocate as u32, 3),
        load(offset_of!(seccomp_data, args) + size_of::<u64>()),
        skip_unless((libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE) as u32, 1),
        // An error number of zero makes the call return zero.
        answer(SECCOMP_RET_ERRNO),
        answer(SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: The kernel copies the program, which outlives the call.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }).map(drop)
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use nix::{
        fcntl::{FallocateFlags, fallocate},
        sys::prctl,
    };

    use super::*;

    #[test]
    fn a_punch_succeeds_and_leaves_the_file_as_it_was() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, [7; 4096]).unwrap();
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        thread::scope(|scope| {
            scope.spawn(|| {
                prctl::set_no_new_privs().unwrap();
                ignore_hole_punches().unwrap();
                fallocate(&file, punch, 0, 4096).unwrap();
                fallocate(&file, FallocateFlags::empty(), 0, 8192).unwrap();
            });
        });
        assert_eq!(fs::read(&file).unwrap(), [[7; 4096], [0; 4096]].concat());
    }
}
