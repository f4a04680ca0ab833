//! The made-up addresses that a guest is given for names.
//!
//! An address is a hash of its name, so it is the same on every worker and in every release. It is
//! only a hint of what the guest wants: the name that it leads to is checked like any other.

use std::net::{IpAddr, Ipv4Addr};

use coppice_proto::network::{Host, Name, Policy};
use lru::LruCache;
use parking_lot::Mutex;

/// 240.0.0.0/5, which no network routes, and which is large enough that names rarely collide.
const FIRST: u32 = Ipv4Addr::new(240, 0, 0, 0).to_bits();
const SPAN: u32 = (1 << 27) - 1;
const REMEMBERED: usize = 4096;
/// How many go with a snapshot. Taking them in is part of a restore, so they are few.
const CARRIED: usize = 256;

pub struct Names(Mutex<LruCache<Ipv4Addr, Name>>);

impl Names {
    /// `earlier` is what [`Self::latest`] gave.
    pub fn new(earlier: &[String]) -> Self {
        let names = Self(Mutex::new(LruCache::unbounded()));
        for name in earlier.iter().take(CARRIED).rev().filter_map(|name| Name::parse(name)) {
            names.remember(name);
        }
        names
    }

    pub fn remember(&self, name: Name) -> Ipv4Addr {
        let address = address_of(&name);
        let mut names = self.0.lock();
        names.put(address, name);
        if names.len() > REMEMBERED {
            names.pop_lru();
        }
        address
    }

    /// The name that `address` stands for.
    pub fn recall(&self, address: Ipv4Addr, policy: &Policy) -> Option<Name> {
        if !is_made_up(address) {
            return None;
        }
        let remembered = self.0.lock().get(&address).cloned();
        remembered.or_else(|| policy.exact_names().find(|it| address_of(it) == address).cloned())
    }

    /// The most recently used first.
    pub fn latest(&self) -> Vec<String> {
        self.0.lock().iter().take(CARRIED).map(|(_, name)| name.to_string()).collect()
    }

    /// Whether `host` is a made-up address that [`Self::recall`] could not turn into a name.
    pub fn is_forgotten(host: &Host) -> bool {
        matches!(host, Host::Address(IpAddr::V4(address)) if is_made_up(*address))
    }
}

fn is_made_up(address: Ipv4Addr) -> bool {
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
    fn the_names_that_were_used_least_lately_are_forgotten() {
        let (names, policy) = (Names::new(&[]), Policy::default());
        let (used, unused) =
            (names.remember(name("used.test")), names.remember(name("unused.test")));
        for index in 0..2 * REMEMBERED {
            names.remember(name(&format!("n{index}.test")));
            assert!(names.recall(used, &policy).is_some());
        }
        assert_eq!(names.recall(unused, &policy), None);
        assert_eq!(Names::new(&names.latest()).latest(), names.latest());
    }
}
