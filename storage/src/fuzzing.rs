//! The decoders as the fuzz targets call them. Each panics if it finds a broken rule, and says
//! whether the input decoded.
//!
//! They take decrypted input, since a fuzzer would never get past authentication.

use crate::ImageRef;
use crate::chunk::{Content, MAX_FRAME_PAGES, unpack};
use crate::manifest::Node;
use crate::table::TableNode;

/// Decodes a manifest node and an image reference. What decodes must survive a round trip.
pub fn manifest(bytes: &[u8]) -> bool {
    let node = Node::decode(bytes).inspect(|node| {
        assert_eq!(Node::decode(&node.encode()).as_ref(), Ok(node));
    });
    let image = ImageRef::from_bytes(bytes).inspect(|image| {
        assert_eq!(ImageRef::from_bytes(&image.to_bytes()).ok().as_ref(), Some(image));
    });
    node.is_ok() || image.is_ok()
}

/// Decodes a node of a table. What decodes must survive a round trip.
pub fn table(bytes: &[u8]) -> bool {
    let Ok(node) = TableNode::decode(bytes) else { return false };
    assert_eq!(TableNode::decode(&node.encode()), Ok(node));
    true
}

/// Decodes a frame of a chunk. The first byte chooses what it is said to hold.
pub fn chunk(bytes: &[u8]) -> bool {
    let Some((&pages, packed)) = bytes.split_first() else { return false };
    let pages = pages % (MAX_FRAME_PAGES + 1);
    let content = Content::from_code(pages.into()).expect("it is within the limit");
    let Ok(plain) = unpack(content, packed) else { return false };
    if content == Content::Node {
        return manifest(&plain);
    }
    assert_eq!(plain.len(), usize::from(pages) * crate::PAGE_LEN);
    true
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use crate::chunk::{Compressor, Content};
    use crate::{DataKey, Keyring, PAGE_LEN, Store, StoreConfig};

    /// Mutates valid inputs a little. Enough of them must still decode to show that the test gets
    /// past the first checks.
    fn survives_mutation(target: fn(&[u8]) -> bool, inputs: &[Vec<u8>]) {
        let mut rng = SmallRng::seed_from_u64(1);
        for input in inputs {
            assert!(target(input));
            let decoded = (0..2000).filter(|_| target(&mutated(input.clone(), &mut rng))).count();
            assert!((20..1990).contains(&decoded), "{decoded} of 2000 decoded");
        }
    }

    fn mutated(mut bytes: Vec<u8>, rng: &mut SmallRng) -> Vec<u8> {
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..bytes.len());
            match rng.random_range(0..8) {
                0 => bytes.truncate(at + 1),
                1 => bytes.insert(at, rng.random()),
                // A run of these makes a huge varint.
                2 => bytes[at..].iter_mut().take(rng.random_range(1..10)).for_each(|b| *b = 0xff),
                3..6 => bytes[at] ^= 1 << rng.random_range(0..8),
                _ => bytes[at] = rng.random(),
            }
        }
        bytes
    }

    /// A reference, an inner node and a leaf, as the writer makes them.
    async fn valid_manifests() -> Vec<Vec<u8>> {
        let objects = std::sync::Arc::new(object_store::memory::InMemory::new());
        let store = Store::with_object_store(objects, StoreConfig::new("memory:"));
        let key = DataKey::generate();
        let upload = store.upload("upload", key.clone(), Keyring::default());
        let pages = (0..1060).map(|page| [u8::from(page % 9 > 0 && page > 930); PAGE_LEN]);
        let image = upload.write_bytes(pages.collect::<Vec<_>>().as_flattened()).await.unwrap();
        upload.finish().await.unwrap();

        let reader = store.reader(Keyring::from_iter([key]));
        let root = reader.nodes(Vec::from_iter(image.root.clone())).await.unwrap();
        let root = root.into_values().next().unwrap();
        let leaves = reader.nodes(root.frames().cloned().collect()).await.unwrap();
        let (_, leaf) = leaves.into_iter().min_by_key(|(frame, _)| frame.clone()).unwrap();
        vec![image.to_bytes(), root.encode(), leaf.encode()]
    }

    #[tokio::test]
    async fn mutated_manifests_decode_or_are_refused() {
        survives_mutation(super::manifest, &valid_manifests().await);
    }

    #[tokio::test]
    async fn mutated_tables_decode_or_are_refused() {
        let objects = std::sync::Arc::new(object_store::memory::InMemory::new());
        let store = Store::with_object_store(objects, StoreConfig::new("memory:"));
        let tables = store.tables(DataKey::generate(), Keyring::default());
        let writer = tables.writer("upload").unwrap();
        let links = writer.put_blobs(vec!["blob".into(); 9]).await.unwrap();
        let rows = links.into_iter().zip(0u8..).map(|(link, key)| {
            (vec![key].into(), Some(crate::Value { bytes: "value".into(), link: Some(link) }))
        });
        let table = writer.update(None, rows.collect(), None).await.unwrap().unwrap();
        survives_mutation(super::table, &[tables.node(&table).await.unwrap().encode()]);
    }

    #[tokio::test]
    async fn mutated_frames_decode_or_are_refused() {
        let frame = |content: Content, plain: &[u8]| {
            [vec![content.pages()], Compressor::new().pack(content, plain).bytes].concat()
        };
        let text: String = (0..1024).map(|n| format!("{:8}", n % 50)).collect();
        let node = &valid_manifests().await[1];
        let frames = [frame(Content::Pages(2), text.as_bytes()), frame(Content::Node, node)];
        survives_mutation(super::chunk, &frames);
    }
}
