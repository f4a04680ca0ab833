//! Chunks, the objects in the bucket, and the frames that they hold.

use std::{cell::RefCell, fmt, ops::Range, str::FromStr, sync::Arc};

use parking_lot::Mutex;
use ring::aead::{Aad, LessSafeKey, NONCE_LEN, Nonce};

use crate::{Damage, DataKey, Error, KeyId, MAX_BLOB_LEN, PAGE_LEN, Result, keys};

/// What every chunk starts with. The last byte is the version.
pub(crate) const HEADER: &[u8; 8] = b"COPPICE\x01";
pub(crate) const MAX_FRAME_PAGES: u8 = 16;
pub(crate) const TAG_LEN: usize = 16;
const MAX_NODE_LEN: usize = 256 << 10;
const MAX_UPLOAD_ID_LEN: usize = 128;

const TABLE_CODE: u8 = 64;
const BLOB_CODE: u8 = 65;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const ZSTD_LEVEL: i32 = 1;

/// The chunks that one [`Upload`](crate::Upload) wrote, which are numbered from zero.
///
/// A series has a random id, which salts its encryption key and is part of its chunks' names. So
/// neither a nonce nor a name is reused, however often an upload is retried.
#[derive(Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Series {
    pub upload_id: String,
    pub id: [u8; 16],
    pub key: KeyId,
}

impl Series {
    pub fn object(&self, chunk: u32) -> ObjectName {
        ObjectName { upload_id: self.upload_id.clone(), series: self.id, chunk }
    }
}

/// An upload id becomes a directory's name, so it may contain only safe characters.
pub(crate) fn check_upload_id(id: &str) -> Result<()> {
    let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=MAX_UPLOAD_ID_LEN).contains(&id.len())
        && id.bytes().all(is_safe)
        && !id.starts_with('.')
    {
        return Ok(());
    }
    let rule = "letters, digits, '-', '_' and '.', with no '.' first";
    Err(Error::invalid("upload id", format!("{id:?} is not 1 to {MAX_UPLOAD_ID_LEN} {rule}")))
}

/// The name of a chunk: `<upload id>/<32 random hex digits>-<number>`.
#[derive(Clone, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct ObjectName {
    upload_id: String,
    series: [u8; 16],
    chunk: u32,
}

impl ObjectName {
    pub fn upload_id(&self) -> &str {
        &self.upload_id
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}-{}", self.upload_id, hex::encode(self.series), self.chunk)
    }
}

impl fmt::Debug for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ObjectName({self})")
    }
}

impl FromStr for ObjectName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (upload_id, rest) = text.split_once('/')?;
            let (series, chunk) = rest.split_once('-')?;
            check_upload_id(upload_id).ok()?;
            let series = hex::FromHex::from_hex(series).ok()?;
            Some(Self { upload_id: upload_id.into(), series, chunk: chunk.parse().ok()? })
        };
        // One spelling only, or deleting a listed name could remove a different object.
        parse().filter(|name| name.to_string() == text).ok_or_else(|| {
            Error::invalid("object name", format!("{text:?} is not <upload id>/<series>-<number>"))
        })
    }
}

/// What a frame holds.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Content {
    /// A node of an image's manifest.
    Node,
    Pages(u8),
    /// A node of a table.
    Table,
    Blob,
}

impl Content {
    pub fn from_code(code: u32) -> Option<Self> {
        match u8::try_from(code).ok()? {
            0 => Some(Self::Node),
            pages @ 1..=MAX_FRAME_PAGES => Some(Self::Pages(pages)),
            TABLE_CODE => Some(Self::Table),
            BLOB_CODE => Some(Self::Blob),
            _ => None,
        }
    }

    /// The number that stands for this content in nonces and references.
    pub fn code(self) -> u8 {
        match self {
            Self::Node | Self::Pages(_) => self.pages(),
            Self::Table => TABLE_CODE,
            Self::Blob => BLOB_CODE,
        }
    }

