//! A usage record that borrows its text.
//!
//! A query reads millions of records and needs one text of each. Decoding them as [`UsageRecord`]s,
//! which copies and checks all four, took as long as fetching and decompressing them.

use prost::encoding::{WireType, decode_key, decode_varint};

use crate::stored::UsageRecord;

/// The fields of a [`UsageRecord`] that a sum needs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UsageView<'a> {
    pub sandbox: &'a [u8],
    pub key: &'a [u8],
    pub template: &'a [u8],
    labels: &'a [u8],
    pub reserved_ms: Option<u64>,
    pub vcpus: u64,
    pub memory_mib: u64,
    pub cpu_us: u64,
    pub egress_bytes: u64,
    pub uploaded_bytes: u64,
}

impl<'a> UsageView<'a> {
    /// Returns `None` if the bytes are not an encoded [`UsageRecord`].
    pub fn decode(mut encoded: &'a [u8]) -> Option<Self> {
        let mut view = Self::default();
        while !encoded.is_empty() {
            let (field, wire_type) = decode_key(&mut encoded).ok()?;
            let number = decode_varint(&mut encoded).ok()?;
            match wire_type {
                WireType::Varint => view.set_number(field, number),
                WireType::LengthDelimited => {
                    view.set_text(field, encoded.split_off(..usize::try_from(number).ok()?)?);
                }
                _ => return None,
            }
        }
        Some(view)
    }

    fn set_text(&mut self, field: u32, text: &'a [u8]) {
        match field {
            1 => self.sandbox = text,
            2 => self.key = text,
            3 => self.template = text,
            4 => self.labels = text,
            _ => {}
        }
    }

    fn set_number(&mut self, field: u32, number: u64) {
        match field {
            5 => self.reserved_ms = Some(number),
            6 => self.vcpus = number,
            7 => self.memory_mib = number,
            9 => self.cpu_us = number,
            10 => self.egress_bytes = number,
            11 => self.uploaded_bytes = number,
            _ => {}
        }
    }

    pub fn label(&self, name: &str) -> Option<&'a [u8]> {
        let mut labels = self.labels.split(|byte| *byte == 0);
        labels.find_map(|label| label.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }
}

impl<'a> From<&'a UsageRecord> for UsageView<'a> {
    fn from(record: &'a UsageRecord) -> Self {
        Self {
            sandbox: record.sandbox.as_bytes(),
            key: record.key.as_bytes(),
            template: record.template.as_bytes(),
            labels: record.labels.as_bytes(),
            reserved_ms: record.reserved_ms,
            vcpus: record.vcpus().into(),
            memory_mib: record.memory_mib().into(),
            cpu_us: record.cpu_us(),
            egress_bytes: record.egress_bytes(),
            uploaded_bytes: record.uploaded_bytes(),
        }
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn any_record(random: &mut StdRng) -> UsageRecord {
        let [sandbox, key, template, labels] =
            ["s", "k", "é", "a=b\0"].map(|text| text.repeat(random.random_range(0..80)));
        let [reserved_ms, cpu_us, egress_bytes, uploaded_bytes] = [(); 4].map(|()| {
            random.random_bool(0.7).then(|| random.random::<u64>() >> random.random_range(0..64))
        });
        let [vcpus, memory_mib] =
            [(); 2].map(|()| random.random_bool(0.7).then(|| random.random()));
        UsageRecord {
            sandbox,
            key,
            template,
            labels,
            reserved_ms,
            vcpus,
            memory_mib,
            continues: random.random_bool(0.5).then_some(true),
            cpu_us,
            egress_bytes,
            uploaded_bytes,
        }
    }

    #[test]
    fn it_agrees_with_the_generated_decoder_on_whole_cut_and_damaged_records() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let record = any_record(&mut random);
            let mut encoded = record.encode_to_vec();
            assert_eq!(UsageView::decode(&encoded), Some((&record).into()));

            let cut = &encoded[..random.random_range(0..encoded.len())];
            let expected = UsageRecord::decode(cut).ok();
            assert_eq!(UsageView::decode(cut), expected.as_ref().map(UsageView::from));

            let damaged = random.random_range(0..encoded.len());
            encoded[damaged] = random.random();
            let found = UsageView::decode(&encoded);
            if let (Some(found), Ok(expected)) = (found, UsageRecord::decode(&encoded[..])) {
                assert_eq!(found.labels, expected.labels.as_bytes());
            }
        }
    }
}
