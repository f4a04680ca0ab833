//! A guest reaches what its policy allows, and no trick of root's reaches more. Each refusal is
//! checked at the server, beside a twin that is allowed.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use coppice_client::api::{HostRule, NetworkOutcome, TlsMode};
use coppice_proto::agent::{CONTROL_LINK, USER_LINK};
use coppice_tests::{
    Guest,
    internet::{CONNECTIONS, ECHO_PORT, HOST, NetEvent, OPENED, PRIVATE, PUBLIC},
    until,
};

use crate::{
    egress::{A, B, allowing, curl, echo},
    fixtures::assert_mentions,
    test_env::TestEnv,
};

cases! {
    of_two_sites_at_one_address_only_the_allowed_one_is_reached.isolated().brief(),
    every_requests_host_must_be_allowed_and_agree_with_the_tls_name.isolated(),
    a_tls_name_is_needed_and_is_read_however_it_is_split.isolated(),
    the_gateway_dials_a_names_real_address_whatever_the_guest_believes.isolated(),
    a_lookup_never_leaves_the_host.isolated(),
    under_public_a_name_has_its_real_address.isolated(),
    private_addresses_and_the_hosts_own_are_refused_unless_opened.isolated(),
    a_server_must_prove_its_name_unless_the_guest_checks_it.isolated(),
    a_name_with_a_port_carries_any_protocol_up_to_the_connection_limit.isolated(),
    udp_goes_only_to_an_allowed_name_and_port.isolated(),
    the_firewall_drops_all_that_the_gateway_does_not_serve.isolated(),
    pip_requests_and_apt_need_no_setting.isolated().full(),
    node_needs_no_setting.isolated().full().qemu_only(),
}

async fn python(guest: &Guest, arguments: &str) -> Result<String> {
    guest.write("/tmp/network.py", include_bytes!("network.py")).await?;
    guest.sh(&format!("python3 -S /tmp/network.py {arguments}")).await
}

fn urls(t: &TestEnv) -> Vec<String> {
    t.internet().requests().into_iter().map(|request| request.url).collect()
}

async fn of_two_sites_at_one_address_only_the_allowed_one_is_reached(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let at = |port| format!("--resolve {B}:{port}:{PUBLIC}");
    t.assert_blocked(&guest, &format!("http://{A}"), "000").await?;

    t.api().set_network(&guest, &allowing(["A.Example.test."])).await?;
    t.assert_reaches(&guest, &format!("https://{A}")).await?;
    let refusal = t.assert_blocked(&guest, &format!("{} https://{B}", at(443)), "403").await?;
    assert_mentions(&refusal, B);
    assert_mentions(&refusal, "no rule in `allow`");
    t.assert_blocked(&guest, &format!("http://{PUBLIC}"), "403").await?;

    t.api().set_network(&guest, &allowing(["*.example.test"]).deny(A)).await?;
    t.assert_reaches(&guest, &format!("{} http://{B}", at(80))).await?;
    let refusal = t.assert_blocked(&guest, &format!("-H 'Host: {A}' http://{B}"), "403").await?;
    assert_mentions(&refusal, &format!("the rule `{A}` in `deny`"));
    Ok(())
}

async fn every_requests_host_must_be_allowed_and_agree_with_the_tls_name(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox_with(allowing([A])).await?;
    let statuses = python(&guest, &format!("hosts {A} {A} {B}")).await?;
    assert_eq!(statuses, "200 403\n200 403");
    assert_eq!(urls(t), [format!("http://{A}/"), format!("https://{A}/")]);
    t.assert_blocked(&guest, &format!("--http2 -H 'Host: {B}' https://{A}"), "403").await?;
    let version = format!("curl -so /dev/null -w '%{{http_version}}' https://{A}");
    assert_eq!((guest.sh(&version).await?, urls(t)), ("2".into(), vec![format!("https://{A}/")]));

    // With both allowed, a request still has one host, which under TLS is the hello's.
    t.api().set_network(&guest, &allowing([A, B])).await?;
    assert_eq!(python(&guest, &format!("hosts {A} {B}")).await?, "200\n403");
    assert_eq!(python(&guest, &format!("hosts {A} {A},{B}")).await?, "403\n403");
    assert_eq!(urls(t), [format!("http://{B}/")]);
    Ok(())
}

