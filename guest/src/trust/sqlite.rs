//! Writes a SQLite database with one table, whose rows fit in one page.

const PAGE_BYTES: u16 = 4096;
/// SQLite expects the end of a longer record in an overflow page.
const MAX_RECORD_BYTES: usize = PAGE_BYTES as usize - 35;
const TABLE_LEAF: u8 = 0x0d;
/// The first page holds the schema, and this one the table.
const TABLE_PAGE: u8 = 2;

pub enum Field<'a> {
    Null,
    /// It must be below 128.
    Integer(u8),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// Returns `None` if the rows or the columns do not fit.
pub fn database(table: &str, columns: &str, rows: &[Vec<Field<'_>>]) -> Option<Vec<u8>> {
    let mut header = b"SQLite format 3\0".to_vec();
    header.extend(PAGE_BYTES.to_be_bytes());
    // A rollback journal, no reserved bytes, and the three payload fractions, which are fixed.
    header.extend([1, 1, 0, 64, 32, 32]);
    header.resize(100, 0);
    // The schema has format 1, and text is UTF-8.
    (header[47], header[59]) = (1, 1);

    let sql = format!("CREATE TABLE {table} ({columns})");
    let mut schema = Vec::from(["table", table, table].map(Field::Text));
    schema.extend([Field::Integer(TABLE_PAGE), Field::Text(&sql)]);
    Some([page(header, &[schema])?, page(Vec::new(), rows)?].concat())
}

/// A page begins with `head` and the offsets of its rows, and the rows fill it from its end.
fn page(mut head: Vec<u8>, rows: &[Vec<Field<'_>>]) -> Option<Vec<u8>> {
    let (mut cells, mut offsets, mut start) = (Vec::<u8>::new(), Vec::<u8>::new(), PAGE_BYTES);
    for (index, row) in rows.iter().enumerate() {
        let record = record(row)?;
        let cell = [varint(record.len())?, varint(index + 1)?, record].concat();
        start = start.checked_sub(u16::try_from(cell.len()).ok()?)?;
        offsets.extend(start.to_be_bytes());
        cells = [cell, cells].concat();
    }
    head.extend([TABLE_LEAF, 0, 0]);
    head.extend(u16::try_from(rows.len()).ok()?.to_be_bytes());
    head.extend(start.to_be_bytes());
    head.push(0);
    head.extend(offsets);
    let gap = usize::from(start).checked_sub(head.len())?;
    Some([head, vec![0; gap], cells].concat())
}

fn record(row: &[Field<'_>]) -> Option<Vec<u8>> {
    let (mut types, mut body) = (Vec::<u8>::new(), Vec::<u8>::new());
    for field in row {
        let (code, bytes): (usize, &[u8]) = match field {
            Field::Null => (0, &[][..]),
            Field::Integer(number) => (1, std::slice::from_ref(number)),
            Field::Text(text) => (13 + 2 * text.len(), text.as_bytes()),
            Field::Blob(bytes) => (12 + 2 * bytes.len(), *bytes),
        };
        types.extend(varint(code)?);
        body.extend(bytes);
    }
    // The length of the types counts its own one or two bytes.
    let length = types.len() + if types.len() < 0x7f { 1 } else { 2 };
    Some([varint(length)?, types, body].concat()).filter(|it| it.len() <= MAX_RECORD_BYTES)
}

/// Two bytes of seven bits are enough for anything that fits in a page.
fn varint(number: usize) -> Option<Vec<u8>> {
    let (high, low) = (u8::try_from(number >> 7).ok()?, u8::try_from(number & 0x7f).ok()?);
    match high {
        0 => Some(vec![low]),
        1..0x80 => Some(vec![0x80 | high, low]),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_at_the_end_of_the_second_page() {
        let row = vec![Field::Integer(5), Field::Null, Field::Blob(b"xy")];
        let file = database("t", "a, b, c", &[row]).unwrap();
        assert_eq!(file.len(), 8192);
        assert_eq!(file[4096..4106], [0x0d, 0, 0, 0, 1, 0x0f, 0xf7, 0, 0x0f, 0xf7]);
        assert_eq!(file[8183..], [7, 1, 4, 1, 0, 16, 5, b'x', b'y']);
    }

    #[test]
    fn rows_that_overflow_the_page_are_refused() {
        let row = || vec![Field::Blob(&[0; 2100])];
        assert!(database("t", "a", &[row()]).is_some());
        assert!(database("t", "a", &[row(), row()]).is_none());
    }
}
