use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use object_store::memory::InMemory;
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{Link, Tables, Value};
use crate::{Damage, DataKey, Error, ImageRef, Keyring, Store, StoreConfig, Verified};

/// Nothing stays in memory, so each read decodes what was stored.
fn uncached_store() -> (Store, Tables, Keyring) {
    let config = StoreConfig { memory_cache_bytes: 0, ..StoreConfig::new("memory:") };
    let (store, key) =
        (Store::with_object_store(Arc::new(InMemory::new()), config), DataKey::generate());
    let tables = store.tables(key.clone(), Keyring::default());
    (store, tables, Keyring::from_iter([key]))
}

/// Keys this long make a table of a few hundred rows three levels high.
fn key(number: u16) -> Bytes {
    [&number.to_be_bytes()[..], &[0; 4000]].concat().into()
}

#[tokio::test]
async fn random_updates_agree_with_a_map() {
    let (_, tables, _) = uncached_store();
    let mut rng = SmallRng::seed_from_u64(1);
    let (mut table, mut model, mut highest) = (None, BTreeMap::new(), 0);
    for round in 0..120u8 {
        let cut = rng.random_bool(0.2).then(|| key(rng.random_range(0..600u16).saturating_sub(99)));
        let (count, removals) = (1 << rng.random_range(0..9), rng.random());
        let value = Value { bytes: vec![round].into(), link: None };
        let edit = |_| {
            (key(rng.random_range(0..500)), (!rng.random_bool(removals)).then(|| value.clone()))
        };
        let edits: BTreeMap<_, _> = (0..count).map(edit).collect();

        let writer = tables.writer("upload").unwrap();
        table = writer.update(table.as_ref(), edits.clone(), cut.as_deref()).await.unwrap();
        writer.finish().await.unwrap();
        model.retain(|key: &Bytes, _| cut.as_ref().is_none_or(|cut| key < cut));
        for (key, value) in edits {
            model.remove(&key);
            model.extend(value.map(|value| (key, value)));
        }

        let all = tables.scan(table.as_ref(), &[][..]..&[0xff][..], usize::MAX).await.unwrap();
        assert!(all == Vec::from_iter(model.clone()), "round {round}");
        let (start, end) = (key(rng.random_range(0..250)), key(rng.random_range(250..500)));
        let some = tables.scan(table.as_ref(), &start[..]..&end[..], 30).await.unwrap();
        let expected = model.range(start.clone()..end).take(30);
        assert!(some.iter().map(|(key, value)| (key, value)).eq(expected), "round {round}");
        assert_eq!(tables.get(table.as_ref(), &start).await.unwrap().as_ref(), model.get(&start));
        if let Some(table) = &table {
            highest = highest.max(tables.node(table).await.unwrap().level);
        }
    }
    assert!(highest >= 2, "the table only reached level {highest}");
}

#[tokio::test]
async fn collection_and_verification_follow_links() {
    let (store, tables, keyring) = uncached_store();
    let writer = tables.writer("blob").unwrap();
    let blob = writer.put_blobs(vec!["bytes".into()]).await.unwrap().remove(0);
    writer.finish().await.unwrap();
    let mut link = blob.clone();
    for upload in ["inner", "outer"] {
        let writer = tables.writer(upload).unwrap();
        let edits = BTreeMap::from([(key(0), Some(link.into()))]);
        link = writer.update(None, edits, None).await.unwrap().unwrap();
        writer.finish().await.unwrap();
    }
    let root = ImageRef::from_bytes(&Link::to_image(Some(&link)).to_bytes()).unwrap();
    assert_eq!(Link::from_image(&root).unwrap(), Some(link));
    assert_eq!(store.reachable(std::slice::from_ref(&root), &keyring).await.unwrap().len(), 3);
    store.verify(&root, &keyring, &mut Verified::default()).await.unwrap();

    store.delete(&[blob.0.object()]).await.unwrap();
    let error = store.verify(&root, &keyring, &mut Verified::default()).await.unwrap_err();
    assert!(matches!(error, Error::Damaged { damage: Damage::Missing, .. }), "{error}");
    // Marking reads no blob, so the missing one does not stop it.
    let marked = store.reachable(&[Link::to_image(Some(&blob))], &keyring).await.unwrap();
    assert_eq!(marked, [blob.0.object()].into());
}