async fn a_tls_name_is_needed_and_is_read_however_it_is_split(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox_with(allowing([A])).await?;
    assert_eq!(python(&guest, &format!("split_hello {A} {B} {A}")).await?, "403\n200");
    assert_eq!(urls(t), [format!("https://{A}/")]);

    // To an address, curl sends no name.
    let address = guest.sh(&format!("getent ahostsv4 {A} | head -1 | cut -d' ' -f1")).await?;
    let nameless = |address| format!("-k -H 'Host: {A}' https://{address}");
    assert_mentions(&t.assert_blocked(&guest, &nameless(address), "403").await?, "names no server");
    t.assert_blocked(&guest, &nameless(PUBLIC.to_string()), "403").await?;
    t.api().set_network(&guest, &allowing([&PUBLIC.to_string()])).await?;
    t.assert_reaches(&guest, &nameless(PUBLIC.to_string())).await
}

async fn the_gateway_dials_a_names_real_address_whatever_the_guest_believes(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox_with(allowing([A])).await?;
    guest.sh(&format!("echo {OPENED} {A} >>/etc/hosts")).await?;
    for (scheme, port) in [("http", 80), ("https", 443)] {
        assert_eq!(curl(&guest, &format!("{scheme}://{A}")).await?.0, "200");
        let mut contacts = t.internet().take_events();
        contacts.retain(|arrival| matches!(arrival, NetEvent::Connection(..)));
        assert_eq!(contacts, [NetEvent::Connection(PUBLIC.into(), port)]);
    }
    Ok(())
}

async fn a_lookup_never_leaves_the_host(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox_with(allowing([A, "bücher.example.test"])).await?;
    // Nor does one that is meant for another server, by UDP or by TCP.
    for options in ["", "options use-vc"] {
        guest.sh(&format!("printf 'nameserver {PUBLIC}\\n{options}\\n' >/etc/resolv.conf")).await?;
        guest.sh(&format!("getent ahostsv4 {A} && ! getent ahostsv4 data.blocked.test")).await?;
    }
    assert_eq!(t.internet().take_events(), []);

    let international = "xn--bcher-kva.example.test";
    assert_eq!(curl(&guest, &format!("http://{international}")).await?.0, "200");
    assert_eq!(t.internet().take_events()[0], NetEvent::Lookup(international.into()));
    Ok(())
}

async fn under_public_a_name_has_its_real_address(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox_with(allowing(["public"]).deny(B)).await?;
    t.internet().point("inner.example.test", PRIVATE);
    let script = format!(
        "! getent ahostsv4 {B} && ! getent ahostsv4 inner.example.test && getent ahostsv4 {A}"
    );
    let found = guest.sh(&script).await?;
    assert!(found.starts_with(&format!("{PUBLIC} ")), "{found}");
    assert!(!t.internet().take_events().contains(&NetEvent::Lookup(B.into())));
    t.assert_reaches(&guest, &format!("http://{A}")).await?;
    let log = t.api().network_log(&guest).await?;
    assert!(log.iter().any(|it| (&*it.host, it.port) == (A, Some(80))), "{log:?}");
    Ok(())
}

