//! A TOML table that is taken apart key by key, so that each mistake has its line.

use std::{fmt, ops::RangeInclusive, time::Duration};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// What is wrong with a scenario. Put the file's name and a colon before it.
#[derive(Debug, PartialEq, Eq)]
pub struct ParseError {
    pub line: usize,
    pub message: String,
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.line, self.message)
    }
}

impl std::error::Error for ParseError {}

pub type Result<T, E = ParseError> = std::result::Result<T, E>;

/// A time as people write it: `90`, `0.5`, `250ms` or `1h 30m`.
pub fn time(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok());
    time.filter(|time| (Duration::from_millis(1)..=super::MAX_DURATION).contains(time))
        .ok_or_else(|| "expected a time from 1ms to 7d, such as 250ms, 90s or 5m".into())
}

pub struct TableReader<'a> {
    text: &'a str,
    /// Where the table starts.
    offset: usize,
    table: DeTable<'a>,
}

impl<'a> TableReader<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut keys = Self { text, offset: 0, table: DeTable::default() };
        let misread = |error: toml::de::Error| {
            keys.at(error.span().map_or(0, |span| span.start), error.message().into())
        };
        keys.table = DeTable::parse(text).map_err(misread)?.into_inner();
        Ok(keys)
    }

    /// Refuses any other key. `owner` names the table.
    pub fn allow_only(&self, owner: &str, known: &[&str]) -> Result<()> {
        let unknown = self.table.keys().filter(|key| !known.contains(&key.get_ref().as_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else { return Ok(()) };
        let why = format!("{owner} has no such key; its keys are {}", known.join(", "));
        Err(self.error(key.get_ref(), why))
    }

    /// An error on the key's line, or on the table's first line if the key is missing.
    pub fn error(&self, key: &str, why: impl fmt::Display) -> ParseError {
        let found = self.table.keys().find(|it| it.get_ref() == key);
        self.at(found.map_or(self.offset, |it| it.span().start), format!("`{key}`: {why}"))
    }

    pub fn require<T>(
        &self,
        key: &str,
        read: impl Fn(&Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.error(key, "it is missing"))
    }

    pub fn text(&self, key: &str) -> Result<Option<String>> {
        self.read(key, "text in quotes", |value| value.as_str().map(Into::into))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", DeValue::as_bool)
    }

    pub fn integer<T>(&self, key: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: TryFrom<i64> + PartialOrd + fmt::Display,
    {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        let convert = |value: &DeValue| T::try_from(integer(value)?).ok();
        self.read(key, &expected, |value| convert(value).filter(|it| range.contains(it)))
    }

    pub fn number(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.read(key, &expected, |value| number(value).filter(|it| range.contains(it)))
    }

    pub fn time(&self, key: &str) -> Result<Option<Duration>> {
        let text = self.read(key, "a time, such as \"90s\"", |value| {
            value.as_str().map(String::from).or_else(|| Some(number(value)?.to_string()))
        })?;
        text.map(|text| time(&text).map_err(|why| self.error(key, why))).transpose()
    }

    /// Returns a nested table, or an empty one if the key is missing.
    pub fn table(&self, key: &str) -> Result<Self> {
        let empty = || Self { table: DeTable::default(), ..*self };
        let inner = |value| self.inner(value).ok_or_else(|| self.error(key, "expected a table"));
        self.table.get(key).map_or_else(|| Ok(empty()), inner)
    }

    pub fn tables(&self, key: &str) -> Result<Vec<Self>> {
        let Some(value) = self.table.get(key) else { return Ok(Vec::new()) };
        let items = value.get_ref().as_array();
        let tables = items.and_then(|items| items.iter().map(|it| self.inner(it)).collect());
        tables.ok_or_else(|| self.error(key, format!("begin each with [[{key}]]")))
    }

    /// A table of text.
    pub fn pairs(&self, key: &str) -> Result<Vec<(String, String)>> {
        let inner = self.table(key)?;
        let pair = |name: &str| Ok((name.into(), inner.require(name, Self::text)?));
        inner.table.keys().map(|name| pair(name.get_ref())).collect()
    }

    fn inner(&self, value: &Spanned<DeValue<'a>>) -> Option<Self> {
        let table = value.get_ref().as_table()?.clone();
        Some(Self { text: self.text, offset: value.span().start, table })
    }

    fn read<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl Fn(&DeValue<'a>) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.table.get(key).map(Spanned::get_ref) else { return Ok(None) };
        let found = if value.is_str() { ", with no quotes" } else { "" };
        convert(value)
            .map(Some)
            .ok_or_else(|| self.error(key, format!("expected {expected}{found}")))
    }

    fn at(&self, offset: usize, message: String) -> ParseError {
        let breaks = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        ParseError { line: breaks + 1, message }
    }
}

fn integer(value: &DeValue) -> Option<i64> {
    let integer = value.as_integer()?;
    i64::from_str_radix(integer.as_str(), integer.radix()).ok()
}

fn number(value: &DeValue) -> Option<f64> {
    integer(value).map(|it| it as f64).or_else(|| value.as_float()?.as_str().parse().ok())
}
