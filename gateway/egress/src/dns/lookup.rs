//! Decides what a guest is told about a name.

use std::{net::IpAddr, sync::Arc};

use coppice_proto::network::{Denied, Host, Name, Policy};
use hickory_proto::{
    op::Query,
    rr::{self, DNSClass, RecordType},
};

use super::message::Answer;
use crate::{
    gateway::{ANY_PORT, Resolved, aliases, names_in},
    refusal::Refusal,
    sandbox::{Protocol, Sandbox},
};

/// The types that are passed on under `public`. None of them holds an address. HTTPS and SVCB are
/// left out because they do, and because their keys would let a client encrypt its TLS server name.
pub const FORWARDED_TYPES: [RecordType; 11] = [
    RecordType::CAA,
    RecordType::CNAME,
    RecordType::MX,
    RecordType::NAPTR,
    RecordType::NS,
    RecordType::PTR,
    RecordType::SOA,
    RecordType::SRV,
    RecordType::SSHFP,
    RecordType::TLSA,
    RecordType::TXT,
];

/// A lookup that gives the guest nothing: what the guest is told, and what the log says.
struct FailedLookup(Answer, Refusal);

impl FailedLookup {
    fn no_such_name() -> Self {
        Self(Answer::NoSuchName, Refusal::Failed("the name does not exist".into()))
    }
}

impl From<Refusal> for FailedLookup {
    fn from(why: Refusal) -> Self {
        let failed = matches!(why, Refusal::Failed(_));
        Self(if failed { Answer::Failed } else { Answer::NoSuchName }, why)
    }
}

pub async fn answer(sandbox: &Sandbox, question: &Query) -> Answer {
    let Some(name) = Name::parse(&question.name.to_ascii()) else { return Answer::NoSuchName };
    let outcome = decide(sandbox, &name, question).await;
    let host = Host::Name(name);
    match outcome {
        Ok((answer, rule)) => {
            sandbox.log.allowed(Protocol::Dns, &host, 0, rule);
            answer
        }
        Err(FailedLookup(answer, why)) => {
            sandbox.log.refused(Protocol::Dns, &host, 0, &why);
            answer
        }
    }
}

/// Also returns the rule that allows the lookup.
async fn decide(
    sandbox: &Sandbox,
    name: &Name,
    question: &Query,
) -> Result<(Answer, Arc<str>), FailedLookup> {
    let rules = sandbox.rules();
    let (policy, kind) = (&rules.policy, question.query_type);
    let rule = policy.decide_lookup(name).map_err(Refusal::from)?;
    sandbox.gateway.outbound.resolver.check_not_internal(name.as_str())?;
    if question.query_class != DNSClass::IN {
        return Ok((Answer::Empty, rule));
    }
    let is_public = policy.forwards_lookup(name);
    if is_public {
        check_reverse_name(sandbox, &question.name)?;
    }
    if is_public && FORWARDED_TYPES.contains(&kind) {
        return Ok((forward(sandbox, name, kind).await?, rule));
    }
    // For any other type, the addresses still show whether the name exists.
    let addresses = if is_public && !policy.has_own_rule(name) {
        real_addresses(sandbox, policy, name).await?
    } else {
        Answer::Addresses(vec![sandbox.names.assign(name.clone())])
    };
    Ok((if kind == RecordType::A { addresses } else { Answer::Empty }, rule))
}

async fn real_addresses(
    sandbox: &Sandbox,
    policy: &Policy,
    name: &Name,
) -> Result<Answer, FailedLookup> {
    let synthetic = || Answer::Addresses(vec![sandbox.names.assign(name.clone())]);
    let is_proxied =
        sandbox.gateway.outbound.proxy_for(&Host::Name(name.clone()), ANY_PORT).is_some();
    let found = match sandbox.gateway.outbound.resolve(name, ANY_PORT).await {
        Ok(Resolved::Addresses(found)) => found,
        Ok(Resolved::LeftToProxy) => return Ok(synthetic()),
        // Behind a proxy, the usual cause is a resolver that knows no outside names.
        Ok(Resolved::NoSuchName) if is_proxied => {
            return Err(FailedLookup(Answer::NoSuchName, Refusal::Unresolved));
        }
        Err(Refusal::Failed(_)) if is_proxied => {
            return Err(FailedLookup(Answer::Failed, Refusal::Unresolved));
        }
        Ok(Resolved::NoSuchName) => return Err(FailedLookup::no_such_name()),
        Err(why) => return Err(why.into()),
    };
    let (mut addresses, mut has_ipv6, mut refusal) = (Vec::new(), false, None);
    for &address in found.iter() {
        let not_denied: Result<(), Denied> =
            aliases(address).try_for_each(|alias| policy.check_answer(alias));
        let checked = sandbox.gateway.outbound.address_filter.check(address);
        match (checked.and(not_denied.map_err(Refusal::from)), address) {
            (Ok(()), IpAddr::V4(address)) => addresses.push(address),
            (Ok(()), IpAddr::V6(_)) => has_ipv6 = true,
            (Err(why), _) => refusal = Some(why),
        }
    }
    if !addresses.is_empty() {
        sandbox.real_addresses.remember(name, &addresses);
        Ok(Answer::Addresses(addresses))
    } else if has_ipv6 {
        // A guest has no IPv6, but the gateway can connect for it.
        Ok(synthetic())
    } else {
        refusal.map_or(Ok(Answer::Empty), |why| Err(FailedLookup(Answer::Empty, why)))
    }
}

async fn forward(sandbox: &Sandbox, name: &Name, kind: RecordType) -> Result<Answer, FailedLookup> {
    let (mut records, exists) = sandbox.gateway.outbound.resolver.ask(name, kind).await?;
    names_in(&records).try_for_each(|name| check_reverse_name(sandbox, name))?;
    if !exists {
        return Err(FailedLookup::no_such_name());
    }
    records.retain(|record| [kind, RecordType::CNAME].contains(&record.record_type()));
    Ok(Answer::Records(records))
}

/// Reverse lookups of refused addresses would list the hosts of the operator's network.
fn check_reverse_name(sandbox: &Sandbox, name: &rr::Name) -> Result<(), Refusal> {
    match name.parse_arpa_name() {
        Ok(range) => sandbox.gateway.outbound.address_filter.check(range.addr()),
        Err(_) => Ok(()),
    }
}
