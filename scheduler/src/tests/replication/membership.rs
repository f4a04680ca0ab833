use std::fs;

use super::*;

async fn last_warning(group: &Group, name: &str, words: &str) {
    until(words, async || group.member(name).last_warning().contains(words).then_some(())).await;
}

#[tokio::test]
async fn members_come_and_go_while_writes_go_on() {
    let mut group = Group::found().await;
    for name in ["d", "e"] {
        group.start(name).await;
    }
    let (done, mut written) = (CancellationToken::new(), Vec::new());
    let write = async {
        while !done.is_cancelled() && written.len() < 90 {
            written.push(format!("KEY_{:02}", written.len()));
            group.write(written.last().unwrap(), "value").await;
        }
    };
    let change = async {
        let _done = done.drop_guard_ref();
        group.add("d", endpoint("d")).await.unwrap();
        let five = group.add("e", endpoint("e")).await.unwrap();
        assert_eq!(voters(&five), ["a", "b", "c", "d", "e"]);
        // The leader is among them.
        for name in FOUNDERS {
            until("removal", async || match group.remove(name).await {
                Err(error) if error.code.retryable() => None,
                Err(error) if error.code != Code::NotFound => panic!("{error}"),
                _ => Some(()),
            })
            .await;
        }
    };
    tokio::join!(write, change);
    for name in FOUNDERS {
        group.kill(name).await;
    }
    let left = group.members().await;
    assert_eq!((voters(&left), left.items.len()), (vec!["d", "e"], 2));
    assert_eq!(group.read().await, written);
    let leader = group.scheduler(&left.leader).leader().await;
    assert_eq!(*leader.replica.endpoints().borrow(), [endpoint("d"), endpoint("e")]);
}

#[tokio::test]
async fn a_wiped_founder_takes_no_part_until_it_is_replaced() {
    let mut group = Group::found().await;
    group.write("KEY", "value").await;
    group.converge(&FOUNDERS).await;
    group.kill("a").await;
    group.wipe("a");
    group.kill("b").await;
    group.start("a").await;
    last_warning(&group, "a", "coppice cluster member add a").await;
    // Its vote would make a quorum with c's.
    let mut survivor = MembersClient::new(group.link("c"));
    group.member("c").campaign().await;
    survivor.list_members(Empty {}).await.unwrap_err();
    assert!(group.member("a").has_never_voted().await);

    group.start("b").await;
    assert!(!group.members().await.items[0].reachable);
    let mended = group.add("a", endpoint("a")).await.unwrap();
    assert_eq!((voters(&mended), mended.items.len()), (FOUNDERS.into(), 3));
    group.kill("b").await;
    group.write("LATER", "value").await;
    assert_eq!(group.read().await, ["KEY", "LATER"]);
}

#[tokio::test]
async fn founders_wait_for_each_other_and_must_agree() {
    let mut group = Group::plan();
    group.start("a").await;
    group.start("b").await;
    last_warning(&group, "a", "cannot use scheduler c").await;

    let mut odd = group.config("c");
    odd.founders.remove("b");
    group.start_with(odd).await.unwrap();
    last_warning(&group, "a", "all founders must list the same").await;
    assert!(group.member("a").has_never_voted().await);

    group.stop("c").await;
    group.start("c").await;
    assert_eq!(voters(&group.members().await), FOUNDERS);
}

