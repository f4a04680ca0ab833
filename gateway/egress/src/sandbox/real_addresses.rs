//! The real addresses that a guest was given under `public`, and the names that led to them.
//!
//! With these, the log can name a connection's host, and a later policy that treats a name
//! differently also applies to a guest that still holds the address. They are only hints, since
//! sites share addresses: none of them ever allows a connection to an address.

use std::{
    iter,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use coppice_proto::network::{Denied, Host, InspectionMode, Name, Policy};
use lru::LruCache;
use parking_lot::Mutex;

const CACHE_SIZE: usize = 4096;
const NAMES_PER_ADDRESS: usize = 4;
/// How many addresses are stored with a snapshot.
const SNAPSHOT_ADDRESSES: usize = 256;

/// The names that resolved to one address, the most recently looked up first.
pub type LookedUp = Arc<[Name]>;

pub struct RealAddresses(Mutex<LruCache<Ipv4Addr, LookedUp>>);

impl RealAddresses {
    /// Takes the lines that [`Self::latest`] gave, and skips any others.
    pub fn new(earlier: &[String]) -> Self {
        let parse = |line: &String| {
            let (address, names) = line.split_once(' ')?;
            let names = names.split(' ').take(NAMES_PER_ADDRESS).filter_map(Name::parse);
            Some((address.parse::<Ipv4Addr>().ok()?, names.collect::<LookedUp>()))
        };
        let earlier: Vec<_> = earlier.iter().filter_map(parse).take(SNAPSHOT_ADDRESSES).collect();
        let mut known = LruCache::unbounded();
        for (address, names) in earlier.into_iter().rev() {
            known.put(address, names);
        }
        Self(Mutex::new(known))
    }

    pub fn remember(&self, name: &Name, addresses: &[Ipv4Addr]) {
        let mut known = self.0.lock();
        for &address in addresses {
            let earlier = known.pop(&address).unwrap_or_default();
            let names = iter::once(name).chain(earlier.iter().filter(|&it| it != name));
            known.put(address, names.take(NAMES_PER_ADDRESS).cloned().collect());
            if known.len() > CACHE_SIZE {
                known.pop_lru();
            }
        }
    }

    pub fn names(&self, address: Ipv4Addr) -> LookedUp {
        self.0.lock().get(&address).cloned().unwrap_or_default()
    }

    /// Lines of an address and its names, to store with a snapshot, most recently used first.
    pub fn latest(&self) -> Vec<String> {
        let line = |(address, names): (&Ipv4Addr, &LookedUp)| {
            format!("{address} {}", Vec::from_iter(names.iter().map(Name::as_str)).join(" "))
        };
        self.0.lock().iter().take(SNAPSHOT_ADDRESSES).map(line).collect()
    }
}

/// The name that a connection to `address` must be treated as, if the policy has changed since the
/// lookup. The gateway then resolves and checks that name anew, as for a synthetic address.
pub fn stands_for(names: &[Name], address: IpAddr, port: u16, policy: &Policy) -> Option<Name> {
    let latest = names.first()?;
    let mode = |name: &Name| {
        policy.decide(&Host::Name(name.clone()), port).map(|allowed| allowed.inspection_mode)
    };
    let name = match policy.decide(&Host::Address(address), port) {
        Err(Denied::ByDefault) => names.iter().find(|&name| mode(name).is_ok()),
        Ok(_) if policy.allows_public() => names.iter().find(|&name| match mode(name) {
            // In these modes the guest names its host again, so a wrong guess does no harm.
            Ok(InspectionMode::Inspect | InspectionMode::Passthrough) => true,
            Ok(InspectionMode::Detect) | Err(Denied::ByRule(_)) => name == latest,
            _ => false,
        }),
        // A rule is about the address itself.
        _ => None,
    };
    name.cloned()
}

/// The host to show in the log: for an address, the name that last led the guest to it.
pub fn logged_host(host: &Host, looked_up: &[Name]) -> Host {
    match (host, looked_up.first()) {
        (Host::Address(_), Some(name)) => Host::Name(name.clone()),
        _ => host.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_names_and_addresses_are_kept() {
        let (known, shared) = (RealAddresses::new(&[]), Ipv4Addr::new(203, 0, 113, 1));
        for index in 0..2 * u32::try_from(CACHE_SIZE).unwrap() {
            let name = Name::parse(&format!("n{}.test", index % 8)).unwrap();
            known.remember(&name, &[Ipv4Addr::from_bits(index), shared]);
        }
        assert_eq!(known.0.lock().len(), CACHE_SIZE);
        let latest = known.latest();
        assert_eq!(latest[0], "203.0.113.1 n7.test n6.test n5.test n4.test");
        assert_eq!(RealAddresses::new(&latest).latest(), latest);
        // The same list holds the names of synthetic addresses, which must not be confused.
        assert_eq!(Name::parse(&latest[0]), None);
    }
}
