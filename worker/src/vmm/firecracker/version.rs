//! Firecracker's versions, and what Coppice must know of each.

use anyhow::{Context, Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    major: u32,
    minor: u32,
    patch: u32,
}

impl Version {
    /// Takes `1.16.2`, `1.17.0-dev` or the banner `Firecracker v1.16.2`.
    pub fn parse(text: &str) -> Result<Self> {
        let version = text.trim().trim_start_matches("Firecracker v");
        let mut numbers = version.split(['.', '-', '+']).map(str::parse);
        let mut next = || {
            let number = numbers.next().and_then(Result::ok);
            number.with_context(|| format!("{text:?} is not a version of Firecracker"))
        };
        Ok(Self { major: next()?, minor: next()?, patch: next()? })
    }

    /// As [`Self::parse`], for a release that Coppice can use.
    pub fn supported(banner: &str) -> Result<Self> {
        match Self::parse(banner)? {
            Self { major: 1, minor: 14, patch: 0 | 1 } => {
                bail!("{banner} corrupts snapshots of guests with more than 3 GiB")
            }
            version @ Self { major: 1, minor: 12.., .. } => Ok(version),
            _ => bail!("{banner} is not supported; Coppice needs a 1.x release from 1.12 on"),
        }
    }

    /// `1.16` for 1.16.2.
    pub fn series(self) -> String {
        format!("{}.{}", self.major, self.minor)
    }

    /// Release 1.12 marks a network receive buffer dirty when the guest offers it, and not when it
    /// fills it. So a packet that arrives after one save can be missing from the next diff.
    pub fn omits_received_packets(self) -> bool {
        (self.major, self.minor) <= (1, 12)
    }

    /// Whether its balloon device has free page reporting.
    pub fn takes_free_page_reports(self) -> bool {
        (self.major, self.minor) >= (1, 14)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_that_are_too_old_or_corrupt_snapshots_are_refused() {
        let supported = |version| Version::supported(&format!("Firecracker {version}"));
        for good in ["v1.12.1", "v1.14.2", "v1.16.2", "v1.17.0", "v1.17.0-dev", "v1.17.0+vendor"] {
            assert!(supported(good).is_ok(), "{good}");
        }
        for bad in ["v1.11.0", "v1.14.0", "v1.14.0-dev", "v1.14.1", "v2.0.0", "v1.16", ""] {
            assert!(supported(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_the_diffs_of_1_12_are_distrusted() {
        let omits = |version| Version::parse(version).unwrap().omits_received_packets();
        assert_eq!(["1.12.1", "1.13.0", "1.17.0-dev"].map(omits), [true, false, false]);
    }

    #[test]
    fn free_page_reporting_came_with_1_14() {
        let reports = |version| Version::parse(version).unwrap().takes_free_page_reports();
        assert_eq!(["1.13.2", "1.14.2", "1.17.0-dev"].map(reports), [false, true, true]);
    }
}