    pub fn pages(self) -> u8 {
        match self {
            Self::Pages(pages) => pages,
            Self::Node | Self::Table | Self::Blob => 0,
        }
    }

    /// Whether it may refer to other frames.
    pub fn has_links(self) -> bool {
        matches!(self, Self::Node | Self::Table)
    }

    fn max_len(self) -> usize {
        match self {
            Self::Node | Self::Table => MAX_NODE_LEN,
            Self::Pages(pages) => usize::from(pages) * PAGE_LEN,
            Self::Blob => MAX_BLOB_LEN,
        }
    }
}

/// Where a frame is. These sort as the frames lie in the bucket.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct FrameRef {
    pub series: Arc<Series>,
    pub chunk: u32,
    pub offset: u32,
    pub len: u32,
    pub content: Content,
}

impl FrameRef {
    pub fn object(&self) -> ObjectName {
        self.series.object(self.chunk)
    }

    pub fn bytes(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.len)
    }

    pub fn shares_chunk_with(&self, other: &Self) -> bool {
        self.chunk == other.chunk && self.series == other.series
    }

    /// Whether the length is valid for this kind of content. The check bounds what a reader
    /// fetches.
    pub fn has_possible_len(&self) -> bool {
        (TAG_LEN + 2..=TAG_LEN + 1 + self.content.max_len()).contains(&(self.len as usize))
    }

    pub fn damaged(&self, damage: Damage) -> Error {
        Error::Damaged { object: self.object(), damage }
    }

    /// The AES-GCM nonce. It is unique within the series, and changes with the frame's position and
    /// content type.
    pub fn nonce(&self) -> [u8; NONCE_LEN] {
        let mut nonce = [0; NONCE_LEN];
        nonce[..4].copy_from_slice(&self.chunk.to_be_bytes());
        nonce[4..8].copy_from_slice(&self.offset.to_be_bytes());
        nonce[11] = self.content.code();
        nonce
    }
}

/// A compressed frame. It cannot be encrypted yet, because the nonce depends on its position in a
/// chunk.
pub(crate) struct Packed {
    pub content: Content,
    pub bytes: Vec<u8>,
}

/// Setting up zstd's tables takes longer than compressing a node, so a few sets are kept.
static IDLE_COMPRESSORS: Mutex<Vec<zstd::bulk::Compressor<'static>>> = Mutex::new(Vec::new());
const MAX_IDLE_COMPRESSORS: usize = 4;

