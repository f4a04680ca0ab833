//! Compiles E2B's outbound rules to a network policy.
//!
//! E2B allows what no rule mentions, and lets `allowOut` win. A policy does the opposite on both
//! counts, so the allowed ranges are subtracted from the denied ones.

use std::{collections::BTreeMap, net::IpAddr};

use coppice_proto::{
    Result,
    api::Map,
    network::{Credential, MAX_RULES, Name, Network, NetworkRule},
};
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::unsupported::{refuse_if, unsupported};
use crate::service::invalid;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Egress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<IpAddr>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<Rules>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<Value>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
}

/// By host.
pub type Rules = BTreeMap<String, Vec<Rule>>;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(default)]
    transform: Transform,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: Map,
}

impl Egress {
    /// The E2B rules that a policy was compiled from, if any.
    pub fn from_policy(network: &Network) -> Option<Self> {
        serde_json::from_str(&network.source).ok()
    }

    pub fn compile(&self) -> Result<Network> {
        refuse_if(self.egress_proxy.is_some(), "a SOCKS proxy (`egressProxy`)")?;
        let (allow, deny) = self.access()?;
        let rules = |texts: Vec<String>| texts.iter().map(|it| NetworkRule::from(&**it)).collect();
        Ok(Network {
            allow: rules(allow),
            deny: rules(deny),
            credentials: self.rules.as_ref().map_or(Ok(Vec::new()), credentials)?,
            nearest_host_only: true,
            source: serde_json::json!(self).to_string(),
            ..Network::default()
        })
    }

    /// A policy's `allow` and `deny`.
    fn access(&self) -> Result<(Vec<String>, Vec<String>)> {
        let (mut ranges, mut names) = (Vec::new(), Vec::new());
        for entry in check_length("allowOut", self.allow_out.as_deref())? {
            match range(entry) {
                Some(range) => ranges.push(range),
                None => names.push(pattern("allowOut", entry)?),
            }
        }
        if !names.is_empty() {
            let servers = check_length("dnsServers", self.dns_servers.as_deref())?;
            ranges.extend(servers.iter().copied().map(IpNet::from));
        }
        let denied = check_length("denyOut", self.deny_out.as_deref())?.iter().map(|entry| {
            range(entry).ok_or_else(|| {
                invalid(format!("`denyOut` takes addresses and CIDRs, not {entry:.80?}"))
            })
        });
        let mut denied = denied.collect::<Result<Vec<_>>>()?;
        let everything = IpNet::V4(Ipv4Net::default());
        denied.extend((self.allow_internet_access == Some(false)).then_some(everything));
        let (ranges, denied) = (IpNet::aggregate(&ranges), IpNet::aggregate(&denied));

        if denied.contains(&everything) && !ranges.contains(&everything) {
            names.extend(ranges.iter().map(IpNet::to_string));
            return Ok((names, Vec::new()));
        }
        let mut left = Vec::new();
        for range in denied {
            subtract(range, &ranges, &mut left);
        }
        // A policy checks a name and its address separately, so an allowed name could not override
        // a denied range.
        if let Some(name) = names.first().filter(|_| !left.is_empty()) {
            return Err(invalid(format!(
                "`allowOut` has the name {name:?}, so `denyOut` must hold 0.0.0.0/0 or nothing"
            )));
        }
        if left.len() > MAX_RULES {
            return Err(invalid(format!(
                "`denyOut` without `allowOut` comes to {} ranges, and the limit is {MAX_RULES}",
                left.len()
            )));
        }
        Ok((vec!["public".into()], left.iter().map(IpNet::to_string).collect()))
    }
}

fn check_length<'a, T>(field: &str, entries: Option<&'a [T]>) -> Result<&'a [T]> {
    match entries.unwrap_or_default() {
        entries if entries.len() <= MAX_RULES => Ok(entries),
        entries => Err(invalid(format!(
            "`{field}` has {} entries, and the limit is {MAX_RULES}",
            entries.len()
        ))),
    }
}

fn range(text: &str) -> Option<IpNet> {
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok().map(|it| it.trunc())
}

/// Normalizes `name` or `*.name`. It refuses the other forms that a policy accepts, such as
/// `public`.
fn pattern(field: &str, text: &str) -> Result<String> {
    let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
    let pattern = Name::parse(name).map(|name| format!("{wildcard}{name}"));
    pattern.filter(|pattern| pattern != "public").ok_or_else(|| {
        invalid(format!("`{field}` has {text:.80?}; a name is `example.com` or `*.example.com`"))
    })
}

/// Adds the parts of `range` that lie in none of `holes`.
fn subtract(range: IpNet, holes: &[IpNet], parts: &mut Vec<IpNet>) {
    if holes.iter().any(|hole| hole.contains(&range)) {
        return;
    }
    let inside: Vec<_> = holes.iter().copied().filter(|hole| range.contains(hole)).collect();
    match range.subnets(range.prefix_len() + 1) {
        Ok(halves) if !inside.is_empty() => halves.for_each(|half| subtract(half, &inside, parts)),
        _ => parts.push(range),
    }
}

