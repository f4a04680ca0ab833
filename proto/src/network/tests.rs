use super::*;

fn network(allow: &[&str], deny: &[&str]) -> Network {
    let [allow, deny] = [allow, deny].map(|rules| rules.iter().map(|&rule| rule.into()).collect());
    Network { allow, deny, ..Network::default() }
}

fn decide(network: &Network, target: &str) -> Result<InspectionMode, Denied> {
    let (host, port) = Host::parse_with_port(target).unwrap();
    Policy::parse(network)
        .unwrap()
        .decide(&host, port.unwrap())
        .map(|allowed| allowed.inspection_mode)
}

fn error(network: &Network) -> String {
    let error = Policy::parse(network).err().expect("an error");
    assert_eq!(error.code, crate::Code::InvalidRequest);
    error.message
}

fn credential(host: &str, path_prefix: &str, value: &str) -> Credential {
    let [host, path_prefix, header, value] = [host, path_prefix, "X-Key", value].map(String::from);
    Credential { host, path_prefix, header, value, basic: None }
}

fn holding(credentials: Vec<Credential>) -> Network {
    Network { credentials, ..Network::default() }
}

fn injected(network: &Network, path: &str) -> Vec<String> {
    let (policy, name) = (Policy::parse(network).unwrap(), Name::parse("api.a.test").unwrap());
    let headers = policy.credentials(&name, 443, path, &Secrets::default()).unwrap();
    headers.iter().map(|(_, value)| value.to_str().unwrap().to_owned()).collect()
}

#[test]
fn each_form_of_rule_matches_what_it_says_and_no_more() {
    for (rule, matched, unmatched) in [
        (
            "A.Test.",
            &["a.test:80", "a.TEST.:443"][..],
            &["a.test:22", "b.a.test:80", "aa.test:80"][..],
        ),
        ("*.a.test", &["b.a.test:80", "c.b.a.test:443"], &["a.test:80", "ba.test:80"]),
        ("a.test:22", &["a.test:22"], &["a.test:443"]),
        ("BÜCHER.test", &["xn--bcher-kva.test:443"], &["bucher.test:443"]),
        ("192.0.2.1", &["192.0.2.1:9", "[::ffff:192.0.2.1]:9"], &["192.0.2.2:9", "a.test:9"]),
        ("192.0.2.0/24:53", &["192.0.2.255:53"], &["192.0.3.0:53", "192.0.2.1:54"]),
        ("::ffff:192.0.2.0/120", &["192.0.2.7:1"], &["192.0.3.7:1"]),
        ("[2001:db8::/32]:22", &["[2001:db8::1]:22"], &["[2001:db9::1]:22"]),
        ("public:443", &["a.test:443", "192.0.2.1:443"], &["a.test:80"]),
    ] {
        for target in matched {
            assert!(decide(&network(&[rule], &[]), target).is_ok(), "{rule} {target}");
            let denied = decide(&network(&[rule, "public"], &[rule]), target);
            assert_eq!(denied, Err(Denied::ByRule(rule.into())));
        }
        for target in unmatched {
            assert_eq!(
                decide(&network(&[rule], &[]), target),
                Err(Denied::ByDefault),
                "{rule} {target}"
            );
        }
    }
}

#[test]
fn a_denied_name_is_denied_on_every_port_unless_it_has_one() {
    let network = network(&["public"], &["a.test", "b.test:22"]);
    assert!(decide(&network, "a.test:22").is_err() && decide(&network, "b.test:23").is_ok());
    let policy = Policy::parse(&network).unwrap();
    let found =
        ["a.test", "b.test"].map(|name| policy.decide_lookup(&Name::parse(name).unwrap()).is_ok());
    assert_eq!(found, [false, true]);
}

