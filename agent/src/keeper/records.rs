//! The journal's format: records of length, CRC-32 and body, then zeros to the end of the file.

use std::io::Read;
use std::ops::RangeInclusive;

use drover_schema::{Instruct, Reinstruct, Wire, decode, encode};

const PREFIX_BYTES: usize = 8;
const MAX_BODY_BYTES: u32 = 16 << 20;

#[derive(Debug, PartialEq)]
pub enum Record {
    /// The first record: which journal this is, and how many commands it admitted before this file.
    Header {
        journal_id: String,
        admitted: i64,
    },
    Admitted(Box<Instruct>),
    Finished {
        wall_ms: i64,
        result: Box<Reinstruct>,
    },
    /// The scheduler has committed this execution's result.
    Released(String),
    /// Each later record of one of the cron's slots extends this.
    Handled {
        cron_id: String,
        slots: RangeInclusive<i64>,
    },
}

impl Record {
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.extend([0; PREFIX_BYTES]);
        encode(bytes, |output| match self {
            Self::Header { journal_id, admitted } => {
                output.write_byte(1).and(output.write_i64(*admitted)).and(journal_id.write(output))
            }
            Self::Admitted(instruct) => output.write_byte(2).and(instruct.write(output)),
            Self::Finished { wall_ms, result } => {
                output.write_byte(3).and(output.write_i64(*wall_ms)).and(result.write(output))
            }
            Self::Released(id) => output.write_byte(4).and(id.write(output)),
            Self::Handled { cron_id, slots } => output
                .write_byte(5)
                .and(cron_id.write(output))
                .and(output.write_i64(*slots.start()))
                .and(output.write_i64(*slots.end())),
        });
        let (prefix, body) = bytes[start..].split_at_mut(PREFIX_BYTES);
        prefix[..4].copy_from_slice(&(body.len() as u32).to_be_bytes());
        prefix[4..].copy_from_slice(&crc32fast::hash(body).to_be_bytes());
    }

    /// The next record and its size. `None` at the zeros, at the end, or at anything that is not a whole record.
    pub fn read(input: &mut impl Read) -> Option<(Self, u64)> {
        let mut prefix = [0; PREFIX_BYTES];
        input.read_exact(&mut prefix).ok()?;
        let prefix = u64::from_be_bytes(prefix);
        let (length, crc) = ((prefix >> 32) as u32, prefix as u32);
        let mut body = Vec::new();
        input.take(length.min(MAX_BODY_BYTES).into()).read_to_end(&mut body).ok()?;
        if body.len() != length as usize || crc32fast::hash(&body) != crc {
            return None;
        }
        let record = decode(&body, |input| {
            Ok(match input.read_byte()? {
                1 => Some(Self::Header { admitted: input.read_i64()?, journal_id: Wire::read(input)? }),
                2 => Some(Self::Admitted(Box::new(Wire::read(input)?))),
                3 => {
                    Some(Self::Finished { wall_ms: input.read_i64()?, result: Box::new(Wire::read(input)?) })
                }
                4 => Some(Self::Released(Wire::read(input)?)),
                5 => Some(Self::Handled {
                    cron_id: Wire::read(input)?,
                    slots: input.read_i64()?..=input.read_i64()?,
                }),
                _ => None,
            })
        });
        Some((record.ok()??, (PREFIX_BYTES + body.len()) as u64))
    }
}