fn credentials(rules: &Rules) -> Result<Vec<Credential>> {
    let (mut credentials, mut bare) = (Vec::new(), Vec::new());
    for (host, rules) in rules {
        let host = pattern("rules", host)?;
        let headers = rules.iter().flat_map(|rule| &rule.transform.headers);
        // The last to set a header wins.
        let headers: BTreeMap<_, _> =
            headers.map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
        bare.extend(headers.is_empty().then(|| host.clone()));
        for (header, value) in headers {
            let (host, value) = (host.clone(), with_our_placeholders(value)?);
            credentials.push(Credential { host, header, value, ..Credential::default() });
        }
    }
    let suffixes = || credentials.iter().filter_map(|it| it.host.strip_prefix('*'));
    match bare.iter().find(|host| suffixes().any(|suffix| host.ends_with(suffix))) {
        Some(host) => {
            Err(unsupported(&format!("an empty rule that exempts {host} from a wildcard's")))
        }
        None => Ok(credentials),
    }
}

/// Rewrites E2B's secret placeholders as Coppice's. No error here quotes the value.
fn with_our_placeholders(value: &str) -> Result<String> {
    let mut chunks = value.split("${");
    let mut ours = chunks.next().unwrap_or_default().to_owned();
    for chunk in chunks {
        refuse_if(chunk.starts_with("e2b.identity."), "identity tokens")?;
        let secret = chunk.strip_prefix("e2b.secrets.").and_then(|rest| rest.split_once('}'));
        let (name, rest) = secret.ok_or_else(|| {
            invalid("in a header of `rules`, `${` must begin a secret, as in `${e2b.secrets.key}`")
        })?;
        ours += &format!("${{secret.{}}}{rest}", name.to_ascii_lowercase());
    }
    Ok(ours)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use coppice_proto::network::{ANY_HOST, Host, Policy, SecretValue, Secrets};
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn policy(egress: Value) -> Result<Policy> {
        Policy::parse(&serde_json::from_value::<Egress>(egress).unwrap().compile()?)
    }

    fn reaches(policy: &Policy, host: &str) -> bool {
        policy.decide(&Host::parse_with_port(host).unwrap().0, 443).is_ok()
    }

    #[test]
    fn one_allowed_name_wins_over_a_denied_internet() {
        for closed in [json!({"denyOut": ["0.0.0.0/0"]}), json!({"allow_internet_access": false})] {
            let mut egress = closed;
            egress["allowOut"] = json!(["a.test"]);
            let policy = policy(egress).unwrap();
            assert_eq!(
                ["a.test", "b.test", "203.0.113.1"].map(|it| reaches(&policy, it)),
                [true, false, false]
            );
            assert_eq!(policy.check_resolved([203, 0, 113, 1].into(), 443), Ok(()));
        }
        assert!(reaches(&policy(json!({})).unwrap(), "b.test"));
    }

    #[test]
    fn only_the_nearest_hosts_headers_are_set() {
        let rule = |name: &str, value: &str| json!([{"transform": {"headers": {name: value}}}]);
        let rules =
            json!({"*.a.test": rule("Far", "1"), "b.a.test": rule("Near", "<${e2b.secrets.KEY}>")});
        let policy = policy(json!({"rules": rules})).unwrap();
        let secret =
            SecretValue { name: "key".into(), value: "v".into(), hosts: vec![ANY_HOST.into()] };
        let secrets = Secrets::parse(vec![secret]).unwrap();
        let headers = |host| {
            let set = policy.credentials(&Name::parse(host).unwrap(), 443, "/", &secrets).unwrap();
            Vec::from_iter(
                set.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())),
            )
        };
        assert_eq!([headers("b.a.test"), headers("c.a.test")], [["near: <v>"], ["far: 1"]]);
    }

    #[test]
    fn what_cannot_be_compiled_is_refused_by_name() {
        let header = |value| json!([{"transform": {"headers": {"a": value}}}]);
        for (egress, cause) in [
            (json!({"denyOut": ["a.test"]}), "takes addresses"),
            (json!({"denyOut": ["0.0.0.0/0"], "allowOut": ["public"]}), "a name is"),
            (json!({"denyOut": ["10.0.0.0/8"], "allowOut": ["a.test"]}), "must hold 0.0.0.0/0"),
            (json!({"egressProxy": {"address": "a.test:1080"}}), "SOCKS"),
            (json!({"rules": {"a.test": header("${e2b.identity.tokens.aws}")}}), "identity tokens"),
            (json!({"rules": {"a.test": header("${secret.KEY}")}}), "must begin a secret"),
            (json!({"rules": {"*.test": header("1"), "a.test": []}}), "exempts a.test"),
        ] {
            let message = policy(egress).err().unwrap().message;
            assert!(message.contains(cause), "{message}");
        }
    }

    fn ranges() -> impl Strategy<Value = Vec<Ipv4Net>> {
        let range = (any::<u8>(), 0..8_u8)
            .prop_map(|(first, bits)| Ipv4Net::new([first, 0, 0, 0].into(), bits).unwrap());
        prop::collection::vec(range, 0..4)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_address_is_reached_unless_it_is_denied_and_not_allowed(allow in ranges(), deny in ranges()) {
            let texts = |ranges: &[Ipv4Net]| Vec::from_iter(ranges.iter().map(Ipv4Net::to_string));
            let policy = policy(json!({"allowOut": texts(&allow), "denyOut": texts(&deny)})).unwrap();
            for address in (0..=255).map(|first| Ipv4Addr::new(first, 1, 2, 3)) {
                let within = |ranges: &[Ipv4Net]| ranges.iter().any(|it| it.contains(&address));
                prop_assert_eq!(reaches(&policy, &address.to_string()), within(&allow) || !within(&deny));
            }
        }
    }
}
