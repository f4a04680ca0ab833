//! Durations, sizes and pairs, as people write them.

use std::time::{Duration, SystemTime};

use coppice_client::api::Map;

/// Seconds or a count. `None` means no limit, or that the setting is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit(pub Option<u32>);

pub fn seconds(text: &str) -> Result<u32, String> {
    let duration =
        text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    match duration {
        Ok(duration) if duration.subsec_nanos() == 0 => {
            duration.as_secs().try_into().map_err(|_| "that is too long a time".into())
        }
        _ => Err("expected whole seconds, such as 90, 90s, 5m or 2h".into()),
    }
}

pub fn limit(text: &str) -> Result<Limit, String> {
    if text == "never" { Ok(Limit(None)) } else { seconds(text).map(Some).map(Limit) }
}

/// How many steps a timeline keeps, or `off`.
pub fn steps_or_off(text: &str) -> Result<Limit, String> {
    match text {
        "off" => Ok(Limit(None)),
        _ => text
            .parse()
            .map(Some)
            .map(Limit)
            .map_err(|_| "expected a number of steps, or off".into()),
    }
}

/// How long to keep something, or `off`. It refuses `never`, which could be read as "never delete".
pub fn seconds_or_off(text: &str) -> Result<Limit, String> {
    match text {
        "off" => Ok(Limit(None)),
        _ => seconds(text).map(Some).map(Limit).map_err(|error| error + ", or off"),
    }
}

pub fn mebibytes(text: &str) -> Result<u32, String> {
    const EXPECTED: &str = "expected a whole size, such as 512 (MiB), 512M or 2G";
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale = match unit.to_ascii_lowercase().as_str() {
        "" | "m" | "mb" | "mib" => 1,
        "g" | "gb" | "gib" => 1 << 10,
        "t" | "tb" | "tib" => 1 << 20,
        _ => return Err(EXPECTED.into()),
    };
    let number: u32 = number.parse().map_err(|_| EXPECTED)?;
    number.checked_mul(scale).ok_or_else(|| "that is too large a size".into())
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("expected NAME=VALUE".into()),
    }
}

pub fn show_bytes(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

pub fn show_mebibytes(size: impl Into<u64>) -> String {
    let size = size.into();
    let (unit, letter) = match size {
        0 => return "0".into(),
        1..1024 => return format!("{size}M"),
        1024..1_048_576 => (1 << 10, 'G'),
        _ => (1 << 20, 'T'),
    };
    match size % unit {
        0 => format!("{}{letter}", size / unit),
        rest => format!("{}.{}{letter}", size / unit, rest * 10 / unit),
    }
}

pub fn show_pairs(pairs: &Map) -> String {
    pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
}

pub fn show_age(since: impl Into<SystemTime>) -> String {
    show_span(since.into().elapsed().unwrap_or_default())
}

/// Like [`show_span`], but finer for short times.
pub fn show_duration(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis}ms"),
        ..10_000 => format!("{:.1}s", duration.as_secs_f64()),
        _ => show_span(duration),
    }
}

pub fn show_span(span: Duration) -> String {
    match span.as_secs() {
        age @ ..120 => format!("{age}s"),
        age @ ..7200 => format!("{}m", age / 60),
        age @ ..172_800 => format!("{}h", age / 3600),
        age => format!("{}d", age / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_whole_seconds() {
        assert_eq!(["90", "90s", "5m", "1h30m"].map(seconds), [90, 90, 300, 5400].map(Ok));
        assert_eq!(limit("never"), Ok(Limit(None)));
        for bad in ["", "-1", "500ms", "soon", "4294967296", "never"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_are_mebibytes_unless_they_say_otherwise() {
        assert_eq!(["512", "512M", "2G", "2gib"].map(mebibytes), [512, 512, 2048, 2048].map(Ok));
        for bad in ["", "G", "1.5G", "4K", "9999T", "２"] {
            assert!(mebibytes(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_pair_splits_at_its_first_equals_sign() {
        assert_eq!(pair("a=b=c"), Ok(("a".into(), "b=c".into())));
        assert!(pair("a").is_err() && pair("=b").is_err());
    }
}
