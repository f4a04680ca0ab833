//! The addresses that no policy reaches unless the operator has opened them.

use std::{
    iter,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::{Duration, Instant},
};

use coppice_proto::network::IpNet;
use parking_lot::{Mutex, RwLock};

use crate::refusal::{Refusal, Reserved};

/// How long the list of the host's addresses is cached.
const HOST_ADDRESSES_TTL: Duration = Duration::from_secs(1);
/// Azure's hosts answer their VMs here, although it is a public address.
const AZURE_PLATFORM: [u8; 4] = [168, 63, 129, 16];

pub struct AddressFilter {
    open: Vec<IpNet>,
    configured_fleet: Vec<IpNet>,
    fleet: RwLock<Vec<IpNet>>,
    host: Mutex<Option<(Instant, Vec<IpAddr>)>>,
}

impl AddressFilter {
    pub fn new(open: Vec<IpNet>, configured_fleet: Vec<IpNet>) -> Self {
        Self { open, configured_fleet, fleet: RwLock::default(), host: Mutex::default() }
    }

    pub fn set_fleet(&self, ranges: Vec<IpNet>) {
        *self.fleet.write() = ranges;
    }

    pub fn check(&self, address: IpAddr) -> Result<(), Refusal> {
        for address in aliases(address) {
            if within(&self.open, address) {
                continue;
            }
            if let Some(reserved) = reserved(address) {
                return Err(Refusal::ReservedAddress(reserved));
            }
            let fleet =
                within(&self.configured_fleet, address) || within(&self.fleet.read(), address);
            if fleet || self.is_this_host(address)? {
                return Err(Refusal::ReservedAddress(Reserved::Own));
            }
        }
        Ok(())
    }

    fn is_this_host(&self, address: IpAddr) -> Result<bool, Refusal> {
        let mut host = self.host.lock();
        let (_, addresses) = match &mut *host {
            Some(known) if known.0.elapsed() < HOST_ADDRESSES_TTL => known,
            stale => {
                let listed =
                    host_addresses().map_err(Refusal::failed("listing the host's addresses"));
                stale.insert((Instant::now(), listed?))
            }
        };
        Ok(addresses.contains(&address))
    }
}

/// An address, and the IPv4 address that a NAT64 or 6to4 router would turn it into.
pub fn aliases(address: IpAddr) -> impl Iterator<Item = IpAddr> {
    let address = address.to_canonical();
    let inner = match address {
        IpAddr::V4(_) => None,
        IpAddr::V6(address) => match address.segments() {
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
            }
            _ => None,
        },
    };
    iter::once(address).chain(inner)
}

fn within(ranges: &[IpNet], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&address))
}

fn reserved(address: IpAddr) -> Option<Reserved> {
    match address {
        IpAddr::V4(address) => reserved_v4(address),
        IpAddr::V6(address) => reserved_v6(address),
    }
}

fn reserved_v4(address: Ipv4Addr) -> Option<Reserved> {
    match address.octets() {
        [127, ..] => Some(Reserved::Loopback),
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => {
            Some(Reserved::Private)
        }
        [169, 254, ..] => Some(Reserved::LinkLocal),
        [0 | 224.., ..]
        | [192, 0, 0, _]
        | [192, 88, 99, _]
        | [198, 18 | 19, ..]
        | AZURE_PLATFORM => Some(Reserved::Special),
        _ => None,
    }
}

/// Only what is known to be global passes.
fn reserved_v6(address: Ipv6Addr) -> Option<Reserved> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Some(Reserved::Loopback),
        [0xfc00..=0xfdff, ..] => Some(Reserved::Private),
        [0xfe80..=0xfebf, ..] => Some(Reserved::LinkLocal),
        // Teredo and ISATAP, which are tunnels to IPv4 addresses.
        [0x2001, ..0x200, ..] | [_, _, _, _, 0 | 0x200, 0x5efe, ..] => Some(Reserved::Special),
        [0x2000..=0x3fff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => None,
        _ => Some(Reserved::Special),
    }
}

fn host_addresses() -> nix::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
        v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
    });
    Ok(addresses.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(ranges: &[&str]) -> Vec<IpNet> {
        ranges.iter().map(|range| range.parse().unwrap()).collect()
    }

    /// Every encoding of an IPv4 address that would reach it.
    fn encodings(address: &str) -> [IpAddr; 4] {
        let v4: Ipv4Addr = address.parse().unwrap();
        let bits = u128::from(v4.to_bits());
        let nat64 = Ipv6Addr::from_bits(0x64_ff9b << 96 | bits);
        let six_to_four = Ipv6Addr::from_bits(0x2002 << 112 | bits << 80 | 1);
        [v4.into(), v4.to_ipv6_mapped().into(), nat64.into(), six_to_four.into()]
    }

    #[test]
    fn a_reserved_address_is_refused_in_every_encoding_until_it_is_opened() {
        let closed = AddressFilter::new(Vec::new(), ranges(&["198.51.100.0/28"]));
        for (address, why) in [
            ("127.255.0.1", Reserved::Loopback),
            ("10.0.0.1", Reserved::Private),
            ("172.31.255.255", Reserved::Private),
            ("192.168.0.1", Reserved::Private),
            ("100.100.100.200", Reserved::Private),
            ("169.254.169.254", Reserved::LinkLocal),
            ("168.63.129.16", Reserved::Special),
            ("192.0.0.192", Reserved::Special),
            ("0.0.0.0", Reserved::Special),
            ("224.0.0.1", Reserved::Special),
            ("255.255.255.255", Reserved::Special),
            ("198.51.100.15", Reserved::Own),
        ] {
            let open = ranges(&[&format!("{address}/32")]);
            let opened = AddressFilter::new(open, closed.configured_fleet.clone());
            for alias in encodings(address) {
                assert_eq!(closed.check(alias), Err(Refusal::ReservedAddress(why)), "{alias}");
                assert_eq!(opened.check(alias), Ok(()), "{alias}");
            }
        }
    }

    #[test]
    fn the_neighbours_of_reserved_ranges_are_public() {
        let address_filter = AddressFilter::new(Vec::new(), Vec::new());
        for address in
            ["9.255.255.255", "172.32.0.0", "100.128.0.0", "169.255.0.0", "223.255.255.255"]
        {
            for alias in encodings(address) {
                assert_eq!(address_filter.check(alias), Ok(()), "{alias}");
            }
        }
    }

    #[test]
    fn only_global_ipv6_is_public() {
        let address_filter = AddressFilter::new(Vec::new(), Vec::new());
        for address in [
            "::",
            "::1",
            "::10.0.0.1",
            "::ffff:0:10.0.0.1",
            "64:ff9b:1::10.0.0.1",
            "2001::1",
            "2001:db8::5efe:10.0.0.1",
            "fd00:ec2::254",
            "fe80::1",
            "fec0::1",
            "ff02::1",
        ] {
            assert!(address_filter.check(address.parse().unwrap()).is_err(), "{address}");
        }
        assert_eq!(address_filter.check("2001:db8::1".parse().unwrap()), Ok(()));
    }
}
