//! The keys that a tenant makes for itself: how they narrow, who sees them, and how they end.

use coppice_proto::{cluster::ApiKey as KeyRecord, limits};
use futures::future::join_all;

use super::{tenants::key_for, *};

/// Calls the scheduler with an API key.
macro_rules! call_as {
    ($cluster:expr, $key:expr, $method:ident, $message:expr) => {{
        let (mut client, request) = ($cluster.client(), $key.call().request($message));
        async move { client.$method(request).await.map(|it| it.into_inner()).map_err(Error::from) }
    }};
}
pub(super) use call_as;

pub trait AsCaller {
    fn call(&self) -> Call;
}

impl AsCaller for KeyRecord {
    fn call(&self) -> Call {
        Call { tenant: self.tenant.clone(), key: self.id.clone(), ..Call::default() }
    }
}

pub fn labels(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

pub fn any_key() -> CreateChildKeyRequest {
    let digest = ApiKey::random().digest().to_vec().into();
    CreateChildKeyRequest { digest, ..Default::default() }
}

pub fn with_scope(scope: Scope) -> CreateChildKeyRequest {
    CreateChildKeyRequest { scope: Some(scope.into()), ..any_key() }
}

pub fn for_sandbox(sandbox: &str) -> CreateChildKeyRequest {
    CreateChildKeyRequest { sandbox: Some(sandbox.into()), ..any_key() }
}

pub fn for_team(team: &str) -> CreateChildKeyRequest {
    CreateChildKeyRequest { labels: labels(&[("team", team)]), ..any_key() }
}

fn lasting(ttl_s: u32, request: CreateChildKeyRequest) -> CreateChildKeyRequest {
    CreateChildKeyRequest { ttl_s: Some(ttl_s), ..request }
}

impl TestCluster {
    /// A key that an operator made, and that is not an admin's.
    pub async fn full_key(&self) -> KeyRecord {
        admin!(self, add_key, key_for(TENANT)).await.unwrap()
    }

    pub async fn child(&self, parent: &KeyRecord, request: CreateChildKeyRequest) -> KeyRecord {
        call_as!(self, parent, create_child_key, request).await.unwrap()
    }

    async fn refusal(&self, parent: &KeyRecord, request: CreateChildKeyRequest) -> Code {
        call_as!(self, parent, create_child_key, request).await.unwrap_err().code
    }

    async fn revoke_as(&self, caller: &KeyRecord, key: &KeyRecord) -> Result<Empty, Code> {
        let request = KeyRequest { id: key.id.clone() };
        call_as!(self, caller, revoke_child_key, request).await.map_err(|error| error.code)
    }

    /// The ids in a key's list, read two at a time.
    async fn listed_by(&self, caller: &KeyRecord) -> Vec<String> {
        let (mut ids, mut cursor) = (Vec::new(), None);
        loop {
            let request = ListChildKeysRequest { limit: 2, cursor, shared_sandbox: None };
            let page = call_as!(self, caller, list_child_keys, request).await.unwrap();
            ids.extend(page.items.into_iter().map(|key| key.id));
            cursor = page.next_cursor;
            if cursor.is_none() {
                ids.sort();
                return ids;
            }
        }
    }

    async fn is_live(&self, key: &KeyRecord) -> bool {
        let digest = Some(key.digest.clone());
        let lookup = ListKeysRequest { tenant: None, digest, enforces_grants: true };
        !admin!(self, list_keys, lookup).await.unwrap().items.is_empty()
    }
}

fn ids<'a>(keys: impl IntoIterator<Item = &'a KeyRecord>) -> Vec<String> {
    let mut ids = Vec::from_iter(keys.into_iter().map(|key| key.id.clone()));
    ids.sort();
    ids
}

