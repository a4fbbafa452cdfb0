//! The memory that a body takes on its way to the model.

use crate::registry::Service;

/// What a body is read into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Tensors,
    /// A record for each line, whose cells become no JSON values.
    Records,
    /// JSON values, and maybe a record for each line.
    Values,
}

impl Reading {
    pub fn for_service(service: Service) -> Self {
        if matches!(service, Service::Infer | Service::Raw) { Self::Tensors } else { Self::Values }
    }

    /// About the most memory that this body takes on its way to the model. Two bytes of JSON can
    /// become hundreds, so its marks count for more than its length.
    pub fn cost(self, body: &[u8]) -> usize {
        const COPIES: usize = 3;
        const COSTS: [[u16; 256]; 3] =
            [Reading::Tensors.by_byte(), Reading::Records.by_byte(), Reading::Values.by_byte()];
        let costs = &COSTS[self as usize];
        let texts = body.chunks(4096).filter(|piece| self == Self::Records || is_text(piece));
        let marks = texts.flatten().map(|&byte| usize::from(costs[usize::from(byte)]));
        COPIES * body.len() + marks.sum::<usize>()
    }

    const fn by_byte(self) -> [u16; 256] {
        let mut costs = [0; 256];
        let mut byte = 0;
        while byte < costs.len() {
            costs[byte] = match (self, byte as u8) {
                (Self::Values, b',') => 200,
                (Self::Values, b'[') => 400,
                (Self::Values, b'{') => 700,
                (Self::Values | Self::Records, b'\n' | b'\r') => 350,
                (_, b',' | b';' | b'|' | b'\t' | b'\n') => 16,
                (_, b'"') => 64,
                _ => 0,
            };
            byte += 1;
        }
        costs
    }
}

/// An image or a binary tensor has marks only by chance. A piece may cut a character at each end.
fn is_text(piece: &[u8]) -> bool {
    piece.is_ascii() || piece.utf8_chunks().nth(4).is_none()
}