/// The option is empty only while this is dropped.
pub(crate) struct Compressor(Option<zstd::bulk::Compressor<'static>>);

impl Drop for Compressor {
    fn drop(&mut self) {
        let mut idle = IDLE_COMPRESSORS.lock();
        if idle.len() < MAX_IDLE_COMPRESSORS {
            idle.extend(self.0.take());
        }
    }
}

impl Compressor {
    pub fn new() -> Self {
        let idle = IDLE_COMPRESSORS.lock().pop();
        let new = || zstd::bulk::Compressor::new(ZSTD_LEVEL).expect("the level is one of zstd's");
        Self(Some(idle.unwrap_or_else(new)))
    }

    pub fn pack(&mut self, content: Content, plain: &[u8]) -> Packed {
        assert!(plain.len() <= content.max_len(), "a frame too long to read back");
        let zstd = self.0.as_mut().expect("it has not been dropped");
        let (codec, compressed) = match zstd.compress(plain) {
            Ok(compressed) if compressed.len() < plain.len() => (ZSTD, Some(compressed)),
            _ => (RAW, None),
        };
        let body = compressed.as_deref().unwrap_or(plain);
        let mut bytes = Vec::with_capacity(1 + body.len() + TAG_LEN);
        bytes.push(codec);
        bytes.extend_from_slice(body);
        Packed { content, bytes }
    }
}

thread_local! {
    /// Creating a decompressor for each frame would slow every page fault.
    static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

/// Undoes [`Compressor::pack`], never giving more than the content allows.
pub(crate) fn unpack(content: Content, packed: &[u8]) -> Result<Vec<u8>, Damage> {
    let plain = match packed.split_first() {
        Some((&RAW, body)) => body.to_vec(),
        Some((&ZSTD, body)) => DECOMPRESSOR
            .with_borrow_mut(|zstd| zstd.decompress(body, content.max_len()))
            .map_err(|_| Damage::Malformed("a frame does not decompress"))?,
        _ => return Err(Damage::Malformed("a frame has an unknown codec")),
    };
    let fits = match content {
        Content::Node | Content::Table | Content::Blob => plain.len() <= content.max_len(),
        Content::Pages(_) => plain.len() == content.max_len(),
    };
    if fits { Ok(plain) } else { Err(Damage::Malformed("a frame has the wrong length")) }
}

/// Seals and opens the frames of one series.
pub(crate) struct Cipher(LessSafeKey);

impl Cipher {
    pub fn new(key: &DataKey, series: &Series) -> Self {
        let purpose = [b"coppice frame 1", &series.key.as_bytes()[..], series.upload_id.as_bytes()];
        Self(keys::derive(key.secret(), &series.id, &purpose))
    }

    pub fn seal(&self, frame: &FrameRef, mut packed: Vec<u8>) -> Vec<u8> {
        let nonce = Nonce::assume_unique_for_key(frame.nonce());
        let sealed = self.0.seal_in_place_append_tag(nonce, Aad::empty(), &mut packed);
        sealed.expect("a frame is far shorter than AES-GCM's limit");
        packed
    }

    /// Authenticates, decrypts and decompresses.
    pub fn open(&self, frame: &FrameRef, sealed: &[u8]) -> Result<Vec<u8>, Damage> {
        let nonce = Nonce::assume_unique_for_key(frame.nonce());
        let mut buffer = sealed.to_vec();
        let packed = self.0.open_in_place(nonce, Aad::empty(), &mut buffer);
        unpack(frame.content, packed.map_err(|_| Damage::Altered)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_opens_only_in_its_own_place() {
        let key = DataKey::generate();
        let series = |upload_id: &str, id| {
            Arc::new(Series { upload_id: upload_id.into(), id: [id; 16], key: key.id() })
        };
        let content = Content::Pages(1);
        let frame = FrameRef { series: series("up", 1), chunk: 3, offset: 8, len: 0, content };
        let packed = Compressor::new().pack(content, &[7; PAGE_LEN]);
        let sealed = Cipher::new(&key, &frame.series).seal(&frame, packed.bytes);
        let open = |at: &FrameRef| Cipher::new(&key, &at.series).open(at, &sealed);

        assert_eq!(open(&frame).unwrap(), [7; PAGE_LEN]);
        for elsewhere in [
            FrameRef { series: series("other", 1), ..frame.clone() },
            FrameRef { series: series("up", 2), ..frame.clone() },
            FrameRef { chunk: 4, ..frame.clone() },
            FrameRef { offset: 9, ..frame.clone() },
            FrameRef { content: Content::Node, ..frame.clone() },
        ] {
            assert_eq!(open(&elsewhere), Err(Damage::Altered), "{elsewhere:?}");
        }
    }

    #[test]
    fn a_frame_cannot_decompress_past_its_content() {
        let bomb = [vec![ZSTD], zstd::bulk::compress(&vec![0; 1 << 20], 1).unwrap()].concat();
        for content in [Content::Node, Content::Pages(MAX_FRAME_PAGES)] {
            assert!(matches!(unpack(content, &bomb), Err(Damage::Malformed(_))));
        }
    }

    #[test]
    fn an_object_name_has_one_spelling() {
        let series = "ab".repeat(16);
        let name: ObjectName = format!("up_1/{series}-7").parse().unwrap();
        assert_eq!(name.upload_id(), "up_1");
        for other in [
            format!("up_1/{series}-07"),
            format!("up_1/{}-7", series.to_uppercase()),
            format!("../{series}-7"),
            format!("{series}-7"),
        ] {
            assert!(other.parse::<ObjectName>().is_err(), "{other}");
        }
    }
}