async fn private_addresses_and_the_hosts_own_are_refused_unless_opened(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let url = format!("http://{A}");
    // Under `public` the lookup already fails, so curl gets no answer.
    for (network, status) in [(allowing([A]), "403"), (allowing(["public", "0.0.0.0/0"]), "000")] {
        t.api().set_network(&guest, &network).await?;
        // The name's answer changes between lookups, and each is judged again.
        t.internet().point(A, PUBLIC);
        t.assert_reaches(&guest, &url).await?;
        for address in [PRIVATE, Ipv4Addr::LOCALHOST, HOST] {
            t.internet().point(A, address);
            t.assert_blocked(&guest, &url, status).await?;
            let last = t.api().network_log(&guest).await?.pop().context("the log is empty")?;
            assert_mentions(&last.detail, "has not opened that range");
        }
        t.internet().point(A, OPENED);
        t.assert_reaches(&guest, &url).await?;
    }
    let api_port = t.api().url().port().context("the API has no port")?;
    for place in [format!("{PRIVATE}"), format!("{HOST}"), format!("{HOST}:{api_port}")] {
        t.assert_blocked(&guest, &format!("http://{place}"), "403").await?;
    }
    t.assert_reaches(&guest, &format!("http://{OPENED}")).await
}

async fn a_server_must_prove_its_name_unless_the_guest_checks_it(t: &TestEnv) -> Result<()> {
    let passthrough = HostRule::new(B).tls(TlsMode::Passthrough);
    let guest = t.sandbox_with(allowing([A, "impostor.test"]).allow(passthrough)).await?;
    let (status, why) = curl(&guest, "https://impostor.test").await?;
    assert_eq!((&*status, urls(t)), ("502", vec![]), "{why}");

    // A client that pins the server's own CA gets through only where TLS is passed on.
    guest.write("/tmp/pinned.pem", &std::fs::read(t.internet().authority())?).await?;
    let pinned = "--cacert /tmp/pinned.pem --capath /nowhere";
    t.assert_blocked(&guest, &format!("{pinned} https://{A}"), "000").await?;
    t.assert_reaches(&guest, &format!("{pinned} https://{B}")).await
}

async fn a_name_with_a_port_carries_any_protocol_up_to_the_connection_limit(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox_with(allowing([A, &echo(B)])).await?;
    let crowd = |host, count| format!("crowd {host} {ECHO_PORT} {count}");
    assert_eq!(python(&guest, &crowd(A, 1)).await?, "0");
    assert_eq!(t.internet().take_events(), []);

    let held = t.open_echo_connection(&guest, B).await?;
    let greeted: u32 = python(&guest, &crowd(B, 2 * CONNECTIONS)).await?.parse()?;
    assert_eq!(greeted + 1, CONNECTIONS);
    t.assert_echoed(&guest, &held, "still here").await
}

async fn udp_goes_only_to_an_allowed_name_and_port(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox_with(allowing([A]).allow_udp(echo(A))).await?;
    // The datagram is too large for one packet.
    assert_eq!(python(&guest, &format!("udp {A} {ECHO_PORT} 4000")).await?, "echoed");
    assert!(t.internet().take_events().contains(&NetEvent::Connection(PUBLIC.into(), ECHO_PORT)));
    assert_eq!(python(&guest, &format!("udp {A} 443")).await?, "refused");
    t.api().set_network(&guest, &allowing([A])).await?;
    assert_eq!(python(&guest, &format!("udp {A} {ECHO_PORT}")).await?, "refused");
    assert_eq!(t.internet().take_events(), []);
    Ok(())
}