#[test]
fn the_most_precise_rule_says_how_a_connection_is_treated() {
    let mut network = network(&["public", "*.a.test", "a.test:22"], &[]);
    network.allow.push(NetworkRule { tls: TlsMode::Passthrough.into(), .."pinned.a.test".into() });
    network.allow.push(NetworkRule {
        host: "*.b.a.test".into(),
        ports: vec![8443],
        tls: TlsMode::Inspect.into(),
    });
    network.credentials.push(credential("api.test", "", "key"));
    for (target, inspection_mode) in [
        ("other.test:443", InspectionMode::Relay),
        ("api.test:443", InspectionMode::Inspect),
        ("x.a.test:443", InspectionMode::Inspect),
        ("pinned.a.test:443", InspectionMode::Passthrough),
        ("x.b.a.test:8443", InspectionMode::Inspect),
        ("a.test:22", InspectionMode::Detect),
    ] {
        assert_eq!(decide(&network, target), Ok(inspection_mode), "{target}");
    }
    network.deny.push("blocked.test".into());
    assert_eq!(decide(&network, "other.test:443"), Ok(InspectionMode::DenyListOnly));
}

#[test]
fn a_malformed_rule_is_named_and_the_right_form_is_shown() {
    let long = "a".repeat(64);
    for rule in [
        "",
        "*",
        "*.",
        "a.*.test",
        "*a.test",
        ".a.test",
        "a..test",
        "a.test/x",
        "a b",
        "a.test:0",
        "a.test:65536",
        "a.test:+1",
        "a.test:",
        "127.1",
        "0x7f000001",
        "010.0.0.1",
        "10.0.0.0/33",
        "[a.test]",
        &long,
    ] {
        let message = error(&network(&["a.test"], &["b.test", rule]));
        assert!(
            message.starts_with("network.deny[1]: ") && message.contains("`*.example.com`"),
            "{message}"
        );
    }
    let message = error(&network(&["https://me:password@a.test/path"], &[]));
    assert!(message.ends_with("write only the host, as in `a.test`"), "{message}");
}

#[test]
fn what_a_policy_cannot_mean_is_refused() {
    let allowing = |rule| Network { allow: vec![rule], ..Network::default() };
    for (network, words) in [
        (allowing(NetworkRule { ports: vec![1], .."a.test:2".into() }), "not both"),
        (allowing(NetworkRule { ports: vec![70_000], .."a.test".into() }), "not a port"),
        (allowing(NetworkRule { tls: 1, .."public".into() }), "only for a name"),
        (allowing(NetworkRule { tls: 9, .."a.test".into() }), "`inspect` or"),
        (Network { order: 1, ..Network::default() }, "newer release"),
        (network(&["a.test"; MAX_RULES + 1], &[]), "the limit is 256"),
        (network(&[&"a".repeat(MAX_POLICY_BYTES)], &[]), "at most 65536 bytes"),
    ] {
        assert!(error(&network).contains(words), "{words}");
    }
}

#[test]
fn a_malformed_credential_is_refused_without_showing_its_value() {
    let good = credential("a.test", "", "hush");
    let basic = Some(BasicAuth { username: "a:b".into(), password: "hush".into() });
    for (bad, words) in [
        (credential("https://a.test", "", "hush"), "must be a name"),
        (credential("a.test", "v1", "hush"), "`path_prefix`"),
        (credential("a.test", "/a/../b", "hush"), "`path_prefix`"),
        (credential("a.test", "", "hush\r\nX: 1"), "one line"),
        (credential("a.test", "", "hush ${KEY}"), "${secret.API_KEY}"),
        (credential("a.test", "", "hush ${secret.KEY"), "${secret.API_KEY}"),
        (Credential { header: "Host".into(), ..good.clone() }, "cannot set"),
        (Credential { header: "X-Key: hush".into(), ..good.clone() }, "name alone"),
        (Credential { basic: basic.clone(), ..good }, "either"),
        (Credential { host: "a.test".into(), basic, ..Credential::default() }, "colon"),
    ] {
        let message = error(&holding(vec![bad]));
        assert!(message.contains(words) && !message.contains("hush"), "{message}");
    }
}

