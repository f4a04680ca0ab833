//! A JDK's trust store, which the guest's agent reads as process 1, and the DER inside it.

#![no_main]

// The agent is a binary, so its files are included by path.
#[path = "../../guest/src/trust/der.rs"]
mod der;
#[path = "../../guest/src/trust/key_store.rs"]
mod key_store;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(([first, second], rest)) = der::leading::<2>(bytes) {
        assert_eq!([first.whole, second.whole, rest].concat(), bytes);
        assert!(first.whole.ends_with(first.content));
    }
    let encoded = der::encode(der::SEQUENCE, &[bytes]);
    assert_eq!(der::exactly::<1>(&encoded).expect("it was just encoded")[0].content, bytes);

    // A fuzzer cannot guess the digest that ends a JKS store.
    let sealed = [bytes, &key_store::jks_digest(bytes)[..]].concat();
    for store in [bytes, &sealed[..]] {
        if let Some(extended) = key_store::extend(store, b"ROOT") {
            assert!(extended.windows(4).any(|window| window == b"ROOT"));
            // Only a JKS store whose count has reached its limit takes no more.
            let is_full = extended[8..12] == [0xff; 4];
            assert!(is_full || key_store::extend(&extended, b"MORE").is_some());
        }
    }
});
