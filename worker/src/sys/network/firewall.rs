//! A slot's firewall. It is the same in every slot and never changes. The egress gateway decides
//! what a sandbox may reach, and these rules only make sure that the guest's packets go nowhere
//! else.

use anyhow::{Context, Result};
use coppice_egress::{DNS_PORT, SYNTHETIC_NETWORK, SYNTHETIC_PREFIX_LEN, TCP_PORT};
use coppice_proto::agent::{CONTROL_LINK, Link, PORT, USER_LINK, VOLUME_PORT};
use nftables::{
    batch::Batch,
    expr::{Expression, Meta, MetaKey, NamedExpression, Payload, PayloadField, Prefix},
    helper::{DEFAULT_ARGS, apply_ruleset_with_args_async},
    schema::{Chain, NfListObject, Rule, Table},
    stmt::{Match, NAT, Operator, Reject, RejectType, Statement},
    types::{NfChainPolicy, NfChainType, NfFamily, NfHook, RejectCode},
};

use crate::sys::programs;

/// This family covers IPv6 too, which no rule accepts.
const FAMILY: NfFamily = NfFamily::INet;
const TABLE: &str = "coppice";
/// This runs before connection tracking, so that dropped packets leave no state behind.
const RAW_PRIORITY: i32 = -300;
const NAT_PRIORITY: i32 = -100;

type Statements = Vec<Statement<'static>>;

/// Applies the rules to the calling thread's namespace.
pub async fn apply() -> Result<()> {
    let (nft, rules) = (programs::find("nft")?, rules().to_nftables());
    let applied = apply_ruleset_with_args_async(&rules, Some(&nft), DEFAULT_ARGS).await;
    applied.context("setting up a slot's firewall, which needs nftables with NAT in the kernel")
}

fn rules() -> Batch<'static> {
    let mut batch = Batch::new();
    batch.add(NfListObject::Table(Table { family: FAMILY, name: TABLE.into(), handle: None }));
    let mut chain = |name: &'static str, kind, hook, priority, policy, rules: Vec<Statements>| {
        batch.add(NfListObject::Chain(Chain {
            family: FAMILY,
            table: TABLE.into(),
            name: name.into(),
            _type: Some(kind),
            hook: Some(hook),
            prio: Some(priority),
            policy: Some(policy),
            ..Chain::default()
        }));
        for statements in rules {
            let (table, chain, expr) = (TABLE.into(), name.into(), statements.into());
            batch.add(NfListObject::Rule(Rule {
                family: FAMILY,
                table,
                chain,
                expr,
                ..Rule::default()
            }));
        }
    };

    let accept = || Statement::Accept(None);
    let (user, control) = (|rest| from(USER_LINK, rest), |rest| from(CONTROL_LINK, rest));
    let to_worker = || is(field("ip", "daddr"), text(CONTROL_LINK.host_ip));
    let refuse = Reject::new(Some(RejectType::ICMP), Some(RejectCode::PortUnreach));
    let admit = vec![
        user(vec![protocol("tcp"), accept()]),
        user(vec![port("udp", "dport", DNS_PORT), accept()]),
        // The gateway has a socket for each port that the policy allows, and the kernel rejects
        // the other ports.
        user(vec![protocol("udp"), to_synthetic_address(), accept()]),
        // Reject instead of dropping, so that a client that tries QUIC falls back to TCP at once.
        user(vec![protocol("udp"), Statement::Reject(Some(refuse))]),
        // The gateway listens at the other link's address, so it is out of reach from this one.
        control(vec![to_worker(), port("tcp", "sport", PORT), accept()]),
        control(vec![to_worker(), port("tcp", "sport", VOLUME_PORT), accept()]),
    ];
    let divert = vec![
        user(vec![port("udp", "dport", DNS_PORT), redirect(DNS_PORT)]),
        user(vec![port("tcp", "dport", DNS_PORT), redirect(DNS_PORT)]),
        user(vec![protocol("tcp"), redirect(TCP_PORT)]),
    ];
    let (filter, nat) = (NfChainType::Filter, NfChainType::NAT);
    chain("admit", filter, NfHook::Prerouting, RAW_PRIORITY, NfChainPolicy::Drop, admit);
    chain("divert", nat, NfHook::Prerouting, NAT_PRIORITY, NfChainPolicy::Accept, divert);
    // A segment that connection tracking finds invalid is not redirected. The slot would answer it
    // with a reset from the synthetic address, which would end the guest's connection.
    let stray = vec![vec![to_synthetic_address(), protocol("tcp"), Statement::Drop(None)]];
    chain("input", filter, NfHook::Input, 0, NfChainPolicy::Accept, stray);
    // A new namespace forwards if the host does.
    chain("forward", filter, NfHook::Forward, 0, NfChainPolicy::Drop, Vec::new());
    batch
}

/// A rule for what comes over a link from the guest's own address.
fn from(link: Link, rest: Statements) -> Statements {
    let tap = is(meta(MetaKey::Iifname), text(link.tap));
    [tap, is(field("ip", "saddr"), text(link.guest_ip))].into_iter().chain(rest).collect()
}

fn to_synthetic_address() -> Statement<'static> {
    let range =
        Prefix { addr: Box::new(text(SYNTHETIC_NETWORK)), len: SYNTHETIC_PREFIX_LEN.into() };
    is(field("ip", "daddr"), Expression::Named(NamedExpression::Prefix(range)))
}

fn protocol(name: &str) -> Statement<'static> {
    is(meta(MetaKey::L4proto), text(name))
}

fn port(protocol: &'static str, end: &'static str, port: u16) -> Statement<'static> {
    is(field(protocol, end), Expression::Number(port.into()))
}

fn redirect(port: u16) -> Statement<'static> {
    let port = Some(Expression::Number(port.into()));
    Statement::Redirect(Some(NAT { addr: None, family: None, port, flags: None }))
}

fn is(left: Expression<'static>, right: Expression<'static>) -> Statement<'static> {
    Statement::Match(Match { left, right, op: Operator::EQ })
}

fn meta(key: MetaKey) -> Expression<'static> {
    Expression::Named(NamedExpression::Meta(Meta { key }))
}

fn field(protocol: &'static str, field: &'static str) -> Expression<'static> {
    let field = PayloadField { protocol: protocol.into(), field: field.into() };
    Expression::Named(NamedExpression::Payload(Payload::PayloadField(field)))
}

fn text(value: impl ToString) -> Expression<'static> {
    Expression::String(value.to_string().into())
}
