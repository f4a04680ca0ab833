//! Text that a user may have saved in an editor that adds a UTF-8 byte-order mark.

const BOM: &str = "\u{feff}";

pub fn strip_bom(text: &str) -> &str {
    text.trim_start_matches(BOM)
}

/// For input that is not yet known to be UTF-8. Invalid bytes stay, for the caller to reject.
pub fn strip_bom_bytes(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BOM.as_bytes()).unwrap_or(bytes)
}