async fn the_firewall_drops_all_that_the_gateway_does_not_serve(t: &TestEnv) -> Result<()> {
    // With a rule of their own, the names below are not looked up outside.
    let guest = t.sandbox_with(allowing(["public", "*.test"])).await?;
    assert_eq!(python(&guest, &format!("udp {PUBLIC} {ECHO_PORT}")).await?, "refused");

    // The gateway logs each lookup that it hears, which shows what the firewall let by.
    let (gateway, forged) = (USER_LINK.host_ip, CONTROL_LINK.guest_ip);
    guest.sh(&format!("ip address add {forged}/32 dev eth0")).await?;
    python(&guest, &format!("ask forged.test {gateway} {forged}")).await?;
    let host_end = CONTROL_LINK.host_ip;
    python(&guest, &format!("ask_on_control_link control.test {gateway} {host_end}")).await?;
    let ipv6 = "ip -6 address add fd00::2/64 dev eth0 nodad
        ip -6 neighbour add fd00::1 lladdr $(ip -4 neighbour show dev eth0 | cut -d' ' -f3) dev eth0
        curl -sm 2 'http://[fd00::1]'";
    assert_eq!(guest.run(ipv6).await?.exit_code, Some(28));
    python(&guest, &format!("ask honest.test {gateway} {}", USER_LINK.guest_ip)).await?;

    until("a lookup in the log", async || Ok(!t.api().network_log(&guest).await?.is_empty()))
        .await?;
    let log = t.api().network_log(&guest).await?;
    let heard: Vec<_> = log.iter().map(|record| (&*record.host, record.outcome)).collect();
    assert_eq!(heard, [("honest.test", NetworkOutcome::Allowed)]);
    assert_eq!(t.internet().take_events(), []);
    Ok(())
}

/// A wheel and a Debian archive, each with one file.
const PACKAGES: &str = r#"
    mkdir -p wheel/greet-1.dist-info deb/DEBIAN deb/opt
    cd wheel
    echo 'print("from pip")' >greet.py
    printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1\n' >greet-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >greet-1.dist-info/WHEEL
    touch greet-1.dist-info/RECORD
    python3 -m zipfile -c ../greet-1-py3-none-any.whl *
    cd ..
    echo 'from apt' >deb/opt/greeting
    printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: m\nDescription: d\n' >deb/DEBIAN/control
    chmod -R a+rX deb
    dpkg-deb -Zgzip --build deb greet.deb
    cp deb/DEBIAN/control Packages
    printf 'Filename: greet.deb\nSize: %s\nSHA256: %.64s\n' $(wc -c <greet.deb) "$(sha256sum greet.deb)" >>Packages
"#;

async fn pip_requests_and_apt_need_no_setting(t: &TestEnv) -> Result<()> {
    t.internet().publish(PACKAGES).await?;
    let guest = t.sandbox_with(allowing([A])).await?;
    let wheel = format!("https://{A}/files/greet-1-py3-none-any.whl");
    let pip = format!("pip install -q --no-index --no-compile {wheel} && python3 -m greet");
    assert_eq!(guest.sh(&pip).await?, "from pip");

    // Debian's copy of certifi names the system's bundle, so this gives it the usual kind.
    let requests = format!(
        "from pip._vendor import requests; requests.adapters.DEFAULT_CA_BUNDLE_PATH = '/dev/null'\n\
         body = bytes(3 << 20); print(requests.post('https://{A}/echo', body).content == body)"
    );
    assert_eq!(guest.sh(&format!("python3 -c \"{requests}\"")).await?, "True");

    let apt = format!(
        "rm -f /etc/apt/sources.list.d/*
        echo 'deb [trusted=yes] https://{A}/files /' >/etc/apt/sources.list
        apt-get -qq update && apt-get -qq download greet && dpkg-deb -x greet*.deb /
        cat /opt/greeting"
    );
    assert_eq!(guest.sh(&apt).await?, "from apt");
    Ok(())
}

async fn node_needs_no_setting(t: &TestEnv) -> Result<()> {
    // With its libraries, so that it runs whichever system the host has.
    let bundle = r#"
        mkdir -p node && cp -L "$(command -v node)" $(ldd "$(command -v node)" | grep -o '/[^ ]*') node
        tar -cf node.tar node $(ls -d /usr/share/nodejs 2>/dev/null)"#;
    t.internet().publish(bundle).await?;
    let guest = t.sandbox_with(allowing([A])).await?;
    guest.sh(&format!("curl -sf http://{A}/files/node.tar | tar -xC /")).await?;
    let node = "/node/ld-linux-x86-64.so.2 --library-path /node /node/node";
    let get = format!("https.get('https://{A}', answer => answer.pipe(process.stdout))");
    assert_eq!(guest.sh(&format!("{node} -e \"{get}\"")).await?, "hello");
    Ok(())
}
