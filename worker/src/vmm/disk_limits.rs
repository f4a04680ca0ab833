//! How fast a guest may use its disk.

/// Each limit covers reads and writes together, and 0 is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskLimits {
    pub mib_per_s: u32,
    /// Requests a second.
    pub iops: u32,
}

impl DiskLimits {
    /// Firecracker's disk takes one contiguous piece of memory in each request, which is often one
    /// page. So the full bandwidth takes a request for every 4 KiB.
    pub const DEFAULT: Self = Self { mib_per_s: 400, iops: 400 * 256 };

    pub(super) fn bytes_per_s(self) -> u64 {
        u64::from(self.mib_per_s) << 20
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_of_one_page_reach_the_default_bandwidth() {
        assert!(u64::from(DiskLimits::DEFAULT.iops) * 4096 >= DiskLimits::DEFAULT.bytes_per_s());
    }
}
