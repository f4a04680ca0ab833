use coppice_proto::cluster::catalog_client::CatalogClient;

use super::{templates::steps, *};

#[tokio::test]
async fn a_resume_is_offered_its_templates_memory_and_holds_it_until_it_ends() {
    let cluster = TestCluster::new().await;
    cluster.build(steps("app", "a")).await;
    let source = Some(create_request::Source::Template("app".into()));
    let id = view(call!(cluster, create_sandbox, CreateRequest { source, ..named("a") }).await).id;
    let assignment = || cluster.worker.assignments.lock().get(&id).cloned().unwrap();
    let template = assignment().head.unwrap().machine.unwrap().memory;
    assert!(assignment().template_memory.is_empty());
    cluster.suspend("a").await.unwrap();

    cluster.worker.hold();
    let resume = tokio::spawn(cluster.resume("a"));
    cluster.worker.holding().await;
    assert_eq!(assignment().template_memory, template);
    cluster.worker.release();
    resume.await.unwrap().unwrap();

    let request = TemplateRequest { template: "app".into() };
    send!(CatalogClient::new(cluster.channel()), delete_template, request).await.unwrap();
    let image = coppice_storage::ImageRef::from_bytes(&template).unwrap();
    let keys = assignment().keys.into_iter().map(|key| {
        let id = coppice_storage::KeyId::from_bytes(key.id[..].try_into().unwrap());
        coppice_storage::DataKey::from_parts(id, key.secret[..].try_into().unwrap())
    });
    let keys = coppice_storage::Keyring::from_iter(keys);
    let store = &cluster.config.store;
    let needed = store.reachable(&[image], &keys).await.unwrap();
    let is_stored = async || {
        cluster.collect().await;
        store.objects().await.unwrap().iter().any(|object| needed.contains(&object.name))
    };
    assert!(is_stored().await);
    cluster.suspend("a").await.unwrap();
    assert!(!is_stored().await);
}