#[tokio::test]
async fn a_child_is_never_wider_or_longer_lived_than_its_parent() {
    let cluster = TestCluster::new().await;
    let create = CreateRequest { labels: labels(&[("team", "a")]), ..named("ours") };
    let ours = view(call!(cluster, create_sandbox, create).await).id;
    cluster.create("theirs").await;
    let admin = admin!(cluster, add_key, KeyRecord { admin: true, ..key_for(TENANT) });
    let request = CreateChildKeyRequest { scope: Some(Scope::Use.into()), ..for_team("a") };
    let parent = cluster.child(&admin.await.unwrap(), lasting(600, request)).await;
    assert!(!parent.admin);

    for (request, code) in [
        (with_scope(Scope::Manage), Code::Forbidden),
        (for_team("b"), Code::Forbidden),
        (lasting(601, any_key()), Code::Forbidden),
        (for_sandbox("theirs"), Code::NotFound),
        (lasting(0, any_key()), Code::InvalidRequest),
    ] {
        assert_eq!(cluster.refusal(&parent, request.clone()).await, code, "{request:?}");
    }
    let request = for_sandbox("ours");
    let child = cluster.child(&parent, request.clone()).await;
    assert_eq!(child.grant, Some(Grant { sandbox: Some(ours), ..parent.grant.clone().unwrap() }));
    assert_eq!(child.expires_unix_ms, parent.expires_unix_ms);
    assert_eq!(cluster.child(&parent, request).await, child, "a retry makes no second key");
}

#[tokio::test]
async fn a_key_lists_and_revokes_only_those_that_it_oversees() {
    let cluster = TestCluster::new().await;
    let (root, other_root) = (cluster.full_key().await, cluster.full_key().await);
    let rival = admin!(cluster, add_key, key_for("rival")).await.unwrap();
    let (ci, cousin) = (cluster.child(&root, any_key()), cluster.child(&other_root, any_key()));
    let (ci, cousin) = (ci.await, cousin.await);
    // Made together, so that some have the same time, which a cursor must tell apart.
    let jobs = join_all([(); 9].map(|()| cluster.child(&ci, with_scope(Scope::Read)))).await;

    assert_eq!(cluster.listed_by(&root).await, ids(jobs.iter().chain([&root, &ci, &cousin])));
    assert_eq!(cluster.listed_by(&ci).await, ids(jobs.iter().chain([&ci])));
    assert_eq!(cluster.listed_by(&jobs[0]).await, ids([&jobs[0]]));
    assert_eq!(cluster.listed_by(&rival).await, ids([&rival]));
    let strangers =
        [(&jobs[0], &jobs[1]), (&ci, &root), (&ci, &cousin), (&root, &other_root), (&rival, &ci)];
    for (caller, key) in strangers {
        assert_eq!(cluster.revoke_as(caller, key).await, Err(Code::NotFound));
    }

    assert_eq!(cluster.revoke_as(&jobs[0], &jobs[0]).await, Err(Code::Forbidden));
    cluster.revoke_as(&ci, &jobs[0]).await.unwrap();
    cluster.revoke_as(&root, &ci).await.unwrap();
    assert_eq!(cluster.listed_by(&root).await, ids([&root, &cousin]));
    assert_eq!(cluster.refusal(&jobs[1], any_key()).await, Code::Unauthorized);
}

#[tokio::test]
async fn only_a_gateway_that_enforces_grants_hears_of_a_narrow_key() {
    let cluster = TestCluster::new().await;
    let root = cluster.full_key().await;
    let before = cluster.child(&root, with_scope(Scope::Read)).await;
    let watch =
        |enforces_grants| call!(cluster, watch_routes, WatchRoutesRequest { enforces_grants });
    let (mut old, mut new) = (watch(false).await.unwrap(), watch(true).await.unwrap());
    let mut heard = [&mut old, &mut new].map(|stream| (stream, Vec::new()));
    for (stream, keys) in &mut heard {
        keys.extend(stream.message().await.unwrap().unwrap().keys);
    }
    let after = cluster.child(&root, for_team("a")).await;
    let full = cluster.child(&root, any_key()).await;
    let last = cluster.full_key().await;
    for (stream, keys) in &mut heard {
        while !(keys.contains(&last) && keys.contains(&full)) {
            keys.extend(stream.message().await.unwrap().unwrap().keys);
        }
    }
    let has_heard = |keys: &[KeyRecord]| [&before, &after].map(|key| keys.contains(key));
    assert_eq!(heard.map(|(_, keys)| has_heard(&keys)), [[false; 2], [true; 2]]);
    let lookup = ListKeysRequest { digest: Some(before.digest.clone()), ..Default::default() };
    assert_eq!(admin!(cluster, list_keys, lookup).await.unwrap().items, []);

    admin!(cluster, revoke_key, KeyRequest { id: root.id.clone() }).await.unwrap();
    let mut family = [root, before, after, full].map(|key| key.digest);
    family.sort();
    let mut revoked = Vec::new();
    while revoked.is_empty() {
        revoked = new.message().await.unwrap().unwrap().revoked;
    }
    assert_eq!(revoked, family);
}

