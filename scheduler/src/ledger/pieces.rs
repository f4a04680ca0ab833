//! What builds are made from: uploaded files, and the results of earlier steps. Any may be dropped
//! at any time, so a build first borrows those that it reads.

use bytes::Bytes;
use coppice_proto::{Code, Result};

use super::{Index, Ledger, Row, Step};
use crate::stored::{Borrow, Deliver, Piece, deliver::Part, piece::Kind};

const DAY_MS: u64 = 24 * 3_600_000;
/// Of each kind, for each tenant. Past it, those that would expire first are dropped.
const PIECES: usize = 4096;

impl Ledger {
    pub fn piece(&self, tenant: &str, kind: Kind, name: &str) -> Option<Piece> {
        self.pieces.get(&Piece::new(tenant, kind, name, Bytes::new()).key())
    }
}

impl Step<'_> {
    pub(super) fn borrow(&mut self, Borrow { upload, pieces, templates }: Borrow) -> Result<()> {
        let mut upload = self.ledger.uploads.get(&upload).ok_or_else(|| expired(&upload))?;
        for key in pieces {
            if let Some(piece) = self.ledger.pieces.get(&key) {
                // A build goes on with the file that it began with.
                upload.borrowed.entry(key).or_insert_with(|| piece.image.clone());
                self.renew(piece);
            }
        }
        let templates = templates.iter().filter_map(|name| self.ledger.templates.get(name));
        upload.borrowed.extend(templates.map(|template| (template.name, template.disk)));
        self.ledger.uploads.put(&upload);
        Ok(())
    }

    pub(super) fn deliver(&mut self, Deliver { upload, part }: Deliver) -> Result<()> {
        if !self.ledger.uploads.contains(&upload) {
            return Err(expired(&upload));
        }
        match part {
            Some(Part::Piece(piece)) => {
                let (pieces, peers) = (&self.ledger.pieces, piece.peers());
                if !pieces.contains(&piece.key()) && pieces.keys_from(peers, 0).count() >= PIECES {
                    let first = pieces.find(peers).next().unwrap_or_default();
                    self.ledger.pieces.remove(&first.key());
                }
                self.renew(piece);
            }
            Some(Part::Version(version)) => self.add_version(version)?,
            Some(Part::Log(log)) => {
                let mut build = self.under_way(&log.build)?;
                build.log = Some(log.image);
                self.ledger.builds.put(&build);
            }
            None => {}
        }
        Ok(())
    }

    pub(super) fn clear_pieces(&mut self) {
        for key in self.ledger.pieces.ids(Index::Tenant(&self.tenant)) {
            self.ledger.pieces.remove(&key);
        }
    }

    fn renew(&mut self, piece: Piece) {
        let days = match piece.kind() {
            Kind::File => 1,
            Kind::Step => 30,
        };
        self.ledger.pieces.put(&Piece { expires_ms: self.now_ms + days * DAY_MS, ..piece });
    }
}

pub(super) fn expired(upload: &str) -> coppice_proto::Error {
    Code::Unavailable.because(format!("upload {upload} expired before it ended"))
}

impl Piece {
    pub fn new(tenant: &str, kind: Kind, name: &str, image: Bytes) -> Self {
        Self { tenant: tenant.into(), kind: kind.into(), name: name.into(), image, expires_ms: 0 }
    }

    /// Files expire long before steps do, so in one queue they would always be the first to go.
    fn peers(&self) -> Index<'_> {
        Index::Name { tenant: &self.tenant, name: self.kind().as_str_name() }
    }
}

impl Row for Piece {
    fn key(&self) -> String {
        format!("{}\0{}\0{}", self.tenant, self.kind, self.name)
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let listed = [Index::Tenant(&self.tenant), self.peers(), Index::Due];
        listed.map(|index| (index, self.expires_ms)).into()
    }
}