#[tokio::test]
async fn a_change_that_would_do_harm_is_refused() {
    let mut group = Group::found().await;
    let leader = group.leader().await;
    let alone = Config { founders: Default::default(), ..group.config("alone") };
    let store = Store::open(StoreConfig::new(format!("file://{}-store", alone.data_dir.display())));
    group.start_with(Config { store: store.unwrap(), ..alone }).await.unwrap();
    let mut client = MembersClient::new(group.link(&leader));
    let cases = [
        ("d", endpoint("d"), "cannot use scheduler d"),
        ("d", endpoint("b"), "cannot use scheduler d"),
        ("d", "nowhere".into(), "no address"),
        ("D", endpoint("d"), "no node name"),
        ("alone", endpoint("alone"), "empty data directory"),
    ];
    for (name, endpoint, words) in cases {
        let refusal = client.add_member(AddMemberRequest { name: name.into(), endpoint }).await;
        let refusal = Error::from(refusal.unwrap_err());
        assert!(refusal.message.contains(words), "{refusal}");
    }
    group.stop("alone").await;
    assert_eq!(group.remove("d").await.unwrap_err().code, Code::NotFound);

    let followers = group.followers().await;
    group.kill(&followers[0]).await;
    let refusal = group.remove(&followers[1]).await.unwrap_err();
    assert!(refusal.message.ends_with(&format!("remove {}", followers[0])), "{refusal}");
    for name in &followers {
        group.remove(name).await.unwrap();
    }
    assert!(group.remove(&leader).await.unwrap_err().message.contains("the only member"));
    group.write("KEY", "value").await;
}

#[tokio::test]
async fn a_group_of_one_grows_once_it_has_an_endpoint() {
    let mut group = Group::plan();
    group.start_with(Config { founders: Default::default(), ..group.config("a") }).await.unwrap();
    group.add_tenant().await;
    group.write("KEY", "value").await;
    group.start("b").await;
    let refusal = group.add("b", endpoint("b")).await.unwrap_err();
    assert!(refusal.message.contains("member add a"), "{refusal}");

    for name in ["a", "b"] {
        group.add(name, endpoint(name)).await.unwrap();
    }
    group.converge(&["a", "b"]).await;
    assert_eq!(voters(&group.members().await), ["a", "b"]);
}

#[tokio::test]
async fn a_survivors_directory_founds_the_whole_group_again() {
    let mut group = Group::found().await;
    group.write("KEPT", "value").await;
    group.converge(&FOUNDERS).await;
    for name in FOUNDERS {
        group.kill(name).await;
    }
    crate::backup::salvage(&group.config("c")).await.unwrap();
    FOUNDERS.iter().for_each(|name| group.wipe(name));
    crate::backup::restore(&group.config("a"), None, None).await.unwrap();
    for name in FOUNDERS {
        group.start(name).await;
    }
    group.write("LATER", "value").await;
    group.converge(&FOUNDERS).await;
    group.kill("a").await;
    assert_eq!(group.read().await, ["KEPT", "LATER"]);
}

/// Stops the leader, and cuts its last entry off its log.
async fn damage_the_tail_of(group: &mut Group, name: &str) {
    let path = group.config(name).data_dir.join("log/db");
    let before = fs::metadata(&path).unwrap().len();
    group.write("LAST", "value").await;
    group.kill(name).await;
    fs::File::options().write(true).open(path).unwrap().set_len(before).unwrap();
}

#[tokio::test]
async fn a_member_with_a_damaged_log_stays_out_until_it_is_replaced() {
    let mut group = Group::found().await;
    let name = group.leader().await;
    damage_the_tail_of(&mut group, &name).await;
    let refusal = group.start_with(group.config(&name)).await.unwrap_err().to_string();
    assert!(refusal.contains("must not vote") && refusal.contains("member add"), "{refusal}");

    group.wipe(&name);
    group.start(&name).await;
    group.write("LATER", "value").await;
    assert_eq!(voters(&group.add(&name, endpoint(&name)).await.unwrap()), FOUNDERS);
    assert_eq!(group.read().await, ["LAST", "LATER"]);
}

#[tokio::test]
async fn a_group_of_one_goes_on_from_what_is_left_of_a_damaged_log() {
    let mut group = Group::plan();
    let config = Config { founders: Default::default(), ..group.config("a") };
    group.start_with(config.clone()).await.unwrap();
    group.add_tenant().await;
    group.write("KEPT", "value").await;
    damage_the_tail_of(&mut group, "a").await;
    let refusal = group.start_with(config.clone()).await.unwrap_err().to_string();
    assert!(refusal.contains("coppice scheduler backup"), "{refusal}");

    crate::backup::salvage(&config).await.unwrap();
    group.wipe("a");
    crate::backup::restore(&config, None, None).await.unwrap();
    group.start_with(config).await.unwrap();
    assert_eq!(group.read().await, ["KEPT"]);
}