#[tokio::test]
async fn an_expired_child_is_removed() {
    let cluster = TestCluster::new().await;
    let brief = cluster.child(&cluster.full_key().await, lasting(1, any_key())).await;
    until("removal", async || (!cluster.is_live(&brief).await).then_some(())).await;
}

#[tokio::test]
async fn a_restore_revives_no_descendant_of_a_revoked_key() {
    let mut cluster = TestCluster::new().await;
    let root = cluster.full_key().await;
    let leaked = cluster.child(&root, any_key()).await;
    let (heir, kept) =
        (cluster.child(&leaked, any_key()).await, cluster.child(&root, any_key()).await);
    let backup = cluster.back_up().await;
    cluster.revoke_as(&root, &leaked).await.unwrap();
    let replica = cluster.scheduler.leader().await.replica.clone();
    let is_logged = || replica.read_local(|it| it.header.unlogged_revocations.is_empty());
    until("the log", async || is_logged().then_some(())).await;
    drop(replica);
    cluster.stop().await;
    cluster.restore(Some(&backup)).await;
    assert_eq!(cluster.listed_by(&root).await, ids([&root, &kept]));
    assert!(!cluster.is_live(&heir).await);
}

#[tokio::test]
async fn short_lived_keys_have_limits_of_their_own() {
    let cluster = TestCluster::new().await;
    cluster.create("web").await;
    let root = cluster.full_key().await;
    let visitor = || lasting(limits::SHORT_LIVED_KEY_S, for_sandbox("web"));
    // The tenant's first key is the admin's.
    join_all((2..limits::KEYS).map(|_| cluster.child(&root, any_key()))).await;
    let too_long = lasting(limits::SHORT_LIVED_KEY_S + 1, for_sandbox("web"));
    for request in [any_key(), lasting(60, for_team("a")), too_long] {
        assert_eq!(cluster.refusal(&root, request).await, Code::LimitExceeded);
    }

    let first = cluster.child(&root, visitor()).await;
    let mut chain = first.clone();
    for _ in 1..limits::KEY_DEPTH {
        chain = cluster.child(&chain, any_key()).await;
    }
    assert_eq!(cluster.refusal(&chain, any_key()).await, Code::LimitExceeded);
    let rest = limits::KEY_DEPTH..=limits::SHORT_LIVED_DESCENDANTS;
    let rest = join_all(rest.map(|_| cluster.child(&first, any_key()))).await;
    cluster.revoke_as(&first, &rest[0]).await.unwrap();
    assert_eq!(cluster.refusal(&first, any_key()).await, Code::LimitExceeded);
    cluster.child(&root, visitor()).await;
    let listed = admin!(cluster, list_keys, ListKeysRequest::default()).await.unwrap().items;
    assert_eq!(listed.len(), limits::KEYS);
    cluster.full_key().await;
    cluster.revoke_as(&first, &first).await.unwrap();
}

#[tokio::test]
async fn a_share_link_is_listed_under_its_sandbox_and_only_its_overseers_can_end_or_extend_it() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.create("b").await;
    let root = cluster.full_key().await;
    let link_to = |sandbox| {
        let scope = Some(Scope::Use.into());
        lasting(600, CreateChildKeyRequest { is_share: true, scope, ..for_sandbox(sandbox) })
    };
    let link = cluster.child(&root, link_to("a")).await;
    cluster.child(&root, link_to("b")).await;
    let bystander = cluster.child(&root, for_sandbox("a")).await;
    let shares = async |caller: &KeyRecord, sandbox: &str| {
        let shared_sandbox = Some(sandbox.into());
        let request = ListChildKeysRequest { shared_sandbox, ..Default::default() };
        let page = call_as!(cluster, caller, list_child_keys, request).await;
        page.map(|page| ids(&page.items)).map_err(|error| error.code)
    };
    assert_eq!(shares(&root, "a").await, Ok(ids([&link])));
    assert_eq!(shares(&bystander, "a").await, Ok(Vec::new()));
    assert_eq!(shares(&link, "b").await, Err(Code::NotFound));

    assert_eq!(cluster.refusal(&link, any_key()).await, Code::Forbidden);
    assert_eq!(cluster.revoke_as(&link, &link).await, Err(Code::Forbidden));
    cluster.revoke_as(&root, &link).await.unwrap();
    assert_eq!(shares(&root, "a").await, Ok(Vec::new()));
}
