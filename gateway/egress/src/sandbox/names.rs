//! The synthetic addresses that a guest is given for names.
//!
//! An address is a hash of its name, so it is the same on every worker and in every release. It is
//! only a hint of what the guest wants: the name that it leads to is checked like any other.

use std::net::{IpAddr, Ipv4Addr};

use coppice_proto::network::{Host, Name, Policy};
use lru::LruCache;
use parking_lot::Mutex;

use crate::sockets::{SYNTHETIC_NETWORK, SYNTHETIC_PREFIX_LEN};

const FIRST: u32 = SYNTHETIC_NETWORK.to_bits();
const SPAN: u32 = u32::MAX >> SYNTHETIC_PREFIX_LEN;
const CACHE_SIZE: usize = 4096;
/// How many names are stored with a snapshot. They are few, because loading them is part of a
/// restore.
const SNAPSHOT_NAMES: usize = 256;

pub struct SyntheticDns(Mutex<LruCache<Ipv4Addr, Name>>);

impl SyntheticDns {
    /// `earlier` is what [`Self::latest`] gave.
    pub fn new(earlier: &[String]) -> Self {
        let names = Self(Mutex::new(LruCache::unbounded()));
        for name in earlier.iter().take(SNAPSHOT_NAMES).rev().filter_map(|name| Name::parse(name)) {
            names.assign(name);
        }
        names
    }

    pub fn assign(&self, name: Name) -> Ipv4Addr {
        let address = address_of(&name);
        let mut names = self.0.lock();
        names.put(address, name);
        if names.len() > CACHE_SIZE {
            names.pop_lru();
        }
        address
    }

    /// The name that `address` stands for.
    pub fn reverse_lookup(&self, address: Ipv4Addr, policy: &Policy) -> Option<Name> {
        if !is_synthetic(address) {
            return None;
        }
        let remembered = self.0.lock().get(&address).cloned();
        remembered.or_else(|| policy.exact_names().find(|it| address_of(it) == address).cloned())
    }

    /// The names to store with a snapshot, most recently used first.
    pub fn latest(&self) -> Vec<String> {
        self.0.lock().iter().take(SNAPSHOT_NAMES).map(|(_, name)| name.to_string()).collect()
    }

    /// Whether `host` is a synthetic address that [`Self::reverse_lookup`] could not turn into a name.
    pub fn is_unknown(host: &Host) -> bool {
        matches!(host, Host::Address(IpAddr::V4(address)) if is_synthetic(*address))
    }
}

fn is_synthetic(address: Ipv4Addr) -> bool {
    address.to_bits() & !SPAN == FIRST
}

fn address_of(name: &Name) -> Ipv4Addr {
    let [a, b, c, d, ..] = *blake3::hash(name.as_str().as_bytes()).as_bytes();
    Ipv4Addr::from_bits(FIRST | u32::from_be_bytes([a, b, c, d]) & SPAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Name {
        Name::parse(text).unwrap()
    }

    /// Suspended guests hold these addresses in their memory.
    #[test]
    fn a_name_has_the_same_address_in_every_release() {
        assert_eq!(address_of(&name("example.com")), Ipv4Addr::new(244, 146, 119, 86));
    }

    #[test]
    fn the_least_recently_used_names_are_evicted() {
        let (names, policy) = (SyntheticDns::new(&[]), Policy::default());
        let (used, unused) = (names.assign(name("used.test")), names.assign(name("unused.test")));
        for index in 0..2 * CACHE_SIZE {
            names.assign(name(&format!("n{index}.test")));
            assert!(names.reverse_lookup(used, &policy).is_some());
        }
        assert_eq!(names.reverse_lookup(unused, &policy), None);
        assert_eq!(SyntheticDns::new(&names.latest()).latest(), names.latest());
    }
}
