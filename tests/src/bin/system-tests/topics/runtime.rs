//! A process in a sandbox gets what a container runtime would give it.

use anyhow::Result;
use coppice_client::{
    Code,
    api::{RunCommand, TerminalSize},
};
use coppice_proto::agent::{TRUST_BUNDLE, USER_LINK};
use coppice_tests::Guest;

use crate::{
    fixtures::{MIB, assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    the_guests_name_resolves_after_a_restore_and_a_boot_and_the_users_hosts_stay,
    variables_hold_in_login_shells_on_terminals_and_under_sudo,
    a_process_has_the_mounts_limits_and_settings_of_a_container,
    nss_is_set_up_in_an_accounts_home_and_not_in_a_requests,
    a_stuck_mount_where_jdks_are_kept_holds_up_no_command,
    an_upload_of_hosts_that_cannot_be_saved_is_refused,
    modules_load_on_demand_after_a_restore,
}

/// It asks the files alone, as an image without libnss-myhostname would.
async fn assert_named(guest: &Guest) -> Result<()> {
    let facts = "echo $(printenv HOSTNAME) $(cat /etc/hostname) \
                 $(getent -s files hosts $(uname -n) | (read -r address name _; echo $address $name))";
    let (id, address) = (guest.id(), USER_LINK.guest_ip);
    assert_eq!(guest.sh(facts).await?, format!("{id} {id} {address} {id}"));
    Ok(())
}

async fn the_guests_name_resolves_after_a_restore_and_a_boot_and_the_users_hosts_stay(
    t: &TestEnv,
) -> Result<()> {
    let guest = t.sandbox().await?;
    assert_named(&guest).await?;
    guest.sh("python3 -Sc 'import _socket as s; s.socket().bind((s.gethostname(), 80))'").await?;
    guest.sh("echo 192.0.2.7 database >>/etc/hosts").await?;

    let copy = t.restore(&guest.snapshot().await?).await?;
    assert_named(&copy).await?;
    // A process that came with the snapshot may still use the earlier name.
    copy.sh(&format!("getent -s files hosts database {}", guest.id())).await?;

    let hosts = [copy.read("/etc/hosts").await?, b"192.0.2.8 cache\n".to_vec()].concat();
    copy.write("/etc/hosts", &hosts).await?;
    copy.resume_disk_only().await?;
    assert_named(&copy).await?;
    copy.sh("getent -s files hosts localhost database cache").await.map(drop)
}

async fn variables_hold_in_login_shells_on_terminals_and_under_sudo(t: &TestEnv) -> Result<()> {
    const PATH: &str = "/opt/x/bin:/usr/bin:/bin";
    let (api, guest) = (t.api(), t.create(&t.small().env("PATH", PATH).env("V", "kept")).await?);
    let (script, expected) = ("echo $V $PATH", format!("kept {PATH}"));
    for shell in ["bash", "sh"] {
        let login = RunCommand::argv([shell, "-lc", script]).user("user");
        assert_eq!(api.run(&guest, &login).await?.stdout.trim(), expected);
    }
    let size = TerminalSize { cols: 80, rows: 24 };
    let terminal = RunCommand::argv(["bash", "-ilc", script]).user("user").pty(size);
    assert_mentions(&api.run(&guest, &terminal).await?.stdout, &format!("{expected}\r\n"));

    let sudo = RunCommand::argv(["sudo", "printenv", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"]);
    let sudo = api.run(&guest, &sudo.user("user")).await?;
    assert_eq!((sudo.stdout, &*sudo.stderr), (format!("{TRUST_BUNDLE}\n").repeat(2), ""));
    assert_eq!(guest.sh("env -i sh -lc 'echo $SSL_CERT_FILE'").await?, TRUST_BUNDLE);
    Ok(())
}

async fn a_process_has_the_mounts_limits_and_settings_of_a_container(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let script = r#"set -e
        for name in null zero full random urandom tty ptmx; do test -c /dev/$name -a -w /dev/$name; done
        test -e /dev/core -a -e /dev/stdin -a -e /dev/fd/1 -a -w /dev/shm -a -w /dev/mqueue
        echo $(stat -fc %T /dev/mqueue /dev/pts /sys/fs/cgroup) $(umask) $(ulimit -u) $HOME
        grep -c ' / ext4 ' /etc/mtab
        python3 -Sc 'import _socket as s
s.socket().bind(("", 80)); s.socket(s.AF_INET, s.SOCK_DGRAM, s.IPPROTO_ICMP)'"#;
    let result = t.api().run(&guest, &RunCommand::shell(script).user("user")).await?;
    assert_eq!(result.exit_code, Some(0), "{result:?}");
    assert_eq!(result.stdout, "mqueue devpts cgroup2fs 0022 unlimited /home/user\n1\n");
    Ok(())
}

async fn nss_is_set_up_in_an_accounts_home_and_not_in_a_requests(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    // The agent looks only for the library's name. `programs::` has a real Chromium use the result.
    guest.sh("test ! -e /root/.pki && install -do user /repo && : >/usr/lib/libnss3.so").await?;
    let script = "ls -A /repo; stat -c %U /home/user/.pki/nssdb/pkcs11.txt";
    let request = RunCommand::shell(script).user("user").env("HOME", "/repo");
    assert_eq!(t.api().run(&guest, &request).await?.stdout, "user\n");
    Ok(())
}

async fn a_stuck_mount_where_jdks_are_kept_holds_up_no_command(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    // Nothing reads the descriptor, so every request to this filesystem waits.
    let mount = "mkdir /opt/stuck; exec 3<>/dev/fuse
        mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 stuck /opt/stuck
        exec sleep 3000";
    guest.start(mount).await?;
    guest.until("grep -q /opt/stuck /proc/mounts").await?;
    assert_eq!(guest.sh("echo alive").await?, "alive");
    Ok(())
}

async fn an_upload_of_hosts_that_cannot_be_saved_is_refused(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let upload = t.api().write_file(&guest, "/etc/hosts", vec![b'\n'; 8 * MIB]).await;
    assert_mentions(&assert_refused(upload, Code::TooLarge).message, "8 MiB");
    guest.write("/etc/hosts", b"127.0.0.1 localhost\n").await
}

async fn modules_load_on_demand_after_a_restore(t: &TestEnv) -> Result<()> {
    let guest = t.sandbox().await?;
    let loaded =
        "echo $(cut -d' ' -f1 /proc/modules | grep -xE 'dummy|iptable_filter|veth' | sort)";
    assert_eq!(guest.sh(loaded).await?, "");
    guest.sh("modprobe dummy").await?;
    // The kernel asks the agent for the rest, so they load in an image with no `modprobe`.
    guest.sh("rm /usr/sbin/modprobe; ip link add type veth").await?;
    guest.sh("iptables-legacy -A OUTPUT -d 192.0.2.1 -j DROP").await?;
    assert_eq!(guest.sh(loaded).await?, "dummy iptable_filter veth");
    let attach = "truncate -s 1M /tmp/disk; blockdev --getsize64 $(losetup -f --show /tmp/disk)";
    assert_eq!(guest.sh(attach).await?, "1048576");
    Ok(())
}
