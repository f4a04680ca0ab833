//! Formats numbers for people.

/// To three digits, or else whole and in groups of three.
pub fn number(value: f64) -> String {
    let decimals: usize = match value.abs() {
        0.0 | 99.95.. => 0,
        size => whole((2.0 - size.log10().floor()).min(8.0)).try_into().unwrap_or(0),
    };
    let text = format!("{:.decimals$}", value.abs());
    let sign = if value < 0.0 { "-" } else { "" };
    if decimals > 0 {
        return format!("{sign}{}", text.trim_end_matches('0').trim_end_matches('.'));
    }
    let groups = text.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    format!("{sign}{}", Vec::from_iter(groups).join(","))
}

pub fn count(value: u64) -> String {
    number(value as f64)
}

/// `1 worker`, `2 workers`, `2 sandboxes`.
pub fn counted(value: u64, thing: &str) -> String {
    let plural = if thing.ends_with('x') { "es" } else { "s" };
    format!("{} {thing}{}", count(value), if value == 1 { "" } else { plural })
}

pub fn millis(ms: f64) -> String {
    if ms < 999.5 { format!("{} ms", number(ms)) } else { format!("{} s", number(ms / 1000.0)) }
}

pub fn seconds(s: f64) -> String {
    match s {
        ..600.0 => format!("{} s", number(s)),
        ..7200.0 => format!("{} min", number(s / 60.0)),
        _ => format!("{} h", number(s / 3600.0)),
    }
}

pub fn bytes(mut bytes: f64) -> String {
    for unit in ["B", "KiB", "MiB", "GiB", "TiB"] {
        if bytes.abs() < 1024.0 {
            return format!("{} {unit}", number(bytes));
        }
        bytes /= 1024.0;
    }
    format!("{} PiB", number(bytes))
}

pub fn mebibytes(mib: f64) -> String {
    bytes(mib * 1_048_576.0)
}

pub fn percent(share: f64) -> String {
    format!("{}%", number((share * 1000.0).round() / 10.0))
}

/// Divides, returning zero for a zero divisor, since JSON has no NaN or infinity.
pub fn ratio(part: f64, all: f64) -> f64 {
    if all > 0.0 { part / all } else { 0.0 }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn whole(value: f64) -> u64 {
    value as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0.0, 0.012_34, 1.0, 10.0, 12.34, 99.97, -1234.6, 5e6].map(number);
        assert_eq!(shown, ["0", "0.0123", "1", "10", "12.3", "100", "-1,235", "5,000,000"]);
        assert_eq!([millis(999.7), bytes(1536.0), percent(0.5)], ["1 s", "1.5 KiB", "50%"]);
    }
}
