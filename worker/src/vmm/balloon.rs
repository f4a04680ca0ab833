//! Free page reporting, by which a guest returns the memory that it has freed.
//!
//! A guest has a balloon device that is never inflated. Its kernel takes free blocks off their
//! lists, names them to the VMM, and puts them back only once the VMM has discarded them. So no
//! page is discarded while it is in use. Free page *hinting* does not wait like that, and is never
//! turned on.
//!
//! A snapshot stores a discarded page as zeros. The guest's kernel assumes nothing about a free
//! page's content, and the first write to the page puts all of it into the next save. That would
//! not hold with `init_on_free`, because under QEMU a discarded page reads as the memory file does.

use coppice_proto::cluster::Size;

use super::pagemap::PAGE;

/// Firecracker needs up to one mapping for each block of a restored guest, and `vm.max_map_count`
/// allows 65,530 by default. That takes every second block to be free and no other.
const MAX_BLOCKS: u64 = 32 << 10;
/// The kernel's largest free blocks have 2 to this power of pages.
const MAX_ORDER: u32 = 10;

/// Sets the smallest block that the guest reports. The kernel's default of 2 MiB would leave much
/// of a fragmented guest's free memory on the host.
pub fn kernel_arg(size: Size) -> String {
    format!("page_reporting.page_reporting_order={}", order(size.memory_bytes()))
}

fn order(memory_bytes: u64) -> u32 {
    (memory_bytes / PAGE).div_ceil(MAX_BLOCKS).next_power_of_two().ilog2().min(MAX_ORDER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_guest_reports_larger_blocks() {
        let orders = [128, 256, 512, 513, 4096, 131_072, 262_144].map(|mib| order(mib << 20));
        assert_eq!(orders, [0, 1, 2, 3, 5, 10, 10]);
    }
}
