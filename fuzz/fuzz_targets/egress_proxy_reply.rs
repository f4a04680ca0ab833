//! An upstream proxy's side of an HTTP or SOCKS5 handshake.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    coppice_egress::fuzzing::proxy_reply(bytes);
});