#[test]
fn no_spelling_of_a_path_climbs_out_of_its_prefix() {
    let network = holding(vec![credential("api.a.test", "/v1", "key")]);
    for path in ["/v1", "/v1/", "/v1/a..b/.c", "/v1/a%2Fb", "/v1/caf%C3%A9", "/v1/100%25"] {
        assert_eq!(injected(&network, path), ["key"], "{path}");
    }
    for path in [
        "/v10",
        "//v1",
        "/V1",
        "/v1/..",
        "/v1/%2e./x",
        "/v1/a%2f..%2f..",
        "/v1/%252e%252e/x",
        "/v1/..;/x",
        "/v1/a\\..\\..",
        "/v1/.%09./x",
        "/v1/%c0%ae%c0%ae/x",
        "/v1/%u002e%u002e/x",
        "/v1/%2525252e",
    ] {
        assert_eq!(injected(&network, path), [""; 0], "{path}");
    }
}

#[test]
fn the_most_precise_credential_sets_a_header() {
    let network = holding(vec![
        credential("*.a.test", "/v1/deep", "wide"),
        credential("api.a.test", "", "host"),
        credential("api.a.test", "/v1/", "path"),
        credential("api.a.test:8443", "/v2", "port"),
    ]);
    assert_eq!(injected(&network, "/v1/deep"), ["path"]);
    assert_eq!(injected(&network, "/v2"), ["host"]);
}

#[test]
fn a_secret_is_used_only_for_hosts_that_it_lists() {
    let network = holding(vec![credential("*.b.a.test", "", "${secret.ONE}:${secret.TWO}")]);
    let policy = Policy::parse(&network).unwrap();
    assert_eq!(Vec::from_iter(policy.secrets()), ["ONE", "TWO"]);
    for (host, covers) in
        [("*.b.a.test", true), ("*.A.test", true), ("b.a.test", false), ("*.c.b.a.test", false)]
    {
        assert_eq!(policy.check_use_of_secret("TWO", &[host.into()]).is_ok(), covers, "{host}");
    }
    assert!(policy.check_use_of_secret("UNUSED", &["other.test".into()]).is_ok());
}

#[test]
fn a_secret_needs_a_name_a_line_of_text_and_a_host() {
    let good =
        SecretValue { name: "KEY".into(), value: "hush".into(), hosts: vec!["a.test".into()] };
    assert_eq!(check_secret(&good), Ok(()));
    for bad in [
        SecretValue { name: "A}B".into(), ..good.clone() },
        SecretValue { value: "hush\n".into(), ..good.clone() },
        SecretValue { value: "hush".repeat(MAX_VALUE_BYTES), ..good.clone() },
        SecretValue { hosts: Vec::new(), ..good.clone() },
        SecretValue { hosts: vec!["*".into(), "a.test".into()], ..good.clone() },
    ] {
        assert!(!format!("{bad:?} {}", check_secret(&bad).unwrap_err()).contains("hush"));
    }
}

#[test]
fn a_udp_rule_needs_a_name_and_a_port_and_allows_no_tcp() {
    let with = |rules: Vec<NetworkRule>| Network { allow_udp: rules, ..Network::default() };
    let network = with(vec!["*.a.test:123".into()]);
    let (policy, name) = (Policy::parse(&network).unwrap(), Name::parse("b.a.test").unwrap());
    assert!(policy.decide_lookup(&name).is_ok() && !policy.forwards_lookup(&name));
    let host = Host::Name(name);
    assert_eq!(policy.decide_udp(&host, 123), Ok(Some("*.a.test:123".into())));
    assert_eq!(policy.decide_udp(&host, 124), Ok(None));
    assert_eq!(decide(&network, "b.a.test:123"), Err(Denied::ByDefault));

    for (rule, why) in [
        ("a.test", "a name and a port"),
        ("public:123", "a name and a port"),
        ("192.0.2.1:123", "a name and a port"),
        ("a.test:53", "port 53"),
    ] {
        let message = error(&with(vec![rule.into()]));
        assert!(message.starts_with("network.allow_udp[0]") && message.contains(why), "{message}");
    }
    let many = (100..=132).map(|port| format!("a.test:{port}").as_str().into()).collect();
    assert!(error(&with(many)).contains("more than 32 different ports"));
}
