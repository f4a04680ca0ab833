//! The CPU features that KVM offers to guests. Hosts with one CPU model can differ in them, through
//! firmware settings, kernel arguments or an outer hypervisor, and a guest that has seen a feature
//! goes on using it after a restore.

use std::{fs::File, io::ErrorKind, os::fd::AsRawFd};

use anyhow::{Context, Result};

use crate::sys::info;

/// `KVM_MAX_CPUID_ENTRIES`.
const MAX_ENTRIES: usize = 256;
const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// The leaf, subleaf, register and mask of each group of bits that counts: instructions, register
/// state and the width of addresses. Bits about speculation are left out, since a microcode or
/// kernel update changes them, and so are bits that only mirror a control register.
///
/// Any change here gives every worker another class, and strands the snapshots of the old one.
const FEATURES: [(u32, u32, usize, u32); 13] = [
    // All but OSXSAVE.
    (0x1, 0, ECX, !(1 << 27)),
    (0x1, 0, EDX, !0),
    // All but two notes on the x87 unit, which kernels have begun to pass on at various times.
    (0x7, 0, EBX, !(1 << 6 | 1 << 13)),
    // All but OSPKE.
    (0x7, 0, ECX, !(1 << 4)),
    // AVX-512's 4VNNIW, 4FMAPS, VP2INTERSECT and FP16; SERIALIZE, TSXLDTRK, CET and AMX.
    (0x7, 0, EDX, 0x03D1_410C),
    // SHA-512, SM3, SM4, RAO-INT, AVX-VNNI, BF16, CMPccXADD, AMX-FP16, AVX-IFMA and LAM.
    (0x7, 1, EAX, 0x04A0_00BF),
    // AVX-VNNI-INT8 and -INT16, AVX-NE-CONVERT, AMX-COMPLEX, PREFETCHI, AVX10 and APX.
    (0x7, 1, EDX, 0x0028_4530),
    // The register state that XSAVE holds, and the forms of that instruction.
    (0xD, 0, EAX, !0),
    (0xD, 1, EAX, 0x1F),
    // All but the performance counters.
    (0x8000_0001, 0, ECX, !(1 << 23)),
    (0x8000_0001, 0, EDX, !0),
    // The widths of physical and virtual addresses.
    (0x8000_0008, 0, EAX, 0xFFFF),
    // CLZERO, RDPRU and WBNOINVD.
    (0x8000_0008, 0, EBX, 0x211),
];

/// `struct kvm_cpuid_entry2`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Entry {
    leaf: u32,
    subleaf: u32,
    flags: u32,
    registers: [u32; 4],
    padding: [u32; 3],
}

/// `struct kvm_cpuid2`, with room for its entries.
#[repr(C)]
struct Table {
    len: u32,
    padding: u32,
    entries: [Entry; MAX_ENTRIES],
}

// The request's size is that of the table without its entries.
nix::ioctl_readwrite_bad!(get_supported_cpuid, nix::request_code_readwrite!(0xAE, 0x05, 8), Table);

/// A digest of this host's features. There is none without a usable KVM or the right to open it:
/// no worker starts then, and `coppice doctor` has other checks that say why.
pub fn host_features() -> Result<Option<String>> {
    let Ok(_) = info::kvm() else { return Ok(None) };
    let kvm = match File::open("/dev/kvm") {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(None),
        opened => opened.context("opening /dev/kvm")?,
    };
    let entries = [Entry::default(); MAX_ENTRIES];
    let mut table = Table { len: MAX_ENTRIES.try_into()?, padding: 0, entries };
    // SAFETY: The table has the kernel's layout, and room for as many entries as it says.
    unsafe { get_supported_cpuid(kvm.as_raw_fd(), &raw mut table) }
        .context("asking KVM for the processor's features")?;
    Ok(Some(digest(&table.entries[..table.len.try_into()?])))
}

fn digest(entries: &[Entry]) -> String {
    let words = FEATURES.map(|(leaf, subleaf, register, mask)| {
        let entry = entries.iter().find(|it| (it.leaf, it.subleaf) == (leaf, subleaf));
        entry.map_or(0, |it| it.registers[register] & mask).to_le_bytes()
    });
    blake3::hash(words.as_flattened()).to_hex()[..8].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_bit(leaf: u32, register: usize, bit: u32) -> String {
        let mut entry = Entry { leaf, ..Entry::default() };
        entry.registers[register] = 1 << bit;
        digest(&[entry])
    }

    #[test]
    fn an_instruction_set_makes_another_class() {
        let (avx, avx512, rtm, amx) = ((1, ECX, 28), (7, EBX, 16), (7, EBX, 11), (7, EDX, 24));
        for (leaf, register, bit) in [avx, avx512, rtm, amx] {
            assert_ne!(with_bit(leaf, register, bit), digest(&[]), "{leaf} {register} {bit}");
        }
    }

    #[test]
    fn a_mitigation_or_the_calling_core_does_not() {
        let (md_clear, flush_l1d, apic_id) = ((7, EDX, 10), (7, EDX, 28), (1, EBX, 24));
        let (amd_ssbd, srso_no) = ((0x8000_0008, EBX, 24), (0x8000_0021, EAX, 29));
        for (leaf, register, bit) in [md_clear, flush_l1d, apic_id, amd_ssbd, srso_no] {
            assert_eq!(with_bit(leaf, register, bit), digest(&[]), "{leaf} {register} {bit}");
        }
    }
}
